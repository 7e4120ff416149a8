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

NYBBLE_INLINE Proposal propose(const RoundingGrid& grid, const RoundingCandidate& candidate,
                               const Guess& guess, const Line& block) {
  const auto least = float(grid.least_small), most = float(grid.most_small);
  Proposal proposal = {};
  Floats& scale = proposal.line.scale = guess.scale * candidate.factor;
  if (grid.most_small) {
    const Floats small = clamp(scale * invert(block.scale), least, most);
    proposal.small_scale =
        grid.style == GridStyle::kCodebook
            ? clamp(2 * round((small - 1) * 0.5f + candidate.scale_shift) + 1, least, most)
            : clamp(round(small + candidate.scale_shift), least, most);
    scale = proposal.small_scale * block.scale;
  } else {
    scale = finite_f16(scale);
  }
  const Floats offset = centring_offset(grid, guess.middle, scale);
  if (grid.style == GridStyle::kZero || (grid.style == GridStyle::kOffset && grid.most_small)) {
    const Floats unit = grid.most_small ? block.offset : scale;
    proposal.small_offset = round(clamp(candidate.offset_shift - offset * invert(unit), 0,
                                        grid.most_small ? most : float(grid.n_levels - 1)));
    proposal.line.offset = -proposal.small_offset * unit;
  } else if (grid.style == GridStyle::kOffset) {
    proposal.line.offset = finite_f16(offset + scale * candidate.offset_shift);
  } else if (!grid.has_table) {
    proposal.line.offset = scale * float(-grid.n_levels / 2);
  }
  return proposal;
}

}  // namespace nybble::NYBBLE_ISA::rounding
