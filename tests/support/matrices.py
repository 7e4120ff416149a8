"""A random matrix in any layout, with the float64 weights that it stands for."""

import gguf
import numpy as np

from nybble.checkpoints.grouped import GroupedCodes
from nybble.checkpoints.tensor import BLOCKS, FLOAT_ENCODINGS, Tensor
from support.quantized import dequantize

_SCALE_OFFSETS = {
    **{name: [0] for name in ("Q8_0", "Q5_0", "Q4_0", "IQ4_NL", "IQ4_XS")},
    **{name: [0, 2] for name in ("Q4_1", "Q5_1", "Q4_K", "Q5_K")},
    **{"Q2_K": [80, 82], "Q3_K": [108], "Q6_K": [208], "MXFP4": []},
}


def encoded_matrix(rng, encoding, n_out, n_in):
    kind, block = gguf.GGMLQuantizationType[encoding], BLOCKS[encoding]
    shape = (n_out, n_in // block.n_weights, block.n_bytes)
    if encoding in FLOAT_ENCODINGS:
        values = rng.standard_normal((n_out, n_in), dtype="float32") / n_in**0.5
        blocks = gguf.quantize(values, kind).view("uint8").reshape(shape)
    else:
        blocks = rng.integers(0, 256, shape, dtype="uint8")
        for offset in _SCALE_OFFSETS[encoding]:
            scales = rng.standard_normal((*shape[:2], 1)) * 1e-3  # some are subnormal
            blocks[..., offset : offset + 2] = scales.astype("float16").view("uint8")
        if encoding == "MXFP4":
            blocks[..., 0] = blocks[..., 0] % 8 + 118
    dense = gguf.dequantize(blocks.reshape(n_out, -1), kind).astype("float64")
    return Tensor("weight", encoding, (n_out, n_in), blocks, lambda: None), dense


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
