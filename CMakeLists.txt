cmake_minimum_required(VERSION 3.22)
project(tallyalloc VERSION 0.1.0 LANGUAGES C CXX)

option(TALLY_TOOLS "Build the tallyalloc command" ${PROJECT_IS_TOP_LEVEL})
option(TALLY_TESTS "Build the tests and the microbenchmarks" OFF)
option(TALLY_CUDA "Build the CUDA back end if cuda.h is found" ON)
option(TALLY_WERROR "Treat compiler warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

find_package(Threads REQUIRED)
include(cmake/dependencies.cmake)

# One layer of the tree: a static library tally_NAME, known as tally::NAME.
function(tally_layer name)
  add_library(tally_${name} STATIC ${ARGN})
  add_library(tally::${name} ALIAS tally_${name})
  target_include_directories(tally_${name} PUBLIC ${PROJECT_SOURCE_DIR})
endfunction()

add_compile_options(-Wall -Wextra -Wshadow -Wconversion -Wno-missing-field-initializers
                    $<$<BOOL:${TALLY_WERROR}>:-Werror>)

add_subdirectory(accounting)
add_subdirectory(backends)
add_subdirectory(allocator)
add_subdirectory(adapters)
if(TALLY_TOOLS OR TALLY_TESTS)
  add_subdirectory(bench)
endif()
if(TALLY_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
