"""Choosing how to scale and order channels."""

from __future__ import annotations

from functools import partial

import numpy as np

from nybble.quantize.calibrating.executor import ParallelExecutor
from nybble.quantize.calibrating.forward import read_floats
from nybble.quantize.calibrating.kernels import Rows, piece_rows
from nybble.quantize.grids import Grid, decode
from nybble.quantize.grids.kinds import Floats
from nybble.quantize.grids.rounding import plain_loss, search_groups
from nybble.quantize.methods.folding import Change, Channels
from nybble.quantize.methods.statistics import floored

_STRENGTHS = ((0, 0), (0.25, 0.7), (0.4, 0.7), (0.55, 1), (0.7, 1), (0.85, 1), (1, 1), (1.25, 1))
_WIDEST = 32  # the most that a scale may differ from 1, which keeps norms well within float16
_SAMPLE_ROWS, _SAMPLE_TOKENS = 512, 1024
# Feedback cancels most of a loud channel's error, so it needs less help than AWQ gives it.
_FEEDBACK_STRENGTH = 0.25
# A channel is an outlier at this many times the median's size, over the weights' number of levels.
_OUTLIER, _LEAST_OUTLIER = 110, 2


def balance(
    channels: Channels, inputs: Floats, n_levels: float, executor: ParallelExecutor
) -> Change:
    """For error feedback, where a search costs too much. The largest channels come first.

    `n_levels` is the mean over the consumers' grids.
    """
    energies, weight_energies = _energies(channels, inputs, executor)
    scales = np.ones_like(energies)
    if channels.can_scale:
        scales = feedback_scales(energies, weight_energies)
        scales = _smoothed(scales, channels, inputs, max(_LEAST_OUTLIER, _OUTLIER / n_levels))
    if not channels.can_reorder:
        return Change(scales)
    return Change(scales, np.argsort(-weight_energies * scales**2, kind="stable"))


def feedback_scales(energies: Floats, weight_energies: Floats) -> Floats:
    return _scales(energies, weight_energies, _FEEDBACK_STRENGTH, 1)


def _smoothed(scales: Floats, channels: Channels, inputs: Floats, limit: float) -> Floats:
    """Engines round activations to 8 bits, and llama.cpp gives one step to 256 of them.

    A few outliers can then cost more than rounding the weights does. As in SmoothQuant, the root of
    their excess moves into the weights. Each token counts alike, since it has steps of its own.
    """
    squares = np.square(_sample_tokens(inputs))
    shares = channels.pool((squares / floored(squares.sum(axis=1))[:, None]).sum(axis=0))
    sizes = np.sqrt(floored(shares)) / scales
    excess = np.maximum(1, sizes / (limit * np.median(sizes)))
    return np.minimum(scales * np.sqrt(excess), _WIDEST).astype(np.float32)


def _sample_tokens(inputs: Floats) -> Floats:
    return inputs[:: max(1, len(inputs) // _SAMPLE_TOKENS) | 1]  # An odd step meets every position.


def search(channels: Channels, inputs: Floats, grid: Grid, executor: ParallelExecutor) -> Change:
    """AWQ's way: the strengths that give the least error in the outputs, judged on a sample."""
    energies, weight_energies = _energies(channels, inputs, executor)
    tensors = channels.consumers
    step = max(1, sum(tensor.shape[0] for tensor in tensors) // _SAMPLE_ROWS)
    weights = np.concatenate([read_floats(tensor, np.s_[::step]) for tensor in tensors])
    x = _sample_tokens(inputs)
    importance = floored(np.einsum("ij,ij->j", x, x))
    candidates = [_scales(energies, weight_energies, *pair) for pair in _STRENGTHS]

    def error_of(which: slice) -> float:
        scales = candidates[which.start][channels.owners]
        coded = search_groups(weights * scales, grid, plain_loss(importance / scales**2), 9)
        return float(np.square(x @ (decode(coded) / scales - weights).T).sum())

    return Change(candidates[np.argmin(list(executor.results(error_of, len(candidates), 1)))])


def _energies(
    channels: Channels, inputs: Floats, executor: ParallelExecutor
) -> tuple[Floats, Floats]:
    """The sums of squares of each channel's activations, and of its weights."""

    def by_column(rows: Rows, n_rows: int) -> Floats:
        def of_piece(piece: slice) -> Floats:
            x = rows(piece)
            return np.asarray(np.einsum("ij,ij->j", x, x))

        return np.asarray(sum(executor.results(of_piece, n_rows, piece_rows(inputs.shape[1]))))

    of_weights = [
        by_column(partial(read_floats, each), each.shape[0]) for each in channels.consumers
    ]
    energies = by_column(inputs.__getitem__, len(inputs))
    return floored(channels.pool(energies)), floored(channels.pool(np.sum(of_weights, axis=0)))


def _scales(
    energies: Floats, weight_energies: Floats, strength: float, weight_strength: float
) -> Floats:
    """A group's step follows the sum of w^2 s^2, and its cost the sum of x^2 / s^2.

    Their product is least where s^4 = x^2 / w^2, which has both strengths at 1. A step really
    follows a group's largest weight, so less is usually better.
    """
    logarithms = (np.log(energies) * strength - np.log(weight_energies) * weight_strength) / 4
    return np.exp(logarithms - np.median(logarithms)).clip(1 / _WIDEST, _WIDEST).astype(np.float32)
