"""The scales that a group tries: a first guess, and how each candidate differs from it.

RoundingGrid and RoundingCandidate in core/kernels/rounding/arguments.h define the terms. The
constants are those of least error in the outputs of SmolLM2's matrices.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nybble import _core
from nybble.backends.cpu.codebooks import read_codebook
from nybble.quantize.grids.codebooks import EVEN_SIGNS
from nybble.quantize.grids.kinds import Floats, Grid

_HEADROOM = 1.1  # lets the widest group of a block try a larger scale too


@cache
def native_grid(grid: Grid) -> _core.RoundingGrid:
    levels = grid.levels
    range_share, mean_share = 1 / _reach(grid), 0.0
    if grid.style == "centred":
        range_share = 1 / _lowest(grid)
    elif grid.style == "codebook":
        sizes = levels[grid.n_levels // 2 :][read_codebook(grid.name.kind).ranks]
        range_share, mean_share = 0.83 / sizes.max(), 0.21 / sizes.mean()
    native = _core.RoundingGrid(
        _core.GridStyle[grid.style],
        grid.group_size,
        grid.block_size,
        grid.n_levels,
        grid.small_range or (0, 0),
        range_share,
        mean_share,
        _HEADROOM,
    )
    if grid.table:
        cubic = np.polyfit(np.subtract(grid.table, grid.table[0]), np.arange(len(levels)) - 0.5, 3)
        native.set_table(levels, cubic.astype(np.float32))
    if grid.style == "codebook":
        quarters = (8 * sizes).astype(np.uint8).reshape(4 * len(sizes), -1)
        values, indices = np.unique(quarters, axis=0, return_inverse=True)
        entries = indices.reshape(-1, 4).astype(np.uint8)
        native.set_codebook(values, entries, grid.name.kind in EVEN_SIGNS)
    return native


@cache
def list_candidates(grid: Grid, effort: int) -> Floats:
    """[n_candidates, 3], whose time is about in proportion to `effort`."""
    columns: tuple[ArrayLike, ArrayLike, ArrayLike]
    if grid.style == "codebook":
        n = 1 + effort // 6
        columns = 1, np.arange(n) - (n - 1) / 2, 0
    elif grid.style == "centred":
        columns = _lowest(grid) / _ends(grid, effort), 0, 0
    else:
        x, y = _disc(effort * 3 // 2)
        columns = 1, x, y
        if not grid.small_range:  # Float scales have no steps, so the disc covers a fixed area.
            widenings, shifts = 1.1 * x / (x.max() + 0.5), 0.5 * y / (y.max() + 0.5)
            columns = _reach(grid) / (_reach(grid) + widenings), 0, shifts
    return np.stack(np.broadcast_arrays(*columns), 1).astype(np.float32)


def _reach(grid: Grid) -> float:
    """How many steps a group's range spans in the first guess."""
    return grid.n_levels - 0.8


def _lowest(grid: Grid) -> float:
    return grid.table[0] if grid.table else -grid.n_levels // 2


def _ends(grid: Grid, effort: int) -> NDArray[Any]:
    """Levels at which to put a group's largest weight: near the longer end, or the other."""
    n = grid.n_levels
    if grid.table:
        last, short, past = grid.table[-1], 20.0, 23.0
    else:
        last, short, past = n // 2 - 1, max(0.3, n / 14), min(1.35, n / 6 + 0.1)
    first, n_other = _lowest(grid), effort // 4
    return np.concatenate(
        [
            _spread(first + short, first - past, effort - n_other),
            _spread(last - short / 2, last + past / 2, n_other),
        ]
    )


def _spread(start: float, stop: float, n: int) -> NDArray[Any]:
    return start + (stop - start) * (np.arange(n) + 0.5) / n


def _disc(n: int) -> NDArray[Any]:
    """The n whole points nearest to the origin."""
    x, y = np.mgrid[-n : n + 1, -n : n + 1].reshape(2, -1)
    nearest = np.argsort(x**2 + y**2, kind="stable")[:n]
    return np.stack([x, y])[:, nearest]
