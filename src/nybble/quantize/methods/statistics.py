"""A matrix's loss as a quadratic form in each row's errors, and its factors."""

from __future__ import annotations

import numpy as np

from nybble.quantize.calibrating.executor import ParallelExecutor
from nybble.quantize.calibrating.forward import Site
from nybble.quantize.calibrating.products import sum_products
from nybble.quantize.grids.kinds import Floats
from nybble.quantize.grids.rounding import Loss, Permutation

_PANEL = 256
_LEAST_DAMPING = 0.003  # keeps the factor sound in float32
_MEDIAN_DAMPING = 0.25
_PRIOR_TOKENS = 32


def second_moments(site: Site, executor: ParallelExecutor) -> tuple[Floats, float]:
    """The weighted sum of x x^T over the site's tokens, and how many even ones it is worth."""
    x, n_in = site.inputs, site.inputs.shape[1]
    weights = np.ones(len(x), np.float32) if site.weights is None else site.weights
    hessian = sum_products(x.__getitem__, None, weights, (n_in, n_in), executor)
    squares = np.square(weights, dtype=np.float64)
    mass, spread = squares.sum(), squares @ squares
    if site.prior is not None:
        # The layer's tokens together count as much as one token of the expert for each input.
        hessian += site.prior * np.float32(n_in)
        mass, spread = mass + n_in, spread + n_in**2 / site.n_layer_tokens
    return hessian, float(mass**2 / spread)


class Factor:
    """H = C.T @ C with C lower triangular, for inputs in `order` and with another diagonal."""

    def __init__(
        self, hessian: Floats, diagonal: Floats, order: Permutation, executor: ParallelExecutor
    ) -> None:
        self._c = c = hessian[np.ix_(order, order)]
        np.fill_diagonal(c, diagonal[order])
        self._order = order
        self._spans = [slice(start, start + _PANEL) for start in range(0, len(c), _PANEL)]
        self._inverses: list[Floats] = []  # of the diagonal blocks
        for span in reversed(self._spans):
            self._inverses.insert(0, _factor_panel(c, span, executor))
        # Scaled to a unit diagonal, C is the coupling.
        self._roots = c.diagonal().copy()
        c /= self._roots[:, None]
        np.fill_diagonal(c, 0)
        self.loss = Loss(order, self._roots**2, c, feeds_back=True)

    def solve(self, right: Floats) -> Floats:
        """H^-1 @ right."""
        c, roots, x = self._c, self._roots[:, None], right[self._order]
        blocks = list(zip(self._spans, self._inverses, strict=True))
        for span, inverse in reversed(blocks):
            later = slice(span.stop, None)
            x[span] = inverse.T @ (x[span] - c[later, span].T @ (roots[later] * x[later]))
        for span, inverse in blocks:
            x[span] = inverse @ (x[span] - roots[span] * (c[span, : span.start] @ x[: span.start]))
        return x[self._order.argsort()]


def loss_within_groups(hessian: Floats, diagonal: Floats, group_size: int) -> Loss:
    """Each group's own share of the error in the outputs."""
    order = np.arange(len(hessian))
    groups = order.reshape(-1, group_size)
    blocks = hessian[groups[:, :, None], groups[:, None, :]].astype(np.float64)
    places = np.arange(group_size)
    blocks[:, places, places] = diagonal[groups]
    factors = _reversed_cholesky(blocks)
    roots = factors[:, places, places]
    coupling = np.tril(factors / roots[..., None], -1).reshape(-1, group_size)
    return Loss(order, (roots**2).ravel().astype(np.float32), coupling.astype(np.float32))


def damped_diagonal(hessian: Floats, n_tokens: float) -> Floats:
    """The fewer tokens there are for each input, the more of the correlations are chance.

    A share of the median covers inputs that other kinds of text use more. The usual share of the
    mean would let a few huge inputs drown the rest.
    """
    energies = floored(hessian.diagonal())
    own_share = _LEAST_DAMPING + len(hessian) / max(n_tokens, 1)
    doubt = _PRIOR_TOKENS / (_PRIOR_TOKENS + n_tokens)  # A few tokens say little even of sizes.
    expected = (1 - doubt) * energies + doubt * float(energies.mean())
    return energies + own_share * expected + _MEDIAN_DAMPING * float(np.median(energies))


def floored(energies: Floats) -> Floats:
    """An input that calibration never excited still matters a little."""
    return np.maximum(energies, 1e-3 * np.median(energies) or 1e-3 * energies.mean() or 1)


def _factor_panel(c: Floats, span: slice, executor: ParallelExecutor) -> Floats:
    """Turn these rows of H into C's, given the later ones. Returns their own block's inverse."""
    stop = min(span.stop, len(c))

    def subtract(columns: slice) -> None:
        c[span, columns] -= c[stop:, span].T @ c[stop:, columns]

    executor.run(subtract, stop, 4 * _PANEL)
    own = _reversed_cholesky(c[span, span].astype(np.float64))
    inverse = np.linalg.inv(own).astype(np.float32)
    c[span, : span.start] = inverse.T @ c[span, : span.start]
    c[span, span], c[span, stop:] = own, 0
    return inverse


def _reversed_cholesky(h: np.ndarray) -> np.ndarray:
    return np.linalg.cholesky(h[..., ::-1, ::-1]).swapaxes(-1, -2)[..., ::-1, ::-1]
