# Somebody else's project, which takes tallyalloc by ROUTE and minds what that does to it.
cmake_minimum_required(VERSION 3.24)
project(consumer C CXX)
include(FetchContent)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/libraries)
add_compile_options(-Wall -Wextra -Wpedantic -Wshadow -Wconversion -Werror
                    $<$<COMPILE_LANGUAGE:CXX>:-Wold-style-cast>)

function(write_variables file)
  get_cmake_property(names VARIABLES)
  file(WRITE ${file} "")
  foreach(name IN LISTS names)
    if(NOT name MATCHES "^(ARG[CNV][0-9]*|file|CMAKE_CURRENT_FUNCTION.*)$")
      string(REGEX REPLACE "[\r\n]" " " value "${${name}}")
      file(APPEND ${file} "${name}=${value}\n")
    endif()
  endforeach()
endfunction()

write_variables(${PROJECT_BINARY_DIR}/before)
if(ROUTE STREQUAL "find_package")
  find_package(tallyalloc ${WANTED} REQUIRED)
elseif(ROUTE STREQUAL "add_subdirectory")
  add_subdirectory(${FROM} _deps/tallyalloc-build)
else()
  FetchContent_Declare(tallyalloc URL ${FROM})
  FetchContent_MakeAvailable(tallyalloc)
endif()
write_variables(${PROJECT_BINARY_DIR}/after)

add_executable(consumer consumer.cpp from_c.c)
target_link_libraries(consumer PRIVATE tally::tallyalloc)
set_target_properties(consumer PROPERTIES
  EXPORT_COMPILE_COMMANDS ON UNITY_BUILD OFF C_STANDARD 99 NO_SYSTEM_FROM_IMPORTED ON)
install(TARGETS consumer)
