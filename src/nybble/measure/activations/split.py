"""Hot and cold: how few of the neurons do most of the firing."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble.models.firing import Firing

HOT_FIRING_PERCENT = 80


def summarize(firing: Firing) -> dict[str, Any]:
    """Under the keys of `nybble inspect --json`. Every value but `tokens` is a share."""

    def shares(counts: NDArray[np.float64]) -> dict[str, float | None]:
        return {
            "active": float(counts.mean() / firing.n_tokens) if firing.n_tokens else None,
            "hot": _count_hot(counts) / counts.size,
            "silent": float(np.mean(counts == 0)),
        }

    totals = _running_totals(firing.counts)
    by_percent = totals[np.arange(101) * firing.counts.size // 100] / (totals[-1] or 1)
    return {
        "source": firing.source,
        "tokens": firing.n_tokens,
        **shares(firing.counts),
        "layers": [shares(counts) for counts in firing.counts],
        "cumulative": by_percent.tolist(),
    }


def _running_totals(counts: NDArray[np.float64]) -> NDArray[np.float64]:
    """Entry n is the firing of the n busiest neurons."""
    return np.append(0.0, np.sort(counts, axis=None)[::-1].cumsum())


def _count_hot(counts: NDArray[np.float64]) -> int:
    totals = _running_totals(counts)
    return int(np.searchsorted(100 * totals, HOT_FIRING_PERCENT * totals[-1]))
