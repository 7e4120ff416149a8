// The nearest entries of a codebook, by an exact search under each input's own importance.
#pragma once

#include "kernels/rounding/feedback.h"

namespace nybble::NYBBLE_ISA::rounding {

constexpr int kMostValues = RoundingCodebook::kMostValues;

// An entry is its four values, with 4 bits for each and the first highest.
struct Nearest {
  Floats cost = splat(kInfinity);
  Words entry = {};

  // A tail's cost holds its two values in its lowest byte, so that a minimum carries them along.
  NYBBLE_INLINE_METHOD void offer(Floats head_cost, Floats tail_cost, uint32_t head) {
    const Floats total = head_cost + tail_cost;
    entry = total < cost ? ((Words)tail_cost & 255) | head << 8 : entry;
    cost = min(total, cost);
  }
};

// nearest[w][0] is the best entry for the sizes x. With kSides at 2, nearest[w][1] is the best if
// one of the weights has to take the wrong sign.
template <int kSides>
static void search_entries(const RoundingCodebook& book, const Column* x, const float* importance,
                           Nearest (&nearest)[kWays][2]) {
  const int n = book.n_values;
  Column quarters[4][kMostValues][kSides], tails[kMostValues * kMostValues][kSides];
  for (int q = 0; q < 4; ++q) {
    for (int value = 0; value < n; ++value) {
      NYBBLE_UNROLL
      for (int w = 0; w < kWays; ++w) {
        Floats cost = {}, flip = splat(kInfinity);
        for (int k = 0, j = q * book.quarter_size; k < book.quarter_size; ++k, ++j) {
          const float size = float(book.eighths[k][value]) / 8;
          cost = fma((x[j][w] - size) * importance[j], x[j][w] - size, cost);
          if (kSides == 2) flip = min(flip, x[j][w] * (4 * size * importance[j]));
        }
        quarters[q][value][0][w] = cost;
        if constexpr (kSides == 2) quarters[q][value][1][w] = cost + flip;
      }
    }
  }
  const auto half_cost = [&](int q, int a, int b, int side, int w) {
    const auto &first = quarters[q][a], &second = quarters[q + 1][b];
    const Floats cost = first[side][w] + second[0][w];
    return side ? min(cost, first[0][w] + second[side][w]) : cost;
  };
  for (int a = 0; a < n; ++a) {
    for (int b = 0; b < n; ++b) {
      NYBBLE_UNROLL
      for (int i = 0; i < kSides * kWays; ++i) {
        const auto cost = (Words)half_cost(2, a, b, i / kWays, i % kWays);
        tails[a * n + b][i / kWays][i % kWays] = (Floats)((cost & ~255u) | uint32_t(a << 4 | b));
      }
    }
  }
  Nearest best[kWays][2];
  for (int a = 0; a < n; ++a) {
    for (int b = 0; b < n; ++b) {
      Column least[kSides];
      NYBBLE_UNROLL
      for (int i = 0; i < kSides * kWays; ++i) least[i / kWays][i % kWays] = splat(kInfinity);
      for (int entry = book.starts[a * n + b]; entry < book.starts[a * n + b + 1]; ++entry) {
        const Column* tail = tails[book.tails[entry]];
        NYBBLE_UNROLL
        for (int i = 0; i < kSides * kWays; ++i) {
          least[i / kWays][i % kWays] =
              min(least[i / kWays][i % kWays], tail[i / kWays][i % kWays]);
        }
      }
      const auto head = uint32_t(a << 4 | b);
      NYBBLE_UNROLL
      for (int w = 0; w < kWays; ++w) {
        best[w][0].offer(half_cost(0, a, b, 0, w), least[0][w], head);
        if constexpr (kSides == 2) {
          best[w][1].offer(half_cost(0, a, b, 0, w), least[1][w], head);
          best[w][1].offer(half_cost(0, a, b, 1, w), least[0][w], head);
        }
      }
    }
  }
  for (int w = 0; w < kWays; ++w) nearest[w][0] = best[w][0], nearest[w][1] = best[w][1];
}

// Turns a run of targets, in units of their scale, into the nearest levels that the codebook
// allows.
static void round_run(const RoundingCodebook& book, const float* importance, const Column* targets,
                      Column* levels) {
  const int entry_size = 4 * book.quarter_size;
  Column x[kCodebookRun];
  for (int j = 0; j < kCodebookRun; ++j) {
    for (int w = 0; w < kWays; ++w) x[j][w] = abs(targets[j][w]);
  }
  Nearest nearest[2][kWays][2];
  for (int j = 0; j < kCodebookRun; j += entry_size) {
    const auto search = book.has_even_signs ? search_entries<2> : search_entries<1>;
    search(book, x + j, importance + j, nearest[j / entry_size]);
  }
  for (int w = 0; w < kWays; ++w) {
    const auto &first = nearest[0][w], &second = nearest[1][w];
    Words entries[2] = {first[0].entry, second[0].entry};
    Ints is_odd = {};
    if (book.has_even_signs) {
      for (int j = 0; j < kCodebookRun; ++j) is_odd ^= targets[j][w] < 0.0f;
      const Ints flips_first = first[1].cost + second[0].cost < first[0].cost + second[1].cost;
      entries[0] = is_odd & flips_first ? first[1].entry : entries[0];
      entries[1] = is_odd & ~flips_first ? second[1].entry : entries[1];
    }
    Floats least_flip = splat(kInfinity);
    Ints flipped = {};
    for (int q = 0, j = 0; j < kCodebookRun; ++q) {
      const Words value = entries[q / 4] >> (12 - q % 4 * 4) & 15;
      for (int k = 0; k < book.quarter_size; ++k, ++j) {
        levels[j][w] =
            to_floats((Ints)(look_up(load<Words>(book.eighths[k]), value) & 255)) * 0.125f;
        const Floats flip = x[j][w] * levels[j][w] * importance[j];
        flipped = flip < least_flip ? j + Ints{} : flipped;
        least_flip = min(flip, least_flip);
      }
    }
    for (int j = 0; j < kCodebookRun; ++j) {
      const Ints is_negative = (targets[j][w] < 0.0f) ^ (is_odd & (flipped == j));
      levels[j][w] = is_negative ? -levels[j][w] : levels[j][w];
    }
  }
}

}  // namespace nybble::NYBBLE_ISA::rounding
