#include "runtime/program.h"

#include <algorithm>

#include "runtime/require.h"

namespace nybble {
namespace {

class Checker {
 public:
  explicit Checker(const Program& program)
      : program_(program), has_writer_(program.recurrent_slots.size()) {}

  void operator()(Embed& op) const {
    require(op.table.n_in == width(op.out) && !op.table.order &&
                !(op.by_position && op.table.hadamard.factors) &&
                op.table.placement == Placement::kStrips,
            "a table does not fit its buffer");
  }

  void operator()(Norm& op) const {
    op.run = int(op.weight.size());
    if (op.n_groups != 1) {
      require(op.n_groups > 0 && op.run == width(op.out) && op.run == width(op.source) &&
                  op.run % op.n_groups == 0 && op.run / op.n_groups % kGroupSize == 0 &&
                  op.bias.empty(),
              "a norm's groups are malformed");
      op.run /= op.n_groups;
      return;
    }
    const bool by_head = op.run > 0 && op.run <= kMaxHeadSize && width(op.out) % op.run == 0;
    require(width(op.source) == width(op.out) && (op.run == width(op.out) || by_head),
            "a norm is malformed");
    pad(op.weight, op.run);
    pad(op.bias, op.run);
  }

  void operator()(Linear& op) const {
    for (Projection& projection : op.projections) {
      require(projection.out != op.source, "a projection overwrites its source");
      require(projection.out != program_.logits || rows_dropped_,
              "logits precede SelectOutputRows");
      fit(projection, width(op.source), program_.buffer_widths.at(projection.out),
          op.gating.has_value());
    }
    require(!op.projections.empty(), "a Linear has no projection");
    require(op.n_dropped >= 0 && op.n_dropped < width(op.source) &&
                (op.n_dropped == 0 || !op.importance.empty()),
            "a sparsity is out of range");
    pad(op.importance, width(op.source));
    if (op.gating) {
      const Projection& only = op.projections[0];
      require(op.projections.size() == 1 && !only.accumulate && only.out != op.gating->scores &&
                  width(op.gating->scores) == only.weight.n_out,
              "a gating does not fit its projection");
    }
  }

  // Each product reads a head where it lies, so its inputs must be whole groups that need no
  // padding.
  void operator()(HeadLinear& op) const {
    const int n_heads = int(op.heads.size());
    require(n_heads > 0 && width(op.source) % n_heads == 0 && width(op.out) % n_heads == 0 &&
                op.source != op.out,
            "a product's heads do not fit its buffers");
    const int source_size = width(op.source) / n_heads, out_size = width(op.out) / n_heads;
    const int n_in = op.heads[0].weight.source_width, n_out = op.heads[0].weight.n_out;
    require(op.first >= 0 && op.first <= source_size - n_in && n_in % kGroupSize == 0 &&
                n_out <= out_size && out_size - n_out <= source_size,
            "a head's matrix does not fit its head");
    for (Projection& head : op.heads) fit(head, n_in, n_out);
  }

  void operator()(Experts& op) const {
    const int n_experts = int(op.ups.size());
    require(op.downs.size() == op.ups.size() && op.n_chosen > 0 &&
                (op.is_routed ? width(op.scores) == 2 * int64_t{op.n_chosen}
                              : width(op.scores) == n_experts && op.n_chosen <= n_experts),
            "the experts do not fit their scores");
    require(!op.sigmoid || op.sigmoid->bias.empty() || op.sigmoid->bias.size() == op.ups.size(),
            "a router's bias does not fit its experts");
    require(op.source != op.out, "the experts write to their own source");
    const int n_hidden = op.ups.empty() ? 0 : op.ups[0].weight.n_out;
    for (Projection& up : op.ups) fit(up, width(op.source), n_hidden);
    for (Projection& down : op.downs) fit(down, n_hidden, width(op.out));
    if (op.shared) {
      fit(op.shared->up, width(op.source), op.shared->up.weight.n_out);
      fit(op.shared->down, op.shared->up.weight.n_out, width(op.out));
      require(!op.shared->score || width(*op.shared->score) == 1, "a shared expert has one score");
    }
  }

  void operator()(Gate& op) const {
    const bool by_head =
        op.activation == Activation::kSigmoid && width(op.out) % width(op.gate) == 0;
    require(width(op.source) == width(op.out) && (width(op.gate) == width(op.out) || by_head),
            "a gate does not fit its buffers");
  }

  void operator()(Scale& op) const {
    require(op.first >= 0 && op.first <= width(op.source) - width(op.out),
            "a scaling does not fit its buffers");
  }

