// The innermost loops of a product with rounded inputs. A dot product of codes is an exact integer,
// and the float operations around it are the same, in the same order, for every shape of tile.
#pragma once

#include "kernels/packed_block.h"

namespace nybble::NYBBLE_ISA {

template <int kTokens, int kVectors, class Visit>
NYBBLE_INLINE void for_each_sum(Visit visit) {
  NYBBLE_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    NYBBLE_UNROLL
    for (int v = 0; v < kVectors; ++v) visit(t, v);
  }
}

template <class Block, class Form, int kVectors, int kTokens>
NYBBLE_INLINE void flat_tile(const uint8_t* weights, int n_groups, const typename Form::Group* x,
                             float* out) {
  Floats sums[kTokens][kVectors];
  for_each_sum<kTokens, kVectors>([&](int t, int v) NYBBLE_INLINE_METHOD {
    sums[t][v] = load<Floats>(out + t * kStripRows + v * kLanes);
  });
  for (const auto* end = x + n_groups; x < end; weights += Block::kBytes, ++x) {
    const Block block(weights);
    block.prefetch_ahead(0);
    NYBBLE_UNROLL
    for (int part = 0; part < Block::kTraits.n_parts; ++part) {
      Words dots[kTokens][kVectors];
      Form::dot(block, 0, part, x, dots);
      for_each_sum<kTokens, kVectors>([&](int t, int v) NYBBLE_INLINE_METHOD {
        const Floats scale = block.scale(v) * x[t * Form::kChunk].scale;
        sums[t][v] = fma(to_floats(Form::total(dots[t][v])), scale, sums[t][v]);
      });
    }
  }
  for_each_sum<kTokens, kVectors>([&](int t, int v) NYBBLE_INLINE_METHOD {
    store(out + t * kStripRows + v * kLanes, sums[t][v]);
  });
}

// A block's own scales apply once, to the sum of its groups.
template <class Block, class Form, int kVectors, int kTokens>
NYBBLE_INLINE void nested_tile(const uint8_t* weights, int n_groups, const typename Form::Group* x,
                               float* out) {
  constexpr int kParts = Block::kTraits.n_parts;
  for (const auto* end = x + n_groups; x < end; weights += Block::kBytes, x += Block::kGroups) {
    const Block block(weights);
    Floats sums[kTokens][kVectors];
    const auto clear = [&](int t, int v) NYBBLE_INLINE_METHOD { sums[t][v] = Floats{}; };
    const auto add_to_out = [&](int t, int v, Floats scale) NYBBLE_INLINE_METHOD {
      float* total = out + t * kStripRows + v * kLanes;
      store(total, fma(sums[t][v], scale, load<Floats>(total)));
    };

    for_each_sum<kTokens, kVectors>(clear);
    NYBBLE_KEEP_LOOP
    for (int group = 0; group < Block::kGroups; ++group) {
      block.prefetch_ahead(group);
      ScaledTotal totals[kTokens][kVectors];
      NYBBLE_UNROLL
      for (int part = 0; part < kParts; ++part) {
        Words dots[kTokens][kVectors];
        Form::dot(block, group, part, x + group, dots);
        // Registers cannot hold both, and GCC would rather spill what the inner loop needs.
        if constexpr (2 * kTokens * kVectors >= kRegisters) asm("" : "+m"(sums)::"memory");
        for_each_sum<kTokens, kVectors>([&](int t, int v) NYBBLE_INLINE_METHOD {
          const auto total = scaled_total(dots[t][v], block.multiplier(group * kParts + part, v));
          totals[t][v] = part == 0 ? total : totals[t][v] + total;
        });
      }
      for_each_sum<kTokens, kVectors>([&](int t, int v) NYBBLE_INLINE_METHOD {
        const Floats total = __builtin_convertvector(totals[t][v], Floats);
        sums[t][v] = fma(total, splat(x[t * Form::kChunk + group].scale), sums[t][v]);
      });
    }
    for_each_sum<kTokens, kVectors>([&](int t, int v)
                                        NYBBLE_INLINE_METHOD { add_to_out(t, v, block.scale(v)); });
    asm("" ::: "memory");  // or GCC holds `out` in registers, and starves the loop above

    if constexpr (Block::kTraits.has_offsets) {
      for_each_sum<kTokens, kVectors>(clear);
      NYBBLE_UNROLL
      for (int group = 0; group < Block::kGroups; ++group) {
        for_each_sum<kTokens, kVectors>([&](int t, int v) NYBBLE_INLINE_METHOD {
          const Floats input_sum = splat(x[t * Form::kChunk + group].sum);
          sums[t][v] = fma(block.small_offset(group, v), input_sum, sums[t][v]);
        });
      }
      for_each_sum<kTokens, kVectors>(
          [&](int t, int v) NYBBLE_INLINE_METHOD { add_to_out(t, v, block.offset_scale(v)); });
    }
  }
}

// Adds a chunk's groups to out[token][vectors].
template <class Block, class Form, int kVectors, int kTokens>
NYBBLE_NOINLINE void integer_tile(const uint8_t* weights, int n_groups,
                                  const typename Form::Group* x, float* __restrict out) {
  if constexpr (Block::kTraits.nested) {
    nested_tile<Block, Form, kVectors, kTokens>(weights, n_groups, x, out);
  } else {
    flat_tile<Block, Form, kVectors, kTokens>(weights, n_groups, x, out);
  }
}

}  // namespace nybble::NYBBLE_ISA
