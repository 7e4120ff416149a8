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
      if (span_.n_candidates && grid_.most_small && first % grid_.block_size == 0)
        start_block(first);
      if (feeds_back()) carry(coupling().from(first, 0), s_.errors, first, s_.carried + first, n);
      Trial trial = {n,
                     aim(first, n),
                     span_.importance + first,
                     coupling_within(first),
                     feeds_back(),
                     s_.lines,
                     span_.n_candidates ? 0 : 1,
                     s_.levels,
                     s_.trial_errors};
      span_.n_candidates ? search(first, trial) : follow_lines(first, trial);
      finish(first, trial);
    }
  }

 private:
  bool feeds_back() const { return span_.carried != nullptr; }
  Coupling coupling() const {
    return span_.coupling ? Coupling{span_.coupling, span_.coupling_stride} : Coupling{kZeros, 0};
  }
  Coupling coupling_within(int first) const {
    return coupling().from(first, feeds_back() ? first : 0);
  }
  int n_real_rows() const { return min(kRows, span_.n_out - first_row_); }
  size_t place(int column, int w) const {
    return size_t(column) * span_.n_rows + first_row_ + w * kLanes;
  }

  float* chosen(int first, Chosen which, int w) const {
    return span_.chosen + place(first / grid_.group_size * kChosenCount + which, w);
  }
  Floats earlier_error(int j, int w) const {
    return span_.revises ? load<Floats>(span_.errors + place(j, w)) : Floats{};
  }

  // out[j] = the values of column first + j in each row of a matrix, and zeros past its last row.
  template <class ValueAt>
  void transpose(int first, int n, Column* out, ValueAt value_at) const {
    for (int start = 0; start < n; start += kChunk) {
      const int end = min(start + kChunk, n);
      for (int r = 0; r < kRows; ++r) {
        for (int j = start; j < end; ++j) {
          const float value =
              r < n_real_rows() ? value_at(size_t(first_row_ + r), span_.inputs[first + j]) : 0;
          store(reinterpret_cast<float*>(out[j]) + r, value);
        }
      }
    }
  }

  void read_weights() {
    transpose(0, span_.n_columns, s_.weights,
              [weights = span_.weights, n_in = span_.n_in](size_t row, int input) {
                return weights[row * n_in + input];
              });
    for (int j = 0; j < span_.n_columns; ++j) {
      for (int w = 0; w < kWays; ++w) {
        s_.weights[j][w] -= earlier_error(j, w);
        s_.carried[j][w] = span_.carried ? load<Floats>(span_.carried + place(j, w)) : Floats{};
      }
    }
  }

  void start_block(int first) {
    const Column* targets = span_.revises ? nullptr : aim(first, grid_.block_size);
    for (int w = 0; w < kWays; ++w) {
      block_[w] = targets ? fit_block(grid_, targets, w) : read_floats(first, w);
    }
  }

  Line read_floats(int first, int w) const {
    return {load<Floats>(chosen(first, kChosenScale, w)),
            load<Floats>(chosen(first, kChosenOffset, w))};
  }

  // The best float values for these columns, given the errors so far.
  const Column* aim(int first, int n) {
    if (!feeds_back()) return s_.weights + first;
    find_targets(coupling_within(first), s_.weights + first, s_.carried + first, n, s_.targets);
    return s_.targets;
  }

  // Makes the group's earlier result the one to beat.
  void recall(int first, Proposal (&best)[kWays], Column& least) {
    transpose(first, grid_.group_size, s_.levels, [&](size_t row, int input) {
      const uint8_t code = span_.codes[row * span_.n_in + input];
      return grid_.has_table ? grid_.table[code & 15] : float(code);
    });
    for (int w = 0; w < kWays; ++w) {
      best[w] =
          compose(grid_, read_floats(first, w), load<Floats>(chosen(first, kChosenSmallScale, w)),
                  load<Floats>(chosen(first, kChosenSmallOffset, w)));
      for (int j = first; j < first + grid_.group_size; ++j) {
        least[w] = fma(s_.carried[j][w] * span_.importance[j], s_.carried[j][w], least[w]);
      }
    }
  }

  // Leaves the best candidate's levels and lines in the scratch.
  void search(int first, Trial trial) {
    trial.levels = s_.trial_levels;
    Guess guesses[kWays];
    Proposal best[kWays] = {}, proposals[kWays];
    Column least = {}, losses;
    if (span_.revises) recall(first, best, least);
    for (int w = 0; w < kWays; ++w) guesses[w] = guess_group(grid_, trial.targets, w);
    for (int index = span_.revises ? -1 : 0; index < span_.n_candidates; ++index) {
      const auto candidate = load<RoundingCandidate>(span_.candidates + 3 * max(index, 0));
      for (int w = 0; w < kWays; ++w) {
        proposals[w] = index < 0 ? best[w] : propose(grid_, candidate, guesses[w], block_[w]);
        s_.lines[0].set(w, proposals[w].line);
      }
      try_lines(grid_, trial, losses);
      for (int w = 0; w < kWays; ++w) {
        const Ints wins = index || span_.revises ? losses[w] < least[w] : ~Ints{};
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
      store(chosen(first, kChosenScale, w), floats.scale);
      store(chosen(first, kChosenOffset, w), floats.offset);
      store(chosen(first, kChosenSmallScale, w), best[w].small_scale);
      store(chosen(first, kChosenSmallOffset, w), best[w].small_offset);
    }
  }

  void follow_lines(int first, const Trial& trial) {
    const size_t n_groups = span_.n_in / grid_.group_size;
    Column* const parts[] = {s_.trial_levels, s_.trial_errors};
    for (size_t i = 0; i < 2; ++i) {
      transpose(first, trial.n_columns, parts[i], [&](size_t row, int input) {
        return span_.lines[(i * span_.n_out + row) * n_groups + input / grid_.group_size];
      });
    }
    for (int j = 0; j < trial.n_columns; ++j) {
      for (int w = 0; w < kWays; ++w) s_.lines[j].set(w, {parts[0][j][w], parts[1][j][w]});
    }
    Column losses;
    try_lines(grid_, trial, losses);
  }

  NYBBLE_INLINE_METHOD Ints code_of(Floats level) const {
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
          store(span_.errors + place(j, w), s_.errors[j][w] + earlier_error(j, w));
          store(codes[k] + w * kLanes, code_of(level));
        }
      }
      // Locals spare a reload after each byte, which could alias anything else.
      const int32_t* const inputs = span_.inputs + first + start;
      const size_t n_in = span_.n_in;
      for (int r = 0, n_rows = n_real_rows(); r < n_rows; ++r) {
        uint8_t* const row = span_.codes + (first_row_ + r) * n_in;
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
