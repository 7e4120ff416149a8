// A strip of a matrix times some tokens. With rounded inputs, each result is, group by group,
//
//   sum = fma(exact integer dot product of a part, weight scale * input scale, sum)
//   sum = fma(weight offset, the inputs' sum, sum)
#pragma once

#include "kernels/round_input.h"
#include "kernels/weights.h"

namespace nybble::NYBBLE_ISA {

// Tile shapes, which fill the registers. Up to kFewTokens, tiles read the panels themselves. More
// tokens than that repay unpacking each chunk of a strip once.
constexpr int kDirectTokens = kLanes == 16 ? 8 : kRegisters == 16 && kLanes == 4 ? 2 : 4;
constexpr int kFewTokens = kLanes == 16 ? 16 : 8;
constexpr int kUnpackedVectors = kRegisters == 32 && kLanes == 4 ? 4 : 2;
constexpr int kUnpackedTokens = kLanes == 16 || (kLanes == 8 && !kDotInPairs) ? 6 : 4;
static_assert(kUnpackedTokens <= kSpareTokens);

// Adds a chunk's groups to out[token][vectors], or starts it. Tokens are kChunkGroups apart in `x`.
template <class Block, int kVectors, int kTokens>
NYBBLE_NOINLINE void integer_tile(const uint8_t* weights, int n_groups, const InputGroup* x,
                                  bool accumulate, float* out) {
  constexpr LayoutTraits kTraits = Block::kTraits;
  constexpr bool kUnsigned = takes_unsigned_dot(kTraits);
  constexpr int kPartQuads = kQuadsPerGroup / kTraits.n_parts;
  Floats sums[kTokens][kVectors];
  NYBBLE_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    NYBBLE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      sums[t][v] = accumulate ? load<Floats>(out + t * kStripRows + v * kLanes) : Floats{};
    }
  }
  for (const InputGroup* end = x + n_groups; x < end; weights += Block::kBytes) {
    const Block block(weights);
    _Pragma("GCC unroll 1") for (int group = 0; group < Block::kGroups; ++group, ++x) {
      block.prefetch_ahead(group);
      NYBBLE_UNROLL
      for (int part = 0; part < kTraits.n_parts; ++part) {
        Words dots[kTokens][kVectors];
        NYBBLE_UNROLL
        for (int t = 0; t < kTokens; ++t) {
          const uint32_t start =
              kUnsigned && kTraits.zero ? x[t * kChunkGroups].dot_start[part] : 0;
          NYBBLE_UNROLL
          for (int v = 0; v < kVectors; ++v) dots[t][v] = splat_word(start);
        }
        NYBBLE_UNROLL
        for (int quad = part * kPartQuads; quad < (part + 1) * kPartQuads; ++quad) {
          Words codes[kVectors];
          NYBBLE_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            codes[v] = block.codes(group, quad, v) ^ (kUnsigned ? 0 : in_each_byte(0x80));
          }
          NYBBLE_UNROLL
          for (int t = 0; t < kTokens; ++t) {
            const Words inputs = splat_word(load<uint32_t>(x[t * kChunkGroups].codes + 4 * quad));
            NYBBLE_UNROLL
            for (int v = 0; v < kVectors; ++v) {
              if constexpr (kUnsigned) {
                dots[t][v] = dot_add(dots[t][v], codes[v], inputs);
              } else {
                dots[t][v] = dot_add_signed(dots[t][v], codes[v], inputs);
              }
            }
          }
        }
        NYBBLE_UNROLL
        for (int t = 0; t < kTokens; ++t) {
          const InputGroup& input = x[t * kChunkGroups];
          NYBBLE_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            const Floats dot = to_floats(kUnsigned ? dot_total(dots[t][v]) : (Ints)dots[t][v]);
            sums[t][v] = fma(dot, block.scale(group, part, v) * input.scale, sums[t][v]);
            if constexpr (kTraits.has_offsets) {
              sums[t][v] = fma(block.offset(group, v), splat(input.sum), sums[t][v]);
            }
          }
        }
      }
    }
  }
  NYBBLE_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    NYBBLE_UNROLL
    for (int v = 0; v < kVectors; ++v) store(out + t * kStripRows + v * kLanes, sums[t][v]);
  }
}

