# For a build by pip or inside another project, which should not have to be prepared for: fetches
# the header-only libraries that the system lacks.

# Gives in `out` the folder that has `header`: the system's, or `subfolder` of the archive at `url`.
function(tally_headers out header package url sha256 subfolder)
  find_path(${out} ${header})
  if(${out})
    return()
  endif()
  set(folder ${PROJECT_BINARY_DIR}/downloads/${package})
  file(DOWNLOAD ${url} ${folder}/archive STATUS status TLS_VERIFY ON INACTIVITY_TIMEOUT 30)
  file(SHA256 ${folder}/archive digest)
  if(NOT digest STREQUAL sha256)
    list(GET status 1 cause)
    message(SEND_ERROR "${header} is not installed, and ${url} did not arrive intact (${cause}). "
                       "Install ${package}, or your system's equivalent.")
    return()
  endif()
  file(ARCHIVE_EXTRACT INPUT ${folder}/archive DESTINATION ${folder})
  set(${out} ${folder}/${subfolder} CACHE PATH "" FORCE)
endfunction()

# Lets find_package(name) give name::name for the headers in `folder`.
function(tally_stand_for_package name folder)
  set(config ${PROJECT_BINARY_DIR}/downloads/${name})
  file(WRITE ${config}/${name}Config.cmake
    "add_library(${name}::${name} INTERFACE IMPORTED)\n"
    "target_include_directories(${name}::${name} INTERFACE \"${folder}\")\n")
  file(WRITE ${config}/${name}ConfigVersion.cmake "set(PACKAGE_VERSION_COMPATIBLE TRUE)\n")
  set(${name}_DIR ${config} PARENT_SCOPE)
endfunction()

tally_headers(TALLY_ABSEIL_INCLUDE absl/cleanup/cleanup.h libabsl-dev
  https://github.com/abseil/abseil-cpp/releases/download/20240722.0/abseil-cpp-20240722.0.tar.gz
  f50e5ac311a81382da7fa75b97310e4b9006474f9560ac46f54a9967f07d4ae3 abseil-cpp-20240722.0)
if(NOT TALLY_NEEDS_COMMAND)
  return()
endif()
tally_headers(TALLY_CLI11_INCLUDE CLI/App.hpp libcli11-dev
  https://github.com/CLIUtils/CLI11/archive/refs/tags/v2.4.2.tar.gz
  f2d893a65c3b1324c50d4e682c0cdc021dd0477ae2c048544f39eed6654b699a CLI11-2.4.2/include)
tally_headers(TALLY_JSON_INCLUDE nlohmann/json.hpp nlohmann-json3-dev
  https://github.com/nlohmann/json/releases/download/v3.11.3/json.tar.xz
  d6c65aca6b1ed68e7a182f4757257b107ae403032760ed6ef121c9d55e81757d json/include)
tally_stand_for_package(CLI11 ${TALLY_CLI11_INCLUDE})
tally_stand_for_package(nlohmann_json ${TALLY_JSON_INCLUDE})
