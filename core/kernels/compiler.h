// Hints for GCC and Clang, the compilers whose vector extensions the kernels use.
#pragma once

// Checked and emulated builds leave the hints out: they compile several times sooner.
#ifdef NYBBLE_QUICK_BUILD
#define NYBBLE_INLINE static inline
#define NYBBLE_INLINE_METHOD
#define NYBBLE_UNROLL
#else
#define NYBBLE_INLINE static inline __attribute__((always_inline))
#define NYBBLE_INLINE_METHOD __attribute__((always_inline))
#define NYBBLE_UNROLL _Pragma("GCC unroll 16")
#endif

#define NYBBLE_KEEP_LOOP _Pragma("GCC unroll 1")
#define NYBBLE_NOINLINE __attribute__((noinline))
