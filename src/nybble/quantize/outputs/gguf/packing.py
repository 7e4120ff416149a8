"""Codes and scales as the bytes of GGUF's blocks."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble.checkpoints.tensor import BLOCKS
from nybble.quantize.coded import Coded
from nybble.quantize.grids.codebooks import UNITS, split_codes

Bytes = NDArray[np.uint8]


def pack(coded: Coded, rows: slice | NDArray[np.intp] = slice(None)) -> Bytes:
    """[n_rows, row_bytes]"""
    kind, picked = coded.grid.kind, coded.codes[rows]
    codes = picked.reshape(-1, BLOCKS[kind].n_weights)

    def field(name: str, dtype: str) -> Bytes:
        values: NDArray[Any] = np.ascontiguousarray(coded.parameters[name][rows], dtype)
        return values.reshape(len(codes), -1).view(np.uint8)

    floats = [field(name, "<f2") for name in ("scales", "offsets") if name in coded.parameters]
    if kind == "Q8_0":
        fields = [*floats, codes ^ 128]
    elif kind in ("Q4_0", "Q4_1", "IQ4_NL"):
        fields = [*floats, _weave(codes, 4, 16)]
    elif kind in ("Q5_0", "Q5_1"):
        fields = [*floats, _weave(codes >> 4, 1, 1), _weave(codes, 4, 16)]
    elif kind == "IQ4_XS":
        smalls = field("small_scales", "i1") + 32
        fields = [*floats, _weave(smalls >> 4, 2, 1), _weave(smalls, 4, 1), _weave(codes, 4, 16)]
    elif kind in UNITS:
        fields = [*floats, *_codebook_fields(kind, codes, field("small_scales", "i1"))]
    elif kind == "Q2_K":
        pairs = field("small_scales", "i1") | field("small_offsets", "i1") << 4
        fields = [pairs.astype(np.uint8), _weave(codes, 2, 32), *floats]
    elif kind == "Q3_K":
        smalls = field("small_scales", "i1") + 32
        fields = [_weave(codes >> 2, 1, 32), _weave(codes, 2, 32)]
        fields += [_weave(smalls, 4, 8), _weave(smalls >> 4, 2, 4), *floats]
    elif kind == "Q6_K":
        fields = [_weave(codes, 4, 64), _weave(codes >> 4, 2, 32)]
        fields += [field("small_scales", "i1"), *floats]
    else:
        smalls = _six_bit_pairs(field("small_scales", "i1"), field("small_offsets", "i1"))
        fifth_bits = {"Q4_K": [], "Q5_K": [_weave(codes >> 4, 1, 32)]}[kind]
        fields = [*floats, smalls, *fifth_bits, _weave(codes, 4, 32)]
    return np.concatenate(fields, axis=1, dtype=np.uint8).reshape(len(picked), -1)


def _codebook_fields(kind: str, codes: Bytes, odd_scales: Bytes) -> list[Bytes]:
    smalls = odd_scales >> 1
    indices, is_negative = split_codes(kind, codes)
    lows, highs = indices.astype(np.uint8), (indices >> 8).astype(np.uint8)
    signs = _weave(is_negative, 1, 1)
    if kind == "IQ3_S":
        return [lows, _weave(highs, 1, 1), signs, _weave(smalls, 4, 1)]
    if kind == "IQ2_S":
        return [lows, signs, _weave(highs, 2, 1), _weave(smalls, 4, 1)]
    # In IQ3_XXS a group's word has 7 signs for each of its four runs, and then its small scale.
    sevens = (signs & 127).reshape(*smalls.shape, 4) @ 128 ** np.arange(4)
    return [lows, (sevens | smalls.astype(np.int64) << 28).astype("<u4").view(np.uint8)]


def _weave(values: NDArray[Any], bits: int, run: int) -> Bytes:
    """The low `bits` of each value. Runs of `run` values share `run` bytes, the first lowest."""
    runs = (values & (1 << bits) - 1).reshape(len(values), -1, 8 // bits, run)
    woven: Bytes = runs[:, :, 0].copy()
    for index in range(1, 8 // bits):
        woven |= runs[:, :, index] << index * bits
    return woven.reshape(len(values), -1)


def _six_bit_pairs(scales: Bytes, offsets: Bytes) -> Bytes:
    """The first four of each get a byte, whose top bits go to the last four, with a nibble each."""
    firsts = [values[:, :4] | values[:, 4:] >> 4 << 6 for values in (scales, offsets)]
    return np.concatenate([*firsts, scales[:, 4:] & 15 | offsets[:, 4:] << 4], axis=1)
