// The machine's limits, measured on the threads that run the model.
#pragma once

#include <span>

#include "kernels/kernel_set.h"
#include "runtime/thread_pool.h"

namespace nybble {

// Reads `memory` once. Returns bytes a second.
double time_reading(const KernelSet& kernels, ThreadPool& pool, std::span<const uint8_t> memory);

// Runs the dot product instruction for about a millisecond. Returns multiplications a second.
double time_dot_products(const KernelSet& kernels, ThreadPool& pool);

}  // namespace nybble
