// Compiled once per instruction set: see simd/vector.h.
#include "kernels/kernel_set.h"

#include "kernels/attention.h"
#include "kernels/block_attention.h"
#include "kernels/block_index.h"
#include "kernels/block_residual.h"
#include "kernels/encoder_attention.h"
#include "kernels/epilogue.h"
#include "kernels/integer_attention.h"
#include "kernels/low_rank.h"
#include "kernels/moments.h"
#include "kernels/norm.h"
#include "kernels/probes.h"
#include "kernels/products.h"
#include "kernels/quantize.h"
#include "kernels/recurrent.h"
#include "kernels/rounding/span.h"
#include "kernels/scan.h"
#include "kernels/state_space.h"
#include "kernels/streams.h"

namespace nybble::NYBBLE_ISA {

extern constinit const KernelSet kKernels = {
    .name = NYBBLE_ISA_NAME,
    .round_input = round_input,
    .multiply = multiply,
    .finish = finish,
    .lora_down = low_rank::down,
    .lora_up = low_rank::up,
    .gather = gather,
    .normalize = normalize,
    .gate = apply_gate,
    .hadamard = hadamard,
    .mix_streams = mix_streams,
    .mix_blocks = mix_blocks,
    .clip_head = clip_head,
    .read_strip = read_strip,
    .thin = thin,
    .list_inputs = list_inputs,
    .multiply_band = multiply_band,
    .spread_slice = spread_slice,
    .restore_slice = restore_slice,
    .has_short_dot = kHasShortDot,
    .store_kv = store_kv,
    .attend = attend,
    .attend_segment = attend_segment,
    .merge_segments = merge_segments,
    .attend_in_encoder = encoder::attend_tile,
    .store_index = store_index,
    .score_blocks = score_blocks,
    .choose_blocks = choose_blocks,
    .convolve = convolve,
    .delta_rule = delta_rule,
    .selective_scan = selective_scan,
    .quantize_block = quantize_block,
    .round_span = round_span,
    .round_moments = moments::round_block,
    .add_moments = moments::add_products,
    .read_memory = read_memory,
    .repeat_dot = repeat_dot,
    .largest = largest,
    .exponentiate = exponentiate,
    .find_at_least = find_at_least,
};

}  // namespace nybble::NYBBLE_ISA
