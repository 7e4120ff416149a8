// The x86 intrinsics, or SIMDe's emulation of them, which tests the sets that a CPU lacks.
#pragma once

#ifdef NYBBLE_EMULATE_X86
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>
#else
#include <immintrin.h>
#endif
