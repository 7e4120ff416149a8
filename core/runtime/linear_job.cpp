#include "runtime/linear_job.h"

namespace nybble {
namespace {

// Every strip reads a block of tokens' inputs, so a block should stay in the L2 or L3 cache.
constexpr size_t kBlockInputBytes = size_t{2} << 20;
constexpr int kSmallestBlock = 48;
constexpr int kBlockMultiple = 24;  // whole tiles, for every kernel set
constexpr int kItemsPerThread = 4;

int tokens_per_block(int n_tokens, size_t token_bytes, int n_strips, int n_threads) {
  const int to_fit_cache = int(n_tokens * token_bytes / kBlockInputBytes) + 1;
  const int to_fill_threads = divide_up(kItemsPerThread * n_threads, n_strips);
  const int n_blocks = std::max(to_fit_cache, to_fill_threads);
  return std::max(kSmallestBlock, round_up(divide_up(n_tokens, n_blocks), kBlockMultiple));
}

const float* data_or_null(const std::vector<float>& values) {
  return values.empty() ? nullptr : values.data();
}

}  // namespace

Input LinearJob::input_for(const Matrix& matrix, const Rows& source, int n_tokens) const {
  for (const Rounded& rounded : rounded_) {
    if (rounded.layout == matrix.layout) return rounded.input;
  }
  return {source, nullptr, n_tokens};
}

void LinearJob::round_source(const Linear& op, Workspace& workspace) {
  rounded_.clear();
  if (op.float_input) return;
  const Rows& source = workspace.buffers[op.source];
  const auto add = [&](const Matrix& matrix) {
    if (traits_of(matrix.layout).is_float || input_for(matrix, source, 0).rounded) return;
    if (storage_.size() == rounded_.size()) storage_.emplace_back();
    Memory& memory = storage_[rounded_.size()];
    const size_t n_bytes = rounded_input_bytes(source.width);
    if (memory.n_bytes() < n_bytes) memory = Memory(n_bytes);
    rounded_.push_back({matrix.layout, {source, memory.as(), workspace.n_rows()}});
  };
  for (const Projection& projection : op.projections) {
    add(projection.weight);
    if (projection.gate) add(*projection.gate);
  }
  if (rounded_.empty()) return;
  workspace.for_each_row([&](int row, ThreadScratch&) {
    for (const Rounded& rounded : rounded_) {
      workspace.kernels.round_input(rounded.input, row, rounded.layout);
    }
  });
}

void LinearJob::run(const Linear& op, Workspace& workspace) {
  round_source(op, workspace);
  const Rows& source = workspace.buffers[op.source];
  const int n_tokens = workspace.n_rows();
  int n_strips = 0;
  for (const Projection& projection : op.projections) n_strips += count_strips(projection.weight);
  if (n_strips == 0) return;
  const size_t token_bytes = rounded_.empty() ? source.width * sizeof(float) : source.width * 3 / 2;
  const int block = tokens_per_block(n_tokens, token_bytes, n_strips, workspace.pool.n_threads());

  const int n_items = divide_up(n_tokens, block) * n_strips;
  workspace.for_each_item(n_items, [&](int item, ThreadScratch& scratch) {
    const int first_token = item / n_strips * block;
    const int n_block_tokens = std::min(block, n_tokens - first_token);
    int strip = item % n_strips;
    const Projection* projection = op.projections.data();
    for (; strip >= count_strips(projection->weight); ++projection) {
      strip -= count_strips(projection->weight);
    }
    const auto multiply = [&](const Matrix& matrix, StripSums sums) {
      workspace.kernels.multiply(matrix, strip, input_for(matrix, source, n_tokens), first_token,
                                 n_block_tokens, sums, scratch.kernel_scratch());
    };
    if (projection->gate) multiply(*projection->gate, scratch.gate_sums);
    multiply(projection->weight, scratch.sums);

    const Epilogue epilogue{data_or_null(projection->bias), data_or_null(projection->gate_bias),
                            projection->activation, projection->accumulate};
    Rows out = workspace.buffers[projection->out];
    out.data += first_token * out.stride;
    workspace.kernels.finish(epilogue, strip, scratch.sums,
                             projection->gate ? scratch.gate_sums : nullptr, n_block_tokens, out);
  });
}

}  // namespace nybble
