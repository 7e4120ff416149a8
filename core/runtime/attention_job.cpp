#include "runtime/attention_job.h"

#include <cmath>

namespace nybble {
namespace {

// With fewer tiles than this, threads share each tile's segments too, as long as their partial
// results are small.
constexpr int kTilesPerThread = 4;
constexpr size_t kMostPartialBytes = size_t{32} << 20;

size_t segment_floats(const AttentionTile& tile) {
  return tile.n_tokens * tile.n_heads * partial_floats(tile.head.head_size);
}

// Leaves a tile of one token with its chosen whole blocks, and its own block if that is unfinished.
void restrict_to_blocks(AttentionTile& tile, const Rows& blocks) {
  const int n_positions = tile.first_position + 1;
  const int n_whole = std::min(n_positions / kBlockTokens, blocks.width - 1);
  tile.first_position = n_whole * kBlockTokens + n_positions % kBlockTokens - 1;
  tile.blocks = blocks.data;
}

// Points a tile's scoring at what its own tokens and heads bring to it.
void add_token_scores(const Attend& op, const Workspace& workspace, int row, int first_head,
                      Scoring& scoring) {
  if (op.sink_scores) {
    scoring.sinks = workspace.at(*op.sink_scores, row) + first_head;
    scoring.sink_stride = workspace.buffers[*op.sink_scores].stride;
  }
  if (op.relative) {
    const Rows mixes = rows_from(workspace.buffers[op.relative->mixes], row);
    const int n_profiles = mixes.width / op.n_heads;
    scoring.relative = {mixes.data + first_head * n_profiles, mixes.stride,
                        op.relative->profiles.data(), n_profiles, op.relative->extent};
  }
}

}  // namespace

void write_angles(const Rope& rope, const RotaryPosition& position, float* out) {
  const size_t n_pairs = rope.frequencies.size();
  for (size_t i = 0; i < n_pairs; ++i) {
    // The product is rounded to float32, as it was when the models were trained.
    const double angle = float(position.of_pair(int(i))) * rope.frequencies[i];
    out[i] = float(std::cos(angle)) * rope.magnitude;
    out[n_pairs + i] = float(std::sin(angle)) * rope.magnitude;
  }
}

AttentionJob::AttentionJob(const Program& program) : program_(program) {
  for (const Rope& rope : program.ropes)
    angles_.emplace_back(program.max_rows * 2 * rope.frequencies.size());
}

void AttentionJob::compute_rotations(Workspace& workspace) {
  if (program_.ropes.empty()) return;
  workspace.for_each_row([&](int row, ThreadScratch&) {
    const Row& token = workspace.rows[row];
    const RotaryPosition position = rotary_position(workspace.images(token), token.position);
    for (size_t rope = 0; rope < program_.ropes.size(); ++rope) {
      const size_t n_pairs = program_.ropes[rope].frequencies.size();
      write_angles(program_.ropes[rope], position, angles_[rope].data() + row * 2 * n_pairs);
    }
  });
}

Rotation AttentionJob::rotation(std::optional<int> rope, int row) const {
  if (!rope) return {};
  const size_t n_pairs = program_.ropes[*rope].frequencies.size();
  return {angles_[*rope].data() + row * 2 * n_pairs, int(n_pairs), program_.ropes[*rope].adjacent};
}

void AttentionJob::store(const StoreKV& op, Workspace& workspace) const {
  const HeadLayout& head = workspace.cache.head(op.slot);
  const KVSlot& slot = program_.kv_slots[op.slot];
  const auto store_head = [&](int kv_head) {
    for (int row = 0; row < workspace.n_rows(); ++row) {
      const Row& token = workspace.rows[row];
      uint8_t* page = workspace.page_table(token, slot.group)[token.position / kPageTokens];
      const float* key = workspace.at(op.key, row) + kv_head * head.head_size;
      const float* value = workspace.at(op.value, row) + kv_head * head.head_size;
      float joined[kMaxHeadSize];
      if (head.is_latent) {
        const int n_first = workspace.buffers[op.key].width;
        std::copy_n(value, head.head_size - n_first, std::copy_n(key, n_first, joined));
        key = joined;
      }
      workspace.kernels.store_kv(head, key, value, rotation(op.rope, row),
                                 page + workspace.cache.head_offset(op.slot, kv_head),
                                 token.position % kPageTokens);
    }
  };
  // Threads split heads and not rows, because neighbouring positions' keys share cache lines.
  workspace.for_each_item(slot.n_kv_heads,
                          [&](int kv_head, ThreadScratch&) { store_head(kv_head); });
}

void AttentionJob::cut_tiles(const Attend& op, const Workspace& workspace) {
  const HeadLayout& head = workspace.cache.head(op.slot);
  const KVSlot& slot = program_.kv_slots[op.slot];
  const int heads_per_kv = op.n_heads / slot.n_kv_heads;
  const int tile_tokens = op.blocks ? 1 : std::max(1, kMaxQueries / heads_per_kv);
  const std::vector<Row>& rows = workspace.rows;
  const auto span_end = [&](int row) {
    return bidirectional_end(workspace.images(rows[row]), rows[row].position, op.window > 0);
  };
  tiles_.clear();
  for (int first_head = 0, n_heads; first_head < op.n_heads; first_head += n_heads) {
    n_heads = std::min(kMaxQueries, heads_per_kv - first_head % heads_per_kv);
    for (int row = 0, n_tokens; row < workspace.n_rows(); row += n_tokens) {
      n_tokens = 1;
      while (n_tokens < tile_tokens && row + n_tokens < workspace.n_rows() &&
             rows[row + n_tokens].sequence == rows[row].sequence &&
             span_end(row + n_tokens) == span_end(row)) {
        ++n_tokens;
      }
      tiles_.push_back(
          {.queries = workspace.at(op.query, row) + first_head * head.head_size,
           .out = workspace.at(op.out, row) + first_head * head.head_size,
           .stride = workspace.buffers[op.query].stride,
           .n_tokens = n_tokens,
           .n_heads = n_heads,
           .first_position = rows[row].position,
           .rotation = rotation(op.rope, row),
           .scoring = {op.scale, op.window, op.soft_cap, op.log_length,
                       op.slopes.empty() ? nullptr : &op.slopes[first_head],
                       op.sinks.empty() ? nullptr : &op.sinks[first_head]},
           .pages = workspace.page_table(rows[row], slot.group),
           .head_offset = workspace.cache.head_offset(op.slot, first_head / heads_per_kv),
           .head = head});
      tiles_.back().span_end = span_end(row);
      add_token_scores(op, workspace, row, first_head, tiles_.back().scoring);
      if (op.blocks) {
        restrict_to_blocks(tiles_.back(), rows_from(workspace.buffers[*op.blocks], row));
      }
    }
  }
}

void AttentionJob::attend(const Attend& op, Workspace& workspace) {
  cut_tiles(op, workspace);
  const int n_tiles = int(tiles_.size()), n_threads = workspace.pool.n_threads();
  if (n_threads > 1 && n_tiles < kTilesPerThread * n_threads) {
    size_t n_bytes = 0;
    for (const AttentionTile& tile : tiles_) {
      n_bytes += count_segments(tile) * segment_floats(tile) * sizeof(float);
    }
    if (n_bytes <= kMostPartialBytes) {
      if (partials_.n_bytes() < n_bytes) partials_ = Memory(2 * n_bytes);
      return attend_in_pieces(workspace);
    }
  }
  workspace.for_each_item(n_tiles, [&](int tile, ThreadScratch& scratch) {
    workspace.kernels.attend(tiles_[tile], scratch.kernel_scratch());
  });
}

// Whichever thread finishes a tile's last piece merges them all, which saves a barrier.
void AttentionJob::attend_in_pieces(Workspace& workspace) {
  pieces_.clear();
  n_pieces_left_.clear();
  size_t first_partial = 0;
  for (int tile = 0; tile < int(tiles_.size()); ++tile) {
    const int n_segments = count_segments(tiles_[tile]);
    for (int segment = 0; segment < n_segments; ++segment) {
      pieces_.push_back({tile, segment, first_partial});
    }
    n_pieces_left_.push_back(n_segments);
    first_partial += n_segments * segment_floats(tiles_[tile]);
  }
  workspace.for_each_item(int(pieces_.size()), [&](int item, ThreadScratch& scratch) {
    const Piece& piece = pieces_[item];
    const AttentionTile& tile = tiles_[piece.tile];
    float* partials = partials_.as<float>() + piece.first_partial;
    workspace.kernels.attend_segment(tile, first_segment(tile) + piece.segment,
                                     partials + piece.segment * segment_floats(tile),
                                     scratch.kernel_scratch());
    if (__atomic_sub_fetch(&n_pieces_left_[piece.tile], 1, __ATOMIC_ACQ_REL) == 0) {
      workspace.kernels.merge_segments(tile, partials);
    }
  });
}

}  // namespace nybble
