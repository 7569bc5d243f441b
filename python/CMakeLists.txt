# The Python package. Its own sources are copied by the wheel's builder, or by the staging below.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

# nanobind's own library is not held to our warnings.
get_directory_property(warnings COMPILE_OPTIONS)
set_directory_properties(PROPERTIES COMPILE_OPTIONS "")
nanobind_add_module(_core NOMINSIZE NB_SUPPRESS_WARNINGS
  native/keepers.cpp native/ledger.cpp native/lines.cpp native/module.cpp native/onnxruntime.cpp
  native/profile.cpp native/regions.cpp native/scopes.cpp native/tracker.cpp native/values.cpp)
set_target_properties(nanobind-static PROPERTIES UNITY_BUILD OFF)
target_compile_options(_core PRIVATE ${warnings})
target_compile_definitions(_core PRIVATE
  TALLY_STAMP="${TALLY_STAMP}" TALLY_VERSION="${PROJECT_VERSION}")
target_link_libraries(_core PRIVATE tally::tallyalloc tally::traces ${CMAKE_DL_LIBS})
set_target_properties(_core PROPERTIES INSTALL_RPATH $ORIGIN/lib)
# A RUNPATH would hide the interpreter's own search path. Under conda the system's libstdc++ would
# then be loaded, and torch, which needs conda's newer one, could not be imported afterwards.
target_link_options(_core PRIVATE LINKER:--disable-new-dtags)

function(package kind)
  install(${kind} ${ARGN} COMPONENT python EXCLUDE_FROM_ALL)
endfunction()

package(TARGETS _core DESTINATION tallyalloc)
package(TARGETS tallyalloc_command DESTINATION tallyalloc/bin)
# A wheel cannot hold links, so the library goes in under the name that programs ask for.
package(FILES $<TARGET_FILE:tallyalloc> DESTINATION tallyalloc/lib
  RENAME libtallyalloc.so.${PROJECT_VERSION_MAJOR})
package(DIRECTORY ../adapters/include DESTINATION tallyalloc)
package(FILES ../bench/traces/quantize_layerwise.csv.gz DESTINATION tallyalloc/samples)

tally_install_torch_sources(tallyalloc/src COMPONENT python EXCLUDE_FROM_ALL)

if(NOT SKBUILD)
  # The package as a wheel would have it, in package/ under the build folder.
  package(DIRECTORY tallyalloc DESTINATION .)
  add_custom_target(python_package ALL
    COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --component python
            --prefix ${PROJECT_BINARY_DIR}/package > ${CMAKE_CURRENT_BINARY_DIR}/staging.log
    DEPENDS _core tallyalloc tallyalloc_command)
endif()