  void operator()(Clamp& op) const {
    require(width(op.source) == width(op.out) && op.least <= op.most, "a clamp is malformed");
  }

  void operator()(ScaleByPosition& op) const {
    require(width(op.buffer) > 0 && op.period > 0, "a scaling's period is out of range");
  }

  void operator()(Convolve& op) {
    const RecurrentSlot& slot = claim_slot(op);
    const size_t n_taps = slot.n_rows + 1, padded = round_up(slot.width, kStripRows);
    require(width(op.source) == slot.width && width(op.out) == slot.width && n_taps <= kMaxTaps &&
                op.taps.size() == n_taps * slot.width,
            "a convolution does not fit its slot");
    require(!op.tap_offsets || (width(*op.tap_offsets) % n_taps == 0 &&
                                slot.width % (width(*op.tap_offsets) / n_taps * kStripRows) == 0),
            "a convolution's heads are not made of whole strips");
    std::vector<float> taps(n_taps * padded);
    for (size_t tap = 0; tap < n_taps; ++tap) {
      std::copy_n(&op.taps[tap * slot.width], slot.width, &taps[tap * padded]);
    }
    op.taps = std::move(taps);
    pad(op.bias, slot.width);
  }

  void operator()(DeltaRule& op) {
    const RecurrentSlot& slot = claim_slot(op);
    const int n_heads = width(op.alpha);
    require(op.n_key_heads > 0 && n_heads % op.n_key_heads == 0 && width(op.beta) == n_heads &&
                op.decay.size() == size_t(n_heads) && op.alpha_bias.size() == size_t(n_heads) &&
                slot.n_rows == n_heads * op.key_size && width(op.out) == n_heads * slot.width &&
                width(op.qkv) == 2 * op.n_key_heads * op.key_size + width(op.out),
            "a delta rule does not fit its slot");
  }

  void operator()(SelectiveScan& op) {
    const RecurrentSlot& slot = claim_slot(op);
    const int n_heads = width(op.steps);
    require(op.n_groups > 0 && n_heads % op.n_groups == 0 && slot.n_rows % n_heads == 0 &&
                op.decay.size() == size_t(n_heads) && op.step_bias.size() == size_t(n_heads) &&
                op.skip.size() == size_t(n_heads) && width(op.out) == n_heads * slot.width &&
                width(op.xbc) == width(op.out) + 2 * op.n_groups * (slot.n_rows / n_heads),
            "a scan does not fit its slot");
  }

  void operator()(ReadTokens& op) const { require(width(op.out) == 1, "a token is one value"); }

  void operator()(EmbedStored& op) const {
    require(op.table.rows_in_use.n_in == width(op.out) && op.table.rows_in_use.n_out >= kMaxTokens,
            "a table does not fit its buffer");
  }

  void operator()(EmbedNgrams& op) {
    const RecurrentSlot& slot = claim_slot(op);
    const size_t n_heads = op.head_sizes.size();
    require(width(op.tokens) == 1 && slot.n_rows == 1 &&
                op.multipliers.size() == size_t(slot.width) + 1 && n_heads % slot.width == 0 &&
                op.head_starts.size() == n_heads &&
                n_heads * op.table.rows_in_use.n_in == size_t(width(op.out)),
            "the n-grams do not fit their buffers");
    require(size_t(op.table.rows_in_use.n_out) >= n_heads * kMaxTokens, "a step's rows do not fit");
    for (size_t head = 0; head < n_heads; ++head) {
      require(op.head_sizes[head] > 0 && op.head_starts[head] < op.table.n_rows &&
                  op.head_sizes[head] <= op.table.n_rows - op.head_starts[head],
              "an n-gram head lies outside its table");
    }
  }

  void operator()(MixStreams& op) const {
    require(count_streams(op.source, width(op.out)) == count_streams(op.gates, width(op.out)),
            "the gates do not fit their streams");
  }

  void operator()(WriteStreams& op) const {
    const int n_streams = count_streams(op.out, width(op.source));
    require(op.source != op.out && (!op.gates || width(*op.gates) == n_streams),
            "the gates do not fit their streams");
  }

  void operator()(GateByKeys& op) const {
    count_streams(op.out, width(op.value));
    require(width(op.queries) == width(op.out) && width(op.keys) == width(op.out),
            "the keys do not fit their streams");
  }

  void operator()(MixBlocks& op) const {
    const int size = int(op.query.size());
    count_streams(op.out, size);
    require(!op.blocks.empty() && op.blocks.size() <= kMaxMixedBlocks && op.first >= 0 &&
                op.first <= width(op.out) - size,
            "a mix does not fit its buffer");
    for (const int block : op.blocks) require(width(block) == size, "a block does not fit its mix");
  }

