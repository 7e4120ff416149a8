cmake_minimum_required(VERSION 3.20...3.31)
project(nybble LANGUAGES CXX)

option(NYBBLE_TESTS "Build the core's own tests instead of the Python module" OFF)
option(NYBBLE_EMULATE_X86 "Run the x86 kernel sets through SIMDe, on any x86 CPU" OFF)
set(NYBBLE_ISAS "" CACHE STRING "The kernel sets to build; by default all that the compiler can")

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "nybble's kernels need GCC 11 or Clang 16, or later. On Windows, install "
                      "Visual Studio's Clang component and set CMAKE_GENERATOR_TOOLSET=ClangCL.")
endif()
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include(CheckCXXSourceCompiles)
find_package(Threads REQUIRED)

# clang-cl takes GCC's options behind a prefix.
if(CMAKE_CXX_COMPILER_FRONTEND_VARIANT STREQUAL "MSVC")
  set(gcc_style "/clang:")
endif()

# The compiler must not fuse a multiplication and an addition in one loop and not in another, or a
# result would depend on the path that computed it.
add_library(nybble_options INTERFACE)
target_include_directories(nybble_options INTERFACE core)
target_compile_options(nybble_options INTERFACE ${gcc_style}-ffp-contract=off
                       ${gcc_style}-fno-math-errno ${gcc_style}-Wall ${gcc_style}-Wextra)
if(NYBBLE_EMULATE_X86)
  target_compile_definitions(nybble_options INTERFACE NYBBLE_EMULATE_X86)
endif()

if(WIN32)
  set(os windows)
elseif(APPLE)
  set(os macos)
else()
  set(os linux)
endif()
add_library(nybble_core STATIC
  core/formats/grouped.cpp
  core/formats/rearrange.cpp
  core/formats/repack.cpp
  core/runtime/attention_job.cpp
  core/runtime/band_job.cpp
  core/runtime/block_pool.cpp
  core/runtime/cache.cpp
  core/runtime/dispatch.cpp
  core/runtime/encoder_job.cpp
  core/runtime/expert_fetch.cpp
  core/runtime/expert_slots.cpp
  core/runtime/expert_store.cpp
  core/runtime/experts_job.cpp
  core/runtime/file.cpp
  core/runtime/gated_job.cpp
  core/runtime/index_job.cpp
  core/runtime/interpreter.cpp
  core/runtime/lora_job.cpp
  core/runtime/mapping_guard.cpp
  core/runtime/os_${os}.cpp
  core/runtime/prepared_inputs.cpp
  core/runtime/probes.cpp
  core/runtime/product_job.cpp
  core/runtime/program.cpp
  core/runtime/read_queue.cpp
  core/runtime/recurrent_job.cpp
  core/runtime/router.cpp
  core/runtime/streams_job.cpp
  core/runtime/table_job.cpp
  core/runtime/thread_pool.cpp
  core/runtime/turns.cpp
  core/sampling/sampler.cpp)
target_link_libraries(nybble_core PUBLIC nybble_options Threads::Threads)

# Builds core/kernels for one instruction set, if the compiler's flags give it `macro`.
function(add_kernel_set isa header macro)
  cmake_parse_arguments(PARSE_ARGV 3 arg "" "" "FLAGS;DEFINES")
  if(NYBBLE_ISAS AND NOT isa IN_LIST NYBBLE_ISAS)
    return()
  endif()
  list(TRANSFORM arg_FLAGS PREPEND "${gcc_style}")
  if(NYBBLE_EMULATE_X86)
    set(arg_FLAGS -Wno-psabi)
  else()
    list(JOIN arg_FLAGS " " CMAKE_REQUIRED_FLAGS)
    set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
    check_cxx_source_compiles("#ifndef ${macro}\n#error\n#endif\nint main() {}" can_build_${isa})
    if(NOT can_build_${isa})
      return()
    endif()
  endif()
  add_library(kernels_${isa} OBJECT core/kernels/kernel_set.cpp core/kernels/products.cpp
              core/kernels/rounding/span.cpp)
  target_link_libraries(kernels_${isa} PRIVATE nybble_options)
  target_compile_options(kernels_${isa} PRIVATE ${arg_FLAGS})
  target_compile_definitions(kernels_${isa} PRIVATE ${arg_DEFINES} NYBBLE_ISA=${isa}
                             NYBBLE_ISA_NAME="${isa}" NYBBLE_SIMD_HEADER="simd/${header}.h")
  target_sources(nybble_core PRIVATE $<TARGET_OBJECTS:kernels_${isa}>)
  set_property(SOURCE core/runtime/dispatch.cpp APPEND PROPERTY COMPILE_DEFINITIONS NYBBLE_HAS_${isa})
endfunction()

set(avx2 -mavx2 -mfma -mf16c)
add_kernel_set(portable portable __cplusplus)
add_kernel_set(avx2 avx2 __AVX2__ FLAGS ${avx2})
add_kernel_set(avxvnni avx2 __AVXVNNI__ FLAGS ${avx2} -mavxvnni DEFINES NYBBLE_AVX_VNNI)
add_kernel_set(avx512 avx512 __AVX512VNNI__
               FLAGS ${avx2} -mavx512f -mavx512dq -mavx512bw -mavx512vl -mavx512vnni)
if(NOT NYBBLE_EMULATE_X86)
  add_kernel_set(neon neon __ARM_FEATURE_DOTPROD FLAGS -march=armv8.2-a+dotprod)
  add_kernel_set(i8mm neon __ARM_FEATURE_MATMUL_INT8 FLAGS -march=armv8.2-a+dotprod+i8mm
                 DEFINES NYBBLE_I8MM)
endif()

if(NYBBLE_TESTS)
  add_subdirectory(tests/core)
else()
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_core
    core/bindings/experts.cpp
    core/bindings/gpu.cpp
    core/bindings/model.cpp
    core/bindings/module.cpp
    core/bindings/moments.cpp
    core/bindings/program.cpp
    core/bindings/rounding.cpp
    core/bindings/sampling.cpp
    core/bindings/weights.cpp)
  target_link_libraries(_core PRIVATE nybble_core)
  target_compile_definitions(_core PRIVATE NYBBLE_BUILD_TYPE="$<CONFIG>")
  install(TARGETS _core LIBRARY DESTINATION nybble)
endif()
