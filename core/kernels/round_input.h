// Rounding activations to int8, with a float32 scale for each group of 32. They are stored
// [chunk][token][group of the chunk], the order in which a product reads them.
#pragma once

#include <type_traits>

#include "kernels/forms/bytes.h"

#if defined(NYBBLE_I8MM)
#include "kernels/forms/i8mm.h"
#elif defined(NYBBLE_HAS_SHORT_DOT)
#include "kernels/forms/flipped.h"
#include "kernels/forms/winograd.h"
#endif

namespace nybble::NYBBLE_ISA {

// Up to this many tokens, tiles read the panels themselves. More repay unpacking each chunk once.
constexpr int kFewTokens = kLanes == 16 ? 16 : 8;

template <Layout kLayout>
#if defined(NYBBLE_HAS_SHORT_DOT)
using FewTokenForm = std::conditional_t<kLayout == Layout::kFlat8, FlippedForm, ByteForm<kLayout>>;
#else
using FewTokenForm = ByteForm<kLayout>;
#endif

template <Layout kLayout>
#if defined(NYBBLE_I8MM)
using ManyTokenForm = I8mmForm<kLayout>;
#elif defined(NYBBLE_HAS_SHORT_DOT)
using ManyTokenForm =
    std::conditional_t<kLayout == Layout::kFlat8, WinogradForm, ByteForm<kLayout>>;
#else
using ManyTokenForm = ByteForm<kLayout>;
#endif

template <class Form>
NYBBLE_INLINE typename Form::Group* find_chunk(const Input& input, int group, int token) {
  static_assert(kMostChunkGroups % Form::kChunk == 0 &&
                sizeof(typename Form::Group) <= kMostRoundedGroupBytes);
  return reinterpret_cast<typename Form::Group*>(input.rounded) +
         (size_t(group / Form::kChunk) * input.n_tokens + token) * Form::kChunk;
}

template <class Form>
void round_token(const Input& input, int token) {
  const float* x = input.rows.data + token * input.rows.stride;
  const int n_groups = divide_up(input.rows.width, kGroupSize);
  // Scales first, for a chunk at a time: their long chains of latency then overlap.
  for (int first = 0; first < n_groups; first += Form::kChunk) {
    auto* out = find_chunk<Form>(input, first, token);
    const int n = min(Form::kChunk, n_groups - first);
    float inverses[Form::kChunk];
    for (int group = 0; group < n; ++group) {
      const float largest = largest_size(x + (first + group) * kGroupSize, kGroupSize);
      inverses[group] = int8_steps_per_unit(largest);
      out[group].scale = largest * (1.0f / 127);
    }
    for (int group = 0; group < n; ++group) {
      Ints codes[kGroupVectors];
      NYBBLE_UNROLL
      for (int v = 0; v < kGroupVectors; ++v) {
        codes[v] = round_to_int8(load<Floats>(x + (first + group) * kGroupSize + v * kLanes) *
                                 inverses[group]);
      }
      Form::fill(codes, group, out[group]);
    }
  }
}

static void round_input(const Input& input, int token, Layout layout) {
  with_quantized_layout(layout, [&]<Layout kLayout>() {
    if (input.n_tokens <= kFewTokens) {
      round_token<FewTokenForm<kLayout>>(input, token);
    } else {
      round_token<ManyTokenForm<kLayout>>(input, token);
    }
  });
}

}  // namespace nybble::NYBBLE_ISA
