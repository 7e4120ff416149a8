"""Sharing each token's experts between the devices, and keeping the most used ones on the GPU.

The experts in the GPU's slots follow from the steps since loading, and never from the clock.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nybble.backends.cpu.program import router_of
from nybble.backends.split.mixtures import key_of
from nybble.backends.split.stages import Routing, Rows
from nybble.checkpoints.tensor import Tensor
from nybble.models.operations import Expert, Experts

NOBODY = -1
_HALF_LIFE_TOKENS = 256
_REVIEW_TOKENS = 16
# The bus is about this many times slower than RAM, so an upload takes as long as so many uses on
# the CPU. An expert must lead by that much, which chance seldom gives it.
_LEAST_LEAD = 8
_USES_PER_UPLOAD = 256  # Uploads then take at most about 3% of what the CPU's experts would.

# This writes an expert, given with its number in the CPU's store, over a slot on the GPU.
Upload = Callable[[Expert, Expert, int], None]


class Choices(NamedTuple):
    experts: NDArray[np.int64]  # [n_rows, n_chosen]
    weights: Rows


class HotExperts:
    """One mixture's router, its slots on the GPU, and how often each expert has been used."""

    def __init__(self, op: Experts, slots: Sequence[Expert], first_stored: int) -> None:
        self.experts, self.first_stored, self.n_chosen = op.experts, first_stored, op.n_chosen
        self.slots = slots
        self._router = router_of(op)
        factors = np.array([each.factor for each in op.experts], np.float32)
        self._factors = factors if (factors != 1).any() else None
        self._owners = np.arange(len(slots))
        # An expert has either a slot on the GPU or its own number on the CPU.
        self.places = np.full((2, len(op.experts)), NOBODY, np.float32)
        self.places[0, self._owners] = self._owners
        self.places[1, len(slots) :] = np.arange(len(slots), len(op.experts))
        self._heat = np.zeros(len(op.experts))
        self._uncounted: list[NDArray[np.int64]] = []

    def choose(self, scores: Rows) -> Choices:
        shape = len(scores), self.n_chosen
        choices = Choices(np.empty(shape, np.int64), np.empty(shape, np.float32))
        self._router.choose(scores, *choices)
        return choices

    def routes(self, choices: Choices, places: NDArray[np.float32]) -> NDArray[np.float32]:
        """What an Experts operation with `is_routed` reads, for each row of `places`.

        The last row is the CPU's, and the others are the GPU's.
        """
        experts, n_chosen = choices.experts, self.n_chosen
        routes = np.empty((len(places), len(experts), 2 * n_chosen), np.float32)
        routes[:, :, :n_chosen] = places.take(experts, axis=1)
        routes[:, :, n_chosen:] = choices.weights
        if self._factors is not None:
            routes[:-1, :, n_chosen:] *= self._factors[experts]
        return routes

    def record(self, choices: Choices) -> None:
        self._uncounted.append(choices.experts)

    def count(self) -> float:
        """Add the recorded uses to the heat, and return how many they count as."""
        if not self._uncounted:
            return 0
        chosen, self._uncounted = np.concatenate(self._uncounted), []
        age = math.log(2) * len(chosen) / _HALF_LIFE_TOKENS
        mean_share = -math.expm1(-age) / age if age else 0  # of a use, after fading since then
        self._heat *= math.exp(-age)
        self._heat += mean_share * np.bincount(chosen.ravel(), minlength=len(self._heat))
        return mean_share * chosen.size

    def worthwhile_swaps(self) -> Iterator[tuple[float, int, int]]:
        """An expert's lead over the owner of a slot, that slot, and the expert."""
        cold = np.flatnonzero(self.places[0] == NOBODY)
        hottest = cold[np.argsort(-self._heat[cold], kind="stable")]
        owners_heat = self._heat[self._owners]
        for slot, expert in zip(np.argsort(owners_heat, kind="stable"), hottest, strict=False):
            if (lead := self._heat[expert] - owners_heat[slot]) < _LEAST_LEAD:
                return
            yield float(lead), int(slot), int(expert)

    def swap(self, slot: int, expert: int, upload: Upload) -> None:
        """If the upload is interrupted, both experts run on the CPU."""
        old = self._owners[slot]
        if self.places[0, old] == slot:
            self.places[:, old] = NOBODY, old
        upload(self.slots[slot], self.experts[expert], self.first_stored + expert)
        self._owners[slot] = expert
        self.places[:, expert] = slot, NOBODY


class HotSet:
    """The HotExperts of every mixture that is cut. `stored` is what the CPU's store holds."""

    def __init__(self, routings: Iterable[Routing], stored: Sequence[Expert], upload: Upload):
        numbers = {expert.up: number for number, expert in enumerate(stored)}
        by_key: dict[Tensor, HotExperts] = {}
        self.mixtures: dict[Routing, HotExperts] = {}
        for routing in routings:
            key = key_of(routing.whole)
            if key not in by_key:
                by_key[key] = HotExperts(routing.whole, routing.slots, numbers[key])
            self.mixtures[routing] = by_key[key]
        self._movable = [each for each in by_key.values() if each.slots]
        self._upload = upload
        self._n_tokens = 0  # since the last review
        self._n_allowed = 0.0  # uploads

    def record(self, n_tokens: int, choices: Iterable[tuple[HotExperts, Choices]]) -> None:
        """Only a finished step counts, since the clock decides where another one stops."""
        for mixture, each in choices:
            if mixture.slots:
                mixture.record(each)
        self._n_tokens += n_tokens

    def review(self) -> None:
        """Every few tokens, the experts with the largest leads take the coldest ones' slots."""
        if self._n_tokens < _REVIEW_TOKENS:
            return
        self._n_tokens = 0
        n_uses = sum(mixture.count() for mixture in self._movable)
        self._n_allowed = self._n_allowed % 1 + n_uses / _USES_PER_UPLOAD
        swaps = [(*swap, each) for each in self._movable for swap in each.worthwhile_swaps()]
        swaps.sort(key=lambda swap: -swap[0])
        for _, slot, expert, mixture in swaps[: int(self._n_allowed)]:
            mixture.swap(slot, expert, self._upload)
