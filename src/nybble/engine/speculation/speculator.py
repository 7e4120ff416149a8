"""The scheduler's one way to drafts."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from itertools import takewhile
from time import perf_counter

from nybble.engine.requests import Request
from nybble.engine.speculation.costs import StepCosts
from nybble.engine.speculation.drafter import MAX_DRAFT, Drafter
from nybble.engine.speculation.lengths import LengthChooser


class Speculator:
    """Not thread-safe. An exception may arrive anywhere, and costs only the drafter's state."""

    def __init__(self, drafter: Drafter, n_vocab: int, max_tokens: int) -> None:
        self.drafter = drafter
        self.costs = StepCosts(max_tokens)
        self._n_vocab = n_vocab
        self._max_tokens = max_tokens  # in a step
        self._chooser = LengthChooser(self.costs, drafter.seconds)
        self._torn = False

    def propose(
        self, limits: Mapping[Request, int], n_plain: int, should_stop: Callable[[], bool]
    ) -> dict[Request, list[int]] | None:
        """Drafts for a step of `n_plain` single tokens. None if the drafter was not put to work."""
        self._begin()
        drafter = self.drafter
        chances = {
            request: drafter.chances(request, min(limit, MAX_DRAFT))
            for request, limit in limits.items()
        }
        lengths = self._chooser.choose(chances, n_plain, self._max_tokens - n_plain)
        drafts = None
        if lengths:
            started = perf_counter()
            offered = drafter.draft(lengths, self._n_vocab, should_stop)
            self._chooser.settle(perf_counter() - started, drafter.is_catching_up)
            drafts = {
                request: self._usable(request, offered.get(request, [])[:length])
                for request, length in lengths.items()
            }
        self._torn = False
        return drafts

    def sweep(self) -> None:
        """Call after requests may have lost their pages."""
        self._begin()
        self.drafter.sweep()
        self._torn = False

    def _begin(self) -> None:
        if self._torn:
            self.drafter.reset()
        self._torn = True

    def _usable(self, request: Request, draft: list[int]) -> list[int]:
        """Nothing follows an end token, so there is no need to compute it."""
        ends, n_vocab = request.end_tokens, self._n_vocab
        return list(takewhile(lambda token: 0 <= token < n_vocab and token not in ends, draft))
