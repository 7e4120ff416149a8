// Bands whose runs are read as floats: float weights, and transposed ones. Each output adds its
// inputs in order, as float_product.h does, so leaving out the zeros changes nothing.
#pragma once

#include "kernels/sparse/inputs.h"

namespace nybble::NYBBLE_ISA {

template <class Visit>
NYBBLE_INLINE void with_run_layout(Layout layout, Visit visit) {
  if (layout == Layout::kF32) return visit.template operator()<Layout::kF32>();
  if (layout == Layout::kF16) return visit.template operator()<Layout::kF16>();
  if (layout == Layout::kBF16) return visit.template operator()<Layout::kBF16>();
  if (layout == Layout::kFlat4) return visit.template operator()<Layout::kFlat4>();
  visit.template operator()<Layout::kFlat8>();
}

template <Layout kLayout>
struct Run {
  static constexpr LayoutTraits kTraits = traits_of(kLayout);
  static constexpr int kStripBytes = kStripRows * kTraits.bits / 8;

  NYBBLE_INLINE const uint8_t* scales(const Band& band, const uint8_t* run) {
    return run + band.n_rows / kStripRows * kStripBytes;
  }

  // Vector v of a strip's weights.
  NYBBLE_INLINE Floats read(const uint8_t* run, int strip, int v, const float* scale) {
    const uint8_t* from = run + strip * kStripBytes;
    const int first = v * kLanes;
    if constexpr (kLayout == Layout::kF32) return load<Floats>(from + 4 * first);
    if constexpr (kLayout == Layout::kF16) return load_f16(from + 2 * first);
    if constexpr (kLayout == Layout::kBF16) return (Floats)(load_u16(from + 2 * first) << 16);
    if constexpr (!kTraits.is_float) {
      const Ints bytes = load_i8(from + first % kStripBytes);
      const Ints codes = bytes >> first / kStripBytes * 4 & ((1 << kTraits.bits) - 1);
      return fma(to_floats(codes), splat(*scale), splat(*scale) * float(-kTraits.zero));
    }
  }
};

template <Layout kLayout>
void multiply_float_band(const Band& band, const InputList& list, float* __restrict out) {
  using Reader = Run<kLayout>;
  const int n_strips = band.n_rows / kStripRows, n_ahead = inputs_ahead(band);
  for (int first = 0; first < list.n_listed; first += 4) {
    const uint8_t *runs[4], *upcoming[4];
    Floats x[4];
    float scales[4][kMostBandRows / kStripRows];
    NYBBLE_UNROLL
    for (int i = 0; i < 4; ++i) {
      runs[i] = band.run(list.indices[first + i]);
      upcoming[i] = band.run(list.indices[first + n_ahead + i]);
      x[i] = splat(static_cast<const float*>(list.values)[first + i]);
      for (int strip = 0; !Reader::kTraits.is_float && strip < n_strips; strip += kLanes) {
        prefetch(Reader::scales(band, upcoming[i]), 2 * strip);
        store(scales[i] + strip, load_f16(Reader::scales(band, runs[i]) + 2 * strip));
      }
    }
    for (int strip = 0; strip < n_strips; ++strip) {
      for (int byte = 0;
           strip * Reader::kStripBytes % kLineBytes == 0 && byte < Reader::kStripBytes;
           byte += kLineBytes) {
        NYBBLE_UNROLL
        for (int i = 0; i < 4; ++i) prefetch(upcoming[i], strip * Reader::kStripBytes + byte);
      }
      NYBBLE_UNROLL
      for (int v = 0; v < kStripVectors; ++v) {
        float* place = out + strip * kStripRows + v * kLanes;
        Floats sums = load<Floats>(place);
        NYBBLE_UNROLL
        for (int i = 0; i < 4; ++i) {
          sums = fma(x[i], Reader::read(runs[i], strip, v, scales[i] + strip), sums);
        }
        store(place, sums);
      }
    }
  }
}

// Fills `out` with a float strip, [n_inputs][32].
static void read_band_strip(const Matrix& matrix, int strip, int first_input, int n_inputs,
                            float* out) {
  constexpr int kInputsAhead = 32;
  const Band band = find_band(matrix, strip * kStripRows / matrix.band_rows);
  strip -= band.first_row / kStripRows;
  with_run_layout(matrix.layout, [&]<Layout kLayout>() {
    using Reader = Run<kLayout>;
    const size_t ahead = kInputsAhead * band.run_bytes;
    for (int k = 0; k < n_inputs; ++k) {
      const uint8_t* run = band.run(first_input + k);
      for (int byte = 0; byte < Reader::kStripBytes; byte += kLineBytes) {
        prefetch(run, ahead + strip * Reader::kStripBytes + byte);
      }
      float scales[kLanes];
      if constexpr (!Reader::kTraits.is_float) {
        const uint8_t* halves = Reader::scales(band, run) + 2 * (strip - strip % kLanes);
        prefetch(halves, ahead);
        store(scales, load_f16(halves));
      }
      NYBBLE_UNROLL
      for (int v = 0; v < kStripVectors; ++v) {
        store(out + k * kStripRows + v * kLanes,
              Reader::read(run, strip, v, scales + strip % kLanes));
      }
    }
  });
}

}  // namespace nybble::NYBBLE_ISA
