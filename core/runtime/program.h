// The core's form of a Plan. models/plan.py describes the operations.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "kernels/kernel_set.h"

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
  int run = 0;  // the weight's length before padding; set by checked_and_padded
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

struct StoreKV {
  int key;
  int value;
  int slot;
  std::optional<int> rope;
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
};

// The projections' own `out` is not used.
struct Experts {
  int source;
  int scores;
  int out;
  std::vector<Projection> ups;
  std::vector<Projection> downs;
  int n_chosen;
  bool renormalize;
  bool float_input;
};

struct KeepWanted {
  std::vector<int> buffers;
};

using Operation = std::variant<Embed, Norm, Linear, StoreKV, Attend, Experts, KeepWanted>;

struct Rope {
  std::vector<float> frequencies;
  bool adjacent;
  float magnitude = 1;
};

struct KVSlot {
  int n_kv_heads;
  int head_size;
};

struct Program {
  std::vector<int> buffer_widths;
  int logits;
  std::vector<KVSlot> slots;
  KVType kv_type;
  std::vector<Rope> ropes;
  std::vector<Operation> operations;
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
          .rectified = projection.rectified};
}

// Throws std::invalid_argument unless all indices and shapes agree. Pads vectors for the kernels.
Program checked_and_padded(Program program);

}  // namespace nybble
