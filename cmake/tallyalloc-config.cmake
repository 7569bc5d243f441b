# For find_package(tallyalloc). It gives the target tally::tallyalloc, which needs no other package,
# and with the component torch also tally::torch.
include(${CMAKE_CURRENT_LIST_DIR}/tallyalloc-targets.cmake)

if("torch" IN_LIST tallyalloc_FIND_COMPONENTS AND NOT TARGET tally::torch)
  include(${CMAKE_CURRENT_LIST_DIR}/tallyalloc-torch.cmake)
  tally_add_torch_target(${CMAKE_CURRENT_LIST_DIR}/src @TALLY_STAMP@)
endif()
