"""The `best` method's way to round the matrices of one Site."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nybble.quantize.calibrating.executor import ParallelExecutor
from nybble.quantize.calibrating.forward import Site
from nybble.quantize.calibrating.kernels import Rows, multiplier
from nybble.quantize.calibrating.products import RUN_TOKENS, sum_products
from nybble.quantize.coded import Coded
from nybble.quantize.grids.kinds import Floats
from nybble.quantize.grids.rounding import order_by_block
from nybble.quantize.methods.factoring import Factor, plan_revision
from nybble.quantize.methods.folding import Change
from nybble.quantize.methods.solving import Matrix, Solver
from nybble.quantize.methods.statistics import damped_diagonal, floored, second_moments

# A revision lowers the loss by about 3%. Its time for a weight grows with the matrix's width.
_WIDEST_REVISED = 4096
_SOLVED_COLUMNS = 256  # in a piece of work
# Some of what a refit learns is true of the calibration text alone.
_REFIT_SHARE = 0.75


class FloatSite(NamedTuple):
    """The same site in the float model, whose inputs have not had their channels changed."""

    site: Site
    change: Change | None


class Refitting(Solver):
    """Error feedback that tries each group's candidate scales under the feedback itself.

    Given the float model's site, it first refits the matrix by damped least squares, so that the
    inputs of the quantized layers before it give the float model's outputs and residual stream.
    """

    def __init__(self, executor: ParallelExecutor, site: Site, ideal: FloatSite | None) -> None:
        super().__init__(executor)
        self._site, self._ideal = site, ideal
        self._weights = _token_weights(site)
        self._hessian, n_tokens = second_moments(replace(site, weights=self._weights), executor)
        self._diagonal = damped_diagonal(self._hessian, n_tokens)
        self._factor: Factor | None = None
        self._correction: Callable[[Floats], Floats] | None = None

    def solve(self, matrix: Matrix) -> Coded:
        order, revision = order_by_block(self._hessian.diagonal(), matrix.grid), None
        if self._factor is None or not np.array_equal(order, self._factor.loss.order):
            self._factor = Factor(self._hessian, self._diagonal, order, self._executor)
        if self._ideal is not None:
            matrix = matrix._replace(rows=self._refitted(matrix, self._factor, self._ideal))
        if len(order) <= _WIDEST_REVISED:
            revision = plan_revision(self._hessian, self._diagonal, order, matrix.grid)
        return self._search(matrix, self._factor.loss, revision)

    def _refitted(self, matrix: Matrix, factor: Factor, ideal: FloatSite) -> Rows:
        site, n_in = self._site, self._site.inputs.shape[1]

        def input_drift(tokens: slice) -> Floats:
            x = ideal.site.inputs[tokens]
            return (ideal.change.of_channels(x) if ideal.change else x) - site.inputs[tokens]

        if site.residual is None and sum(each.shape[0] for each in site.tensors) >= n_in:
            if self._correction is None:  # One square serves all the site's matrices.
                drift = self._gradient(input_drift, n_in)
                solved = self._executor.results(
                    lambda some: factor.solve(drift[:, some]).T, n_in, _SOLVED_COLUMNS
                )
                square = np.concatenate(list(solved)).T
                self._correction = multiplier(
                    square.shape, square.__getitem__, RUN_TOKENS, self._executor
                )
            correction = self._correction
            return lambda rows: (w := matrix.rows(rows)) + correction(w)
        multiply = multiplier((matrix.n_out, n_in), matrix.rows, RUN_TOKENS, self._executor)

        def output_drift(tokens: slice) -> Floats:
            drift = multiply(input_drift(tokens))
            if site.residual is not None and ideal.site.residual is not None:
                drift += ideal.site.residual[tokens] - site.residual[tokens]
            return drift

        gradient = self._gradient(output_drift, matrix.n_out)
        return lambda rows: matrix.rows(rows) + factor.solve(gradient[:, rows]).T

    def _gradient(self, other: Rows, width: int) -> Floats:
        inputs = self._site.inputs
        shape = inputs.shape[1], width
        total = sum_products(inputs.__getitem__, other, self._weights, shape, self._executor)
        total *= _REFIT_SHARE
        return total


def _token_weights(site: Site) -> Floats:
    if site.weights is not None:
        return site.weights
    if site.residual is None:
        return np.ones(len(site.inputs), np.float32)
    # What follows the residual stream normalizes it, so a token's error counts relative to it.
    sizes = floored(np.einsum("ij,ij->i", site.residual, site.residual))
    return np.asarray(np.sqrt(np.median(sizes) / sizes))
