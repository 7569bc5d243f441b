find_package(ZLIB REQUIRED)
find_package(CLI11 REQUIRED)
find_package(nlohmann_json 3 REQUIRED)

tally_layer(replay
  replay/layout.cpp replay/metered_backend.cpp replay/replay.cpp replay/replay_machine.cpp
  replay/tallyalloc_allocator.cpp replay/verifier.cpp)
target_link_libraries(tally_replay PUBLIC tally::readers)

tally_layer(doctor
  doctor/checks.cpp doctor/child.cpp doctor/doctor.cpp doctor/fixture.cpp doctor/report_text.cpp
  doctor/timings.cpp doctor/unknown_work.cpp)
target_compile_definitions(tally_doctor PRIVATE TALLY_VERSION="${PROJECT_VERSION}")
# It waits for the GPU nearly all the time, and builds in half the time so.
target_compile_options(tally_doctor PRIVATE -O1)
target_link_libraries(tally_doctor PUBLIC tally::host PRIVATE nlohmann_json::nlohmann_json)

include(report/page/embed.cmake)

add_executable(tallyalloc_command
  analysis/comparison.cpp analysis/crowding.cpp analysis/explain.cpp analysis/least_cap.cpp
  analysis/notes.cpp analysis/profile.cpp analysis/ranks.cpp analysis/recorded.cpp
  analysis/remedies.cpp analysis/what_grew.cpp
  cli/commands.cpp cli/info.cpp cli/main.cpp cli/progress_bar.cpp cli/prometheus.cpp cli/top.cpp
  peers/allocator_spec.cpp peers/peer_settings.cpp peers/plugin.cpp peers/runtime.cpp peers/torch_model.cpp
  replay/isolate.cpp replay/timing.cpp
  report/csv.cpp report/output_file.cpp report/page.cpp report/records.cpp report/tables.cpp
  ${page_template})
# Plugins are to find the functions of peers/runtime.cpp.
set_target_properties(tallyalloc_command PROPERTIES OUTPUT_NAME tallyalloc ENABLE_EXPORTS ON)
target_compile_definitions(tallyalloc_command PRIVATE TALLY_VERSION="${PROJECT_VERSION}")
target_link_libraries(tallyalloc_command PRIVATE
  tally::replay tally::doctor
  CLI11::CLI11 nlohmann_json::nlohmann_json ZLIB::ZLIB Threads::Threads ${CMAKE_DL_LIBS})

if(TALLY_HAVE_CUDA)
  target_sources(tallyalloc_command PRIVATE peers/malloc_async.cpp)
  target_link_libraries(tallyalloc_command PRIVATE tally_cuda_headers)
  set_property(SOURCE peers/allocator_spec.cpp APPEND PROPERTY COMPILE_DEFINITIONS TALLY_HAVE_CUDA)
  # CUB is used through its headers alone. They have to be of the same toolkit as cuda.h, which
  # NVIDIA's CUDA 12 wheels spread over neighbouring folders.
  set(toolkit ${TALLY_CUDA_INCLUDE} ${TALLY_CUDA_INCLUDE}/cccl
    ${TALLY_CUDA_INCLUDE}/../../cuda_cccl/include ${TALLY_CUDA_INCLUDE}/../../cuda_nvcc/include)
  find_path(cub_include cub/util_allocator.cuh PATHS ${toolkit} NO_DEFAULT_PATH NO_CACHE)
  find_path(crt_include crt/host_defines.h PATHS ${toolkit} NO_DEFAULT_PATH NO_CACHE)
endif()
if(cub_include AND crt_include)
  set(TALLY_CUB_INCLUDES ${cub_include} ${crt_include} PARENT_SCOPE)
  target_sources(tallyalloc_command PRIVATE peers/cub/cub_allocator.cpp)
  # It sees the runtime's own declarations of what peers/runtime.cpp defines.
  set_property(SOURCE peers/cub/cub_allocator.cpp PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)
  target_include_directories(tallyalloc_command SYSTEM PRIVATE ${cub_include} ${crt_include})
  set_property(SOURCE peers/allocator_spec.cpp APPEND PROPERTY COMPILE_DEFINITIONS TALLY_HAVE_CUB)
else()
  message(NOTICE "tallyalloc: `compare` will lack the peer cub, which takes the CUDA toolkit's "
                 "runtime, crt and CCCL headers.")
endif()
