# For find_package(tallyalloc). It gives the target tally::tallyalloc, which needs no other package.
include(${CMAKE_CURRENT_LIST_DIR}/tallyalloc-targets.cmake)
