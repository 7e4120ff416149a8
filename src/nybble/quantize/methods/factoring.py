"""The factors of a Hessian that rounding needs. Each replaces its diagonal with a damped one."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble.quantize.calibrating.executor import ParallelExecutor
from nybble.quantize.grids.kinds import Floats, Grid
from nybble.quantize.grids.rounding import Loss, Permutation, Revision, list_spans

_PANEL = 256


class Factor:
    """H = U.T @ diag(importance) @ U, for inputs in `order`. U is 1 plus the coupling."""

    def __init__(
        self, hessian: Floats, diagonal: Floats, order: Permutation, executor: ParallelExecutor
    ) -> None:
        self._spans = [slice(start, start + _PANEL) for start in range(0, len(order), _PANEL)]
        c = np.zeros(hessian.shape, np.float32)  # becomes C, with H = C.T @ C

        def gather(rows: slice) -> None:
            c[rows, : rows.stop] = hessian[order[rows]].take(order[: rows.stop], axis=1)

        executor.run(gather, len(c), _PANEL)
        np.fill_diagonal(c, diagonal[order])
        self._inverses = [_factor_panel(c, span, executor) for span in reversed(self._spans)][::-1]
        roots = c.diagonal().copy()
        for span, inverse in zip(self._spans, self._inverses, strict=True):
            c[span, : span.stop] /= roots[span, None]
            inverse *= roots[span]  # It is now the inverse of this span's block of U.
        np.fill_diagonal(c, 0)
        self._coupling = c
        self.loss = Loss(order, roots**2, c, feeds_back=True)

    def solve(self, right: Floats) -> Floats:
        """H^-1 @ right."""
        coupling, x = self._coupling, right[self.loss.order]
        blocks = list(zip(self._spans, self._inverses, strict=True))
        for span, inverse in reversed(blocks):
            x[span] = inverse.T @ (x[span] - coupling[span.stop :, span].T @ x[span.stop :])
        x /= self.loss.importance[:, None]
        for span, inverse in blocks:
            x[span] = inverse @ (x[span] - coupling[span, : span.start] @ x[: span.start])
        return x[self.loss.order.argsort()]


def loss_within_groups(hessian: Floats, diagonal: Floats, group_size: int) -> Loss:
    """Each group's own share of the error in the outputs."""
    order = np.arange(len(hessian))
    importance, units = _factor_groups(hessian, diagonal, order.reshape(-1, group_size))
    coupling = np.tril(units, -1).reshape(-1, group_size)
    return Loss(order, importance.ravel().astype(np.float32), coupling.astype(np.float32))


def plan_revision(hessian: Floats, diagonal: Floats, order: Permutation, grid: Grid) -> Revision:
    """With the rest of a row fixed, a group's loss has only its own block of H, and a gradient."""
    size = grid.group_size
    importance, units = _factor_groups(hessian, diagonal, order.reshape(-1, size))
    whitening = (np.linalg.inv(units).swapaxes(1, 2) / importance[..., None]).astype(np.float32)
    damping = diagonal - hessian.diagonal()

    def whiten(span: slice, gradient: Floats) -> Floats:
        blocks = whitening[span.start // size : span.stop // size]
        return np.reshape(blocks @ gradient.reshape(len(blocks), size, -1), gradient.shape)

    def carried(span: slice, errors: Floats) -> Floats:
        inputs = order[span]
        return whiten(span, hessian[inputs] @ errors + damping[inputs, None] * errors[inputs])

    squares = []
    for span in list_spans(grid, len(order)):
        inputs = order[span]
        squares.append(whiten(span, hessian[np.ix_(inputs, inputs)] + np.diag(damping[inputs])))
    return Revision(importance.ravel().astype(np.float32), squares, carried)


def _factor_groups(
    hessian: Floats, diagonal: Floats, groups: Permutation
) -> tuple[NDArray[Any], NDArray[Any]]:
    """The importance and U of each group's own block."""
    blocks = hessian[groups[:, :, None], groups[:, None, :]].astype(np.float64)
    places = np.arange(groups.shape[1])
    blocks[:, places, places] = diagonal[groups]
    factors = _reversed_cholesky(blocks)
    roots = factors[:, places, places]
    return roots**2, factors / roots[..., None]


def _factor_panel(c: Floats, span: slice, executor: ParallelExecutor) -> Floats:
    """Turn these rows of H into C's, given the later ones. Returns their own block's inverse."""
    later = c[span.stop :, span].T
    own = _reversed_cholesky((c[span, span] - later @ later.T).astype(np.float64))
    inverse = np.linalg.inv(own).astype(np.float32)

    def finish(columns: slice) -> None:
        c[span, columns] = inverse.T @ (c[span, columns] - later @ c[span.stop :, columns])

    executor.run(finish, span.start, 4 * _PANEL)
    c[span, span] = own
    return inverse


def _reversed_cholesky(h: NDArray[Any]) -> NDArray[Any]:
    return np.linalg.cholesky(h[..., ::-1, ::-1]).swapaxes(-1, -2)[..., ::-1, ::-1]
