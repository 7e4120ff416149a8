// Matrices, and the threads that fill them.
#include <bit>

#include "bindings/common.h"
#include "formats/codebook.h"
#include "formats/grouped.h"
#include "formats/rearrange.h"
#include "formats/repack.h"
#include "runtime/mapping_guard.h"
#include "runtime/memory.h"
#include "runtime/probes.h"

namespace nybble {
namespace {

Matrix checked_shape(Layout layout, int n_out, int n_in, int block_groups, Layout scale_type,
                     Placement placement, int band_rows = kSliceRows) {
  require(n_out > 0 && n_in > 0 && std::max(n_out, n_in) <= 1 << 24,
          "a matrix's size is out of range");
  require(
      block_groups > 0 && kMostBlockGroups % block_groups == 0 && traits_of(scale_type).is_float,
      "a block's shape is out of range");
  return placed(shape_matrix(layout, n_out, n_in, block_groups, scale_type), placement, band_rows);
}

void bind_probes(nb::module_& m) {
  m.def("time_reading", [](Workers& workers, Array<const uint8_t, 1> memory) {
    return workers.in_turn([&] {
      return time_reading(workers.kernels, workers.pool, {memory.data(), memory.size()});
    });
  });
  m.def("time_dot_products", [](Workers& workers) {
    return workers.in_turn([&] { return time_dot_products(workers.kernels, workers.pool); });
  });
}

}  // namespace

void bind_weights(nb::module_& m) {
  nb::enum_<Layout>(m, "Layout")
      .value("F32", Layout::kF32)
      .value("F16", Layout::kF16)
      .value("BF16", Layout::kBF16)
      .value("FLAT4", Layout::kFlat4)
      .value("FLAT5", Layout::kFlat5)
      .value("FLAT6", Layout::kFlat6)
      .value("FLAT8", Layout::kFlat8)
      .value("OFFSET4", Layout::kOffset4)
      .value("OFFSET5", Layout::kOffset5)
      .value("FLATIQ4", Layout::kFlatIQ4)
      .value("FLATFP4", Layout::kFlatFP4)
      .value("NESTED2", Layout::kNested2)
      .value("NESTED3", Layout::kNested3)
      .value("NESTED4", Layout::kNested4)
      .value("NESTED5", Layout::kNested5)
      .value("NESTED6", Layout::kNested6)
      .value("NESTEDIQ4", Layout::kNestedIQ4)
      .value("GROUPED2", Layout::kGrouped2)
      .value("GROUPED3", Layout::kGrouped3)
      .value("GROUPED4", Layout::kGrouped4)
      .value("GROUPED8", Layout::kGrouped8)
      .value("GROUPEDNF4", Layout::kGroupedNF4)
      .value("TERNARY", Layout::kTernary)
      .value("NESTEDFP4", Layout::kNestedFP4)
      .value("GROUPEDFP8", Layout::kGroupedFP8)
      .value("AFFINE2", Layout::kAffine2)
      .value("AFFINE3", Layout::kAffine3)
      .value("AFFINE4", Layout::kAffine4)
      .value("AFFINE5", Layout::kAffine5)
      .value("AFFINE6", Layout::kAffine6)
      .value("AFFINE8", Layout::kAffine8)
      .value("BINARY", Layout::kBinary)
      .value("BASE3", Layout::kBase3)
      .value("IQ3S", Layout::kIQ3S)
      .value("IQ3XXS", Layout::kIQ3XXS)
      .value("IQ2S", Layout::kIQ2S)
      .value("IQ2XS", Layout::kIQ2XS)
      .value("IQ2XXS", Layout::kIQ2XXS)
      .value("IQ1S", Layout::kIQ1S)
      .value("IQ1M", Layout::kIQ1M);
  nb::enum_<Packing>(m, "Packing")
      .value("stream", Packing::kStream)
      .value("signed", Packing::kSigned)
      .value("nf4", Packing::kHighNibbleFirst)
      .value("awq", Packing::kAwq);
  nb::enum_<Placement>(m, "Placement")
      .value("strips", Placement::kStrips)
      .value("by_input", Placement::kByInput)
      .value("transposed", Placement::kTransposed)
      .value("by_output", Placement::kByOutput);
  m.attr("STRIP_ROWS") = kStripRows;
  m.attr("SLICE_ROWS") = kSliceRows;
  m.attr("MAX_BAND_ROWS") = kMostBandRows;
  m.def("lossless_layout",
        [](std::string_view encoding) { return find_encoding(encoding).layout; });
  m.def("can_skip_weights", [](Layout layout) { return layout <= kLastSkippingLayout; });
  m.def("matrix_bytes", [](Layout layout, int n_out, int n_in, int block_groups, Layout scale_type,
                           Placement placement) {
    return matrix_bytes(checked_shape(layout, n_out, n_in, block_groups, scale_type, placement));
  });
  m.def("allocate", [](size_t n_bytes) {
    auto* memory = new Memory(n_bytes);
    nb::capsule owner(memory, [](void* owned) noexcept { delete static_cast<Memory*>(owned); });
    return nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>>(memory->as(), {n_bytes}, owner);
  });

  nb::class_<MappingGuard>(m, "MappingGuard")
      .def(
          "__init__",
          [](MappingGuard* self, Array<const uint8_t, 1> mapping) {
            new (self) MappingGuard(mapping.data(), mapping.size());
          },
          "mapping"_a.noconvert(), nb::keep_alive<1, 2>())
      .def_prop_ro("has_failed", &MappingGuard::has_failed);

  nb::class_<Codebook>(m, "Codebook")
      .def("__init__", [](Codebook* self, Array<const uint8_t, 2> ranks) {
        new (self) Codebook(make_codebook({ranks.data(), ranks.size()}, ranks.shape(1)));
      });

  nb::class_<Matrix>(m, "Matrix")
      .def(
          "__init__",
          [](Matrix* self, Layout layout, int n_out, int n_in, int block_groups, Layout scale_type,
             Placement placement, std::optional<Array<uint8_t, 1>> storage, int band_rows) {
            Matrix matrix =
                checked_shape(layout, n_out, n_in, block_groups, scale_type, placement, band_rows);
            matrix.data = storage ? storage->data() : nullptr;
            require(!storage || (storage->size() == matrix_bytes(matrix) &&
                                 uintptr_t(matrix.data) % 4 == 0),
                    "the storage does not fit the matrix");
            new (self) Matrix(matrix);
          },
          "layout"_a, "n_out"_a, "n_in"_a, "block_groups"_a, "scale_type"_a, "placement"_a,
          "storage"_a.noconvert().none(), "band_rows"_a = kSliceRows)
      .def(
          "set_order",
          [](Matrix& self, Array<const int32_t, 1> order, int source_width) {
            const auto fits = [&](int32_t index) { return index >= -1 && index < source_width; };
            require(order.size() == size_t(self.n_in) && self.n_in % kGroupSize == 0 &&
                        std::all_of(order.data(), order.data() + order.size(), fits),
                    "the order does not fit the matrix");
            self.order = order.data();
            self.source_width = source_width;
          },
          "order"_a.noconvert(), "source_width"_a)
      .def("set_codebook",
           [](Matrix& self, const Codebook& codebook) { self.codebook = &codebook; })
      .def(
          "set_hadamard",
          [](Matrix& self, Vector factors, int size) {
            require(factors.size() == size_t(self.n_in) && std::has_single_bit(unsigned(size)) &&
                        self.n_in % std::max(size, kGroupSize) == 0 &&
                        self.placement == Placement::kStrips,
                    "the transform does not fit the matrix");
            self.hadamard = {factors.data(), size};
          },
          "factors"_a.noconvert(), "size"_a)
      .def(
          "set_row_scales",
          [](Matrix& self, Vector scales) {
            require(scales.size() == size_t(count_strips(self)) * kStripRows &&
                        self.placement == Placement::kStrips,
                    "the scales do not fit the matrix");
            self.row_scales = scales.data();
          },
          "scales"_a.noconvert());

  nb::class_<Workers>(m, "Workers")
      .def(nb::init<std::string_view, int>())
      .def_prop_ro("isa", [](const Workers& self) { return self.kernels.name; })
      .def_prop_ro("n_threads", [](const Workers& self) { return self.pool.n_threads(); })
      .def(
          "repack",
          [](Workers& self, const Matrix& matrix, int first_row, std::string_view encoding,
             Array<const uint8_t, 2> rows, std::optional<Vector> energies) {
            const EncodingInfo& info = find_encoding(encoding);
            const auto given =
                energies ? std::span(energies->data(), energies->size()) : std::span<const float>();
            return self.in_turn([&] {
              return repack(self.kernels, self.pool, info, {rows.data(), rows.size()}, first_row,
                            matrix, given);
            });
          },
          "matrix"_a, "first_row"_a, "encoding"_a, "rows"_a, "energies"_a = nb::none())
      .def(
          "rearrange",
          [](Workers& self, const Matrix& strips, const Matrix& target) {
            return self.in_turn([&] { return rearrange(self.kernels, self.pool, strips, target); });
          })
      .def("read_strip",
           [](Workers& self, const Matrix& matrix, int strip) {
             require(matrix.placement == Placement::kStrips && strip >= 0 &&
                         strip < count_strips(matrix),
                     "no such strip");
             std::vector<float> values(size_t(matrix.n_groups) * kGroupSize * kStripRows);
             self.kernels.read_strip(matrix, strip, values.data());
             return nb::ndarray<nb::numpy, float, nb::ndim<2>>(values.data(),
                                                               {size_t(matrix.n_in), kStripRows})
                 .cast();
           })
      .def("repack_grouped", [](Workers& self, const Matrix& matrix, Packing packing,
                                nb::ndarray<const uint32_t, nb::ndim<2>, nb::device::cpu> words,
                                Array<const uint8_t, 2> scales, Array<const uint8_t, 2> offsets) {
        const GroupedSource source{packing,
                                   reinterpret_cast<const uint8_t*>(words.data()),
                                   {words.shape(0), words.shape(1)},
                                   {4 * words.stride(0), 4 * words.stride(1)},
                                   {scales.data(), scales.size()},
                                   {offsets.data(), offsets.size()}};
        return self.in_turn([&] { return repack_grouped(self.pool, source, matrix); });
      });
  bind_probes(m);
}

}  // namespace nybble
