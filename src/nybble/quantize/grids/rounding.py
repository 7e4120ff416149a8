"""Choosing a matrix's scales and codes so that a quadratic loss is small."""

from __future__ import annotations

from collections.abc import Callable, Sequence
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


@dataclass(frozen=True)
class Revision:
    """A loss with feedback, seen from each group while all the others stay as they are."""

    importance: Floats
    couplings: Sequence[Floats]  # among the inputs of each span
    # What all the errors, [n_in, n_rows] in the inputs' own order, carry into a span.
    carried: Callable[[slice, Floats], Floats]


def plain_loss(importance: NDArray[Any]) -> Loss:
    return Loss(np.arange(len(importance)), importance.astype(np.float32))


def round_matrix(weights: Floats, grid: Grid) -> Coded:
    """With no data: every input counts alike."""
    return search_groups(weights, grid, plain_loss(np.ones(weights.shape[1])))


def search_groups(
    weights: Floats,
    grid: Grid,
    loss: Loss,
    effort: int = PLAIN_EFFORT,
    revision: Revision | None = None,
) -> Coded:
    """Give each group in turn the candidate of least loss. The order must keep blocks whole.

    With a revision of that loss, each group then gets a second turn, which can only lower it.
    """
    sweep = _Sweep(weights, grid, loss.order)
    sweep.run(loss, list_candidates(grid, effort), None)
    if revision is not None:
        sweep.revise(revision, list_candidates(grid, effort // 3))
    places = loss.order[:: grid.group_size].argsort()
    firsts = places[:: grid.block_size // grid.group_size]

    def read(which: int, groups: Permutation, dtype: type) -> NDArray[Any]:
        return sweep.chosen[groups, which, : len(weights)].T.astype(dtype, "C")

    parameters = {"scales": read(0, firsts, np.float16)}
    if grid.style == "offset":
        parameters["offsets"] = read(1, firsts, np.float16)
    if grid.small_range:
        parameters["small_scales"] = read(2, places, np.int8)
    if grid.small_range and grid.style == "offset":
        parameters["small_offsets"] = read(3, places, np.int8)
    if grid.style == "zero":
        parameters["zeros"] = read(3, places, np.uint8)
    return Coded(grid.name, sweep.codes, parameters)


def choose_codes(weights: Floats, coded: Coded, loss: Loss) -> Coded:
    """Keep the scales of `coded`, and choose its codes again. The order must keep runs whole."""
    sweep = _Sweep(weights, make_grid(coded.grid), loss.order)
    sweep.run(loss, None, np.stack(group_lines(coded)))
    return replace(coded, codes=sweep.codes)


def order_by_run(importance: NDArray[Any], grid: Grid) -> Permutation:
    """The most important first, as far as the inputs that are rounded together stay together."""
    return _sort_runs(np.arange(len(importance)), importance, grid.run_size, len(importance))


def order_by_block(importance: NDArray[Any], grid: Grid) -> Permutation:
    """The most important first, as far as blocks and their groups can stay whole."""
    order = np.arange(len(importance))
    for inner, outer in ((grid.run_size, grid.group_size), (grid.group_size, grid.block_size)):
        order = _sort_runs(order, importance, inner, outer)
    return _sort_runs(order, importance, grid.block_size, len(order))


def list_spans(grid: Grid, n_in: int) -> list[slice]:
    """The places in the order that the core rounds at a time."""
    step = _core.MAX_ROUNDED_COLUMNS // grid.block_size * grid.block_size
    return [slice(start, min(start + step, n_in)) for start in range(0, n_in, step)]


def stack_rows(parts: Sequence[Coded]) -> Coded:
    names = parts[0].parameters
    return Coded(
        parts[0].grid,
        np.concatenate([part.codes for part in parts]),
        {name: np.concatenate([part.parameters[name] for part in parts]) for name in names},
    )


class _Sweep:
    """The core rounds a span of inputs at a time, and BLAS carries the errors between spans."""

    def __init__(self, weights: Floats, grid: Grid, order: Permutation) -> None:
        n_out, n_in = weights.shape
        n_rows = n_out + -n_out % _core.ROUNDED_ROWS
        self._weights, self._grid = np.ascontiguousarray(weights, np.float32), grid
        self._order, self._spans = order.astype(np.int32), list_spans(grid, n_in)
        self._errors = np.empty((n_in, n_rows), np.float32)
        self._scratch = np.empty(_core.ROUNDING_SCRATCH_BYTES, np.uint8)
        self.codes = np.empty(weights.shape, np.uint8)
        self.chosen = np.empty((n_in // grid.group_size, 4, n_rows), np.float32)

    def run(self, loss: Loss, candidates: Floats | None, lines: Floats | None) -> None:
        for span in self._spans:
            coupling, carried = None if loss.coupling is None else loss.coupling[span], None
            if coupling is not None and loss.feeds_back:
                carried = coupling[:, : span.start] @ self._errors[: span.start]
                coupling = np.ascontiguousarray(coupling[:, span])
            self._round(span, loss.importance, coupling, carried, candidates, lines, revises=False)

    def revise(self, revision: Revision, candidates: Floats) -> None:
        by_input = self._errors[self._order.argsort()]
        for span, coupling in zip(self._spans, revision.couplings, strict=True):
            carried = revision.carried(span, by_input)
            self._round(
                span, revision.importance, coupling, carried, candidates, None, revises=True
            )
            by_input[self._order[span]] = self._errors[span]

    def _round(
        self,
        span: slice,
        importance: Floats,
        coupling: Floats | None,
        carried: Floats | None,
        candidates: Floats | None,
        lines: Floats | None,
        *,
        revises: bool,
    ) -> None:
        size = self._grid.group_size
        native_grid(self._grid).round_span(
            weights=self._weights,
            inputs=self._order[span],
            importance=importance[span],
            coupling=coupling,
            carried=carried,
            candidates=candidates,
            lines=lines,
            revises=revises,
            codes=self.codes,
            errors=self._errors[span],
            chosen=self.chosen[span.start // size : span.stop // size],
            scratch=self._scratch,
        )


def _sort_runs(order: Permutation, importance: NDArray[Any], inner: int, outer: int) -> Permutation:
    """Within each run of `outer` places, sort the runs of `inner`."""
    runs = order.reshape(-1, outer // inner, inner)
    ranks = np.argsort(-importance[runs].sum(axis=2), axis=1, kind="stable")
    return np.take_along_axis(runs, ranks[..., None], axis=1).ravel()