// Reads the strip once, front to back.
template <Layout kLayout>
void multiply_few(const Matrix& matrix, int strip, const Input& input, int first_token,
                  int n_tokens, StripSums sums) {
  for (int panel = 0; panel < 2; ++panel) {
    for (int group = 0; group < matrix.n_groups; group += kChunkGroups) {
      const uint8_t* weights = find_block<kLayout>(matrix, strip, panel, group);
      const int n_groups = min(kChunkGroups, matrix.n_groups - group);
      for (int t = 0; t < n_tokens;) {
        const int n_tile = n_tokens - t <= kDirectTokens ? n_tokens - t : kDirectTokens;
        with_count<kDirectTokens>(n_tile, [&]<int kTokens>() {
          integer_tile<PackedBlock<kLayout>, kPanelVectors, kTokens>(
              weights, n_groups, find_chunk(input, group, first_token + t), group > 0,
              sums[t] + panel * kPanelRows);
        });
        t += n_tile;
      }
    }
  }
}

// The last tile runs on into spare tokens, whose sums nobody reads.
template <Layout kLayout>
void multiply_many(const Matrix& matrix, int strip, const Input& input, int first_token,
                   int n_tokens, StripSums sums, uint8_t* scratch) {
  for (int group = 0; group < matrix.n_groups; group += kChunkGroups) {
    const int n_groups = min(kChunkGroups, matrix.n_groups - group);
    unpack<kLayout>(matrix, strip, group, n_groups, scratch);
    for (int t = 0; t < n_tokens; t += kUnpackedTokens) {
      for (int v = 0; v < kStripVectors; v += kUnpackedVectors) {
        integer_tile<UnpackedBlock<kLayout>, kUnpackedVectors, kUnpackedTokens>(
            scratch + v * kVectorBytes, n_groups, find_chunk(input, group, first_token + t),
            group > 0, sums[t] + v * kLanes);
      }
    }
  }
}

static void multiply_unrounded(const Matrix& matrix, int strip, const Rows& rows, int first_token,
                               int n_tokens, StripSums sums, float* scratch) {
  FloatProduct product{.x = rows.data + first_token * rows.stride,
                       .x_stride = rows.stride,
                       .n_rows = n_tokens,
                       .depth = matrix.n_in,
                       .out = sums[0],
                       .out_stride = kStripRows,
                       .accumulate = false,
                       .upcoming = scratch};
  if (traits_of(matrix.layout).is_float) {
    const uint8_t* data = matrix.data + strip * matrix.strip_bytes;
    product.upcoming = data + kPrefetchBytes;
    return with_float_elements(matrix.layout, data, [&](const auto* weights) {
      multiply_floats(product, weights, scratch);
    });
  }
  with_quantized_layout(matrix.layout, [&]<Layout kLayout>() {
    constexpr int kGroups = max(kFloatChunk / kGroupSize, PackedBlock<kLayout>::kGroups);
    for (int group = 0; group < matrix.n_groups; group += kGroups) {
      const int n_groups = min(kGroups, matrix.n_groups - group);
      dequantize<kLayout>(matrix, strip, group, n_groups, scratch);
      product.depth = n_groups * kGroupSize;
      multiply_in_tiles<float>(product, scratch);
      product.x += product.depth;
      product.accumulate = true;
    }
  });
}

static void multiply(const Matrix& matrix, int strip, const Input& input, int first_token,
                     int n_tokens, StripSums sums, uint8_t* scratch) {
  if (input.groups == nullptr) {
    return multiply_unrounded(matrix, strip, input.rows, first_token, n_tokens, sums,
                              reinterpret_cast<float*>(scratch));
  }
  with_quantized_layout(matrix.layout, [&]<Layout kLayout>() {
    if (n_tokens <= kFewTokens) {
      multiply_few<kLayout>(matrix, strip, input, first_token, n_tokens, sums);
    } else {
      multiply_many<kLayout>(matrix, strip, input, first_token, n_tokens, sums, scratch);
    }
  });
}

}  // namespace nybble::NYBBLE_ISA
