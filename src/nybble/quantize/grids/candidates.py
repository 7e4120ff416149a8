"""The scales that a group tries: a first guess, and how each candidate differs from it.

RoundingGrid and RoundingCandidate in core/kernels/rounding/arguments.h define the terms. The
constants are those of least error in the outputs of SmolLM2's matrices, on held-out text.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble import _core
from nybble.backends.cpu.codebooks import read_codebook
from nybble.quantize.grids.codebooks import EVEN_SIGNS
from nybble.quantize.grids.kinds import Floats, Grid

_HEADROOM = 1.04  # lets the widest group of a block try a larger scale too
_CLIPPED = 0.4  # steps by which the levels first fall short of a group's range


@cache
def native_grid(grid: Grid) -> _core.RoundingGrid:
    levels = grid.levels
    range_share, mean_share = 1 / (grid.n_levels - 1 + _CLIPPED), 0.0
    if grid.style == "centred":
        range_share = 1 / _lowest(grid)
    elif grid.style == "codebook":
        sizes = levels[grid.n_levels // 2 :]
        range_share = 0.5 / sizes[-1]
        mean_share = 0.5 / sizes[read_codebook(grid.name.kind).ranks].mean()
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
        ranks = read_codebook(grid.name.kind).ranks
        values, quarters = np.unique(ranks.reshape(4 * len(ranks), -1), axis=0, return_inverse=True)
        entries = quarters.reshape(-1, 4).astype(np.uint8)
        native.set_codebook(values, entries, grid.name.kind in EVEN_SIGNS)
    return native


@cache
def list_candidates(grid: Grid, effort: int) -> Floats:
    """[n_candidates, 3], which together cost about as much as `effort` of the plainest."""
    factors, scale_shifts, offset_shifts = 1.0, 0.0, 0.0
    if grid.style == "codebook":
        n = 1 + effort // 6
        scale_shifts = np.arange(n) - (n - 1) / 2
    elif grid.style == "centred":
        factors = _lowest(grid) / _ends(grid, effort)
    elif grid.small_range:
        scale_shifts, offset_shifts = _disc(effort)
    else:
        x, y = _disc(effort)
        reach = grid.n_levels - 1 + _CLIPPED
        factors = reach / (reach + x * (1.6 / (x.max() + 0.5)))
        offset_shifts = y * (0.7 / (y.max() + 0.5))
    return np.stack(np.broadcast_arrays(factors, scale_shifts, offset_shifts), 1).astype(np.float32)


def _lowest(grid: Grid) -> float:
    return grid.table[0] if grid.table else -grid.n_levels // 2


def _ends(grid: Grid, effort: int) -> NDArray[Any]:
    """Levels at which to put a group's largest weight: near the longer end, or the other."""
    n = grid.n_levels
    if grid.table:
        last, short, past = grid.table[-1], 20.0, 30.0
    else:
        last, short, past = n // 2 - 1, max(0.3, n / 14), min(1.8, n / 5 + 0.2)
    first, n_other = _lowest(grid), effort // 3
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
