"""The KL of small changes to the logits, which is half their variance over the likely tokens."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nybble.models.operations import Linear
from nybble.quantize.calibrating.executor import ParallelExecutor
from nybble.quantize.calibrating.forward import read_floats
from nybble.quantize.calibrating.reference import apply_head
from nybble.quantize.grids.kinds import Floats
from nybble.quantize.sizing.noise import column_powers

_N_LIKELY = 32
_TOKENS = 192  # Logits are held for this many at a time.


def divergences(
    head: Linear, hidden: Floats, noisy: Sequence[Floats], n_tokens: int, executor: ParallelExecutor
) -> list[Floats]:
    """For each of the first `n_tokens`: the KL of noise in the head, and then of each of `noisy`.

    The head's noise has a power of 1. A factor on the logits is left out of all alike.
    """
    (matrix,), powers = head.matrices(), column_powers(hidden)
    found = np.empty((1 + len(noisy), n_tokens), np.float32)
    for start in range(0, n_tokens, _TOKENS):
        all_logits = apply_head(head, hidden[start : min(n_tokens, start + _TOKENS)], executor)
        for token, logits in enumerate(all_logits, start):
            likely = np.argpartition(logits, -min(_N_LIKELY, len(logits)))[-_N_LIKELY:]
            chances = np.exp(logits[likely] - logits[likely].max())
            chances /= chances.sum()
            rows, x = read_floats(matrix, likely), hidden[token]
            variances = np.square(rows).mean(axis=1) * (np.square(x) @ powers)
            found[0, token] = chances * (1 - chances) @ variances / 2
            for number, other in enumerate(noisy, 1):
                shifts = rows @ (other[token] - x)
                found[number, token] = chances @ np.square(shifts - chances @ shifts) / 2
    return list(found)
