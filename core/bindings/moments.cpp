// Sums of products over tokens, on the caller's thread.
#include <algorithm>

#include "bindings/common.h"

namespace nybble {
namespace {

constexpr size_t kBlockWords = sizeof(MomentBlock) / sizeof(uint32_t);
constexpr size_t kTileFloats = kMomentChannels * kMomentChannels;

template <class Value>
using Strided = nb::ndarray<Value, nb::ndim<2>, nb::device::cpu>;

size_t count_panels(size_t width) { return (width + kMomentChannels - 1) / kMomentChannels; }

void round_tokens(const Workers& workers, Strided<const float> x, Vector weights,
                  Array<uint32_t, 2> out) {
  const size_t n_tokens = x.shape(0), width = x.shape(1);
  require(n_tokens <= kMomentTokens && (width == 1 || x.stride(1) == 1) && x.stride(0) >= 0 &&
              weights.size() == n_tokens && out.shape(0) == count_panels(width) &&
              out.shape(1) == kBlockWords,
          "the tokens do not fit their blocks");
  const WithoutGil unlocked;
  float padded_weights[kMomentTokens] = {};
  std::copy_n(weights.data(), n_tokens, padded_weights);
  // Rows that lie a power of two apart would evict one another, so each panel is copied first.
  std::vector<float> panel(kMomentTokens * kMomentChannels);
  auto* block = reinterpret_cast<MomentBlock*>(out.data());
  for (size_t first = 0; first < width; first += kMomentChannels) {
    const size_t n = std::min<size_t>(kMomentChannels, width - first);
    for (size_t t = 0; t < n_tokens; ++t) {
      std::copy_n(x.data() + t * x.stride(0) + first, n, &panel[t * kMomentChannels]);
    }
    workers.kernels.round_moments(panel.data(), padded_weights, *block++);
  }
}

void add_products(const Workers& workers, Array<const uint32_t, 3> left, size_t first_row,
                  Array<const uint32_t, 3> right, size_t first_column, Strided<float> out) {
  const size_t n_rows = count_panels(out.shape(0)), n_columns = count_panels(out.shape(1));
  require(left.shape(0) == right.shape(0) && left.shape(2) == kBlockWords &&
              right.shape(2) == kBlockWords && first_row % kMomentChannels == 0 &&
              first_column % kMomentChannels == 0 &&
              first_row / kMomentChannels + n_rows <= left.shape(1) &&
              first_column / kMomentChannels + n_columns <= right.shape(1),
          "the blocks do not fit their sums");
  const WithoutGil unlocked;
  const auto blocks = [](const auto& array, size_t run, size_t channel) {
    return reinterpret_cast<const MomentBlock*>(array.data()) + run * array.shape(1) +
           channel / kMomentChannels;
  };
  std::vector<float> tiles(n_rows * n_columns * kTileFloats);
  for (size_t run = 0; run < left.shape(0); ++run) {
    for (size_t i = 0; i < n_rows * n_columns; ++i) {
      workers.kernels.add_moments(blocks(left, run, first_row)[i / n_columns],
                                  blocks(right, run, first_column)[i % n_columns],
                                  &tiles[i * kTileFloats]);
    }
  }
  const auto sums = out.view();
  for (size_t row = 0; row < out.shape(0); ++row) {
    const float* from = &tiles[row / kMomentChannels * n_columns * kTileFloats +
                               row % kMomentChannels * kMomentChannels];
    for (size_t column = 0; column < out.shape(1); ++column) {
      sums(row, column) += from[column / kMomentChannels * kTileFloats + column % kMomentChannels];
    }
  }
}

}  // namespace

void bind_moments(nb::module_& m) {
  m.attr("MOMENT_TOKENS") = kMomentTokens;
  m.attr("MOMENT_CHANNELS") = kMomentChannels;
  m.attr("MOMENT_BLOCK_WORDS") = kBlockWords;
  m.def("round_tokens", round_tokens, "workers"_a, "x"_a, "weights"_a, "out"_a.noconvert());
  m.def("add_products", add_products, "workers"_a, "left"_a, "first_row"_a, "right"_a,
        "first_column"_a, "out"_a.noconvert());
}

}  // namespace nybble
