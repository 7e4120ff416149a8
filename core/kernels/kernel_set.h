// Everything that is compiled once per instruction set, as a table of functions over plain data.
// Kernels run on one thread, allocate nothing and trust their arguments.
//
// Same bits: a result depends only on its own token's inputs. Integer sums are exact, and every
// path through a kernel does the float operations of one result in the same order.
#pragma once

#include "kernels/attention_arguments.h"
#include "kernels/encoder_arguments.h"
#include "kernels/low_rank_arguments.h"
#include "kernels/moment_arguments.h"
#include "kernels/product_arguments.h"
#include "kernels/recurrent_arguments.h"

namespace nybble {

struct RoundingGrid;
struct RoundingSpan;

struct Normalization {
  const float* weight;  // padded like a row
  const float* bias;    // likewise, or null
  float epsilon;
  bool subtract_mean;
  bool accumulate;
};

constexpr int kMaxMixedBlocks = 64;

struct KernelSet {
  const char* name;

  // Rounds a row into one token of `input`, for matrices shaped like this one.
  void (*round_input)(const Rows& row, const Matrix& matrix, const Input& input, int token);
  // sums[t] = (token first_token + t) . (strip's rows). `scratch` has kUnpackBytes. The matrix
  // is in strips, or in bands that take floats. Unless its data is null, `upcoming` is where the
  // results will go, which is prefetched.
  void (*multiply)(const Matrix& matrix, int strip, const Input& input, int first_token,
                   int n_tokens, StripSums sums, uint8_t* scratch, const Rows& upcoming);
  // Writes a strip's columns of n_tokens rows. `gate_sums` may be null.
  void (*finish)(const Epilogue& epilogue, int strip, const StripSums sums,
                 const StripSums gate_sums, int n_tokens, const Rows& out);
  // Writes kRankMultiple columns of `hidden`, [token][rank], which is scale * down * x.
  void (*lora_down)(const LowRank& update, int first_rank, const Rows& x, int n_tokens,
                    float* hidden);
  // Adds one strip of up * hidden to `sums`, [token][kStripRows].
  void (*lora_up)(const LowRank& update, int strip, const float* hidden, int n_tokens, float* sums);
  // out = (or +=) one row of the matrix. A matrix with a Hadamard transform cannot accumulate.
  void (*gather)(const Matrix& matrix, int row, bool accumulate, float* out, uint8_t* scratch);
  void (*normalize)(const Normalization& norm, const float* x, int width, float* out);
  // out = x * activation(gate). All three are padded, and `out` may be either of the others.
  void (*gate)(Activation activation, const float* x, const float* gate, int width, float* out);
  // `width` is a multiple of the transform's size and of kGroupSize, and `out` may be x.
  void (*hadamard)(const Hadamard& transform, bool is_inverse, const float* x, int width,
                   float* out);
  // out = the sum over the streams of stream * sigmoid(gate). `width` is that of one stream.
  void (*mix_streams)(const float* streams, const float* gates, int n_streams, int width,
                      float* out);
  // `width` is a multiple of kGroupSize.
  void (*mix_blocks)(const float* const* blocks, int n_blocks, const float* query, int width,
                     float epsilon, float* out);
  // x = factor * (x * scales, shortened to the length `limit`). `scales` may be null.
  void (*clip_head)(const float* scales, int size, float limit, float factor, float* x);
  // Fills `out` with a float strip, [padded n_in][32].
  void (*read_strip)(const Matrix& matrix, int strip, float* out);

  // out = x, but for up to n_dropped inputs of the least |x * importance|. All three are padded.
  void (*thin)(const float* x, const float* importance, int width, int n_dropped, float* out);
  void (*list_inputs)(const Rows& row, const Matrix& matrix, InputList& list);
  // sums = list . (band's rows). `scratch` has kBandScratchBytes.
  void (*multiply_band)(const Matrix& matrix, int band, const InputList& list, float* sums,
                        uint8_t* scratch);
  // One slice of a quantized matrix, from strips to bands and back.
  void (*spread_slice)(const Matrix& strips, int slice, const Matrix& banded);
  void (*restore_slice)(const Matrix& banded, int slice, uint8_t* strips);

  bool has_short_dot;  // whether int16 products are faster than float ones
  void (*store_kv)(const HeadLayout& head, const float* key, const float* value,
                   const Rotation& rotation, uint8_t* page_head, int slot);
  // The whole of a tile's attention.
  void (*attend)(const AttentionTile& tile, uint8_t* scratch);
  // The same bits in pieces: each segment's partials, [query][partial_floats], and then their
  // merge.
  void (*attend_segment)(const AttentionTile& tile, int segment, float* partials, uint8_t* scratch);
  void (*merge_segments)(const AttentionTile& tile, float* partials);

  // `scratch` has kEncoderScratchBytes.
  void (*attend_in_encoder)(const EncoderTile& tile, uint8_t* scratch);

  void (*store_index)(const float* key, int size, const Rotation& rotation, uint8_t* page_index,
                      int block);
  // Writes scores[first..end), and anything up to the next multiple of 32, which `first` is too.
  void (*score_blocks)(const IndexQuery& query, int first, int end, float* scores);
  // Lists the blocks with the highest scores in rising order. A tie goes to the lower number.
  void (*choose_blocks)(float* scores, int n_blocks, int n_chosen, float* chosen);

  // Convolves the channels from `first` to `end`, which are multiples of kStripRows.
  void (*convolve)(const Convolution& convolution, const Recurrence& run, int first, int end);
  // These two take up to kPieceTokens tokens. `scratch` has delta_scratch_bytes.
  void (*delta_rule)(const DeltaHead& head, const Recurrence& run, uint8_t* scratch);
  void (*selective_scan)(const ScanHead& head, const Recurrence& run);

  // Quantizes one block of a float strip, [its inputs][32], given each input's energy. Returns
  // false if a weight is not finite or is too large for a float16 scale.
  bool (*quantize_block)(Layout source, const uint8_t* weights, const float* energies,
                         const Matrix& matrix, int strip, int block);
  // Chooses the codes of `nybble quantize`. `scratch` has kRoundingScratchBytes.
  void (*round_span)(const RoundingGrid& grid, const RoundingSpan& span, uint8_t* scratch);

  // Rounds x, [kMomentTokens][kMomentChannels], with each token multiplied by its weight.
  void (*round_moments)(const float* x, const float* weights, MomentBlock& out);
  // out[i][j] += the sum over the tokens of left's channel i times right's channel j.
  void (*add_moments)(const MomentBlock& left, const MomentBlock& right, float* out);

  // The machine's limits: reading a multiple of 512 bytes, and a loop of the byte dot product on
  // registers alone, which returns how many multiplications it did.
  uint32_t (*read_memory)(const uint8_t* data, size_t n_bytes);
  double (*repeat_dot)(int n_rounds);

  float (*largest)(const float* x, int n);  // NaN if any is
  // weights = exp((x - shift) * factor). Returns their sum.
  double (*exponentiate)(const float* x, int n, float shift, float factor, float* weights);
  // The first index from `start` on with x >= threshold, or n.
  int (*find_at_least)(const float* x, int start, int n, float threshold);
};

}  // namespace nybble
