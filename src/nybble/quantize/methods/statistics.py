"""A matrix's loss as a quadratic form in each row's errors."""

from __future__ import annotations

import numpy as np

from nybble.quantize.calibrating.executor import ParallelExecutor
from nybble.quantize.calibrating.forward import Site
from nybble.quantize.calibrating.products import sum_products
from nybble.quantize.grids.kinds import Floats

_LEAST_DAMPING = 0.003  # keeps the factor sound in float32
_MEDIAN_DAMPING, _MEDIAN_GROWTH = 0.4, 7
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


def damped_diagonal(hessian: Floats, n_tokens: float) -> Floats:
    """The fewer tokens there are for each input, the more of the correlations are chance.

    A share of the median covers inputs that other kinds of text use more. The usual share of the
    mean would let a few huge inputs drown the rest. The median's share grows where tokens are
    scarce, or a refit would learn the calibration text's own errors and hide them from later ones.
    """
    energies = floored(hessian.diagonal())
    scarcity = len(hessian) / max(n_tokens, 1)
    own_share, median_share = _LEAST_DAMPING + scarcity, _MEDIAN_DAMPING + _MEDIAN_GROWTH * scarcity
    doubt = _PRIOR_TOKENS / (_PRIOR_TOKENS + n_tokens)  # A few tokens say little even of sizes.
    expected = (1 - doubt) * energies + doubt * float(energies.mean())
    damping = own_share * expected + median_share * float(np.median(energies))
    return np.asarray(energies + damping, np.float32)


def floored(energies: Floats) -> Floats:
    """An input that calibration never excited still matters a little."""
    return np.maximum(energies, 1e-3 * np.median(energies) or 1e-3 * energies.mean() or 1)
