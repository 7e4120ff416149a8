// The scales and offsets that a block and its groups try.
#pragma once

#include "kernels/rounding/feedback.h"
#include "kernels/scales.h"

namespace nybble::NYBBLE_ISA::rounding {

struct Guess {
  Floats scale;
  Floats middle;  // of the group's range
};

// A weight is scale * level + offset.
struct Line {
  Floats scale;
  Floats offset;
};

struct Proposal {
  Line line;
  Floats small_scale;
  Floats small_offset;  // or a zero point
};

NYBBLE_INLINE Floats clamp(Floats x, float least, float most) {
  return min(max(x, splat(least)), splat(most));
}

NYBBLE_INLINE Floats finite_f16(Floats x) { return nearest_f16(clamp(x, -65504, 65504)); }

static Guess guess_group(const RoundingGrid& grid, const Column* targets, int w) {
  Floats low = targets[0][w], high = low, total = {};
  for (int j = 0; j < grid.group_size; ++j) {
    low = min(low, targets[j][w]), high = max(high, targets[j][w]), total += abs(targets[j][w]);
  }
  // These grids must reach zero.
  if (grid.style == GridStyle::kZero || grid.most_small) low = min(low, Floats{});
  if (grid.style == GridStyle::kZero) high = max(high, Floats{});
  const Floats range = grid.style == GridStyle::kCentred    ? (-low > high ? low : high)
                       : grid.style == GridStyle::kCodebook ? max(-low, high)
                                                            : high - low;
  return {range * grid.range_share + total * (grid.mean_share / float(grid.group_size)),
          (low + high) * 0.5f};
}

NYBBLE_INLINE Floats centring_offset(const RoundingGrid& grid, Floats middle, Floats scale) {
  return middle - scale * (float(grid.n_levels - 1) / 2);
}

// It is rounded up where float16 is so coarse that the block's groups could not reach.
NYBBLE_INLINE Floats block_unit(Floats x) {
  const Floats unit = finite_f16(x), least = x < 0.0f ? splat(-0x1p-24f) : splat(0x1p-24f);
  return abs(unit) * 1.04f < abs(x) ? unit + least : unit;
}

// What the groups of a nested grid's block take multiples of. The offset is subtracted.
static Line fit_block(const RoundingGrid& grid, const Column* targets, int w) {
  Floats scale = {}, depth = {};
  for (int first = 0; first < grid.block_size; first += grid.group_size) {
    const Guess guess = guess_group(grid, targets + first, w);
    scale = abs(guess.scale) > abs(scale) ? guess.scale : scale;
    depth = max(depth, -centring_offset(grid, guess.middle, guess.scale));
  }
  const int end = grid.least_small < 0 ? grid.least_small : grid.most_small;
  const float share = grid.headroom / float(end);
  return {block_unit(scale * share), block_unit(depth * share)};
}

// `floats` are the group's own scale and offset, or in a nested grid its block's.
NYBBLE_INLINE Proposal compose(const RoundingGrid& grid, Line floats, Floats small_scale,
                               Floats small_offset) {
  const Floats scale = grid.most_small ? small_scale * floats.scale : floats.scale;
  Floats offset = grid.has_table ? Floats{} : scale * float(-grid.n_levels / 2);
  if (grid.style == GridStyle::kZero) offset = -small_offset * scale;
  if (grid.style == GridStyle::kOffset) {
    offset = grid.most_small ? -small_offset * floats.offset : floats.offset;
  }
  return {{scale, offset}, small_scale, small_offset};
}

NYBBLE_INLINE Proposal propose(const RoundingGrid& grid, const RoundingCandidate& candidate,
                               const Guess& guess, const Line& block) {
  const auto count_down = [&](Floats scale, Floats unit, int most) {
    const Floats offset = centring_offset(grid, guess.middle, scale);
    return round(clamp(candidate.offset_shift - offset * invert(unit), 0, float(most)));
  };
  if (!grid.most_small) {
    const Floats scale = finite_f16(guess.scale * candidate.factor);
    const Floats offset =
        centring_offset(grid, guess.middle, scale) + scale * candidate.offset_shift;
    const bool has_zero = grid.style == GridStyle::kZero;
    return compose(grid, {scale, finite_f16(offset)}, Floats{},
                   has_zero ? count_down(scale, scale, grid.n_levels - 1) : Floats{});
  }
  const auto least = float(grid.least_small), most = float(grid.most_small);
  Floats small = clamp(guess.scale * candidate.factor * invert(block.scale), least, most);
  small = grid.style == GridStyle::kCodebook
              ? 2 * round((small - 1) * 0.5f + candidate.scale_shift) + 1
              : round(small + candidate.scale_shift);
  small = clamp(small, least, most);
  const bool has_offset = grid.style == GridStyle::kOffset;
  return compose(
      grid, block, small,
      has_offset ? count_down(small * block.scale, block.offset, grid.most_small) : Floats{});
}

}  // namespace nybble::NYBBLE_ISA::rounding
