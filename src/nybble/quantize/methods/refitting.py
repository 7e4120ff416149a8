"""The `best` method's way to round the matrices of one Site."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nybble.quantize.calibrating.executor import ParallelExecutor
from nybble.quantize.calibrating.forward import Site
from nybble.quantize.calibrating.kernels import Rows, multiplier
from nybble.quantize.calibrating.products import RUN_TOKENS, sum_products
from nybble.quantize.coded import Coded
from nybble.quantize.grids import Grid
from nybble.quantize.grids.kinds import Floats
from nybble.quantize.grids.rounding import order_by_block
from nybble.quantize.methods.folding import Change
from nybble.quantize.methods.solving import Matrix, Solver
from nybble.quantize.methods.statistics import Factor, damped_diagonal, floored, second_moments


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
        self._factor: tuple[tuple[int, int], Factor] | None = None
        self._drift: Floats | None = None

    def solve(self, matrix: Matrix) -> Coded:
        factor = self._factor_for(matrix.grid)
        if self._ideal is not None:
            matrix = matrix._replace(rows=self._refitted(matrix, factor, self._ideal))
        return self._feed_back(matrix, factor.loss)

    def _factor_for(self, grid: Grid) -> Factor:
        sizes = grid.group_size, grid.block_size
        if self._factor is None or self._factor[0] != sizes:
            order = order_by_block(self._hessian.diagonal(), grid)
            self._factor = sizes, Factor(self._hessian, self._diagonal, order, self._executor)
        return self._factor[1]

    def _refitted(self, matrix: Matrix, factor: Factor, ideal: FloatSite) -> Rows:
        site, n_in = self._site, self._site.inputs.shape[1]

        def input_drift(tokens: slice) -> Floats:
            x = ideal.site.inputs[tokens]
            return (ideal.change.of_channels(x) if ideal.change else x) - site.inputs[tokens]

        if site.residual is None and sum(each.shape[0] for each in site.tensors) >= n_in:
            if self._drift is None:  # One square serves all the site's matrices.
                self._drift = self._times_inputs(input_drift, n_in)
            drift = self._drift
            return lambda rows: (w := matrix.rows(rows)) + factor.solve(drift @ w.T).T
        tensor = next(each for each in site.tensors if each.shape[0] == matrix.n_out)
        multiply = multiplier(tensor, matrix.rows, RUN_TOKENS, self._executor)

        def output_drift(tokens: slice) -> Floats:
            drift = multiply(input_drift(tokens))
            if site.residual is not None and ideal.site.residual is not None:
                drift += ideal.site.residual[tokens] - site.residual[tokens]
            return drift

        gradient = self._times_inputs(output_drift, matrix.n_out)
        return lambda rows: matrix.rows(rows) + factor.solve(gradient[:, rows]).T

    def _times_inputs(self, other: Rows, width: int) -> Floats:
        inputs = self._site.inputs
        shape = inputs.shape[1], width
        return sum_products(inputs.__getitem__, other, self._weights, shape, self._executor)


def _token_weights(site: Site) -> Floats:
    if site.weights is not None:
        return site.weights
    if site.residual is None:
        return np.ones(len(site.inputs), np.float32)
    # What follows the residual stream normalizes it, so a token's error counts relative to it.
    sizes = floored(np.einsum("ij,ij->i", site.residual, site.residual))
    return np.asarray(np.sqrt(np.median(sizes) / sizes))
