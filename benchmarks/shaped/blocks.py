"""Random blocks of each GGUF type."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from .entries import N_BLOCKS, RNG


class Scales(NamedTuple):
    at: int = 0  # the byte at which the block's float16 scale starts
    offset: float = 0  # the float16 after it, as the multiple of the scale that centres the codes
    is_signed: bool = False  # random signs centre the types that have no offset


TYPES = {
    "Q4_0": Scales(is_signed=True),
    "Q4_1": Scales(offset=-7.5),
    "Q5_0": Scales(is_signed=True),
    "Q5_1": Scales(offset=-15.5),
    "Q8_0": Scales(),
    "Q2_K": Scales(80, offset=1.5),
    "Q3_K": Scales(108, is_signed=True),
    "Q4_K": Scales(offset=7.5),
    "Q5_K": Scales(offset=15.5),
    "Q6_K": Scales(208, is_signed=True),
    "IQ4_NL": Scales(is_signed=True),
    "IQ4_XS": Scales(is_signed=True),
    **{name: Scales() for name in ("IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S")},
    "IQ1_M": Scales(),  # its scale lies in the top nibbles of its last four words
    "TQ1_0": Scales(52),
    "TQ2_0": Scales(64, is_signed=True),
    "MXFP4": Scales(),  # its scale is one byte, a power of two
    "NVFP4": Scales(),  # it has four scales of one byte, in FP8
    "Q1_0": Scales(),
}


@cache
def block_tile(type_name: str, deviation: float) -> NDArray[np.uint8]:
    """[N_BLOCKS, bytes in a block]"""
    kind = gguf.GGMLQuantizationType[type_name]
    blocks = RNG.integers(256, size=(N_BLOCKS, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    if type_name == "Q8_0":
        blocks[blocks == 128] = 0  # no quantizer writes -128
    sample = _with_scale(blocks[:256], type_name, 1)
    unit = 1 if type_name == "Q1_0" else gguf.dequantize(sample, kind).std()  # Its codes are signs.
    return _with_scale(blocks, type_name, deviation / unit)


def _with_scale(blocks: NDArray[np.uint8], type_name: str, mean: float) -> NDArray[np.uint8]:
    at, offset, is_signed = TYPES[type_name]
    scales = mean * RNG.uniform(0.75, 1.25, (len(blocks), 1))
    if is_signed:
        scales *= RNG.choice([-1, 1], scales.shape)
    if type_name == "IQ1_M":
        nibbles = scales.astype("<f2").view("<u2") >> np.arange(0, 16, 4) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
        return blocks
    if type_name == "MXFP4":
        fields = np.rint(127 + np.log2(scales)).astype(np.uint8)
    elif type_name == "NVFP4":
        fields = np.rint(56 + 8 * np.log2(scales)).clip(1, 126).astype(np.uint8).repeat(4, 1)
    else:
        fields = (scales * ([1, offset] if offset else [1])).astype("<f2").view(np.uint8)
    blocks[:, at : at + fields.shape[1]] = fields
    return blocks
