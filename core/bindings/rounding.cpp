// The quantizer's rounding.
#include <algorithm>

#include "bindings/common.h"
#include "kernels/rounding/arguments.h"

namespace nybble {
namespace {

using Floats2 = Array<const float, 2>;
using Bytes2 = Array<const uint8_t, 2>;

template <class Value>
auto data_or_null(const std::optional<Value>& array) {
  return array ? array->data() : nullptr;
}

void set_table(RoundingGrid& grid, Vector table, Vector cubic) {
  const size_t n = table.size();
  require(n == size_t(grid.n_levels) && n <= std::size(grid.table) &&
              cubic.size() == std::size(grid.cubic) && table(n - 1) - table(0) < 256,
          "a grid's table does not fit it");
  grid.has_table = true;
  std::copy_n(table.data(), n, grid.table);
  std::copy_n(cubic.data(), cubic.size(), grid.cubic);
  for (size_t i = 0; i < sizeof(ByteTable); ++i) {
    grid.heights[i] = uint8_t(table(std::min(i % 16, n - 1)) - table(0));
  }
}

void set_codebook(RoundingGrid& grid, Bytes2 eighths, Bytes2 entries, bool has_even_signs) {
  RoundingCodebook& book = grid.codebook;
  const size_t n = eighths.shape(0), quarter_size = eighths.shape(1);
  require(grid.has_table && n > 0 && n <= book.kMostValues && entries.shape(1) == 4 &&
              entries.shape(0) <= book.kMostEntries &&
              (quarter_size == 1 || (quarter_size == 2 && !has_even_signs)) &&
              std::all_of(entries.data(), entries.data() + entries.size(),
                          [&](size_t value) { return value < n; }),
          "a codebook does not fit its grid");
  book = {int(quarter_size), int(n), has_even_signs, {}, {}, {}};
  for (size_t k = 0; k < quarter_size; ++k) {
    for (size_t i = 0; i < sizeof(ByteTable); ++i) {
      book.eighths[k][i] = eighths(std::min(i % 16, n - 1), k);
    }
  }
  uint16_t count = 0;
  for (size_t head = 0; head < n * n; book.starts[++head] = count) {
    for (size_t i = 0; i < entries.shape(0); ++i) {
      if (entries(i, 0) * n + entries(i, 1) != head) continue;
      book.tails[count++] = uint8_t(entries(i, 2) * n + entries(i, 3));
    }
  }
}

void round_span(const RoundingGrid& grid, Floats2 weights, Array<const int32_t, 1> inputs,
                Vector importance, std::optional<Floats2> coupling, std::optional<Floats2> carried,
                std::optional<Floats2> candidates, std::optional<Array<const float, 3>> lines,
                bool revises, Array<uint8_t, 2> codes, Array<float, 2> errors,
                Array<float, 3> chosen, Array<uint8_t, 1> scratch) {
  const size_t n_out = weights.shape(0), n_in = weights.shape(1);
  const size_t n = inputs.size(), n_rows = errors.shape(1), size = grid.group_size;
  const bool feeds_back = carried.has_value(), is_codebook = grid.style == GridStyle::kCodebook;
  const bool can_search = candidates && candidates->shape(0) && candidates->shape(1) == 3 &&
                          n % grid.block_size == 0 &&
                          chosen.size() == n / size * kChosenCount * n_rows;
  const bool can_follow = !candidates && lines && lines->size() == 2 * n_out * (n_in / size) &&
                          (feeds_back || !coupling) && !revises;
  require(n <= kMostRoundedColumns && n_in % size == 0 && n_rows % kRoundedRows == 0 &&
              n_rows >= n_out && importance.size() == n && errors.shape(0) == n &&
              codes.size() == weights.size() && (!carried || carried->size() == errors.size()) &&
              (!coupling ||
               (coupling->shape(0) >= n && coupling->shape(1) >= (feeds_back ? n : size))) &&
              (can_search || can_follow) && scratch.size() >= kRoundingScratchBytes &&
              (!is_codebook || (grid.codebook.n_values && (n | size) % kCodebookRun == 0)) &&
              std::all_of(inputs.data(), inputs.data() + n, [&](size_t i) { return i < n_in; }),
          "the arrays to round do not fit each other");
  const RoundingSpan span = {
      .n_out = int(n_out),
      .n_in = int(n_in),
      .n_columns = int(n),
      .n_rows = int(n_rows),
      .weights = weights.data(),
      .inputs = inputs.data(),
      .importance = importance.data(),
      .coupling = data_or_null(coupling),
      .coupling_stride = coupling ? int(coupling->shape(1)) : 0,
      .carried = data_or_null(carried),
      .n_candidates = candidates ? int(candidates->shape(0)) : 0,
      .candidates = data_or_null(candidates),
      .lines = data_or_null(lines),
      .revises = revises,
      .codes = codes.data(),
      .errors = errors.data(),
      .chosen = chosen.data(),
  };
  const WithoutGil unlocked;
  available_kernels().front()->round_span(grid, span, scratch.data());
}

}  // namespace

void bind_rounding(nb::module_& m) {
  m.attr("MAX_ROUNDED_COLUMNS") = kMostRoundedColumns;
  m.attr("ROUNDED_ROWS") = kRoundedRows;
  m.attr("CODEBOOK_RUN") = kCodebookRun;
  m.attr("ROUNDING_SCRATCH_BYTES") = kRoundingScratchBytes;
  nb::enum_<GridStyle>(m, "GridStyle")
      .value("centred", GridStyle::kCentred)
      .value("offset", GridStyle::kOffset)
      .value("zero", GridStyle::kZero)
      .value("codebook", GridStyle::kCodebook);
  nb::class_<RoundingGrid>(m, "RoundingGrid")
      .def(
          "__init__",
          [](RoundingGrid* self, GridStyle style, int group_size, int block_size, int n_levels,
             std::pair<int, int> small_range, float range_share, float mean_share, float headroom) {
            require(
                group_size > 0 && block_size > 0 && block_size % group_size == 0 && n_levels > 1,
                "a grid's sizes are out of range");
            new (self) RoundingGrid{style,
                                    group_size,
                                    block_size,
                                    n_levels,
                                    false,
                                    {},
                                    {},
                                    {},
                                    small_range.first,
                                    small_range.second,
                                    range_share,
                                    mean_share,
                                    headroom,
                                    {}};
          },
          "style"_a, "group_size"_a, "block_size"_a, "n_levels"_a, "small_range"_a, "range_share"_a,
          "mean_share"_a, "headroom"_a)
      .def("set_table", set_table, "table"_a, "cubic"_a)
      .def("set_codebook", set_codebook, "eighths"_a, "entries"_a, "has_even_signs"_a)
      .def("round_span", round_span, "weights"_a, "inputs"_a, "importance"_a, "coupling"_a.none(),
           "carried"_a.none(), "candidates"_a.none(), "lines"_a.none(), "revises"_a,
           "codes"_a.noconvert(), "errors"_a.noconvert(), "chosen"_a.noconvert(),
           "scratch"_a.noconvert());
}

}  // namespace nybble
