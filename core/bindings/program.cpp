// The operations and slots that make up a Program.
#include "runtime/program.h"

#include "bindings/common.h"
#include "formats/encoding.h"

namespace nybble {
namespace {

std::vector<float> copy_of(const std::optional<Vector>& vector) {
  return vector ? std::vector<float>(vector->data(), vector->data() + vector->size())
                : std::vector<float>();
}

using TableParts = std::vector<Array<const uint8_t, 2>>;

StoredTable join_parts(std::string_view name, const TableParts& parts, const Matrix& rows_in_use) {
  const EncodingInfo& encoding = find_encoding(name);
  const size_t n_blocks = rows_in_use.n_in / encoding.block_weights;
  StoredTable table{std::string(name), n_blocks * encoding.block_bytes, rows_in_use};
  for (const auto& part : parts) {
    require(part.shape(1) == table.row_bytes, "a table's rows have the wrong length");
    table.parts.push_back({part.data(), table.n_rows});
    table.n_rows += part.shape(0);
  }
  return table;
}

void bind_streams(nb::module_& m) {
  nb::class_<MixStreams>(m, "MixStreams").def(nb::init<int, int, int>());
  nb::class_<WriteStreams>(m, "WriteStreams")
      .def(nb::init<int, int, std::optional<int>>(), "source"_a, "out"_a, "gates"_a.none());
  nb::class_<GateByKeys>(m, "GateByKeys").def(nb::init<int, int, int, int>());
  nb::class_<MixBlocks>(m, "MixBlocks")
      .def("__init__", [](MixBlocks* self, std::vector<int> blocks, int out, int first,
                          Vector query, float epsilon) {
        new (self) MixBlocks{std::move(blocks), out, first, copy_of(query), epsilon};
      });
  nb::class_<BlendMessage>(m, "BlendMessage").def(nb::init<int, int, int, int>());
}

void bind_encoders(nb::module_& m) {
  using Optional = std::optional<int>;
  nb::class_<EncoderAttend>(m, "EncoderAttend")
      .def(nb::init<int, int, int, int, int, float, Optional, Optional, int>(), "query"_a, "key"_a,
           "value"_a, "out"_a, "head_size"_a, "scale"_a, "radius"_a.none(), "angles"_a.none(),
           "n_axes"_a);
  nb::class_<WriteAngles>(m, "WriteAngles").def(nb::init<int, Rope>());
  nb::class_<AddTokenTypes>(m, "AddTokenTypes")
      .def(nb::init<int, std::vector<float>, std::vector<float>>());
}

void bind_ngrams(nb::module_& m) {
  using Numbers = std::vector<uint64_t>;
  nb::class_<ReadTokens>(m, "ReadTokens").def(nb::init<int>());
  nb::class_<StoredTable>(m, "StoredTable")
      .def(
          "__init__",
          [](StoredTable* self, std::string_view encoding, const TableParts& parts, Matrix rows) {
            new (self) StoredTable(join_parts(encoding, parts, rows));
          },
          "encoding"_a, "parts"_a.noconvert(), "rows_in_use"_a);
  nb::class_<EmbedStored>(m, "EmbedStored").def(nb::init<int, StoredTable, float>());
  nb::class_<EmbedNgrams>(m, "EmbedNgrams")
      .def(nb::init<int, int, int, StoredTable, Numbers, Numbers, Numbers, int, float>());
}

}  // namespace

void bind_program(nb::module_& m) {
  nb::enum_<Activation>(m, "Activation")
      .value("none", Activation::kNone)
      .value("silu", Activation::kSilu)
      .value("gelu", Activation::kGelu)
      .value("gelu_tanh", Activation::kGeluTanh)
      .value("relu", Activation::kRelu)
      .value("sigmoid", Activation::kSigmoid)
      .value("relu2", Activation::kRelu2)
      .value("clamped_swiglu", Activation::kClampedSwiglu);
  nb::enum_<KVType>(m, "KVType").value("float16", KVType::kFloat16).value("int8", KVType::kInt8);

  using OptionalVector = std::optional<Vector>;
  nb::class_<Embed>(m, "Embed").def(nb::init<Matrix, int, bool, float>());
  nb::class_<Norm>(m, "Norm").def(
      "__init__",
      [](Norm* self, int source, int out, bool subtract_mean, Vector weight, OptionalVector bias,
         float epsilon, bool accumulate, int n_groups) {
        new (self) Norm{source,        out,     subtract_mean, copy_of(weight),
                        copy_of(bias), epsilon, accumulate,    n_groups};
      },
      "source"_a, "out"_a, "subtract_mean"_a, "weight"_a, "bias"_a.none(), "epsilon"_a,
      "accumulate"_a, "n_groups"_a);
  nb::class_<Projection>(m, "Projection")
      .def(
          "__init__",
          [](Projection* self, Matrix weight, int out, OptionalVector bias, Activation activation,
             std::optional<Matrix> gate, OptionalVector gate_bias, bool accumulate, float clip,
             float soft_cap, OptionalVector factors, bool rectified) {
            new (self) Projection{
                weight,     out,  copy_of(bias), activation,       gate,     copy_of(gate_bias),
                accumulate, clip, soft_cap,      copy_of(factors), rectified};
          },
          "weight"_a, "out"_a, "bias"_a = nb::none(), "activation"_a = Activation::kNone,
          "gate"_a = nb::none(), "gate_bias"_a = nb::none(), "accumulate"_a = false,
          "clip"_a = 0.0f, "soft_cap"_a = 0.0f, "factors"_a = nb::none(), "rectified"_a = false)
      .def_rw("gate_cap", &Projection::gate_cap)
      .def_rw("up_cap", &Projection::up_cap);
  nb::class_<SharedExpert>(m, "SharedExpert")
      .def(nb::init<Projection, Projection, std::optional<int>>(), "up"_a, "down"_a,
           "score"_a.none());
  nb::class_<SigmoidRouting>(m, "SigmoidRouting").def(nb::init<std::vector<float>, float, float>());
  nb::class_<Experts>(m, "Experts")
      .def(nb::init<int, int, int, std::vector<Projection>, std::vector<Projection>, int, bool,
                    bool, std::optional<SharedExpert>, bool, std::optional<SigmoidRouting>, bool>(),
           "source"_a, "scores"_a, "out"_a, "ups"_a, "downs"_a, "n_chosen"_a, "renormalize"_a,
           "float_input"_a, "shared"_a.none(), "accumulate"_a, "sigmoid"_a.none(),
           "is_routed"_a = false);
  nb::class_<Gating>(m, "Gating").def(nb::init<int, float>());
  nb::class_<Linear>(m, "Linear")
      .def(
          "__init__",
          [](Linear* self, int source, std::vector<Projection> projections, bool float_input,
             int n_dropped, OptionalVector importance, std::optional<Gating> gating) {
            new (self) Linear{source,    std::move(projections), float_input,
                              n_dropped, copy_of(importance),    gating};
          },
          "source"_a, "projections"_a, "float_input"_a, "n_dropped"_a, "importance"_a.none(),
          "gating"_a.none());
  nb::class_<HeadLinear>(m, "HeadLinear")
      .def(nb::init<int, int, std::vector<Projection>, int, bool>());
  nb::class_<Gate>(m, "Gate").def(nb::init<int, int, int, Activation>());
  nb::class_<Scale>(m, "Scale").def(nb::init<int, int, float, int, bool>());
  nb::class_<Clamp>(m, "Clamp").def(nb::init<int, int, float, float>());
  nb::class_<ScaleByPosition>(m, "ScaleByPosition").def(nb::init<int, float, int>());
  using Floats = std::vector<float>;
  nb::class_<Convolve>(m, "Convolve")
      .def(
          "__init__",
          [](Convolve* self, int source, int out, int slot, Vector taps, OptionalVector bias,
             Activation activation) {
            new (self) Convolve{source, out, slot, copy_of(taps), copy_of(bias), activation};
          },
          "source"_a, "out"_a, "slot"_a, "taps"_a, "bias"_a.none(), "activation"_a)
      .def_rw("tap_offsets", &Convolve::tap_offsets);
  nb::class_<ClipHeads>(m, "ClipHeads").def(nb::init<int, int, Floats, float, float, int>());
  nb::class_<RelativeScores>(m, "RelativeScores")
      .def("__init__", [](RelativeScores* self, int mixes, int extent, Vector profiles) {
        new (self) RelativeScores{mixes, extent, copy_of(profiles)};
      });
  nb::class_<DeltaRule>(m, "DeltaRule")
      .def(nb::init<int, int, int, int, int, int, int, Floats, Floats, bool, float>());
  nb::class_<SelectiveScan>(m, "SelectiveScan")
      .def(nb::init<int, int, int, int, int, Floats, Floats, Floats>());
  nb::class_<StoreKV>(m, "StoreKV")
      .def(nb::init<int, int, int, std::optional<int>>(), "key"_a, "value"_a, "slot"_a,
           "rope"_a.none());
  nb::class_<Attend>(m, "Attend")
      .def(nb::init<int, int, int, std::optional<int>, int, float, int, float, Floats, int, Floats,
                    std::optional<int>>(),
           "query"_a, "out"_a, "slot"_a, "rope"_a.none(), "n_heads"_a, "scale"_a, "window"_a,
           "soft_cap"_a, "slopes"_a, "log_length"_a, "sinks"_a, "blocks"_a = nb::none())
      .def_rw("sink_scores", &Attend::sink_scores)
      .def_rw("relative", &Attend::relative);
  nb::class_<StoreIndex>(m, "StoreIndex").def(nb::init<int, int, int>());
  nb::class_<ChooseBlocks>(m, "ChooseBlocks").def(nb::init<int, int, int, int>());
  bind_streams(m);
  bind_ngrams(m);
  bind_encoders(m);
  m.def("page_index_bytes", &page_index_bytes);
  nb::class_<SelectOutputRows>(m, "SelectOutputRows").def(nb::init<std::vector<int>>());
  nb::class_<Rope>(m, "Rope").def(
      "__init__", [](Rope* self, Vector frequencies, bool adjacent, float magnitude) {
        new (self) Rope{copy_of(frequencies), adjacent, magnitude};
      });
  nb::class_<KVSlot>(m, "KVSlot").def(nb::init<int, int, int, bool, int>());
  nb::class_<RecurrentSlot>(m, "RecurrentSlot")
      .def(nb::init<int, int>())
      .def_prop_ro("n_bytes",
                   [](const RecurrentSlot& self) { return self.n_floats() * sizeof(float); });
  nb::class_<Program>(m, "Program")
      .def(nb::init<std::vector<int>, int, std::vector<Operation>, std::vector<KVSlot>,
                    std::vector<int>, KVType, std::vector<RecurrentSlot>, std::vector<Rope>, int,
                    bool>());
}

}  // namespace nybble
