#include "runtime/product_job.h"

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

bool want_same_input(const Matrix& a, const Matrix& b) {
  return a.layout == b.layout && a.order == b.order && a.block.n_groups == b.block.n_groups;
}

void reorder(const Matrix& matrix, const float* source, float* out) {
  for (int k = 0; k < matrix.n_in; ++k) out[k] = matrix.order[k] < 0 ? 0 : source[matrix.order[k]];
}

}  // namespace

int ProductJob::request_input(const Product& product, const Matrix& matrix, bool float_input) {
  for (int i = int(prepared_.size()) - 1; i >= 0; --i) {
    if (prepared_[i].source == product.source.data &&
        want_same_input(*prepared_[i].matrix, matrix)) {
      return i;
    }
  }
  const bool is_rounded = !float_input && !traits_of(matrix.layout).is_float;
  prepared_.push_back({product.source.data,
                       product.source.stride,
                       &matrix,
                       is_rounded,
                       {product.source, nullptr, product.n_tokens}});
  return int(prepared_.size()) - 1;
}

void ProductJob::place_inputs() {
  const auto lay_out = [this](uint8_t* base) {
    size_t n_bytes = 0;
    const auto take = [&](size_t size) {
      uint8_t* place = base ? base + n_bytes : nullptr;
      n_bytes += (size + kLineBytes - 1) / kLineBytes * kLineBytes;
      return place;
    };
    for (Prepared& prepared : prepared_) {
      const Matrix& matrix = *prepared.matrix;
      Input& input = prepared.input;
      if (matrix.order) {
        const size_t stride = row_stride(matrix.n_in);
        input.rows = {reinterpret_cast<float*>(take(input.n_tokens * stride * sizeof(float))),
                      stride, matrix.n_in};
      }
      if (prepared.is_rounded) input.rounded = take(rounded_input_bytes(matrix, input.n_tokens));
    }
    return n_bytes;
  };
  const size_t n_bytes = lay_out(nullptr);
  if (storage_.n_bytes() < n_bytes) storage_ = Memory(2 * n_bytes);
  lay_out(storage_.as());
}

void ProductJob::prepare_inputs(Workspace& workspace) {
  constexpr int kRangeTokens = Workspace::kFewRows;
  ranges_.clear();
  for (int i = 0; i < int(prepared_.size()); ++i) {
    if (!prepared_[i].is_rounded && !prepared_[i].matrix->order) continue;
    for (int t = 0; t < prepared_[i].input.n_tokens; t += kRangeTokens) ranges_.push_back({i, t});
  }
  const auto prepare = [&](const TokenRange& range) {
    const auto& [source, stride, matrix, is_rounded, input] = prepared_[range.prepared];
    const int end = std::min(input.n_tokens, range.first_token + kRangeTokens);
    for (int t = range.first_token; t < end; ++t) {
      if (matrix->order)
        reorder(*matrix, source + t * stride, input.rows.data + t * input.rows.stride);
      if (is_rounded) workspace.kernels.round_input(input, t, *matrix);
    }
  };
  if (workspace.n_rows() <= Workspace::kFewRows) {
    for (const TokenRange& range : ranges_) prepare(range);
  } else {
    workspace.for_each_item(int(ranges_.size()),
                            [&](int item, ThreadScratch&) { prepare(ranges_[item]); });
  }
}

void ProductJob::run(std::span<const Product> products, bool float_input, Workspace& workspace) {
  prepared_.clear();
  tasks_.clear();
  int n_strips = 0, n_items = 0;
  for (const Product& product : products) n_strips += count_strips(product.projection->weight);
  for (const Product& product : products) {
    const Projection& projection = *product.projection;
    const int input = request_input(product, projection.weight, float_input);
    const int gate = projection.gate ? request_input(product, *projection.gate, float_input) : -1;
    const int width = product.source.width;
    const size_t token_bytes = prepared_[input].is_rounded ? width * 3 / 2 : width * sizeof(float);
    const int block =
        tokens_per_block(product.n_tokens, token_bytes, n_strips, workspace.pool.n_threads());
    n_items += divide_up(product.n_tokens, block) * count_strips(projection.weight);
    tasks_.push_back({input, gate, block, n_items});
  }
  place_inputs();
  prepare_inputs(workspace);

  workspace.for_each_item(n_items, [&](int item, ThreadScratch& scratch) {
    const auto task = std::partition_point(tasks_.begin(), tasks_.end(),
                                           [item](const Task& t) { return t.end_item <= item; });
    if (task != tasks_.begin()) item -= task[-1].end_item;
    const Product& product = products[task - tasks_.begin()];
    const Projection& projection = *product.projection;
    const int strip = item % count_strips(projection.weight);
    const int first_token = item / count_strips(projection.weight) * task->block_tokens;
    const int n_tokens = std::min(task->block_tokens, product.n_tokens - first_token);
    const auto multiply = [&](const Matrix& matrix, int input, StripSums sums) {
      workspace.kernels.multiply(matrix, strip, prepared_[input].input, first_token, n_tokens, sums,
                                 scratch.kernel_scratch());
    };
    if (projection.gate) multiply(*projection.gate, task->gate_input, scratch.gate_sums);
    multiply(projection.weight, task->weight_input, scratch.sums);

    const Epilogue epilogue{.bias = data_or_null(projection.bias),
                            .gate_bias = data_or_null(projection.gate_bias),
                            .activation = projection.activation,
                            .clip = projection.clip,
                            .soft_cap = projection.soft_cap,
                            .factors = data_or_null(projection.factors),
                            .accumulate = projection.accumulate};
    Rows out = product.out;
    out.data += first_token * out.stride;
    workspace.kernels.finish(epilogue, strip, scratch.sums,
                             projection.gate ? scratch.gate_sums : nullptr, n_tokens, out);
  });
}

}  // namespace nybble
