file(GLOB sources CONFIGURE_DEPENDS native/*.cpp)
add_executable(core_tests ${sources})
target_link_libraries(core_tests PRIVATE nybble_core)

# These are built several times over, and compiling takes longer than running them.
target_compile_options(core_tests PRIVATE -O0)
set_target_properties(core_tests nybble_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
# GCC takes the sources of a unity build for headers.
target_compile_options(nybble_core PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
