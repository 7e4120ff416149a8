// The inner loop of `nybble quantize`. Compiled once per instruction set: see simd/vector.h.
#include "kernels/rounding/span.h"

#include "kernels/rounding/trial.h"

namespace nybble::NYBBLE_ISA {
namespace rounding {
namespace {

constexpr int kChunk = 32;  // columns that are transposed at a time, or rounded on given lines
constexpr float kZeros[kMostRoundedColumns] = {};

using Columns = Column[kMostRoundedColumns];

struct Scratch {
  Columns weights, carried, errors, targets, levels, trial_levels, trial_errors;
  Lines lines[kChunk];
};
static_assert(sizeof(Scratch) + alignof(Scratch) <= kRoundingScratchBytes);

// Rounds kRows rows of a span, a group at a time.
class Rounder {
 public:
  Rounder(const RoundingGrid& grid, const RoundingSpan& span, int first_row, Scratch& scratch)
      : grid_(grid), span_(span), first_row_(first_row), s_(scratch) {}

  void run() {
    read_weights();
    const int step = span_.n_candidates ? grid_.group_size : kChunk;
    for (int first = 0; first < span_.n_columns; first += step) {
      const int n = min(step, span_.n_columns - first);
      if (span_.n_candidates && grid_.most_small && first % grid_.block_size == 0) {
        const Column* targets = aim(first, grid_.block_size);
        for (int w = 0; w < kWays; ++w) block_[w] = fit_block(grid_, targets, w);
      }
      if (span_.feeds_back)
        carry(coupling().from(first, 0), s_.errors, first, s_.carried + first, n);
      Trial trial = {n,
                     aim(first, n),
                     span_.importance + first,
                     coupling_within(first),
                     span_.feeds_back,
                     s_.lines,
                     span_.n_candidates ? 0 : 1,
                     s_.levels,
                     s_.trial_errors};
      span_.n_candidates ? search(first, trial) : follow_lines(first, trial);
      finish(first, trial);
    }
  }

 private:
  Coupling coupling() const {
    return span_.coupling ? Coupling{span_.coupling, span_.coupling_stride} : Coupling{kZeros, 0};
  }
  Coupling coupling_within(int first) const {
    return coupling().from(first, span_.feeds_back ? first : 0);
  }
  int n_real_rows() const { return min(kRows, span_.n_out - first_row_); }
  size_t place(int column, int w) const {
    return size_t(column) * span_.n_rows + first_row_ + w * kLanes;
  }

  void read_weights() {
    for (int j = 0; j < span_.n_columns; ++j) {
      for (int w = 0; w < kWays; ++w) {
        s_.weights[j][w] = Floats{};
        s_.carried[j][w] = span_.carried ? load<Floats>(span_.carried + place(j, w)) : Floats{};
      }
    }
    for (int first = 0; first < span_.n_columns; first += kChunk) {
      const int end = min(first + kChunk, span_.n_columns);
      for (int r = 0; r < n_real_rows(); ++r) {
        const float* row = span_.weights + size_t(first_row_ + r) * span_.n_in;
        for (int j = first; j < end; ++j) {
          store(reinterpret_cast<float*>(s_.weights[j]) + r, row[span_.inputs[j]]);
        }
      }
    }
  }

  // The best float values for these columns, given the errors so far.
  const Column* aim(int first, int n) {
    if (!span_.feeds_back) return s_.weights + first;
    find_targets(coupling_within(first), s_.weights + first, s_.carried + first, n, s_.targets);
    return s_.targets;
  }

