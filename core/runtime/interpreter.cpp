#include "runtime/interpreter.h"

#include <cstring>

#include "runtime/require.h"

namespace nybble {

Interpreter::Interpreter(Program program, const KernelSet& kernels, ThreadPool& pool)
    : program_(checked_and_padded(std::move(program))),
      workspace_{kernels, pool, KVPages(program_.slots, program_.kv_type)},
      attention_(program_),
      operation_seconds_(program_.operations.size()) {
  for (int buffer = 0; buffer < int(program_.buffer_widths.size()); ++buffer) {
    const int width = program_.buffer_widths[buffer];
    if (buffer == program_.logits) {
      workspace_.buffers.push_back({nullptr, size_t(width), width});
    } else {
      const size_t stride = row_stride(width);
      buffer_memory_.emplace_back(kMaxTokens * stride * sizeof(float));
      workspace_.buffers.push_back({buffer_memory_.back().as<float>(), stride, width});
    }
  }
  int head_size = 1;
  for (const KVSlot& slot : program_.slots) head_size = std::max(head_size, slot.head_size);
  for (int thread = 0; thread < pool.n_threads(); ++thread) {
    workspace_.scratch.emplace_back(
        sizeof(ThreadScratch) + std::max(attention_scratch_bytes(head_size), kBandScratchBytes));
    workspace_.scratch.back().as<ThreadScratch>()->thread = thread;
  }
}

void Interpreter::set_rows(std::span<const Chunk> chunks, size_t n_logit_rows) {
  page_tables_.clear();
  size_t n_tokens = 0, n_logits = 0;
  for (const Chunk& chunk : chunks) {
    require(!chunk.tokens.empty() && size_t(chunk.n_logits) <= chunk.tokens.size(),
            "a chunk is empty or asks for too many logits");
    require(chunk.start >= 0 && chunk.start < (1 << 30) &&
                chunk.start + chunk.tokens.size() <= chunk.pages.size() * kPageTokens,
            "a chunk's pages do not cover it");
    for (const int page : chunk.pages) page_tables_.push_back(pages().data(page));
    n_tokens += chunk.tokens.size();
    n_logits += chunk.n_logits;
  }
  require(n_tokens <= kMaxTokens, "a step has too many tokens");
  require(n_logits <= n_logit_rows, "the logits do not fit their array");

  uint8_t* const* page_table = page_tables_.data();
  for (const Chunk& chunk : chunks) {
    const int n = int(chunk.tokens.size());
    for (int i = 0; i < n; ++i) {
      workspace_.rows.push_back({chunk.tokens[i], chunk.start + i, page_table,
                                 i >= n - chunk.n_logits, chunk.start + i >= chunk.n_dense});
    }
    page_table += chunk.pages.size();
  }
}

bool Interpreter::step(std::span<const Chunk> chunks, std::span<float> logits,
                       const std::function<bool()>& should_stop) {
  begin(chunks, logits);
  return run(0, n_operations(), should_stop);
}

void Interpreter::begin(std::span<const Chunk> chunks, std::span<float> logits) {
  workspace_.pool.restart_if_forked();
  workspace_.rows.clear();
  set_rows(chunks, logits.size() / n_vocab());
  workspace_.buffers[program_.logits].data = logits.data();
  static const std::function<bool()> kNever = [] { return false; };
  workspace_.stop.start(kNever);
  attention_.compute_rotations(workspace_);
}

bool Interpreter::run(int first_operation, int end_operation,
                      const std::function<bool()>& should_stop) {
  using Clock = StopCheck::Clock;
  require(first_operation >= 0 && end_operation <= n_operations(), "no such operations");
  workspace_.stop.start(should_stop);
  Clock::time_point started = Clock::now();
  for (int i = first_operation; i < end_operation && workspace_.n_rows() > 0; ++i) {
    std::visit([this](const auto& op) { run(op); }, program_.operations[i]);
    const Clock::time_point now = Clock::now();
    operation_seconds_[i] += std::chrono::duration<double>(now - started).count();
    started = now;
    workspace_.stop.poll(now);
    if (workspace_.stop.stopped()) break;
  }
  return !workspace_.stop.stopped();
}

const Rows& Interpreter::buffer(int index) const {
  require(index != program_.logits, "the logits are used as an ordinary buffer");
  return workspace_.buffers.at(index);
}

void Interpreter::run(const Embed& op) {
  const auto index = [&](const Row& row) { return op.by_position ? row.position : row.token; };
  for (const Row& row : workspace_.rows) {
    require(index(row) >= 0 && index(row) < op.table.n_out, "a token or position is out of range");
  }
  workspace_.for_each_row([&](int row, ThreadScratch& scratch) {
    float* out = workspace_.at(op.out, row);
    workspace_.kernels.gather(op.table, index(workspace_.rows[row]), op.by_position, out,
                              scratch.kernel_scratch());
    for (int i = 0; op.factor != 1 && i < op.table.n_in; ++i) out[i] *= op.factor;
  });
}

void Interpreter::run(const Norm& op) {
  const Normalization norm{op.weight.data(), data_or_null(op.bias), op.epsilon, op.subtract_mean,
                           op.accumulate};
  const int width = workspace_.buffers[op.source].width;
  workspace_.for_each_row([&](int row, ThreadScratch&) {
    const float* source = workspace_.at(op.source, row);
    float* out = workspace_.at(op.out, row);
    if (op.run == width) return workspace_.kernels.normalize(norm, source, width, out);
    float head[kMaxHeadSize] = {}, normed[kMaxHeadSize] = {};  // the kernel needs their padding
    for (int first = 0; first < width; first += op.run) {
      std::copy_n(source + first, op.run, head);
      if (op.accumulate) std::copy_n(out + first, op.run, normed);
      workspace_.kernels.normalize(norm, head, op.run, normed);
      std::copy_n(normed, op.run, out + first);
    }
  });
}

Rows Interpreter::thinned(const Linear& op) {
  const Rows& source = workspace_.buffers[op.source];
  if (op.n_dropped == 0 || std::ranges::none_of(workspace_.rows, &Row::sparse)) return source;
  const size_t n_bytes = kMaxTokens * source.stride * sizeof(float);
  if (thinned_.n_bytes() < n_bytes) thinned_ = Memory(n_bytes);
  const Rows out{thinned_.as<float>(), source.stride, source.width};
  workspace_.for_each_row([&](int row, ThreadScratch&) {
    const float* x = rows_from(source, row).data;
    float* kept = rows_from(out, row).data;
    if (workspace_.rows[row].sparse) {
      workspace_.kernels.thin(x, op.importance.data(), source.width, op.n_dropped, kept);
    } else {
      std::copy_n(x, round_up(source.width, kGroupSize), kept);
    }
  });
  return out;
}

void Interpreter::run(const Linear& op) {
  const Rows source = thinned(op);
  products_.clear();
  for (const Projection& projection : op.projections) {
    products_.push_back({&projection, source, workspace_.buffers[projection.out], n_rows()});
    if (projection.weight.placement == Placement::kStrips) continue;
    weight_counts_.n_weights +=
        (projection.gate ? 2.0 : 1.0) * projection.weight.n_out * source.width * n_rows();
  }
  if (op.gating) {
    weight_counts_.n_unread += gated_job_.run(products_[0], *op.gating, op.float_input, workspace_);
  } else if (BandJob::suits(products_, op.float_input)) {
    weight_counts_.n_unread += band_job_.run(products_, workspace_);
  } else {
    product_job_.run(products_, op.float_input, workspace_);
  }
}

void Interpreter::run(const KeepWanted& op) {
  std::vector<Row>& rows = workspace_.rows;
  int n_kept = 0;
  for (int row = 0; row < workspace_.n_rows(); ++row) {
    if (!rows[row].wanted) continue;
    if (n_kept < row) {
      rows[n_kept] = rows[row];
      for (const int buffer : op.buffers) {
        std::memcpy(workspace_.at(buffer, n_kept), workspace_.at(buffer, row),
                    workspace_.buffers[buffer].width * sizeof(float));
      }
    }
    ++n_kept;
  }
  if (n_kept == workspace_.n_rows()) return;
  rows.resize(n_kept);
  attention_.compute_rotations(workspace_);
}

}  // namespace nybble
