// The vector types. An instruction set's header defines NYBBLE_LANES, then includes this.
#pragma once

#include <cstdint>

#include "kernels/compiler.h"

namespace nybble::NYBBLE_ISA {

constexpr int kLanes = NYBBLE_LANES;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));  // four bytes in each lane

template <class Value>
NYBBLE_INLINE Value load(const void* from) {
  Value value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class Value>
NYBBLE_INLINE void store(void* to, Value value) {
  __builtin_memcpy(to, &value, sizeof value);
}

using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using WrappingShorts = uint16_t __attribute__((vector_size(4 * kLanes)));

// Each int16 lane takes one of its two bytes, with its sign.
NYBBLE_INLINE WrappingShorts even_bytes(Words x) {
  return (WrappingShorts)((Shorts)((WrappingShorts)x << 8) >> 8);
}
NYBBLE_INLINE WrappingShorts odd_bytes(Words x) { return (WrappingShorts)((Shorts)x >> 8); }

}  // namespace nybble::NYBBLE_ISA
