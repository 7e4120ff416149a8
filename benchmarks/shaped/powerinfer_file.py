"""A synthetic PowerInfer file in Q4_0: a ReLU Llama in which a tenth of the neurons fire.

The first channels of the residual stream are planted: no layer writes to them, so at every depth
they hold the token's embedding, and one block of them holds ones. A neuron's gate is a random
mixture of the others, less a threshold that it takes from the ones, plus a little of the rest of
the stream. The predictor passes the planted channels through its ReLU with both signs, and then
repeats the gate's weights. It misses only that little.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from statistics import NormalDist
from typing import BinaryIO

import gguf
import numpy as np
from numpy.typing import NDArray

from .blocks import block_tile
from .entries import RNG, Entry
from .gguf_file import GgufFile
from .shapes import Shape

FORMAT = "powerinfer"
ACTIVE_SHARE = 0.1
_SKEW = 1.0  # the thresholds' deviation; a quarter of the neurons then do 80% of the firing
_GATE_NOISE = 0.05  # the deviation of what the predictor misses, where the rest has 1
# Quiet branches let the token outweigh the context, so that greedy decoding does not stall.
_BRANCH_GAINS = {"attn_output": 0.1, "ffn_down_t": 0.5}
_BLOCK, _BLOCK_BYTES = 32, 18

Blocks = NDArray[np.uint8]  # [n_rows, blocks in a row, _BLOCK_BYTES]


class _Planted(Entry):
    """Made only when it is written, so that one matrix at a time is in memory."""

    make: Callable[[], Blocks]

    def write(self, file: BinaryIO, is_hollow: bool) -> None:
        if is_hollow:
            file.seek(self.n_bytes, os.SEEK_CUR)
        else:
            file.write(self.make().data)


class PowerInferFile(GgufFile):
    def __init__(self, shape: Shape, _format: str = FORMAT) -> None:
        self._n_planted = max(128, shape.width // 8)  # half the predictors' rank
        self._n_blocks = self._n_planted // _BLOCK
        super().__init__(shape, "Q4_0")

    def write(self, path: Path, is_hollow: bool) -> None:
        super().write(path, is_hollow)
        with path.open("r+b") as file:
            file.write(b"PWRI")

    def _list_entries(self) -> Iterator[Entry]:
        width, ffn_width, rank = self._shape.width, self._shape.ffn_width, 2 * self._n_planted
        for entry in super()._list_entries():
            at, _, role = entry.name.removesuffix(".weight").rpartition(".")
            if role == "token_embd":
                yield _planted(role, entry.shape, self._embedding)
            elif role == "attn_output":
                yield _planted(f"{at}.{role}", entry.shape, self._attention_out)
            elif role == "ffn_gate":
                seed = int(RNG.integers(1 << 32))
                yield _planted(f"{at}.{role}", entry.shape, partial(self._gate, seed))
                yield _planted(f"{at}.fc1", (rank, width), self._both_signs)
                yield _planted(f"{at}.fc2", (ffn_width, rank), partial(self._scores, seed))
            elif role == "ffn_down":
                yield _planted(f"{at}.ffn_down_t", (ffn_width, width), self._down)
            else:
                yield entry

    def _embedding(self) -> Blocks:
        blocks = _random(RNG, self._shape.n_vocab, self._shape.width, 1)
        blocks[:, 0] = _constant(np.ones(len(blocks)))
        return blocks

    def _attention_out(self) -> Blocks:
        n_in = self._shape.q_width
        blocks = _random(RNG, self._shape.width, n_in, _BRANCH_GAINS["attn_output"] * n_in**-0.5)
        blocks[: self._n_planted, :, :2] = 0
        return blocks

    def _down(self) -> Blocks:
        n_in = self._shape.ffn_width
        blocks = _random(RNG, n_in, self._shape.width, _BRANCH_GAINS["ffn_down_t"] * n_in**-0.5)
        blocks[:, : self._n_blocks, :2] = 0
        return blocks

    def _low_rank_gate(self, seed: int) -> Blocks:
        rng, n_neurons = np.random.default_rng(seed), self._shape.ffn_width
        deviation = (self._n_planted - _BLOCK) ** -0.5
        blocks = _random(rng, n_neurons, self._n_planted, deviation)
        mean = NormalDist(0, np.hypot(1, _SKEW)).inv_cdf(1 - ACTIVE_SHARE)
        thresholds = rng.normal(mean, _SKEW, n_neurons) * _gain(1) * _gain(deviation)
        blocks[:, 0] = _constant(-thresholds / _BLOCK)
        return blocks

    def _gate(self, seed: int) -> Blocks:
        width = self._shape.width
        blocks = _random(RNG, self._shape.ffn_width, width, _GATE_NOISE * width**-0.5)
        blocks[:, : self._n_blocks] = self._low_rank_gate(seed)
        return blocks

    def _both_signs(self) -> Blocks:
        identity = np.eye(self._n_planted, self._shape.width, dtype=np.float32)
        blocks = gguf.quantize(identity, gguf.GGMLQuantizationType.Q4_0)
        blocks = blocks.reshape(len(identity), -1, _BLOCK_BYTES)
        return np.concatenate([blocks, _negated(blocks)])

    def _scores(self, seed: int) -> Blocks:
        gate = self._low_rank_gate(seed)
        return np.concatenate([gate, _negated(gate)], axis=1)


def _planted(stem: str, shape: tuple[int, ...], make: Callable[[], Blocks]) -> Entry:
    n_bytes = shape[0] * shape[1] // _BLOCK * _BLOCK_BYTES
    entry = _Planted(f"{stem}.weight", "Q4_0", shape, n_bytes, np.empty(0))
    entry.make = make
    return entry


def _random(rng: np.random.Generator, n_rows: int, n_in: int, deviation: float) -> Blocks:
    tile = block_tile("Q4_0", deviation)
    tile = np.roll(tile, rng.integers(len(tile)), axis=0)
    return np.resize(tile, (n_rows, n_in // _BLOCK, _BLOCK_BYTES))


@cache
def _gain(deviation: float) -> float:
    """A tile's real deviation over the one asked for. 1% too little silences 3% of the firing."""
    values = gguf.dequantize(block_tile("Q4_0", deviation), gguf.GGMLQuantizationType.Q4_0)
    return float(values.std()) / deviation


def _constant(values: NDArray[np.float64]) -> NDArray[np.uint8]:
    """For each value, a block of 32 times that value. The code 0 stands for -8."""
    blocks = np.zeros((len(values), _BLOCK_BYTES), np.uint8)
    blocks[:, :2] = (values / -8).astype("<f2")[:, None].view(np.uint8)
    return blocks


def _negated(blocks: Blocks) -> Blocks:
    negated = blocks.copy()
    negated[..., 1] ^= 0x80  # the scale's sign
    return negated