  void operator()(BlendMessage& op) const {
    const int size = width(op.out);
    require(width(op.pair) == 2 * size && width(op.forget) == size && width(op.gain) == size &&
                op.out != op.forget && op.out != op.gain,
            "a message does not fit its gates");
  }

  void operator()(ClipHeads& op) const {
    require(op.head_size > 0 && width(op.buffer) % op.head_size == 0 && op.log_floor > 0,
            "a clip does not fit its heads");
    pad(op.scales, width(op.buffer));
  }

  void operator()(StoreIndex& op) const {
    require(width(op.key) == index_size(op.slot, op.rope), "a key does not fit its index");
    require(!rows_dropped_, "StoreIndex follows SelectOutputRows");
  }

  void operator()(ChooseBlocks& op) const {
    require(width(op.query) % index_size(op.slot, op.rope) == 0 && width(op.out) > 1,
            "a query does not fit its index");
  }

  void operator()(StoreKV& op) const {
    const KVSlot& slot = checked_slot(op.slot, op.rope);
    require(slot.is_latent ? width(op.key) + width(op.value) == slot.head_size
                           : width(op.key) == slot.n_kv_heads * slot.head_size &&
                                 width(op.value) == width(op.key),
            "keys or values do not fit their slot");
    require(!rows_dropped_, "StoreKV follows SelectOutputRows");
  }

  void operator()(Attend& op) const {
    const KVSlot& slot = checked_slot(op.slot, op.rope);
    require(op.n_heads > 0 && op.n_heads % slot.n_kv_heads == 0 && op.query != op.out &&
                width(op.query) == op.n_heads * slot.head_size && width(op.out) == width(op.query),
            "queries do not fit their slot");
    require(op.window >= 0 && op.log_length != 1 &&
                (op.slopes.empty() || op.slopes.size() == size_t(op.n_heads)) &&
                (op.sinks.empty() || op.sinks.size() == size_t(op.n_heads)),
            "attention's settings are out of range");
    require(!op.sink_scores || (width(*op.sink_scores) == op.n_heads && op.sinks.empty()),
            "the sinks do not fit their heads");
    if (op.relative) lay_out(*op.relative, op.n_heads);
    require(op.blocks.has_value() == (slot.index_size > 0), "only an indexed slot takes blocks");
    require(!op.blocks || (width(*op.blocks) > 1 && op.window == 0 && op.soft_cap == 0 &&
                           op.slopes.empty() && !op.relative && op.log_length == 0),
            "sparse attention has a setting that it cannot apply");
    const int n_kept = program_.group_windows[slot.group];
    require(n_kept == 0 || (op.window > 0 && op.window <= n_kept),
            "attention sees more positions than its slot keeps");
  }

  void operator()(EncoderAttend& op) const {
    require(op.head_size > 0 && op.head_size <= kMaxHeadSize && width(op.key) % op.head_size == 0 &&
                width(op.query) % width(op.key) == 0 && width(op.value) == width(op.key) &&
                width(op.out) == width(op.query),
            "an encoder's heads do not fit their buffers");
    require(op.scale > 0 && op.radius.value_or(0) >= 0, "attention's settings are out of range");
    require(!op.angles ||
                (op.n_axes > 0 && op.head_size % op.n_axes == 0 &&
                 width(*op.angles) % (2 * op.n_axes) == 0 && width(*op.angles) <= op.head_size),
            "the angles do not fit their heads");
    require(!rows_dropped_, "EncoderAttend follows SelectOutputRows");
  }

  void operator()(WriteAngles& op) const {
    require(2 * op.rope.frequencies.size() == size_t(width(op.out)) && !op.rope.adjacent,
            "the angles do not fit their buffer");
  }

  void operator()(AddTokenTypes& op) const {
    require(op.first.size() == size_t(width(op.out)) && op.second.size() == op.first.size(),
            "a vector does not fit its buffer");
  }

  void operator()(SelectOutputRows& op) {
    for (const int buffer : op.buffers) width(buffer);
    rows_dropped_ = true;
  }

 private:
  // The caller owns the logits, which have no padding, so only a Linear's output may be them.
  int width(int buffer) const {
    require(buffer != program_.logits, "the logits are used as an ordinary buffer");
    return program_.buffer_widths.at(buffer);
  }

