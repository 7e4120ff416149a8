"""One step for everyone: choose a ragged batch and run it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from nybble.backends.base import Backend, Chunk
from nybble.engine.pace import PaceWatch
from nybble.engine.pages import PageCache
from nybble.engine.recorder import MAX_UNREAD, Batch, Recorder
from nybble.engine.requests import Call, Request
from nybble.engine.reuse import ReuseWatch
from nybble.engine.roster import MAX_RUNNING, Roster
from nybble.engine.speculation import Drafter, Speculator
from nybble.errors import ResourceError

# While others decode, a step takes about this long, unless that would leave a prompt fewer tokens
# than it takes to use the weights well.
SHARED_STEP_SECONDS = 0.2
MIN_SHARED_TOKENS = 16


class Scheduler:
    """One thread at a time may call the methods. Any may append to `inbox` or set the flags.

    An exception, such as KeyboardInterrupt, may arrive anywhere. Inside the back end it only loses
    that step. Anywhere else it leaves `_torn` set, and the next step rebuilds everything from the
    requests' tokens, which gives the same bits.
    """

    def __init__(
        self,
        backend: Backend,
        max_pages: int,
        max_saved: int,
        pace: PaceWatch | None,
        drafter: Drafter | None = None,
    ) -> None:
        self.inbox: deque[Call] = deque()  # calls to review
        self.stopping = False
        self.forgetting = False
        self.backend = backend
        self.fault: str | None = None  # the ResourceError of a step, until another succeeds
        self.cache = PageCache(backend, max_pages, max_saved)
        self.roster = Roster(self.cache, backend.page_tokens)
        self._page_tokens = backend.page_tokens
        reuse = ReuseWatch(backend.page_bytes / backend.page_tokens) if pace else None
        self._recorder = Recorder(backend, self.roster, self.cache, max_pages, reuse)
        self._logits = self._recorder.logits
        self._shared_tokens = MIN_SHARED_TOKENS
        self._pace = pace
        max_tokens = min(MAX_RUNNING, backend.max_step_tokens)
        self._speculator = Speculator(drafter, backend.n_vocab, max_tokens) if drafter else None
        self._torn = False

    @property
    def has_work(self) -> bool:
        return bool(self.inbox or self.roster.running or self.roster.waiting or self._torn)

    def tidy(self) -> None:
        """Read the inbox."""
        if self._torn:
            self.roster.rebuild()
        self._torn = True
        while self.inbox:
            self.roster.review(self.inbox[0])
            self.inbox.popleft()
        if self.forgetting:
            self.forgetting = False
            self.cache.keep_saved(0)
        self._torn = False
        if self._speculator is not None:
            self._speculator.sweep()

    def close(self) -> None:
        self.backend.close()
        if self._speculator is not None:
            self._speculator.drafter.close()

    def step(self, driver: Call | None) -> None:
        """`driver` is the call whose thread this is."""
        try:
            self._step(driver)
        except ResourceError as error:
            self.fault = str(error)
            raise

    def _step(self, driver: Call | None) -> None:
        started = perf_counter()
        if self.inbox or self._torn:
            self.tidy()
        self._torn = True
        batch: Batch = []
        chunks: list[Chunk] = []
        logits = self._plan(batch, chunks)
        self._torn = False
        if not chunks:
            return

        def should_stop() -> bool:
            return self._should_stop(batch, driver)

        speculator = self._speculator
        limits = self._draft_limits(batch) if speculator is not None else None
        is_drafted = bool(limits and self._add_drafts(limits, batch, chunks, should_stop))
        running_since = perf_counter()
        if not self._run(batch, chunks, logits, should_stop):
            return
        self.fault = None
        if self._pace is not None:
            self._pace.read_counters()
        computed = perf_counter()
        self._torn = True
        if is_drafted:
            self._recorder.record_drafted(batch, chunks, started)
        else:
            self._recorder.record(batch, logits is self._logits, started)
        self._torn = False

        n_tokens = batch[0][2] if len(batch) == 1 else sum([entry[2] for entry in batch])
        if n_tokens >= MIN_SHARED_TOKENS and not is_drafted:
            rate = n_tokens / max(perf_counter() - started, 1e-9)
            self._shared_tokens = max(MIN_SHARED_TOKENS, int(rate * SHARED_STEP_SECONDS))
        if speculator is not None:
            if limits:
                speculator.costs.record(n_tokens, computed - running_since)
            else:
                speculator.costs.interrupt()
            speculator.sweep()
        if self._pace is not None:
            is_lone_token = n_tokens == 1 and not is_drafted and batch[0][0].n_decode_steps
            position = chunks[0][1] if is_lone_token else None
            self._pace.record(position, started, computed, perf_counter())

    def _run(
        self,
        batch: Batch,
        chunks: list[Chunk],
        logits: NDArray[np.float32],
        should_stop: Callable[[], bool],
    ) -> bool:
        if self.backend.is_sparse:
            n_prompts = [request.n_dense for request, _, _ in batch]
            return self.backend.step(chunks, logits, should_stop, n_prompts)
        return self.backend.step(chunks, logits, should_stop)

    def _plan(self, batch: Batch, chunks: list[Chunk]) -> NDArray[np.float32]:
        """Fill both lists, single tokens first, and return where the logits go."""
        roster = self.roster
        if roster.waiting:
            roster.admit()
        room = self.backend.max_step_tokens
        prompts = []
        for request, call in list(roster.running.items()):
            position, tokens, pages = request.n_computed, request.tokens, request.pages
            if request.abandoned or call.dropped:
                roster.retire(request)
            elif not pages:
                pass  # it has just made way for an older request
            elif position + 1 < len(tokens) or request.scores is not None:
                prompts.append((request, call))
            elif (
                len(batch) < room
                and len(batch) < MAX_RUNNING
                and (position < len(pages) * self._page_tokens or roster.extend(request))
            ):
                batch.append((request, call, 1))
                chunks.append((tokens[position:], position, pages, 1))
        if not prompts:
            return self._logits

        request, call = prompts[0]
        if isinstance(request.scores, np.ndarray) and len(prompts) == 1 and not batch:
            start = request.n_computed
            tokens = request.tokens[start : start + room]
            batch.append((request, call, len(tokens)))
            chunks.append((tokens, start, request.pages, len(tokens)))
            return request.scores[start:]
        self._plan_prompts(prompts, room - len(batch), batch, chunks)
        return self._logits

    def _plan_prompts(
        self, prompts: list[tuple[Request, Call]], room: int, batch: Batch, chunks: list[Chunk]
    ) -> None:
        """Oldest first, except that the shortest may have half the room, to get it started."""
        if batch and len({call for _, call, _ in batch} | {call for _, call in prompts}) > 1:
            room = min(room, self._shared_tokens)
        n_left = [len(request.tokens) - request.n_computed for request, _ in prompts]
        shortest = n_left.index(min(n_left))
        if shortest:
            prompts.insert(0, prompts.pop(shortest))
        n_rows = MAX_RUNNING - len(batch)
        for index, (request, call) in enumerate(prompts):
            start = request.n_computed
            n_tokens = room // 2 if shortest and not index else room
            first_wanted = len(request.tokens) - (1 if request.tail is None else len(request.tail))
            if request.scores is not None:
                first_wanted = 0
            n_unwanted = max(0, first_wanted - start)
            n_tokens = min(n_tokens, n_unwanted + n_rows)
            tokens = request.tokens[start : start + n_tokens]
            if not tokens or not n_rows:
                continue
            n_logits = max(0, len(tokens) - n_unwanted)
            batch.append((request, call, len(tokens)))
            chunks.append((tokens, start, request.pages, n_logits))
            room -= len(tokens)
            n_rows -= n_logits

    def _draft_limits(self, batch: Batch) -> dict[Request, int]:
        """The longest useful drafts. A step that reads a prompt has no time to spare for any."""
        limits = {}
        for request, call, _ in batch:
            length = len(request.tokens)
            is_scoring = request.scores is not None or request.tail is not None
            if request.n_computed + 1 < length or is_scoring:
                return {}
            limit = min(request.max_length, self._recorder.capacity) - length - 1
            if call.paced:
                limit = min(limit, MAX_UNREAD - (length - request.n_read) - 1)
            is_decoding = request.first_token_at is not None and request.sampler is not None
            if limit > 0 and is_decoding and request.options.speculate is not False:
                limits[request] = limit
        return limits

    def _add_drafts(
        self,
        limits: dict[Request, int],
        batch: Batch,
        chunks: list[Chunk],
        should_stop: Callable[[], bool],
    ) -> bool:
        """Lengthen the chunks, as far as free pages allow. False if the drafter did no work."""
        assert self._speculator is not None
        drafts = self._speculator.propose(limits, len(batch), should_stop)
        if drafts is None:
            return False
        self._torn = True
        for index, (request, call, _) in enumerate(batch):
            if draft := drafts.get(request):
                last, start, pages, _ = chunks[index]
                tokens = (last + draft)[: self.roster.lend(request, len(draft)) + 1]
                batch[index] = (request, call, len(tokens))
                chunks[index] = (tokens, start, pages, len(tokens))
        self._torn = False
        return True

    def _should_stop(self, batch: Batch, driver: Call | None) -> bool:
        """Stopping loses the whole step, so another caller's small share of it does not count."""
        if self.stopping or (driver is not None and driver.cancelled):
            return True
        return sum(n_tokens if call.dropped else -n_tokens for _, call, n_tokens in batch) > 0
