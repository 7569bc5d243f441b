cmake_minimum_required(VERSION 3.22)
project(program CXX)

find_package(Torch REQUIRED)
find_package(tallyalloc 0.1 REQUIRED COMPONENTS torch)

add_executable(program program.cpp)
target_link_libraries(program PRIVATE tally::torch)
target_compile_features(program PRIVATE cxx_std_20)
