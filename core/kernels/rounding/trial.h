// Rounding one group onto given scales and offsets, and its loss.
#pragma once

#include "kernels/rounding/candidates.h"
#include "kernels/rounding/codebook_search.h"

namespace nybble::NYBBLE_ISA::rounding {

struct Lines {
  Column scales, offsets, inverses;

  NYBBLE_INLINE_METHOD void set(int w, const Line& line) {
    scales[w] = line.scale, offsets[w] = line.offset, inverses[w] = invert(line.scale);
  }
};

struct Trial {
  int n_columns;
  const Column* targets;
  const float* importance;
  Coupling coupling;
  bool feeds_back;
  const Lines* lines;
  int line_stride;  // 0 if all the columns have the same lines
  Column* levels;
  Column* errors;

  const Lines& lines_of(int j) const { return lines[j * line_stride]; }
};

struct EvenLevels {
  Floats top;

  explicit EvenLevels(const RoundingGrid& grid) : top(splat(float(grid.n_levels - 1))) {}
  NYBBLE_INLINE_METHOD Floats nearest(Floats x) const { return round(min(max(x, Floats{}), top)); }
};

struct TabledLevels {
  const RoundingGrid& grid;
  const Words heights = load<Words>(grid.heights);  // A lane's upper bytes look up 0.
  const float first_middle = float(grid.heights[1]) / 2;
  const float last_middle = float(grid.heights[14] + grid.heights[15]) / 2;

  explicit TabledLevels(const RoundingGrid& grid) : grid(grid) {}

  NYBBLE_INLINE_METHOD Floats nearest(Floats x) const {
    const Floats height = x - grid.table[0], inside = clamp(height, first_middle, last_middle);
    const Floats place =
        fma(fma(splat(grid.cubic[0]), inside, splat(grid.cubic[1])), inside * inside,
            fma(splat(grid.cubic[2]), inside, splat(grid.cubic[3])));
    const Words index = (Words)(place + kRounder) & 15;
    const Floats below = to_floats((Ints)look_up(heights, index));
    const Floats above = to_floats((Ints)look_up(heights, index + 1));
    return (height - below > above - height ? above : below) + grid.table[0];
  }
};

template <class Levels>
static void try_levels(const RoundingGrid& grid, const Trial trial, Column& losses) {
  const Levels levels(grid);
  const Floats feedback = splat(trial.feeds_back);
  Column sums = {};
  walk(trial.coupling, trial.n_columns, trial.errors,
       [&](int j, int w, Floats carried) NYBBLE_INLINE_METHOD {
         const Lines& lines = trial.lines_of(j);
         const Floats height = trial.targets[j][w] - lines.offsets[w];
         const Floats level = levels.nearest(fma(carried, feedback, height) * lines.inverses[w]);
         const Floats error = fma(-level, lines.scales[w], height), miss = error + carried;
         trial.levels[j][w] = level;
         sums[w] = fma(miss * trial.importance[j], miss, sums[w]);
         return error;
       });
  for (int w = 0; w < kWays; ++w) losses[w] = sums[w];
}

// Errors are fed back from run to run. The search leaves out the correlations within a run, which
// are slight among so few inputs, but the loss counts them.
static void try_codebook(const RoundingGrid& grid, const Trial trial, Column& losses) {
  for (Floats& loss : losses) loss = Floats{};
  for (int first = 0; first < trial.n_columns; first += kCodebookRun) {
    const Coupling own = trial.coupling.from(first, first);
    const Lines& lines = trial.lines_of(first);
    const Column* targets = trial.targets + first;
    Column carried[kCodebookRun] = {}, x[kCodebookRun];
    carry(trial.coupling.from(first, 0), trial.errors, first, carried, kCodebookRun);
    if (trial.feeds_back) find_targets(own, targets, carried, kCodebookRun, x);
    float importance[kCodebookRun];
    for (int j = 0; j < kCodebookRun; ++j) {
      importance[j] = trial.importance[first + j];
      for (int k = j + 1; k < kCodebookRun; ++k) {
        importance[j] += trial.importance[first + k] * own.row(k)[j] * own.row(k)[j];
      }
      for (int w = 0; w < kWays; ++w) {
        x[j][w] = (trial.feeds_back ? x[j][w] : targets[j][w]) * lines.inverses[w];
      }
    }
    round_run(grid.codebook, importance, x, trial.levels + first);
    walk(own, kCodebookRun, trial.errors + first, [&](int j, int w, Floats carried_within) {
      const Floats error = fma(-trial.levels[first + j][w], lines.scales[w], targets[j][w]);
      const Floats miss = error + carried[j][w] + carried_within;
      losses[w] = fma(miss * trial.importance[first + j], miss, losses[w]);
      return error;
    });
  }
}

static void try_lines(const RoundingGrid& grid, const Trial& trial, Column& losses) {
  if (grid.style == GridStyle::kCodebook) return try_codebook(grid, trial, losses);
  if (grid.has_table) return try_levels<TabledLevels>(grid, trial, losses);
  try_levels<EvenLevels>(grid, trial, losses);
}

}  // namespace nybble::NYBBLE_ISA::rounding
