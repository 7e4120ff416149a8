"""How each safetensors format stores one matrix."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .entries import N_BLOCKS, N_FLOATS, RNG, Entry, exact, floats, scale_tile, tiled

Matrix = Callable[[str, int, int], Iterator[Entry]]  # from its stem, n_out and n_in

_NF4_BLOCK = 64
_NF4_LEVELS = np.array(
    [
        *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.09105004, 0.0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    ],
    "<f4",
)


class Packing(NamedTuple):
    matrix: Matrix
    settings: dict[str, object]  # the config's quantization_config
    scales_activations: bool = False


def _awq(group_size: int) -> Packing:
    words = RNG.integers(-(1 << 31), 1 << 31, N_FLOATS).astype("<i4")

    def matrix(stem: str, n_out: int, n_in: int) -> Iterator[Entry]:
        n_groups = n_in // group_size
        scale = 1 / (6.5 * n_in**0.5)  # a random code less a random zero point deviates by 6.5
        yield tiled(f"{stem}.qweight", (n_in, n_out // 8), words)
        yield tiled(f"{stem}.qzeros", (n_groups, n_out // 8), words)
        yield tiled(f"{stem}.scales", (n_groups, n_out), scale_tile(scale))

    settings = {"bits": 4, "group_size": group_size, "version": "gemm", "zero_point": True}
    return Packing(matrix, {"quant_method": "awq", **settings}, scales_activations=True)


def _gptq(bits: int, group_size: int, is_reordered: bool = False) -> Packing:
    """Symmetric, with v1 zero points, as most uploads are."""
    middle = 1 << bits - 1
    codes = RNG.integers(1, 2 * middle, (N_BLOCKS, 32))  # without 0 they centre on the middle
    runs, deviation = _pack_runs(codes, bits), float(codes.std())
    zeros = _pack_runs(np.full((N_BLOCKS, 32), middle - 1), bits)

    @cache
    def words(n_out: int) -> NDArray[Any]:
        """The words of a run lie in consecutive rows, so the tile holds whole rows."""
        return runs[RNG.integers(N_BLOCKS, size=(61, n_out))].transpose(0, 2, 1).copy()

    def matrix(stem: str, n_out: int, n_in: int) -> Iterator[Entry]:
        n_groups = n_in // group_size
        order = RNG.permutation(n_in) if is_reordered else np.arange(n_in)
        yield tiled(f"{stem}.qweight", (n_in * bits // 32, n_out), words(n_out))
        yield tiled(f"{stem}.qzeros", (n_groups, n_out * bits // 32), zeros, is_layout=True)
        yield tiled(f"{stem}.scales", (n_groups, n_out), scale_tile(n_in**-0.5 / deviation))
        yield exact(f"{stem}.g_idx", (order // group_size).astype("<i4"))

    settings = {"bits": bits, "group_size": group_size, "desc_act": is_reordered, "sym": True}
    return Packing(matrix, {"quant_method": "gptq", **settings})


def _pack_runs(codes: NDArray[Any], bits: int) -> NDArray[Any]:
    """[n, 32] codes to [n, bits] words, lowest bit first."""
    digits = np.unpackbits(codes.astype(np.uint8)[..., None], -1, bits, bitorder="little")
    return np.packbits(digits.reshape(len(codes), -1), -1, bitorder="little").view("<i4")


def _nf4(_group_size: int) -> Packing:
    odds = np.ones(16)
    odds[0] += _NF4_LEVELS.sum()  # the levels lean upwards; more of -1 brings the mean to 0
    codes = RNG.choice(16, (2, N_FLOATS), p=odds / odds.sum()).astype(np.uint8)
    pairs, deviation = codes[0] << 4 | codes[1], float(_NF4_LEVELS[codes].std())

    def matrix(stem: str, n_out: int, n_in: int) -> Iterator[Entry]:
        name, scales = f"{stem}.weight", scale_tile(n_in**-0.5 / deviation, "<f4")
        state = {"quant_type": "nf4", "blocksize": _NF4_BLOCK, "dtype": "float16"}
        text = json.dumps({**state, "shape": [n_out, n_in]}).encode()
        yield tiled(name, (n_out * n_in // 2, 1), pairs)
        yield tiled(f"{name}.absmax", (n_out * n_in // _NF4_BLOCK,), scales)
        yield exact(f"{name}.quant_map", _NF4_LEVELS)
        yield exact(f"{name}.quant_state.bitsandbytes__nf4", np.frombuffer(text, np.uint8))

    settings = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": False}
    return Packing(matrix, {"quant_method": "bitsandbytes", "load_in_4bit": True, **settings})


def _fp8(_group_size: int) -> Packing:
    """Codes of sizes from 1 to 2 have a scale for each block of 128 by 128."""
    codes = (RNG.integers(256, size=N_FLOATS) & 0x87 | 0x38).astype(np.uint8)

    def matrix(stem: str, n_out: int, n_in: int) -> Iterator[Entry]:
        blocks = -(-n_out // 128), -(-n_in // 128)
        yield tiled(f"{stem}.weight", (n_out, n_in), codes)._replace(dtype="F8_E4M3")
        yield tiled(f"{stem}.weight_scale_inv", blocks, scale_tile(0.7 * n_in**-0.5, "<f4"))

    return Packing(matrix, {"quant_method": "fp8", "weight_block_size": [128, 128]})


def float_matrix(stem: str, n_out: int, n_in: int) -> Iterator[Entry]:
    yield floats(f"{stem}.weight", (n_out, n_in), n_in**-0.5)


PACKINGS: dict[str, Callable[[int], Packing]] = {  # from the group size
    "awq": _awq,
    **{f"gptq{bits}": partial(_gptq, bits) for bits in (2, 3, 4, 8)},
    "gptq4-act-order": partial(_gptq, 4, is_reordered=True),
    "nf4": _nf4,
    "fp8": _fp8,
    "float16": lambda _group_size: Packing(float_matrix, {}),
}
