"""Drafts from a smaller model."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import repeat
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from nybble.backends.base import Backend, Chunk
from nybble.engine.options import Options
from nybble.engine.pages import PageCache
from nybble.engine.requests import Request
from nybble.engine.roster import MAX_RUNNING
from nybble.engine.speculation.costs import StepCosts
from nybble.engine.speculation.drafter import HitRate, in_a_row
from nybble.errors import OptionError, ResourceError

_FIRST_RATE = 0.7


@dataclass
class _Shadow:
    """A request as the draft model sees it."""

    own: Request  # its tokens are the request's first `n_real`, and then the last draft
    n_real: int = 0
    rate: HitRate = field(default_factory=lambda: HitRate(24))


class ModelDrafter:
    """Implements Drafter, and owns the back end.

    It draws with the request's own sampler, so a seed pushes both models the same way. A request
    that outgrows `context`, or finds no pages, goes on without drafts.
    """

    def __init__(self, backend: Backend, max_pages: int, context: int) -> None:
        self.backend = backend
        self.is_catching_up = False
        self._context = min(context, max_pages * backend.page_tokens)
        self._cache = PageCache(backend, max_pages, max_pages // 4)
        self._logits = np.empty((MAX_RUNNING, backend.n_vocab), np.float32)
        self._costs = StepCosts(2 * MAX_RUNNING)
        self._rate = HitRate(200)  # of all requests: a new one's prior
        self._shadows: dict[Request, _Shadow] = {}

    def chances(self, request: Request, limit: int) -> list[float]:
        if request not in self._shadows:
            own = Request([], Options(), context=self._context, n_dense=self._context)
            self._shadows[request] = _Shadow(own)
        shadow = self._shadows[request]
        self._follow(request, shadow)
        limit = min(limit, self._context - len(request.tokens))
        if limit <= 0 and shadow.own.pages:
            self._cache.release(shadow.own)
        return in_a_row(repeat(shadow.rate.estimate(self._rate.estimate(_FIRST_RATE)), limit))

    def seconds(self, n_tokens: int, longest: int) -> float:
        costs = self._costs
        return longest * costs.unit_seconds * costs.relative[round(n_tokens / longest)]

    def draft(
        self, lengths: Mapping[Request, int], n_vocab: int, should_stop: Callable[[], bool]
    ) -> dict[Request, list[int]]:
        self.is_catching_up = False
        self._costs.interrupt()
        drafts: dict[Request, list[int]] = {request: [] for request in lengths}
        active = list(lengths)
        while active:
            started = perf_counter()
            chunks, ready = self._plan(active)
            if not chunks or not self._step(chunks, should_stop):
                break
            for request, chunk in zip(list(ready), chunks, strict=True):
                self._shadows[request].own.n_computed += len(chunk[0])
            active = []
            answered = [request for request, is_ready in ready.items() if is_ready]
            for request, logits in zip(answered, self._logits, strict=False):
                token = _draw(request, drafts[request], _fit(logits, n_vocab))
                if token >= 0:
                    drafts[request].append(token)
                    self._shadows[request].own.tokens.append(self._known(token))
                    if len(drafts[request]) < lengths[request] and token not in request.end_tokens:
                        active.append(request)
            if (n_tokens := sum(len(chunk[0]) for chunk in chunks)) <= 2 * len(answered):
                self._costs.record(n_tokens, perf_counter() - started)
        return drafts

    def sweep(self) -> None:
        for request in [request for request in self._shadows if not request.pages]:
            shadow = self._shadows.pop(request)
            self._follow(request, shadow)
            if shadow.own.pages:
                self._cache.release(shadow.own)

    def reset(self) -> None:
        self._shadows.clear()
        self._cache.clear()

    def close(self) -> None:
        self._shadows.clear()
        self.backend.close()

    def _follow(self, request: Request, shadow: _Shadow) -> None:
        """Score the last draft, and put the real tokens in its place."""
        own, n_kept = shadow.own, shadow.n_real
        real = [self._known(token) for token in request.tokens[n_kept:]]
        for guess, token in zip(own.tokens[n_kept:], real, strict=False):
            shadow.rate.record(guess == token)
            self._rate.record(guess == token)
            if guess != token:
                break
            n_kept += 1
        own.tokens[shadow.n_real :] = real
        shadow.n_real = len(own.tokens)
        own.n_computed = min(own.n_computed, n_kept, shadow.n_real - 1)
        self._cache.share(own)

    def _plan(self, requests: list[Request]) -> tuple[list[Chunk], dict[Request, bool]]:
        """One step's chunks, and for each one's request, whether it gets logits.

        A long prompt takes several calls of `draft`, so that no reply waits for all of it.
        """
        chunks: list[Chunk] = []
        ready = {}
        room = self.backend.max_step_tokens
        owns = [(request, self._shadows[request].own) for request in requests]
        owns = [(request, own) for request, own in owns if self._find_pages(own)]
        for request, own in sorted(owns, key=lambda pair: len(pair[1].tokens) - pair[1].n_computed):
            start = own.n_computed
            tokens = own.tokens[start : start + room]
            is_ready = start + len(tokens) == len(own.tokens)
            self.is_catching_up |= not is_ready
            if tokens:
                chunks.append((tokens, start, own.pages, int(is_ready)))
                ready[request] = is_ready
                room -= len(tokens)
        return chunks, ready

    def _find_pages(self, own: Request) -> bool:
        if not own.pages:
            return self._cache.acquire(own)
        while len(own.pages) * self.backend.page_tokens < len(own.tokens):
            if not self._cache.extend(own):
                self._cache.release(own)  # so that the others can go on
                return False
        return True

    def _step(self, chunks: list[Chunk], should_stop: Callable[[], bool]) -> bool:
        try:
            return self.backend.step(chunks, self._logits, should_stop)
        except ResourceError:
            self.is_catching_up = False
            return False

    def _known(self, token: int) -> int:
        """Vocabularies that match may still be padded to different sizes."""
        return token if token < self.backend.n_vocab else 0


def _fit(logits: NDArray[np.float32], n_vocab: int) -> NDArray[np.float32]:
    if len(logits) >= n_vocab:
        return logits[:n_vocab]
    return np.concatenate([logits, np.full(n_vocab - len(logits), -np.inf, np.float32)])


def _draw(request: Request, draft: list[int], logits: NDArray[np.float32]) -> int:
    """The token to follow `draft`, or -1."""
    tokens, constraint = request.tokens, request.constraint
    # A grammar cannot step back, so it guides only a draft's first token.
    if constraint is not None and not draft:
        allowed = None
        with suppress(OptionError):  # the request's own draw will report it
            allowed = constraint.restrict(logits, tokens, request.n_prompt)
        if allowed is None:
            return -1
        logits = allowed
    assert request.sampler is not None
    recent = request.options.penalized(tokens + draft) if request.has_penalty else ()
    return request.sampler.sample(logits, recent, len(tokens) + len(draft))
