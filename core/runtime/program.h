// The core's form of a Plan. models/operations/ describes the operations.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "kernels/kernel_set.h"
#include "runtime/router.h"

namespace nybble {

// Buffers, slots and ropes are named by their index in the Program.

struct Embed {
  Matrix table;
  int out;
  bool by_position;
  float factor = 1;
};

struct Norm {
  int source;
  int out;
  bool subtract_mean;
  std::vector<float> weight;
  std::vector<float> bias;  // or empty
  float epsilon;
  bool accumulate = false;
  int n_groups = 1;
  int run = 0;  // how many values are normalized together; set by checked_and_padded
};

struct Projection {
  Matrix weight;
  int out;
  std::vector<float> bias = {};
  Activation activation = Activation::kNone;
  std::optional<Matrix> gate = {};
  std::vector<float> gate_bias = {};
  bool accumulate = false;
  float clip = 0;  // here and in Attend, 0 turns a setting off
  float soft_cap = 0;
  std::vector<float> factors = {};
  bool rectified = false;
  float gate_cap = 0;
  float up_cap = 0;
};

struct Gating {
  int scores;
  float threshold;
};

struct Linear {
  int source;
  std::vector<Projection> projections;
  bool float_input;
  int n_dropped = 0;                   // of a sparse row's inputs
  std::vector<float> importance = {};  // of each input, if any are dropped
  std::optional<Gating> gating = {};   // its matrices are placed by output
};

// The projections' own `out` is not used.
struct HeadLinear {
  int source;
  int out;
  std::vector<Projection> heads;
  int first;
  bool float_input;
};

struct Gate {
  int source;
  int gate;
  int out;
  Activation activation;
};

struct Scale {
  int source;
  int out;
  float factor;
  int first = 0;  // the first column of the source that is read
  bool accumulate = false;
};

struct Clamp {
  int source;
  int out;
  float least;
  float most;
};

struct ScaleByPosition {
  int buffer;
  float strength;
  int period;
};

struct MixStreams {
  int source;
  int gates;
  int out;
};

struct WriteStreams {
  int source;
  int out;
  std::optional<int> gates;
};

struct GateByKeys {
  int queries;
  int keys;
  int value;
  int out;
};

struct MixBlocks {
  std::vector<int> blocks;
  int out;
  int first;  // the first column of `out` that is written
  std::vector<float> query;
  float epsilon;
};

struct BlendMessage {
  int pair;
  int forget;
  int gain;
  int out;
};

struct ClipHeads {
  int buffer;
  int head_size;
  std::vector<float> scales;  // or empty
  float limit;
  float log_strength;
  int log_floor;
};

struct StoreIndex {
  int key;
  int slot;
  int rope;
};

struct ChooseBlocks {
  int query;
  int out;
  int slot;
  int rope;
};

struct StoreKV {
  int key;
  int value;
  int slot;
  std::optional<int> rope;
};

struct RelativeScores {
  int mixes;
  int extent;
  std::vector<float> profiles;  // [n_profiles][extent], until checked_and_padded lays them out
};

struct Attend {
  int query;
  int out;
  int slot;
  std::optional<int> rope;
  int n_heads;
  float scale;
  int window = 0;
  float soft_cap = 0;
  std::vector<float> slopes = {};
  int log_length = 0;
  std::vector<float> sinks = {};
  std::optional<int> blocks = {};
  std::optional<int> sink_scores = {};
  std::optional<RelativeScores> relative = {};
};

struct Rope {
  std::vector<float> frequencies;
  bool adjacent;
  float magnitude = 1;
};

struct EncoderAttend {
  int query;
  int key;
  int value;
  int out;
  int head_size;
  float scale;
  std::optional<int> radius = {};
  std::optional<int> angles = {};
  int n_axes = 1;
};

struct WriteAngles {
  int out;
  Rope rope;
};

struct AddTokenTypes {
  int out;
  std::vector<float> first;
  std::vector<float> second;
};

// An operation with a recurrent slot lists the buffers that it reads, in the order in which its
// kernel takes them, and says how much scratch memory that kernel needs.
template <class Op>
concept RecurrentOperation = requires(const Op& op) { op.inputs(); };

// The slot has a row for each tap but the last.
struct Convolve {
  int source;
  int out;
  int slot;
  std::vector<float> taps;  // [n_taps][width]
  std::vector<float> bias = {};
  Activation activation = Activation::kNone;
  std::optional<int> tap_offsets = {};

  std::vector<int> inputs() const {
    return tap_offsets ? std::vector{source, *tap_offsets} : std::vector{source};
  }
  size_t scratch_bytes() const { return 0; }
};

// The slot is [n_value_heads * key_size][value_size].
struct DeltaRule {
  int qkv;
  int alpha;
  int beta;
  int out;
  int slot;
  int n_key_heads;
  int key_size;
  std::vector<float> decay;  // for each value head, like alpha_bias
  std::vector<float> alpha_bias;
  bool tiled;
  float epsilon;

