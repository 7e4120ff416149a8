file(GLOB sources CONFIGURE_DEPENDS native/*.cpp)
add_executable(core_tests ${sources})
target_link_libraries(core_tests PRIVATE nybble_core)
# Optimizing the tests themselves takes longer than running them.
target_compile_options(core_tests PRIVATE -O0)
