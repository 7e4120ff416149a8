// Between strips and the other placements of kernels/placement.h.
#pragma once

#include <span>

#include "kernels/kernel_set.h"
#include "runtime/thread_pool.h"

namespace nybble {

// `shape` with that placement. Throws if its layout cannot be placed so. Only bands heed
// `band_rows`.
Matrix placed(Matrix shape, Placement placement, int band_rows);

// Fills `target` from the same matrix in strips or, for a transposed target, from its transpose.
void rearrange(const KernelSet& kernels, ThreadPool& pool, const Matrix& strips,
               const Matrix& target);

// Makes one strip of the first 32 `rows` of a matrix placed by output. The rest are prefetched.
// With fewer, the last fills the strip.
void pick_rows(const Matrix& matrix, std::span<const int> rows, uint8_t* strip);

}  // namespace nybble
