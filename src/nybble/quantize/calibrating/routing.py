"""The tokens that each expert of a mixture is calibrated on."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nybble.models.operations import Experts
from nybble.quantize.grids.kinds import Floats

# The tokens that came closest to choosing an expert make up its count to this many. They are the
# best guess at what it gets in other text, and weigh this much beside a token that chose it.
_LEAST_TOKENS = 512
_RUNNER_UP_WEIGHT = 0.3


class Visit(NamedTuple):
    tokens: NDArray[np.intp]
    shares: Floats  # of the expert's result in each token's output, which is 0 for a runner-up
    weights: Floats  # of each token in the expert's statistics


class Routing:
    """The operation's docstring has the formulas."""

    def __init__(self, op: Experts, scores: Floats) -> None:
        if sigmoid := op.sigmoid:
            shares = np.exp(-np.logaddexp(np.float32(0), -scores))
            ranks = shares if sigmoid.bias is None else shares + sigmoid.bias
        else:
            ranks, shares = scores, np.exp(scores - scores.max(axis=1, keepdims=True))
            shares /= shares.sum(axis=1, keepdims=True)
        order = np.argsort(-ranks, kind="stable")
        np.put_along_axis(shares, order[:, op.n_chosen :], 0, axis=1)
        if op.renormalize:
            shares /= shares.sum(axis=1, keepdims=True) + (sigmoid.epsilon if sigmoid else 0)
        self._shares = shares * np.float32(sigmoid.factor if sigmoid else 1)
        self._margins = ranks - np.take_along_axis(ranks, order[:, op.n_chosen - 1, None], axis=1)
        self._usual_share = float(np.abs(self._shares).sum()) / (len(scores) * op.n_chosen) or 1

    def visit(self, expert: int, *, with_runners_up: bool) -> Visit:
        shares = self._shares[:, expert]
        is_taken = shares != 0
        if with_runners_up and is_taken.sum() < _LEAST_TOKENS:
            is_taken[np.argsort(-self._margins[:, expert], kind="stable")[:_LEAST_TOKENS]] = True
        (tokens,) = is_taken.nonzero()
        weights = np.maximum(np.abs(shares[tokens]) / self._usual_share, _RUNNER_UP_WEIGHT)
        return Visit(tokens, shares[tokens], weights)
