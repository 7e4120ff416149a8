// Interleaving vectors of any width, within each 16 bytes, which every instruction set does fast.
#pragma once

#include <utility>

#include "kernels/compiler.h"

namespace nybble {

template <class Element, int kHalf, class Vector, std::size_t... kPlace>
NYBBLE_INLINE Vector zip_places(Vector a, Vector b, std::index_sequence<kPlace...>) {
  typedef Element Elements __attribute__((vector_size(sizeof a)));
  constexpr int kRun = 16 / sizeof(Element), kAll = sizeof...(kPlace);
#define NYBBLE_SOURCE \
  (kPlace / kRun * kRun + (kHalf * kRun + kPlace % kRun) / 2 + kPlace % 2 * kAll)
#ifdef __clang__
  return (Vector)__builtin_shufflevector((Elements)a, (Elements)b, NYBBLE_SOURCE...);
#else
  return (Vector)__builtin_shuffle((Elements)a, (Elements)b, Elements{NYBBLE_SOURCE...});
#endif
#undef NYBBLE_SOURCE
}

// The elements of the low (0) or high (1) half of a and b, in turn.
template <class Element, int kHalf, class Vector>
NYBBLE_INLINE Vector zip(Vector a, Vector b) {
  return zip_places<Element, kHalf>(a, b, std::make_index_sequence<sizeof a / sizeof(Element)>());
}

// Deals the elements of kCount vectors out in turn: afterwards they run x[0][0], x[1][0] and so on.
// For a square, that is a transposition.
template <class Element, int kCount, class Vector>
NYBBLE_INLINE void interleave(Vector (&x)[kCount]) {
  NYBBLE_UNROLL
  for (int n = 1; n < kCount; n *= 2) {
    Vector zipped[kCount];
    NYBBLE_UNROLL
    for (int i = 0; i < kCount / 2; ++i) {
      zipped[2 * i] = zip<Element, 0>(x[i], x[i + kCount / 2]);
      zipped[2 * i + 1] = zip<Element, 1>(x[i], x[i + kCount / 2]);
    }
    NYBBLE_UNROLL
    for (int i = 0; i < kCount; ++i) x[i] = zipped[i];
  }
}

}  // namespace nybble
