# Built by the preset `fuzz` alone. Elsewhere the target is for clang-tidy and editors to find flags.
add_executable(tallyalloc_fuzz EXCLUDE_FROM_ALL entry.cpp readers.cpp settings.cpp)
target_include_directories(tallyalloc_fuzz PRIVATE ${PROJECT_SOURCE_DIR})

if(CMAKE_CXX_FLAGS MATCHES "-fsanitize=fuzzer")
  # The parsers' own sources rather than their layers, of which they are a small part.
  file(GLOB readers CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/traces/readers/*.cpp)
  set(parsers base/bytes.cpp base/job.cpp base/text.cpp allocator/settings.cpp process/host/torch_conf.cpp)
  list(TRANSFORM parsers PREPEND ${PROJECT_SOURCE_DIR}/)
  target_sources(tallyalloc_fuzz PRIVATE ${readers} ${parsers})
  find_package(ZLIB REQUIRED)
  find_package(nlohmann_json 3 REQUIRED)
  target_link_libraries(tallyalloc_fuzz PRIVATE ZLIB::ZLIB nlohmann_json::nlohmann_json)
  target_link_options(tallyalloc_fuzz PRIVATE -fsanitize=fuzzer)
endif()