  // Leaves the best candidate's levels and lines in the scratch.
  void search(int first, Trial trial) {
    trial.levels = s_.trial_levels;
    Guess guesses[kWays];
    Proposal best[kWays] = {}, proposals[kWays];
    Column least = {}, losses;
    for (int w = 0; w < kWays; ++w) guesses[w] = guess_group(grid_, trial.targets, w);
    for (int index = 0; index < span_.n_candidates; ++index) {
      const auto candidate = load<RoundingCandidate>(span_.candidates + 3 * index);
      for (int w = 0; w < kWays; ++w) {
        proposals[w] = propose(grid_, candidate, guesses[w], block_[w]);
        s_.lines[0].set(w, proposals[w].line);
      }
      try_lines(grid_, trial, losses);
      for (int w = 0; w < kWays; ++w) {
        const Ints wins = index ? losses[w] < least[w] : ~Ints{};
        const auto keep = [&](Floats& kept, Floats offered) { kept = wins ? offered : kept; };
        keep(least[w], losses[w]);
        keep(best[w].line.scale, proposals[w].line.scale);
        keep(best[w].line.offset, proposals[w].line.offset);
        keep(best[w].small_scale, proposals[w].small_scale);
        keep(best[w].small_offset, proposals[w].small_offset);
        for (int j = 0; j < trial.n_columns; ++j) keep(s_.levels[j][w], s_.trial_levels[j][w]);
      }
    }
    for (int w = 0; w < kWays; ++w) {
      s_.lines[0].set(w, best[w].line);
      const Line& floats = grid_.most_small ? block_[w] : best[w].line;
      const auto write = [&](Chosen which, Floats values) {
        store(span_.chosen + place(first / grid_.group_size * kChosenCount + which, w), values);
      };
      write(kChosenScale, floats.scale);
      write(kChosenOffset, floats.offset);
      write(kChosenSmallScale, best[w].small_scale);
      write(kChosenSmallOffset, best[w].small_offset);
    }
  }

  void follow_lines(int first, const Trial& trial) {
    const size_t n_groups = span_.n_in / grid_.group_size;
    for (int j = 0; j < trial.n_columns; ++j) {
      const float* scales = span_.lines + span_.inputs[first + j] / grid_.group_size;
      float values[2][kRows] = {};
      for (int r = 0; r < n_real_rows(); ++r) {
        values[0][r] = scales[(first_row_ + r) * n_groups];
        values[1][r] = scales[(span_.n_out + first_row_ + r) * n_groups];
      }
      for (int w = 0; w < kWays; ++w) {
        s_.lines[j].set(
            w, {load<Floats>(values[0] + w * kLanes), load<Floats>(values[1] + w * kLanes)});
      }
    }
    Column losses;
    try_lines(grid_, trial, losses);
  }

  Ints code_of(Floats level) const {
    if (!grid_.has_table) return round_to_ints(level);
    Ints code = {};
    for (int i = 0; i < grid_.n_levels - 1; ++i) code -= level > grid_.table[i];
    return code;
  }

  void finish(int first, const Trial& trial) {
    for (int start = 0; start < trial.n_columns; start += kChunk) {
      const int n = min(kChunk, trial.n_columns - start);
      int32_t codes[kChunk][kRows];
      for (int k = 0; k < n; ++k) {
        const int j = first + start + k;
        const Lines& lines = trial.lines_of(start + k);
        for (int w = 0; w < kWays; ++w) {
          const Floats level = s_.levels[start + k][w];
          s_.errors[j][w] = s_.weights[j][w] - fma(level, lines.scales[w], lines.offsets[w]);
          store(span_.errors + place(j, w), s_.errors[j][w]);
          store(codes[k] + w * kLanes, code_of(level));
        }
      }
      const int32_t* inputs = span_.inputs + first + start;
      for (int r = 0; r < n_real_rows(); ++r) {
        uint8_t* row = span_.codes + size_t(first_row_ + r) * span_.n_in;
        for (int k = 0; k < n; ++k) row[inputs[k]] = uint8_t(codes[k][r]);
      }
    }
  }

  const RoundingGrid& grid_;
  const RoundingSpan& span_;
  const int first_row_;
  Scratch& s_;
  Line block_[kWays] = {};
};

}  // namespace
}  // namespace rounding

void round_span(const RoundingGrid& grid, const RoundingSpan& span, uint8_t* scratch) {
  using rounding::Scratch;
  scratch += -reinterpret_cast<uintptr_t>(scratch) % alignof(Scratch);
  for (int row = 0; row < span.n_rows; row += rounding::kRows) {
    rounding::Rounder(grid, span, row, *reinterpret_cast<Scratch*>(scratch)).run();
  }
}

}  // namespace nybble::NYBBLE_ISA
