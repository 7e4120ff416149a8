"""Sums over tokens of the products of activations."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from nybble import _core
from nybble.quantize.calibrating.executor import ParallelExecutor
from nybble.quantize.calibrating.kernels import Rows
from nybble.quantize.grids.kinds import Floats

RUN_TOKENS = _core.MOMENT_TOKENS  # `left` and `right` are asked for this many at a time.
_BATCH_TOKENS = 32 * RUN_TOKENS
_TILE = 3 * _core.MOMENT_CHANNELS


def sum_products(
    left: Rows,
    right: Rows | None,
    weights: Floats,
    shape: tuple[int, int],
    executor: ParallelExecutor,
) -> Floats:
    """left.T @ right, where each token's rows are multiplied by its weight and rounded to 7 bits.

    Without `right` it is left.T @ left, which stays positive semidefinite.
    """
    total = np.zeros(shape, np.float32)
    for start in range(0, len(weights), _BATCH_TOKENS):
        batch = weights[start : start + _BATCH_TOKENS]
        x = _rounded(left, start, batch, shape[0], executor)
        y = _rounded(right, start, batch, shape[1], executor) if right else x
        _add_products(total, x, y, executor)

    def mirror(rows: slice) -> None:
        for start in range(rows.stop, len(total), _TILE):
            total[rows, start : start + _TILE] = total[start : start + _TILE, rows].T

    if right is None:
        executor.run(mirror, len(total), _TILE)
    return total


def _rounded(
    rows: Rows, first: int, weights: Floats, width: int, executor: ParallelExecutor
) -> NDArray[np.uint32]:
    n_runs, n_blocks = -(-len(weights) // RUN_TOKENS), -(-width // _core.MOMENT_CHANNELS)
    blocks = np.empty((n_runs, n_blocks, _core.MOMENT_BLOCK_WORDS), np.uint32)

    def fill(run: slice) -> None:
        x = rows(slice(first + run.start, first + run.stop))
        x = x if x.strides[1] == x.itemsize else np.ascontiguousarray(x)
        _core.round_tokens(executor.workers, x, weights[run], blocks[run.start // RUN_TOKENS])

    executor.run(fill, len(weights), RUN_TOKENS)
    return blocks


def _add_products(
    total: Floats, x: NDArray[np.uint32], y: NDArray[np.uint32], executor: ParallelExecutor
) -> None:
    corners = [
        (row, column)
        for row in range(0, len(total), _TILE)
        for column in range(0, row + 1 if x is y else total.shape[1], _TILE)
    ]

    def add(some: slice) -> None:
        for row, column in corners[some]:
            tile = total[row : row + _TILE, column : column + _TILE]
            _core.add_products(executor.workers, x, row, y, column, tile)

    executor.run(add, len(corners), max(1, 32 // len(x)))
