// The store of experts, the files that it reads, and their router.
#include "bindings/common.h"
#include "runtime/expert_store.h"

namespace nybble {
namespace {

using GivenPart = std::tuple<Matrix, std::optional<std::string_view>, std::optional<Vector>>;
using GivenRange = std::tuple<size_t, uint64_t, size_t>;
using GivenExpert = std::pair<std::vector<GivenPart>, std::vector<GivenRange>>;
using GivenFile = std::tuple<nb::bytes, std::string, bool>;

std::vector<StoredExpert> read_experts(const std::vector<GivenFile>& given_files,
                                       nb::iterable given_experts) {
  std::vector<std::shared_ptr<const File>> files;
  for (const auto& [path, name, is_direct] : given_files) {
    files.push_back(std::make_shared<File>(path.c_str(), name, is_direct));
  }
  std::vector<StoredExpert> experts;
  for (const nb::handle given : given_experts) {
    const auto [parts, ranges] = nb::cast<GivenExpert>(given);
    StoredExpert& expert = experts.emplace_back();
    for (const auto& [matrix, encoding, energies] : parts) {
      expert.parts.push_back(
          {matrix, encoding ? &find_encoding(*encoding) : nullptr,
           energies ? std::span(energies->data(), energies->size()) : std::span<const float>()});
    }
    for (const auto& [file, offset, n_bytes] : ranges) {
      expert.ranges.push_back({files.at(file), offset, n_bytes});
    }
  }
  return experts;
}

// The store calls this without the GIL, on a thread that has its turn at the pool.
ExpertStore::Convert with_gil(nb::callable convert) {
  return [convert = std::move(convert)](int expert, int part, const Matrix& matrix) {
    struct Scope {
      Scope() {
        retake_gil(PyGILState_GetThisThreadState());
        Workers::has_turn = true;
      }
      ~Scope() {
        Workers::has_turn = false;
        PyEval_SaveThread();
      }
    } scope;
    convert(expert, part, Matrix(matrix));
  };
}

// Python's class is this one, so that its methods can take turns at the pool.
struct BoundStore : ExpertStore {
  BoundStore(Workers& workers, const std::vector<GivenFile>& files, nb::iterable experts,
             nb::callable convert, std::optional<std::pair<size_t, int>> bounds)
      : ExpertStore(workers.kernels, workers.pool, read_experts(files, experts),
                    with_gil(std::move(convert)),
                    bounds ? std::optional(Bounds{bounds->first, bounds->second}) : std::nullopt),
        workers(workers) {}

  template <class Work>
  auto in_turn(const Work& work) {
    restart_if_forked();
    return workers.in_turn(work);
  }

  Workers& workers;
};

auto packed(BoundStore& store, int expert) {
  using Bytes = nb::ndarray<nb::numpy, const uint8_t, nb::ndim<1>>;
  std::span<const uint8_t> bytes;
  std::vector<uint8_t> copy;
  store.in_turn([&] {
    store.lend(expert, [&](std::span<const uint8_t> lent) {
      if (store.is_bounded()) copy.assign(lent.begin(), lent.end());
      bytes = lent;
    });
  });
  if (store.is_bounded()) return Bytes(copy.data(), {copy.size()}).cast(nb::rv_policy::copy);
  return Bytes(bytes.data(), {bytes.size()}, nb::find(store)).cast();
}

struct BoundRouter {
  void choose(Array<const float, 2> scores, Array<int64_t, 2> experts,
              Array<float, 2> weights) const {
    const size_t n_rows = scores.shape(0), n_experts = scores.shape(1), n_chosen = experts.shape(1);
    require(n_chosen > 0 && n_chosen <= n_experts && experts.shape(0) == n_rows &&
                weights.size() == experts.size() &&
                (!sigmoid || sigmoid->bias.empty() || sigmoid->bias.size() == n_experts),
            "the choices do not fit their scores");
    const Router router{int(n_experts), int(n_chosen), renormalize, sigmoid};
    std::vector<Choice> choices(n_chosen);
    for (size_t row = 0; row < n_rows; ++row) {
      router.choose(scores.data() + row * n_experts, choices.data());
      for (size_t i = 0; i < n_chosen; ++i) {
        experts(row, i) = choices[i].expert;
        weights.data()[row * n_chosen + i] = choices[i].weight;
      }
    }
  }

  bool renormalize;
  std::optional<SigmoidRouting> sigmoid;
};

}  // namespace

void bind_experts(nb::module_& m) {
  nb::class_<BoundRouter>(m, "Router")
      .def(nb::init<bool, std::optional<SigmoidRouting>>(), "renormalize"_a, "sigmoid"_a.none())
      .def("choose", &BoundRouter::choose, "scores"_a, "experts"_a.noconvert(),
           "weights"_a.noconvert());
  nb::exception<FileError>(m, "FileError");
  nb::class_<BoundStore>(m, "ExpertStore")
      .def(nb::init<Workers&, const std::vector<GivenFile>&, nb::iterable, nb::callable,
                    std::optional<std::pair<size_t, int>>>(),
           "workers"_a, "files"_a, "experts"_a, "convert"_a, "bounds"_a.none(),
           nb::keep_alive<1, 2>())
      .def("serve",
           [](BoundStore& self, Experts& op, int first) {
             op.store = &self;
             op.first_stored = first;
             require(self.holds(op), "the store does not hold the operation's experts");
           })
      .def("add_lookahead",
           [](BoundStore& self, int first, int source, const Matrix& router,
              std::vector<float> bias, std::vector<float> sigmoid_bias, int next_first) {
             self.add_lookahead(
                 first,
                 {source, {router, 0}, std::move(bias), std::move(sigmoid_bias), next_first});
           })
      .def("restart_if_forked", [](BoundStore& self) { self.restart_if_forked(); })
      .def("set_limit",
           [](BoundStore& self, size_t n_bytes) {
             self.restart_if_forked();
             self.set_limit(n_bytes);
           })
      .def("fill",
           [](BoundStore& self, int n) { return self.in_turn([&] { return self.fill(n); }); })
      .def("fetch",
           [](BoundStore& self, const std::vector<int>& experts) {
             self.in_turn([&] { self.fetch(experts); });
           })
      .def("packed", &packed)
      .def("counts", [](const BoundStore& self) {
        const ExpertStore::Counts& counts = self.counts();
        return std::tuple(counts.n_hits.load(), counts.n_misses.load(), counts.n_read_bytes.load());
      });
}

}  // namespace nybble
