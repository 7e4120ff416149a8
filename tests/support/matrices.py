"""A random matrix in any layout, with the float64 weights that it stands for."""

import gguf
import numpy as np

from nybble.checkpoints.grouped import GroupedCodes
from nybble.checkpoints.tensor import BLOCKS, FLOAT_ENCODINGS, Tensor
from support.quantized import dequantize

# Where a block's float16 scales lie, if it has anything but one at its start.
_SCALE_OFFSETS = {
    **{name: [0, 2] for name in ("Q4_1", "Q5_1", "Q4_K", "Q5_K")},
    **{"Q2_K": [80, 82], "Q3_K": [108], "Q6_K": [208], "TQ1_0": [52], "TQ2_0": [64]},
    **{name: [] for name in ("MXFP4", "NVFP4", "F8_E4M3", "IQ1_M")},
}


def e4m3_values(codes):
    """By the Open Compute Project's definition, but for its NaN."""
    exponent, fraction = (codes >> 3 & 15).astype(int), (codes & 7) / 8
    sizes = np.where(exponent == 0, fraction / 64, (1 + fraction) * 2.0 ** (exponent - 7))
    return np.where(codes < 128, sizes, -sizes)


def dequantize_blocks(encoding, blocks):
    """With the gguf package or, for types that its releases lack, by their definitions."""
    if encoding == "F8_E4M3":
        values = e4m3_values(blocks)
    elif encoding in ("Q1_0", "Q2_0", "Q2_0_G128"):
        bits = np.unpackbits(blocks[..., 2:], axis=-1, bitorder="little").astype(int)
        levels = 2 * bits if encoding == "Q1_0" else bits[..., ::2] + 2 * bits[..., 1::2]
        values = (levels - 1) * blocks[..., :2].copy().view("float16").astype("float64")
    else:
        kind = gguf.GGMLQuantizationType[encoding]
        values = gguf.dequantize(blocks.reshape(len(blocks), -1), kind)
    return values.reshape(len(blocks), -1).astype("float64")


def _set_scales(blocks, encoding, scales):
    offsets = _SCALE_OFFSETS.get(encoding, [0])
    for offset, values in zip(offsets, scales, strict=False):
        blocks[..., offset : offset + 2] = values.astype("float16").view("uint8")
    if encoding == "IQ1_M":  # Its scale is spread over the top nibbles of its last four words.
        nibbles = scales[0].astype("float16").view("uint16") >> np.arange(0, 16, 4) & 15
        blocks[..., 49::2] = blocks[..., 49::2] & 15 | nibbles << 4


def encoded_matrix(rng, encoding, n_out, n_in, deviation=None):
    """`deviation` is heeded by the types that have float16 scales."""
    block = BLOCKS[encoding]
    shape, row_scales = (n_out, n_in // block.n_weights, block.n_bytes), None
    if encoding in FLOAT_ENCODINGS:
        values = rng.standard_normal((n_out, n_in), dtype="float32") / n_in**0.5
        kind = gguf.GGMLQuantizationType[encoding]
        blocks = gguf.quantize(values, kind).view("uint8").reshape(shape)
    else:
        blocks = rng.integers(0, 256, shape, dtype="uint8")
        if encoding == "MXFP4":
            blocks[..., 0] = blocks[..., 0] % 8 + 118
        elif encoding in ("NVFP4", "F8_E4M3"):
            row_scales = rng.uniform(1e-4, 2e-4, n_out).astype("float32")
            if encoding == "F8_E4M3":
                blocks[blocks & 127 == 127] = 0
        n_scales = max(1, len(_SCALE_OFFSETS.get(encoding, [])))
        scales = rng.standard_normal((n_scales, *shape[:2], 1)) * 1e-3  # some are subnormal
        _set_scales(blocks, encoding, scales)
        if deviation:
            factor = deviation / dequantize_blocks(encoding, blocks).std()
            _set_scales(blocks, encoding, scales * factor)
    dense = dequantize_blocks(encoding, blocks)
    if row_scales is not None:
        dense *= row_scales[:, None]
    tensor = Tensor("weight", encoding, (n_out, n_in), blocks, lambda: None, row_scales=row_scales)
    return tensor, dense


def grouped_matrix(rng, bits, n_out, n_in, group, scale_encoding="F16", *, order=False):
    """`bits` may be "nf4"."""
    packing, bits = ("nf4", 4) if bits == "nf4" else ("stream", bits)
    groups = np.arange(n_in, dtype="int32") // group
    shape = (groups.max() + 1, n_out)
    scales = (rng.uniform(0.5, 1, shape) / 2**bits).astype("float32")
    if scale_encoding != "F32":
        scales = (scales.view("uint32") >> 16 << 16).view("float32")  # exact in both types
    zeros = rng.integers(0, 2**bits, shape, dtype="int16")
    words = rng.integers(0, 2**32, (-(-n_in // 32) * bits, n_out), dtype="uint32")
    groups = rng.permutation(groups) if order else groups
    codes = GroupedCodes(
        packing, bits, words, n_out, groups, scale_encoding, lambda: (scales, zeros)
    )
    blocks = words.view("uint8")[None]
    tensor = Tensor("weight", "grouped", (n_out, n_in), blocks, lambda: None, grouped=codes)
    return tensor, dequantize(tensor)


def affine_matrix(rng, bits, n_out, n_in, group, scale_encoding):
    """`bits` may be "fp8"."""
    packing, bits = ("fp8", 8) if bits == "fp8" else ("affine", bits)
    codes = rng.integers(0, 2**bits, (n_out, n_in), dtype="uint8")
    codes[:2] = [[0], [2**bits - 1]]
    groups = np.arange(n_in, dtype="int32") // group
    scales, biases = rng.integers(-255, 256, (2, n_in // group, n_out)).astype("float32") / 4096
    if packing == "fp8":
        codes[codes & 127 == 127] = 0
        dense = e4m3_values(codes) * scales[groups].T
    else:
        dense = codes * scales[groups].T.astype("float64") + biases[groups].T
    stream = (codes[..., None] >> np.arange(bits) & 1).reshape(n_out, -1)
    words = np.packbits(stream, axis=1, bitorder="little").view("uint32")
    grouped = GroupedCodes(
        packing, bits, words.T, n_out, groups, scale_encoding, lambda: (scales, biases)
    )
    blocks = words.view("uint8")[None]
    return Tensor("weight", packing, dense.shape, blocks, lambda: None, grouped=grouped), dense
