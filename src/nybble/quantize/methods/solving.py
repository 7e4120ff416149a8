"""Rounding the matrices of one Site, by each method."""

from __future__ import annotations

from collections.abc import Callable
from math import ceil
from typing import NamedTuple

import numpy as np

from nybble import _core
from nybble.quantize.calibrating.executor import ParallelExecutor
from nybble.quantize.calibrating.forward import Site
from nybble.quantize.calibrating.kernels import Rows
from nybble.quantize.coded import Coded
from nybble.quantize.grids import Grid
from nybble.quantize.grids.kinds import Floats
from nybble.quantize.grids.rounding import (
    Loss,
    Revision,
    choose_codes,
    order_by_run,
    plain_loss,
    round_matrix,
    search_groups,
    stack_rows,
)
from nybble.quantize.methods.factoring import Factor, loss_within_groups
from nybble.quantize.methods.statistics import damped_diagonal, second_moments

EFFORT = 27  # Twice as much lowers the loss by about 1%.
_ROWS = 512  # at most, in a piece of work


class Matrix(NamedTuple):
    rows: Rows  # a head is too large to read whole
    n_out: int
    grid: Grid


class Solver:
    """Round to the nearest, with searched scales. Subclasses add what calibration has seen."""

    def __init__(self, executor: ParallelExecutor) -> None:
        self._executor = executor

    def solve(self, matrix: Matrix) -> Coded:
        return self._by_rows(matrix, lambda w: round_matrix(w, matrix.grid))

    def _search(self, matrix: Matrix, loss: Loss, revision: Revision | None = None) -> Coded:
        return self._by_rows(
            matrix, lambda w: search_groups(w, matrix.grid, loss, EFFORT, revision)
        )

    def _by_rows(self, matrix: Matrix, round_rows: Callable[[Floats], Coded]) -> Coded:
        n_pieces = 2 * ceil(matrix.n_out / (2 * _ROWS))
        step = _core.ROUNDED_ROWS * ceil(matrix.n_out / _core.ROUNDED_ROWS / n_pieces)
        parts = self._executor.results(lambda s: round_rows(matrix.rows(s)), matrix.n_out, step)
        return stack_rows(list(parts))


class Clipping(Solver):
    """AWQ's clip search: each group takes the range that gives its own products the least error."""

    def __init__(self, executor: ParallelExecutor, site: Site, scales: Floats | None) -> None:
        """`scales` divide the site's inputs."""
        super().__init__(executor)
        self._hessian, n_tokens = second_moments(site, executor)
        if scales is not None:
            self._hessian /= scales
            self._hessian /= scales[:, None]
        self._diagonal = damped_diagonal(self._hessian, n_tokens)

    def solve(self, matrix: Matrix) -> Coded:
        loss = loss_within_groups(self._hessian, self._diagonal, matrix.grid.group_size)
        return self._search(matrix, loss)


class StaticFeedback(Solver):
    """GPTQ: scales from the weights as they are, then error feedback in order of importance."""

    def __init__(self, executor: ParallelExecutor, site: Site) -> None:
        super().__init__(executor)
        self._hessian, n_tokens = second_moments(site, executor)
        self._diagonal = damped_diagonal(self._hessian, n_tokens)
        self._loss: Loss | None = None

    def solve(self, matrix: Matrix) -> Coded:
        order = order_by_run(self._hessian.diagonal(), matrix.grid)
        if self._loss is None or not np.array_equal(order, self._loss.order):
            self._loss = Factor(self._hessian, self._diagonal, order, self._executor).loss
        loss, plain = self._loss, plain_loss(self._loss.importance[order.argsort()])
        return self._by_rows(
            matrix, lambda w: choose_codes(w, search_groups(w, matrix.grid, plain), loss)
        )
