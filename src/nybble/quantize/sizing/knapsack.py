"""The multiple-choice knapsack: one option of each item, for the least loss within a budget."""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd
from typing import NamedTuple

import numpy as np

_STEPS = 1 << 16  # The table has about this many budgets.


class Option(NamedTuple):
    n_bytes: int
    loss: float


def solve(items: Sequence[Sequence[Option]], budget: int) -> list[int]:
    """The index of each item's option. The smallest options together must fit."""
    least = [min(each.n_bytes for each in options) for options in items]
    extras = [[each.n_bytes - n for each in item] for item, n in zip(items, least, strict=True)]
    room = min(budget - sum(least), sum(map(max, extras)))
    # Sizes are rounded up to whole steps, which loses nothing where the step divides them all.
    step = max(gcd(*(n for sizes in extras for n in sizes)), -(-room // _STEPS), 1)
    steps = [[-(-n // step) for n in sizes] for sizes in extras]
    losses = np.zeros(room // step + 1)  # the least loss of the items so far, for each budget
    picks = np.zeros((len(items), len(losses)), np.uint8)
    for options, sizes, picked in zip(items, steps, picks, strict=True):
        best = np.full_like(losses, np.inf)
        for index, (option, size) in enumerate(zip(options, sizes, strict=True)):
            tried = losses[: max(0, len(losses) - size)] + option.loss
            np.putmask(picked[size:], tried < best[size:], index)
            np.minimum(best[size:], tried, out=best[size:])
        losses = best
    chosen, left = [0] * len(items), len(losses) - 1
    for item in reversed(range(len(items))):
        chosen[item] = int(picks[item, left])
        left -= steps[item][chosen[item]]
    _spend_rest(items, chosen, budget)
    return chosen


def _spend_rest(items: Sequence[Sequence[Option]], chosen: list[int], budget: int) -> None:
    """Use the bytes that the rounding left, each time where a byte gains most."""
    while True:
        now = [options[index] for options, index in zip(items, chosen, strict=True)]
        left = budget - sum(each.n_bytes for each in now)
        moves = [
            ((old.loss - new.loss) / max(1, new.n_bytes - old.n_bytes), item, index)
            for item, old in enumerate(now)
            for index, new in enumerate(items[item])
            if new.loss < old.loss and new.n_bytes - old.n_bytes <= left
        ]
        if not moves:
            return
        _, item, chosen[item] = max(moves)
