#include "formats/repack.h"

#include <algorithm>
#include <atomic>
#include <vector>

#include "formats/gguf_blocks.h"
#include "formats/gguf_words.h"
#include "runtime/require.h"

namespace nybble {
namespace {

// Up to 32 rows of a file.
struct SourceStrip {
  const uint8_t* data;
  size_t row_bytes;
  int n_rows;
  const float* energies;  // of a padded row's inputs, if it is to be quantized
};

// Asks for part `index` of `n_parts` of some bytes. Reading many rows side by side defeats the
// CPU's own prefetcher, so each pass fetches the rows of the next in plain order.
void prefetch_part(const uint8_t* data, size_t part_bytes, int index) {
  const uintptr_t start = reinterpret_cast<uintptr_t>(data) + index * part_bytes;
  for (size_t byte = 0; byte < part_bytes; byte += kLineBytes) {
    __builtin_prefetch(reinterpret_cast<const void*>(start + byte), 0, 2);
  }
}

// Turns one vector from each of four rows into four vectors with a lane for each row.
NYBBLE_INLINE void transpose(Bytes16 a, Bytes16 b, Bytes16 c, Bytes16 d, Bytes16* out) {
#ifdef __clang__
#define NYBBLE_SHUFFLE(x, y, ...) __builtin_shufflevector(x, y, __VA_ARGS__)
#else
#define NYBBLE_SHUFFLE(x, y, ...) __builtin_shuffle(x, y, Bytes16{__VA_ARGS__})
#endif
  const Bytes16 ab_low = NYBBLE_SHUFFLE(a, b, 0, 4, 1, 5),
                ab_high = NYBBLE_SHUFFLE(a, b, 2, 6, 3, 7);
  const Bytes16 cd_low = NYBBLE_SHUFFLE(c, d, 0, 4, 1, 5),
                cd_high = NYBBLE_SHUFFLE(c, d, 2, 6, 3, 7);
  out[0] = NYBBLE_SHUFFLE(ab_low, cd_low, 0, 1, 4, 5);
  out[1] = NYBBLE_SHUFFLE(ab_low, cd_low, 2, 3, 6, 7);
  out[2] = NYBBLE_SHUFFLE(ab_high, cd_high, 0, 1, 4, 5);
  out[3] = NYBBLE_SHUFFLE(ab_high, cd_high, 2, 3, 6, 7);
#undef NYBBLE_SHUFFLE
}

// Writes rows first_row to first_row + 3 of a panel's block.
template <Layout kLayout>
NYBBLE_INLINE void write_rows(const NeutralBlock* rows, int first_row, uint8_t* block) {
  constexpr LayoutTraits kTraits = traits_of(kLayout);
  constexpr BlockShape kShape = shape_block(kLayout);
  NYBBLE_UNROLL
  for (int r = 0; r < 4; ++r) {
    std::memcpy(block + 2 * (first_row + r), &rows[r].scale, 2);
    if (kTraits.has_offsets)
      std::memcpy(block + kShape.offsets + 2 * (first_row + r), &rows[r].offset, 2);
  }
  Bytes16 quads[kQuadsPerGroup];
  if constexpr (kTraits.nested) {
    for (int i = 0; 4 * i < small_quads(kTraits); ++i) {
      transpose(rows[0].smalls[i], rows[1].smalls[i], rows[2].smalls[i], rows[3].smalls[i],
                quads + 4 * i);
    }
    write_lines<kTraits.small_bits, (kShape.codes - kShape.smalls) / kLineBytes>(
        quads, block + kShape.smalls + 4 * first_row);
  }
  uint8_t* out = block + kShape.codes + 4 * first_row;
  for (int i = 0; i < 2 * kShape.n_groups; i += 2, out += kTraits.bits * kLineBytes) {
    if constexpr (kTraits.bits == 4) {  // packing first halves the transposing
      const auto packed = [&](int r) { return rows[r].codes[i] | rows[r].codes[i + 1] << 4; };
      transpose(packed(0), packed(1), packed(2), packed(3), quads);
      write_lines<8, 4>(quads, out);
    } else {
      NYBBLE_UNROLL
      for (int half = 0; half < 2; ++half) {
        transpose(rows[0].codes[i + half], rows[1].codes[i + half], rows[2].codes[i + half],
                  rows[3].codes[i + half], quads + 4 * half);
      }
      write_lines<kTraits.bits>(quads, out);
    }
  }
}

// The top bit is set if the block's scale or offset is NaN or infinite: adding 1 to an exponent of
// all ones carries into it. MXFP4's NaN is the byte 255, which has become the bf16 0x7f00.
template <Encoding kEncoding>
NYBBLE_INLINE uint16_t flag_non_finite(const NeutralBlock& block) {
  if constexpr (kEncoding == Encoding::kMXFP4) return block.scale + 0x0100;
  const auto flag = [](uint16_t half) { return uint16_t((half & 0x7c00) + 0x0400); };
  constexpr bool kHasOffsets = traits_of(kEncodings[int(kEncoding)].layout).has_offsets;
  return flag(block.scale) | (kHasOffsets ? flag(block.offset) : 0);
}

template <Encoding kEncoding>
bool repack_blocks(const SourceStrip& source, uint8_t* out) {
  constexpr EncodingInfo kInfo = kEncodings[int(kEncoding)];
  static_assert(kInfo.encoding == kEncoding);
  static constexpr uint8_t kZeroBlock[kInfo.block_bytes] = {};  // a zero scale makes zero weights
  constexpr int kBlockBytes = shape_block(kInfo.layout).n_bytes;
  // Stores to scattered parts of lines that are in no cache would otherwise wait one by one.
  constexpr int kBlocksAhead = 8192 / kBlockBytes;
  const int n_blocks = int(source.row_bytes / kInfo.block_bytes);
  uint16_t flags = 0;
  for (int panel = 0; panel < kStripRows; panel += kPanelRows) {
    for (int block = 0; block < n_blocks; ++block, out += kBlockBytes) {
      prefetch_part(source.data, kPanelRows * kInfo.block_bytes,
                    (panel / kPanelRows + 1) * n_blocks + block);
      for (int first_row = 0; first_row < kPanelRows; first_row += 4) {
        prefetch_part(out, kBlockBytes / 4, 4 * kBlocksAhead + first_row / 4);
        NeutralBlock rows[4];
        NYBBLE_UNROLL
        for (int r = 0; r < 4; ++r) {
          const int row = panel + first_row + r;
          const uint8_t* from =
              row < source.n_rows ? source.data + row * source.row_bytes + block * kInfo.block_bytes
                                  : kZeroBlock;
          if constexpr (traits_of(kInfo.layout).nested) {
            read_nested_block<kEncoding>(from, rows[r]);
          } else {
            read_flat_block<kEncoding>(from, rows[r]);
          }
          flags |= flag_non_finite<kEncoding>(rows[r]);
        }
        write_rows<kInfo.layout>(rows, first_row, out);
      }
    }
  }
  return flags < 0x8000;
}

// For the encodings of gguf_words.h. A block of the layout may span many of the file's.
template <Encoding kEncoding>
bool repack_words(const SourceStrip& source, const BlockShape& shape, uint8_t* out) {
  constexpr EncodingInfo kInfo = kEncodings[int(kEncoding)];
  static_assert(kInfo.encoding == kEncoding);
  const size_t step = shape.n_groups * kGroupSize / kInfo.block_weights * kInfo.block_bytes;
  const int n_blocks = int((source.row_bytes + step - 1) / step);
  bool is_finite = true;
  for (int panel = 0; panel < kStripRows; panel += kPanelRows) {
    for (int block = 0; block < n_blocks; ++block, out += shape.n_bytes) {
      prefetch_part(source.data, kPanelRows * step, (panel / kPanelRows + 1) * n_blocks + block);
      const size_t n_bytes = std::min(step, source.row_bytes - block * step);
      const int n_rows = std::clamp(source.n_rows - panel, 0, kPanelRows);
      if (n_rows < kPanelRows || n_bytes < step) std::memset(out, 0, shape.n_bytes);
      for (int row = 0; row < n_rows; ++row) {
        is_finite &= write_block_row<kEncoding>(
            {source.data + (panel + row) * source.row_bytes + block * step, n_bytes},
            {out + 2 * row, out + shape.smalls + 4 * row});
      }
    }
  }
  return is_finite;
}

// Writes one group of a float strip, [32 inputs][32].
template <class Element>
void transpose_group(const SourceStrip& source, int group, uint8_t* out) {
  const int n_inputs =
      std::min(kGroupSize, int(source.row_bytes / sizeof(Element)) - group * kGroupSize);
  constexpr size_t kGroupBytes = kGroupSize * kStripRows * sizeof(Element);
  prefetch_part(source.data, kGroupBytes, int(source.row_bytes * kStripRows / kGroupBytes) + group);
  if (n_inputs < kGroupSize || source.n_rows < kStripRows) std::memset(out, 0, kGroupBytes);
  for (int row = 0; n_inputs > 0 && row < source.n_rows; ++row) {
    const uint8_t* from =
        source.data + row * source.row_bytes + group * kGroupSize * sizeof(Element);
    for (int k = 0; k < n_inputs; ++k) {
      std::memcpy(out + (k * kStripRows + row) * sizeof(Element), from + k * sizeof(Element),
                  sizeof(Element));
    }
  }
}

template <class Element>
bool repack_floats(const KernelSet& kernels, Layout source_layout, const SourceStrip& source,
                   const Matrix& matrix, int strip) {
  constexpr size_t kGroupBytes = kGroupSize * kStripRows * sizeof(Element);
  alignas(64) uint8_t block[kMostQuantizedGroups * kGroupBytes];
  for (int group = 0; group < matrix.n_groups; ++group) {
    if (matrix.layout == source_layout) {
      transpose_group<Element>(source, group,
                               find_block(matrix, 2 * strip, 0) + group * kGroupBytes);
      continue;
    }
    const int n = matrix.block.n_groups;
    transpose_group<Element>(source, group, block + group % n * kGroupBytes);
    if (group % n == n - 1 &&
        !kernels.quantize_block(source_layout, block, source.energies + group / n * n * kGroupSize,
                                matrix, strip, group / n)) {
      return false;
    }
  }
  return true;
}

template <size_t kIndex = size_t(Encoding::kQ8_0)>
bool repack_blocks_of(Encoding encoding, const SourceStrip& source, const BlockShape& shape,
                      uint8_t* out) {
  if (size_t(encoding) == kIndex) {
    if constexpr (kEncodings[kIndex].layout <= kLastSkippingLayout) {
      return repack_blocks<Encoding(kIndex)>(source, out);
    } else {
      return repack_words<Encoding(kIndex)>(source, shape, out);
    }
  }
  if constexpr (kIndex + 1 < std::size(kEncodings))
    return repack_blocks_of<kIndex + 1>(encoding, source, shape, out);
  return false;
}

bool repack_strip(const KernelSet& kernels, const EncodingInfo& encoding, const SourceStrip& source,
                  const Matrix& matrix, int strip) {
  if (!traits_of(encoding.layout).is_float) {
    return repack_blocks_of(encoding.encoding, source, matrix.block,
                            find_block(matrix, 2 * strip, 0));
  }
  return encoding.block_bytes == 4
             ? repack_floats<uint32_t>(kernels, encoding.layout, source, matrix, strip)
             : repack_floats<uint16_t>(kernels, encoding.layout, source, matrix, strip);
}

bool can_quantize_to(const Matrix& matrix) {
  const LayoutTraits traits = traits_of(matrix.layout);
  if (matrix.layout > kLastSkippingLayout) return false;
  if (traits.grouped) {
    return traits.bits < 8 && matrix.block.scale_type == Layout::kF16 &&
           matrix.block.n_groups <= kMostQuantizedGroups && !matrix.order;
  }
  return !traits.is_float && !traits.nested && !traits.has_offsets && traits.table == Table::kNone;
}

}  // namespace

Repacker::Repacker(const KernelSet& kernels, const EncodingInfo& encoding, const Matrix& matrix,
                   std::span<const float> energies)
    : kernels_(kernels), encoding_(encoding), matrix_(matrix) {
  const bool quantizes = traits_of(encoding.layout).is_float && can_quantize_to(matrix);
  require(matrix.layout == encoding.layout || quantizes, "the layout cannot hold this encoding");
  require(quantizes || !traits_of(matrix.layout).grouped ||
              (matrix.block.scale_type == Layout::kF16 &&
               (encoding.block_weights == 1 ||
                encoding.block_weights == matrix.block.n_groups * kGroupSize)),
          "the layout's blocks are not the encoding's");
  require(matrix.codebook || codebook_size(traits_of(matrix.layout)) == 0,
          "the matrix has no codebook");
  require(matrix.placement == Placement::kStrips, "only strips can be filled from a file");
  require(matrix.n_in % encoding.block_weights == 0, "a row is not made of whole blocks");
  require(energies.empty() || energies.size() == size_t(matrix.n_in), "each input needs an energy");
  if (!quantizes) return;
  energies_.resize(matrix.n_groups * kGroupSize);
  for (int k = 0; k < matrix.n_in; ++k) energies_[k] = energies.empty() ? 1 : energies[k];
}

bool Repacker::fill(std::span<const uint8_t> rows, int first_row) const {
  const size_t n_bytes = row_bytes(encoding_, matrix_);
  const int n_rows = int(rows.size() / n_bytes);
  for (int row = 0; row < n_rows; row += kStripRows) {
    const SourceStrip source{rows.data() + row * n_bytes, n_bytes,
                             std::min(kStripRows, n_rows - row), energies_.data()};
    if (!repack_strip(kernels_, encoding_, source, matrix_, (first_row + row) / kStripRows)) {
      return false;
    }
  }
  return true;
}

bool repack(const KernelSet& kernels, ThreadPool& pool, const EncodingInfo& encoding,
            std::span<const uint8_t> rows, int first_row, const Matrix& matrix,
            std::span<const float> energies) {
  const Repacker repacker(kernels, encoding, matrix, energies);
  const size_t n_bytes = row_bytes(encoding, matrix), strip_bytes = kStripRows * n_bytes;
  require(first_row >= 0 && first_row < matrix.n_out && first_row % kStripRows == 0 &&
              rows.size() % n_bytes == 0 &&
              rows.size() / n_bytes <= size_t(matrix.n_out - first_row),
          "the rows do not fit the matrix");
  std::atomic<bool> all_fit = true;
  pool.run(divide_up(int(rows.size() / n_bytes), kStripRows), [&](int strip, int) {
    const std::span<const uint8_t> rest = rows.subspan(strip * strip_bytes);
    if (!repacker.fill(rest.first(std::min(strip_bytes, rest.size())),
                       first_row + strip * kStripRows)) {
      all_fit = false;
    }
  });
  return all_fit;
}

}  // namespace nybble
