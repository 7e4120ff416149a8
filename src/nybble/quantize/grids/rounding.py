"""Choosing a matrix's scales and codes so that a quadratic loss is small."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble import _core
from nybble.quantize.coded import Coded
from nybble.quantize.grids.candidates import list_candidates, native_grid
from nybble.quantize.grids.kinds import Floats, Grid, group_lines, make_grid

Permutation = NDArray[np.intp]

PLAIN_EFFORT = 16
_SKEW = 16  # floats after each row of a square, which keep its rows in different sets of the cache


@dataclass(frozen=True)
class Loss:
    """With a row's errors e taken in `order`: the sum of importance * (e + coupling @ e) ** 2.

    `coupling` is strictly lower triangular. It is [n_in, n_in] if errors are fed back, so that
    later inputs make up for earlier ones. Otherwise it is None, or [n_in, group_size] to hold only
    what lies within each group.
    """

    order: Permutation
    importance: Floats
    coupling: Floats | None = None
    feeds_back: bool = False


def plain_loss(importance: NDArray[Any]) -> Loss:
    return Loss(np.arange(len(importance)), importance.astype(np.float32))


def round_matrix(weights: Floats, grid: Grid) -> Coded:
    """With no data: every input counts alike."""
    return search_groups(weights, grid, plain_loss(np.ones(weights.shape[1])))


def search_groups(weights: Floats, grid: Grid, loss: Loss, effort: int = PLAIN_EFFORT) -> Coded:
    """Give each group in turn the candidate of least loss. The order must keep blocks whole."""
    n_out, n_in = weights.shape
    chosen = np.empty((n_in // grid.group_size, 4, _padded(n_out)), np.float32)
    codes = _sweep(weights, grid, loss, list_candidates(grid, effort), chosen, None)
    places = loss.order[:: grid.group_size].argsort()
    firsts = places[:: grid.block_size // grid.group_size]

    def read(which: int, groups: Permutation, dtype: type) -> NDArray[Any]:
        return chosen[groups, which, :n_out].T.astype(dtype, "C")

    parameters = {"scales": read(0, firsts, np.float16)}
    if grid.style == "offset":
        parameters["offsets"] = read(1, firsts, np.float16)
    if grid.small_range:
        parameters["small_scales"] = read(2, places, np.int8)
    if grid.small_range and grid.style == "offset":
        parameters["small_offsets"] = read(3, places, np.int8)
    if grid.style == "zero":
        parameters["zeros"] = read(3, places, np.uint8)
    return Coded(grid.name, codes, parameters)


def choose_codes(weights: Floats, coded: Coded, loss: Loss) -> Coded:
    """Keep the scales of `coded`, and choose its codes again. The order must keep runs whole."""
    lines = np.stack(group_lines(coded))
    return replace(coded, codes=_sweep(weights, make_grid(coded.grid), loss, None, None, lines))


def order_by_run(importance: NDArray[Any], grid: Grid) -> Permutation:
    """The most important first, as far as the inputs that are rounded together stay together."""
    return _sort_runs(np.arange(len(importance)), importance, grid.run_size, len(importance))


def order_by_block(importance: NDArray[Any], grid: Grid) -> Permutation:
    """The most important first, as far as blocks and their groups can stay whole."""
    order = np.arange(len(importance))
    for inner, outer in ((grid.run_size, grid.group_size), (grid.group_size, grid.block_size)):
        order = _sort_runs(order, importance, inner, outer)
    return _sort_runs(order, importance, grid.block_size, len(order))


def stack_rows(parts: Sequence[Coded]) -> Coded:
    names = parts[0].parameters
    return Coded(
        parts[0].grid,
        np.concatenate([part.codes for part in parts]),
        {name: np.concatenate([part.parameters[name] for part in parts]) for name in names},
    )


def _sweep(
    weights: Floats,
    grid: Grid,
    loss: Loss,
    candidates: Floats | None,
    chosen: Floats | None,
    lines: Floats | None,
) -> NDArray[np.uint8]:
    """The codes. The core rounds a span of columns, and BLAS carries the errors between spans."""
    weights = np.ascontiguousarray(weights, np.float32)
    n_out, n_in = weights.shape
    step = _core.MAX_ROUNDED_COLUMNS // grid.block_size * grid.block_size
    codes = np.empty(weights.shape, np.uint8)
    errors = np.empty((n_in if loss.feeds_back else step, _padded(n_out)), np.float32)
    square = np.empty((step, step + _SKEW), np.float32)
    scratch = np.empty(_core.ROUNDING_SCRATCH_BYTES, np.uint8)
    inputs = loss.order.astype(np.int32)
    for start in range(0, n_in, step):
        n = min(step, n_in - start)
        span = slice(start, start + n)
        coupling, carried = None if loss.coupling is None else loss.coupling[span], None
        if coupling is not None and loss.feeds_back:
            carried = coupling[:, :start] @ errors[:start]
            square[:n, :n], coupling = coupling[:, span], square
        groups = slice(start // grid.group_size, span.stop // grid.group_size)
        native_grid(grid).round_span(
            weights,
            inputs[span],
            loss.importance[span],
            loss.feeds_back,
            coupling,
            carried,
            candidates,
            lines,
            codes,
            errors[span] if loss.feeds_back else errors[:n],
            None if chosen is None else chosen[groups],
            scratch,
        )
    return codes


def _padded(n_rows: int) -> int:
    return n_rows + -n_rows % _core.ROUNDED_ROWS


def _sort_runs(order: Permutation, importance: NDArray[Any], inner: int, outer: int) -> Permutation:
    """Within each run of `outer` places, sort the runs of `inner`."""
    runs = order.reshape(-1, outer // inner, inner)
    ranks = np.argsort(-importance[runs].sum(axis=2), axis=1, kind="stable")
    return np.take_along_axis(runs, ranks[..., None], axis=1).ravel()
