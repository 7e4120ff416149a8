#include "harness.h"
#include "kernels/rounding/arguments.h"

namespace nybble::testing::rounding_test {

constexpr int kInputs = 64, kOut = 3;

// Three rows in the order of their inputs, on scales of 1.
struct Problem {
  Values weights, importance = Values(kInputs, 1), lines, errors = Values(kInputs * kRoundedRows);
  Values chosen = Values(kInputs * kChosenCount * kRoundedRows);
  std::vector<int32_t> inputs;
  std::vector<uint8_t> codes = std::vector<uint8_t>(kOut * kInputs);
  RoundingSpan span = {};

  Problem(const RoundingGrid& grid, float deviation, float offset) {
    Random random(1);
    weights = normal_values(random, kOut * kInputs, deviation);
    lines.assign(kOut * kInputs / grid.group_size, 1);
    lines.resize(2 * lines.size(), offset);
    for (int i = 0; i < kInputs; ++i) inputs.push_back(i);
    span.n_out = kOut, span.n_in = span.n_columns = kInputs, span.n_rows = kRoundedRows;
    span.weights = weights.data(), span.inputs = inputs.data(), span.lines = lines.data();
    span.importance = importance.data(), span.codes = codes.data();
    span.errors = errors.data(), span.chosen = chosen.data();
  }

  void round(const KernelSet& kernels, const RoundingGrid& grid) {
    std::vector<uint8_t> scratch(kRoundingScratchBytes);
    kernels.round_span(grid, span, scratch.data());
  }
  float error(int row, int input) const { return errors[input * kRoundedRows + row]; }
};

RoundingGrid make_grid(GridStyle style, bool has_table) {
  RoundingGrid grid = {};
  grid.style = style, grid.has_table = has_table;
  grid.group_size = grid.block_size = 32, grid.n_levels = 16, grid.range_share = -1 / 8.0f;
  for (int i = 0; i < 16; ++i) grid.table[i] = float(i - 8);
  for (int i = 0; i < 64; ++i) grid.heights[i] = uint8_t(i % 16);
  grid.cubic[2] = 1, grid.cubic[3] = -0.5f;
  return grid;
}

// With every coupling 1, a column's target is its weight plus all the errors so far. The running
// sum of errors must then stay within half a step, however many columns there are.
TEST(error_feedback_keeps_the_running_error_within_half_a_step) {
  const Values ones(kInputs * kInputs, 1), zeros(kInputs * kRoundedRows);
  for (const bool has_table : {false, true}) {
    const RoundingGrid grid = make_grid(GridStyle::kCentred, has_table);
    Problem problem(grid, 0.5f, has_table ? 0 : -8);
    problem.span.coupling = ones.data(), problem.span.coupling_stride = kInputs;
    problem.span.carried = zeros.data();
    problem.round(kernels, grid);
    for (int row = 0; row < kOut; ++row) {
      double total = 0;
      for (int i = 0; i < kInputs; ++i) {
        const int place = row * kInputs + i;
        CHECK(problem.error(row, i) == problem.weights[place] - float(problem.codes[place] - 8));
        CHECK(std::abs(total += problem.error(row, i)) < 0.5001);
      }
    }
  }
}

TEST(a_group_takes_the_candidate_that_holds_it_exactly) {
  const RoundingGrid grid = make_grid(GridStyle::kCentred, false);
  const float candidates[] = {1.3f, 0, 0, 1, 0, 0, 0.8f, 0, 0};
  Problem problem(grid, 1, 0);
  for (int i = 0; i < kOut * kInputs; ++i) problem.weights[i] = 0.25f * float(i * 7 % 16 - 8);
  problem.span.n_candidates = 3, problem.span.candidates = candidates;
  problem.round(kernels, grid);
  for (int i = 0; i < kOut * kInputs; ++i) CHECK(problem.codes[i] == i * 7 % 16);
  CHECK(problem.chosen[kChosenScale * kRoundedRows] == 0.25f);
}

// The entries are all the ranks (a, b, c, d) below 4 whose sum is a multiple of 3.
TEST(the_codebook_search_finds_the_best_entries_and_signs) {
  RoundingGrid grid = make_grid(GridStyle::kCodebook, true);
  for (int i = 0; i < 16; ++i) grid.table[i] = float(2 * i - 15);
  RoundingCodebook& book = grid.codebook = {1, 4, false, {}, {}, {}};
  for (int i = 0; i < 64; ++i) book.eighths[0][i] = uint8_t(8 * (i % 4 * 2 + 1));
  const auto is_entry = [](int e) { return (e / 64 + e / 16 % 4 + e / 4 % 4 + e % 4) % 3 == 0; };
  uint16_t count = 0;
  for (int e = 0; e < 256; book.starts[e / 16 + 1] = count, ++e) {
    if (is_entry(e)) book.tails[count++] = uint8_t(e % 16);
  }
  for (const bool has_even_signs : {false, true}) {
    book.has_even_signs = has_even_signs;
    Problem problem(grid, 3, 0);
    for (int i = 0; i < kInputs; ++i) problem.importance[i] = float(1 + i * i % 7);
    problem.round(kernels, grid);
    for (int first = 0; first < kInputs; first += kCodebookRun) {
      double least[2][2] = {{1e9, 1e9}, {1e9, 1e9}}, found = 0;  // [entry][parity of its signs]
      for (int half = 0; half < 2; ++half) {
        for (int trial = 0; trial < 16 * 256; ++trial) {
          if (!is_entry(trial / 16)) continue;
          double cost = 0;
          for (int k = 0, i = first + 4 * half; k < 4; ++k, ++i) {
            const int level = (2 * (trial >> (4 + 2 * k) & 3) + 1) * (trial >> k & 1 ? -1 : 1);
            cost += problem.importance[i] * std::pow(problem.weights[i] - level, 2);
          }
          double& best = least[half][has_even_signs && __builtin_parity(trial % 16)];
          best = std::min(best, cost);
        }
      }
      for (int i = first; i < first + kCodebookRun; ++i) {
        found += problem.importance[i] * std::pow(problem.error(0, i), 2);
      }
      const double expected = std::min(least[0][0] + least[1][0], least[0][1] + least[1][1]);
      CHECK(std::abs(found - expected) < 1e-4 * expected);
    }
  }
}

}  // namespace nybble::testing::rounding_test
