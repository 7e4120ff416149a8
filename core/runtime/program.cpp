#include "runtime/program.h"

#include "runtime/require.h"

namespace nybble {
namespace {

class Checker {
 public:
  explicit Checker(const Program& program) : program_(program) {}

  void operator()(Embed& op) const {
    require(op.table.n_in == width(op.out) && !op.table.order &&
                op.table.placement == Placement::kStrips,
            "a table does not fit its buffer");
  }

  void operator()(Norm& op) const {
    op.run = int(op.weight.size());
    const bool by_head = op.run > 0 && op.run <= kMaxHeadSize && width(op.out) % op.run == 0;
    require(width(op.source) == width(op.out) && (op.run == width(op.out) || by_head),
            "a norm is malformed");
    pad(op.weight, op.run);
    pad(op.bias, op.run);
  }

  void operator()(Linear& op) const {
    for (Projection& projection : op.projections) {
      require(projection.out != op.source, "a projection overwrites its source");
      require(projection.out != program_.logits || rows_dropped_, "logits precede KeepWanted");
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

  void operator()(Experts& op) const {
    const int n_experts = width(op.scores);
    require(op.ups.size() == size_t(n_experts) && op.downs.size() == op.ups.size() &&
                op.n_chosen > 0 && op.n_chosen <= n_experts,
            "the experts do not fit their scores");
    const int n_hidden = op.ups[0].weight.n_out;
    for (Projection& up : op.ups) fit(up, width(op.source), n_hidden);
    for (Projection& down : op.downs) fit(down, n_hidden, width(op.out));
  }

  void operator()(StoreKV& op) const {
    const KVSlot& slot = checked_slot(op.slot, op.rope);
    require(width(op.key) == slot.n_kv_heads * slot.head_size && width(op.value) == width(op.key),
            "keys or values do not fit their slot");
    require(!rows_dropped_, "StoreKV follows KeepWanted");
  }

  void operator()(Attend& op) const {
    const KVSlot& slot = checked_slot(op.slot, op.rope);
    require(op.n_heads > 0 && op.n_heads % slot.n_kv_heads == 0 && op.query != op.out &&
                width(op.query) == op.n_heads * slot.head_size && width(op.out) == width(op.query),
            "queries do not fit their slot");
    require(op.window >= 0 && op.log_length != 1 &&
                (op.slopes.empty() || op.slopes.size() == size_t(op.n_heads)),
            "attention's settings are out of range");
  }

  void operator()(KeepWanted& op) {
    for (const int buffer : op.buffers) width(buffer);
    rows_dropped_ = true;
  }

 private:
  // The caller owns the logits, which have no padding, so only a Linear's output may be them.
  int width(int buffer) const {
    require(buffer != program_.logits, "the logits are used as an ordinary buffer");
    return program_.buffer_widths.at(buffer);
  }

  const KVSlot& checked_slot(int index, std::optional<int> rope) const {
    const KVSlot& slot = program_.slots.at(index);
    require(!rope || 2 * program_.ropes.at(*rope).frequencies.size() <= size_t(slot.head_size),
            "a rope is wider than its heads");
    return slot;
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
  bool rows_dropped_ = false;
};

}  // namespace

Program checked_and_padded(Program program) {
  for (const int width : program.buffer_widths) require(width > 0, "a buffer is empty");
  require(size_t(program.logits) < program.buffer_widths.size(), "the logits are no buffer");
  for (const KVSlot& slot : program.slots) {
    require(slot.n_kv_heads > 0 && slot.head_size > 0 && slot.head_size <= kMaxHeadSize,
            "a slot's shape is out of range");
  }
  Checker checker(program);
  for (Operation& operation : program.operations) std::visit(checker, operation);
  return program;
}

}  // namespace nybble