  // Streams have no padding between them, so each is made of whole groups.
  int count_streams(int buffer, int stream_width) const {
    require(stream_width > 0 && stream_width % kGroupSize == 0 && width(buffer) % stream_width == 0,
            "a buffer is not made of whole streams");
    return width(buffer) / stream_width;
  }

  void lay_out(RelativeScores& relative, int n_heads) const {
    const size_t n_profiles = width(relative.mixes) / n_heads, extent = relative.extent;
    require(relative.extent > 0 && width(relative.mixes) % n_heads == 0 &&
                relative.profiles.size() == n_profiles * extent,
            "a relative bias does not fit its heads");
    const size_t stride = profile_stride(relative.extent);
    std::vector<float> reversed(n_profiles * stride);
    for (size_t p = 0; p < n_profiles; ++p) {
      const float* profile = &relative.profiles[p * extent];
      std::reverse_copy(profile, profile + extent, &reversed[p * stride + kProfileMargin]);
    }
    relative.profiles = std::move(reversed);
  }

  int index_size(int index, int rope) const {
    const KVSlot& slot = program_.kv_slots.at(index);
    require(slot.index_size > 0 && slot.index_size <= kMaxHeadSize &&
                2 * program_.ropes.at(rope).frequencies.size() <= size_t(slot.index_size),
            "an index is missing, too wide, or narrower than its rope");
    return slot.index_size;
  }

  const KVSlot& checked_slot(int index, std::optional<int> rope) const {
    const KVSlot& slot = program_.kv_slots.at(index);
    require(!rope || 2 * program_.ropes.at(*rope).frequencies.size() <= size_t(slot.head_size),
            "a rope is wider than its heads");
    return slot;
  }

  // A step computes a slot's next state from its present one, so only one operation can have it.
  template <RecurrentOperation Op>
  const RecurrentSlot& claim_slot(const Op& op) {
    require(!has_writer_.at(op.slot), "two operations have one recurrent slot");
    has_writer_[op.slot] = true;
    require(!rows_dropped_, "a recurrent operation follows SelectOutputRows");
    for (const int input : op.inputs()) require(input != op.out, "a recurrence is in place");
    return program_.recurrent_slots[op.slot];
  }

  static void fit(Projection& projection, int n_in, int n_out, bool is_gated = false) {
    for (const Matrix& matrix : {projection.weight, projection.gate.value_or(projection.weight)}) {
      require(matrix.source_width == n_in && matrix.n_out == n_out,
              "a matrix does not fit its buffers");
      require((matrix.placement == Placement::kByOutput) == is_gated &&
                  matrix.band_rows == projection.weight.band_rows,
              "a matrix's placement does not fit its use");
    }
    pad(projection.bias, n_out);
    pad(projection.gate_bias, n_out);
    pad(projection.factors, n_out);
  }

  static void pad(std::vector<float>& values, int n) {
    if (values.empty()) return;
    require(values.size() == size_t(n), "a vector does not fit its buffer");
    values.resize(round_up(n, kStripRows));
  }

  const Program& program_;
  std::vector<bool> has_writer_;  // for each recurrent slot
  bool rows_dropped_ = false;
};

}  // namespace

Program checked_and_padded(Program program) {
  for (const int width : program.buffer_widths) require(width > 0, "a buffer is empty");
  require(size_t(program.logits) < program.buffer_widths.size(), "the logits are no buffer");
  for (const KVSlot& slot : program.kv_slots) {
    require(slot.n_kv_heads > 0 && slot.head_size > 0 && slot.head_size <= kMaxHeadSize &&
                size_t(slot.group) < program.group_windows.size(),
            "a slot's shape is out of range");
    require(!slot.is_latent || (slot.n_kv_heads == 1 && slot.head_size % kStripRows == 0),
            "a latent slot must be one head of whole strips");
    require(slot.index_size == 0 || (slot.index_size > 0 && slot.index_size % kGroupSize == 0 &&
                                     !slot.is_latent && slot.head_size % kGroupSize == 0),
            "an indexed slot's heads are not made of whole groups");
  }
  for (const int window : program.group_windows) require(window >= 0, "a window is negative");
  for (const RecurrentSlot& slot : program.recurrent_slots) {
    require(slot.n_rows > 0 && slot.width > 0, "a recurrent slot is empty");
  }
  const bool has_slots = !program.kv_slots.empty() || !program.recurrent_slots.empty();
  require(program.max_rows > 0 &&
              (program.max_rows <= kMaxTokens || (!has_slots && program.ropes.empty())),
          "a step's length is out of range");
  Checker checker(program);
  for (Operation& operation : program.operations) std::visit(checker, operation);
  return program;
}

}  // namespace nybble
