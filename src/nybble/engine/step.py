"""One step for everyone: schedule a ragged batch, run it, and commit its results."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from math import inf
from time import perf_counter

import numpy as np

from nybble.backends.base import Backend
from nybble.engine.batching import MAX_OUTPUTS, is_whole
from nybble.engine.cache import CacheLimits, CacheManager
from nybble.engine.fetches import FetchCounter
from nybble.engine.images import encode_some, has_whole_image, next_to_encode, unencoded_images
from nybble.engine.pace import PaceWatch
from nybble.engine.requests import RequestGroup, Scheduled
from nybble.engine.reuse import ReuseWatch
from nybble.engine.scheduler import Scheduler
from nybble.engine.speculation import Drafter, Speculator
from nybble.engine.speculation.costs import USUAL_SLOPE
from nybble.engine.tasks import Outcome, Rows, Score
from nybble.errors import NybbleError, ResourceError

# A step is stopped for a new caller who has waited this long, and would wait as long again.
PATIENCE_SECONDS = 0.25
_POLL_SECONDS = 0.005


class EngineCore:
    """One thread at a time may call the methods. Any may append to `inbox` or set the flags.

    An exception, such as KeyboardInterrupt, may arrive anywhere. Inside the back end it only loses
    that step. Anywhere else it leaves `_needs_rebuild` set, and the next step rebuilds everything
    from the requests' tokens, which gives the same bits.
    """

    def __init__(
        self,
        backend: Backend,
        limits: CacheLimits,
        pace: PaceWatch | None,
        drafters: Sequence[Drafter],
        fetches: FetchCounter | None = None,
    ) -> None:
        self.inbox: deque[RequestGroup] = deque()  # the groups that the scheduler must review
        self.stopping = False
        self.bytes_to_free = 0  # what the next `tidy` takes out of the prefix cache
        self.backend = backend
        self.cache = CacheManager(backend, limits)
        reuse = ReuseWatch(self.cache.footprint.bytes_for) if pace else None
        self.scheduler = Scheduler(backend, self.cache, reuse)
        self.scheduler.batcher.keeps_long_steps = fetches is not None and fetches.is_disk_bound
        max_tokens = min(MAX_OUTPUTS, backend.max_step_tokens)
        slope = max(USUAL_SLOPE, fetches.token_slope if fetches else 0)
        self._speculator = (
            Speculator(drafters, backend.n_vocab, max_tokens, slope) if drafters else None
        )
        self._logits = np.empty((MAX_OUTPUTS, backend.n_vocab), np.float32)
        self._pace = pace
        self._fetches = fetches
        self._newcomer_seen_at = -inf
        self._needs_rebuild = False

    @property
    def has_work(self) -> bool:
        scheduler = self.scheduler
        return bool(self.inbox or scheduler.running or scheduler.waiting or self._needs_rebuild)

    def step(self, owner: RequestGroup | None) -> bool:
        """`owner` is the group whose thread this is. False if nothing was computed."""
        started = perf_counter()
        batch = self._schedule()  # Admit, preempt, and cut prompts into chunks.
        if not batch:
            return False
        if (waiting := next_to_encode(batch)) is not None:
            self._encode_images(waiting, owner)
            started, batch = perf_counter(), [item for item in batch if not unencoded_images(item)]
            if not batch:
                return True
        should_stop = partial(self._should_stop, batch, owner, started)
        is_drafted = self._speculator is not None and self._add_drafts(batch, should_stop)
        out, chunks = self._output_buffer(batch), [item.chunk for item in batch]
        running_since = perf_counter()
        if not self.backend.step(chunks, out, should_stop, self.scheduler.batcher.output):
            return False  # The step was stopped, and nothing is committed.
        if self._pace is not None:
            self._pace.read_counters()
        computed = perf_counter()
        if self._fetches is not None:
            self._fetches.record(batch)

        self._needs_rebuild = True
        row, seconds = 0, computed - running_since
        for index, item in enumerate(batch):
            request, chunk = item.request, item.chunk
            outcome = request.task.consume(item, out[row : row + chunk.n_outputs], started)
            if outcome.n_kept < len(chunk.tokens) and self.backend.state_bytes:
                seconds += self._rewind(index, outcome.n_kept)
            self.cache.commit(request.cache, outcome.n_kept)
            self.scheduler.update(item, outcome)  # Go on, pause or finish, and notify the reader.
            row += chunk.n_outputs
        self._needs_rebuild = False
        self._record_times(batch, is_drafted, started, computed, seconds)
        return True

    def tidy(self) -> None:
        """Read the inbox, and free the memory that has been asked for."""
        if self._needs_rebuild:
            self.scheduler.rebuild()
        self._needs_rebuild = True
        while self.inbox:
            self.scheduler.review(self.inbox[0])
            self.inbox.popleft()
        n_missing, self.bytes_to_free = self.bytes_to_free, 0
        if n_missing:
            n_missing -= self.scheduler.shrink(n_missing)
        self._needs_rebuild = False
        if self._speculator is not None:
            self._speculator.sweep(n_missing)

    def close(self) -> None:
        self.cache.close()
        self.backend.close()
        if self._speculator is not None:
            self._speculator.close()
        if self.cache.account is not None:
            self.cache.account.close()

    def _schedule(self) -> list[Scheduled]:
        if self.inbox or self._needs_rebuild or self.bytes_to_free:
            self.tidy()
        self._needs_rebuild = True
        batch = self.scheduler.schedule()
        self._needs_rebuild = False
        if batch or self.scheduler.await_disk(_POLL_SECONDS):
            return batch
        if self.scheduler.waiting and self.cache.account is not None:
            time.sleep(_POLL_SECONDS)  # Another model has the memory for now.
        return batch

    def _encode_images(self, item: Scheduled, owner: RequestGroup | None) -> None:
        """A tower that cannot run fails the request that needs it, and no other."""
        try:
            encode_some(item, lambda: self.stopping or (owner or item.group).cancelled)
        except NybbleError as error:
            self._needs_rebuild = True
            if not (isinstance(error, ResourceError) and self._find_memory()):
                self.scheduler.update(item, Outcome(0, failure=(type(error), str(error))))
            self._needs_rebuild = False

    def _find_memory(self) -> bool:
        """Whether a later step may have more, from the prefix cache or from another model."""
        if self.scheduler.shrink(self.cache.pool.n_bytes):
            return True
        time.sleep(_POLL_SECONDS)
        return self.cache.account is not None and self.cache.account.ask_for_memory()

    def _add_drafts(self, batch: list[Scheduled], should_stop: Callable[[], bool]) -> bool:
        """False if no drafter did any work."""
        assert self._speculator is not None
        drafts = self._speculator.propose(batch, should_stop)
        if drafts is None:
            return False
        self._needs_rebuild = True
        self.scheduler.add_drafts(batch, drafts)
        self._needs_rebuild = False
        return True

    def _rewind(self, chunk_index: int, n_tokens: int) -> float:
        """Returns the time taken, which is part of what a draft costs."""
        started = perf_counter()
        self.backend.rewind_state(chunk_index, n_tokens)
        return perf_counter() - started

    def _output_buffer(self, batch: list[Scheduled]) -> Rows:
        first = batch[0]
        if len(batch) == 1 and isinstance(first.request.task, Score):
            return first.request.task.destination(first.request, first.chunk)
        return self._logits if self.scheduler.batcher.output == "logits" else self._hidden_states

    @cached_property
    def _hidden_states(self) -> Rows:
        return np.empty((self.backend.max_step_tokens, self.backend.hidden_size), np.float32)

    def _should_stop(
        self, batch: list[Scheduled], owner: RequestGroup | None, started: float
    ) -> bool:
        """Stopping discards the step for everyone.

        So a step stops only if the engine is closing, this thread's own call is cancelled, dropped
        calls own most of the step's tokens, or a new caller would otherwise wait too long.
        """
        if self.stopping or (owner is not None and owner.cancelled):
            return True
        sizes = [len(item.chunk.tokens) for item in batch]
        n_dropped = sum(n for n, item in zip(sizes, batch, strict=True) if item.group.dropped)
        if 2 * n_dropped > sum(sizes):
            return True
        if is_whole(batch[0].request):
            return False  # An encoder's text cannot be cut shorter, so it would never be done.
        batcher, now = self.scheduler.batcher, perf_counter()
        if batcher.keeps_long_steps or max(sizes) <= 2 * batcher.shared_tokens:
            return False
        if not self._has_newcomer(batch):
            return False
        if any(map(has_whole_image, batch)):  # A series of newcomers could stop it for good.
            return False
        if self._newcomer_seen_at < started:
            self._newcomer_seen_at = now
        seconds_left = started + batcher.expected_seconds(sum(sizes)) - now
        # A step that is overdue is slower than the last was, and may take much longer yet.
        if min(now - self._newcomer_seen_at, abs(seconds_left)) < PATIENCE_SECONDS:
            return False
        batcher.shorten_steps()
        return True

    def _has_newcomer(self, batch: list[Scheduled]) -> bool:
        present = {item.group.fair_share_key for item in batch}
        return any(
            not group.dropped and group.fair_share_key not in present for group in self.inbox.copy()
        )

    def _record_times(
        self,
        batch: list[Scheduled],
        is_drafted: bool,
        started: float,
        computed: float,
        backend_seconds: float,
    ) -> None:
        first = batch[0]
        n_tokens = len(first.chunk.tokens)
        if len(batch) > 1:
            n_tokens = sum([len(item.chunk.tokens) for item in batch])
        if n_tokens > 1 and not is_drafted:
            self.scheduler.batcher.record(n_tokens, perf_counter() - started)
        if self._speculator is not None:
            self._speculator.record(batch, n_tokens, backend_seconds)
        if self._pace is not None:
            is_lone_token = n_tokens == 1 and not is_drafted and first.request.n_decode_steps
            # Waiting for a thread pool that other models share is no fault.
            is_alone = (account := self.cache.account) is None or len(account.budget.accounts) == 1
            has_read = self._fetches is not None and self._fetches.has_missed  # Nor is the disk.
            position = first.chunk.start if is_lone_token and is_alone and not has_read else None
            self._pace.record(position, started, computed, perf_counter())
