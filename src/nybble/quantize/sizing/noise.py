"""Noise that stands in for a matrix's rounding errors, and how much of it each type is worth."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nybble.checkpoints import Tensor
from nybble.quantize.calibrating.executor import ParallelExecutor
from nybble.quantize.calibrating.forward import Site, read_floats
from nybble.quantize.coded import GridName
from nybble.quantize.grids import decode, make_grid
from nybble.quantize.grids.kinds import Floats
from nybble.quantize.methods.scales import feedback_scales
from nybble.quantize.methods.solving import Matrix, Solver
from nybble.quantize.methods.statistics import floored
from nybble.quantize.quantizer import make_solver

_ROWS = 64
_RUN, _N_RUNS = 256, 3  # A sample of a wide matrix has this many runs of whole blocks.
_LOUDEST_TOKEN = 8  # times the median's energy

Powers = dict[str, float]  # For each type, the power of the noise that does as much harm.


class Errors(NamedTuple):
    in_products: Powers
    in_weights: Powers  # This is the harm to rows that are looked up.


def column_powers(inputs: Floats) -> Floats:
    """Calibration spares the inputs that are louder than most, and so does the noise."""
    energies = floored(np.einsum("ij,ij->j", inputs, inputs))
    return np.asarray(np.minimum(1, np.median(energies) / energies))


def with_noise(rows: Floats, powers: Floats | float, seed: list[int]) -> Floats:
    """The noise's variance is a row's mean square times its column's power."""
    noise = np.random.default_rng(seed).random(rows.shape, np.float32)
    noise -= 0.5
    noise *= np.sqrt(12 * powers, dtype=np.float32)
    noise *= np.sqrt(mean_squares(rows))[:, None]
    noise += rows
    return noise


def rounded_inputs(inputs: Floats, block_size: int) -> Floats:
    """In 8 bits, with a step for each block."""
    blocks = inputs.reshape(-1, block_size)
    steps = np.maximum(np.abs(blocks).max(axis=1, keepdims=True) / 127, np.float32(1e-30))
    return np.reshape(np.rint(blocks / steps) * steps, inputs.shape)


def mean_squares(rows: Floats) -> Floats:
    return np.asarray(np.einsum("ij,ij->i", rows, rows) / rows.shape[1])


def site_errors(
    site: Site, kinds: Mapping[Tensor, Iterable[str]], method: str, executor: ParallelExecutor
) -> dict[Tensor, Errors]:
    """Round a sample of each matrix in `kinds` to each of its types, as `method` would."""
    columns = _sample_columns(site.inputs.shape[1])
    x, powers = site.inputs[:, columns], column_powers(site.inputs)[columns]
    samples = {tensor: _sample(tensor) for tensor in kinds}
    scales = np.ones(len(columns), np.float32)
    if method in ("awq", "best"):
        both = x, np.concatenate(list(samples.values()))
        scales = feedback_scales(*(floored(mean_squares(each.T)) for each in both))
    solver = Solver(executor)
    if method != "rtn":
        solver = make_solver(method, executor, replace(site, inputs=x / scales))
    # The few tokens that attention rests on have huge inputs, but their errors do little harm.
    energies = floored(mean_squares(x))
    x = x * np.sqrt(np.minimum(1, _LOUDEST_TOKEN * np.median(energies) / energies))[:, None]
    hessian, found = x.T @ x, {}
    for tensor, weights in samples.items():
        errors = {kind: _error(weights * scales, kind, solver) / scales for kind in kinds[tensor]}
        unit = float(mean_squares(weights).sum()) * float(hessian.diagonal() @ powers) or 1
        found[tensor] = Errors(
            {kind: float(np.vdot(each @ hessian, each)) / unit for kind, each in errors.items()},
            {kind: _share(each, weights) for kind, each in errors.items()},
        )
    return found


def table_errors(table: Tensor, kinds: Iterable[str], executor: ParallelExecutor) -> Powers:
    weights, solver = _sample(table), Solver(executor)
    return {kind: _share(_error(weights, kind, solver), weights) for kind in kinds}


def _error(weights: Floats, kind: str, solver: Solver) -> Floats:
    matrix = Matrix(weights.__getitem__, len(weights), make_grid(GridName(kind)))
    return decode(solver.solve(matrix)) - weights


def _share(errors: Floats, weights: Floats) -> float:
    return float(mean_squares(errors).sum()) / (float(mean_squares(weights).sum()) or 1)


def _sample(tensor: Tensor) -> Floats:
    """Rows are drawn at random, since an even stride would meet the same place in every head."""
    n_out, n_in = tensor.shape
    rows = np.sort(np.random.default_rng(0).choice(n_out, min(n_out, _ROWS), replace=False))
    return np.ascontiguousarray(read_floats(tensor, rows)[:, _sample_columns(n_in)])


def _sample_columns(n_in: int) -> NDArray[np.intp]:
    if n_in <= _RUN * _N_RUNS:
        return np.arange(n_in)
    starts = np.arange(_N_RUNS) * (n_in // _RUN) // _N_RUNS * _RUN
    return (starts[:, None] + np.arange(_RUN)).ravel()