  std::array<int, 3> inputs() const { return {qkv, alpha, beta}; }
  size_t scratch_bytes() const { return delta_scratch_bytes(key_size); }
};

// The slot is [n_heads * state_size][head_size].
struct SelectiveScan {
  int xbc;
  int steps;
  int out;
  int slot;
  int n_groups;
  std::vector<float> decay;  // for each head, like the next two
  std::vector<float> step_bias;
  std::vector<float> skip;

  std::array<int, 2> inputs() const { return {xbc, steps}; }
  size_t scratch_bytes() const { return 0; }
};

struct ReadTokens {
  int out;
};

// A matrix's rows as they lie in one or more mapped files.
struct StoredTable {
  struct Part {
    const uint8_t* data;
    uint64_t first_row;
  };

  std::string encoding;
  size_t row_bytes;
  Matrix rows_in_use;  // A step repacks the rows that it needs into this.
  std::vector<Part> parts = {};
  uint64_t n_rows = 0;
};

struct EmbedStored {
  int out;
  StoredTable table;
  float factor;
};

// The slot is one row, with a value for each multiplier but the first.
struct EmbedNgrams {
  int tokens;
  int out;
  int slot;
  StoredTable table;
  std::vector<uint64_t> multipliers;
  std::vector<uint64_t> head_starts;
  std::vector<uint64_t> head_sizes;
  int end_token;
  float factor;

  std::array<int, 1> inputs() const { return {tokens}; }
  size_t scratch_bytes() const { return 0; }
};

struct SharedExpert {
  Projection up;
  Projection down;
  std::optional<int> score;
};

class ExpertStore;

// The projections' own `out` is not used. With a store, an expert's matrices have data only while
// a Fetch of that store has pointed them at it.
struct Experts {
  int source;
  int scores;
  int out;
  mutable std::vector<Projection> ups;
  mutable std::vector<Projection> downs;
  int n_chosen;
  bool renormalize;
  bool float_input;
  std::optional<SharedExpert> shared = {};
  bool accumulate = true;
  std::optional<SigmoidRouting> sigmoid = {};
  bool is_routed = false;  // `scores` then holds what Router::read takes.
  ExpertStore* store = nullptr;
  int first_stored = 0;  // the first expert's number in the store
};

struct SelectOutputRows {
  std::vector<int> buffers;
};

using Operation = std::variant<Embed, Norm, Linear, HeadLinear, Gate, Scale, Clamp, ScaleByPosition,
                               StoreKV, Attend, Convolve, DeltaRule, SelectiveScan, Experts,
                               SelectOutputRows, MixStreams, WriteStreams, GateByKeys, StoreIndex,
                               ChooseBlocks, ReadTokens, EmbedNgrams, EmbedStored, MixBlocks,
                               BlendMessage, ClipHeads, EncoderAttend, WriteAngles, AddTokenTypes>;

struct KVSlot {
  int n_kv_heads;
  int head_size;
  int group = 0;
  bool is_latent = false;
  int index_size = 0;  // of a block's key, if the slot is for sparse attention
};

struct RecurrentSlot {
  int n_rows;
  int width;

  size_t n_floats() const { return size_t(n_rows) * round_up(width, kStripRows); }
};

struct Program {
  std::vector<int> buffer_widths;
  int logits;
  std::vector<Operation> operations;
  std::vector<KVSlot> kv_slots = {};
  std::vector<int> group_windows = {};  // for each cache group; 0 keeps every position
  KVType kv_type = KVType::kFloat16;
  std::vector<RecurrentSlot> recurrent_slots = {};
  std::vector<Rope> ropes = {};
  int max_rows = kMaxTokens;       // in a step; only a program without slots may have more
  bool integer_attention = false;  // for the slots that the kernel set can run that way
};

inline const float* data_or_null(const std::vector<float>& values) {
  return values.empty() ? nullptr : values.data();
}

inline Epilogue epilogue_of(const Projection& projection) {
  return {.bias = data_or_null(projection.bias),
          .gate_bias = data_or_null(projection.gate_bias),
          .activation = projection.activation,
          .clip = projection.clip,
          .soft_cap = projection.soft_cap,
          .factors = data_or_null(projection.factors),
          .accumulate = projection.accumulate,
          .rectified = projection.rectified,
          .gate_cap = projection.gate_cap,
          .up_cap = projection.up_cap};
}

// Throws std::invalid_argument unless all indices and shapes agree. Pads vectors for the kernels.
Program checked_and_padded(Program program);

}  // namespace nybble
