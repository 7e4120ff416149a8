"""Cuts the running requests into the chunks of one step."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable
from math import inf
from time import perf_counter

from nybble.backends.base import USUAL_STEP_TOKENS, Backend, Output
from nybble.engine.requests import Request, RequestGroup, Scheduled
from nybble.engine.tasks import Pool, Score
from nybble.models.plan import ENCODER_STEP_TOKENS

MAX_OUTPUTS = 64  # the rows of logits in a step that several requests share
# While a caller waits for tokens, a step takes about this long, unless that would leave a prompt
# fewer tokens than it takes to use the weights well.
SHARED_STEP_SECONDS = 0.2
MIN_SHARED_TOKENS = 16
_SHORT_PROMPT_TOKENS = 128
# After a long step has been stopped for a newcomer, steps stay short for this long. A series of
# newcomers could otherwise stop every step, and a long prompt would never be read.
_BUSY_SECONDS = 30.0
# And for this long they are no longer than usual, so that the next newcomer wastes little work.
_SHARED_SECONDS = 600.0

Running = Iterable[tuple[Request, RequestGroup]]


class Batcher:
    """Not thread-safe.

    With `keeps_long_steps`, a short step would read much of the model from the disk for a few
    tokens. So long prompts are not cut for others' sake, but take turns with them.
    """

    def __init__(self, backend: Backend) -> None:
        self.keeps_long_steps = False
        self.output: Output = "logits"  # what the last batch asks of the back end
        self.shared_tokens = MIN_SHARED_TOKENS
        self._backend = backend
        self._tokens_per_second = 0.0
        self._stopped_at = -inf
        self._long_prompts_wait_until = -inf
        self._has_long_prompt = False  # in the last batch

    def cut(self, running: Running) -> list[Scheduled]:
        """Single tokens come first, and prompts share the room that is left."""
        batch: list[Scheduled] = []
        prompts, others, is_restoring = [], [], False
        room = min(self._backend.max_step_tokens, MAX_OUTPUTS)
        # A step has one kind of output, so requests for logits and for hidden states take turns.
        for request, group in running:
            cache = request.cache
            if cache.restore is not None:
                is_restoring = True
            elif request.task.output != "logits":
                others.append((request, group))
            elif cache.n_computed + 1 < len(cache.tokens):
                prompts.append((request, group))
            elif len(batch) < room:
                batch.append(Scheduled(request, group, cache.chunk(1, 1)))
        if others and is_whole(others[0][0]):
            self.output = "hidden"
            return _pack_texts(others)
        if others and (self.output == "logits" or not (batch or prompts)):
            self.output, batch, prompts = "hidden", [], others
        else:
            self.output = "logits"
        if self.keeps_long_steps and perf_counter() < self._long_prompts_wait_until:
            short = [each for each in prompts if _n_left(each[0]) <= _SHORT_PROMPT_TOKENS]
            served = {item.group for item in batch} | {group for _, group in short}
            if any(group not in served for _, group in prompts) and served:
                prompts = short
        self._has_long_prompt = any(_n_left(each[0]) > _SHORT_PROMPT_TOKENS for each in prompts)
        if prompts:
            self._add_prompts(prompts, batch, is_restoring)
        return batch

    def record(self, n_tokens: int, seconds: float) -> None:
        if self._has_long_prompt:
            self._long_prompts_wait_until = perf_counter() + seconds
        if n_tokens >= MIN_SHARED_TOKENS:
            rate = self._tokens_per_second = n_tokens / max(seconds, 1e-9)
            n_shared = max(MIN_SHARED_TOKENS, int(rate * SHARED_STEP_SECONDS))
            # Experts run several times as fast in a long step, so its rate promises too much.
            if n_tokens > max(USUAL_STEP_TOKENS, 2 * self.shared_tokens):
                n_shared = min(n_shared, self.shared_tokens)
            self.shared_tokens = n_shared

    def expected_seconds(self, n_tokens: int) -> float:
        return n_tokens / self._tokens_per_second if self._tokens_per_second else inf

    def shorten_steps(self) -> None:
        self._stopped_at = perf_counter()

    def _add_prompts(
        self,
        prompts: list[tuple[Request, RequestGroup]],
        batch: list[Scheduled],
        is_restoring: bool,
    ) -> None:
        """The oldest goes first, but the caller with the least to read may have half the room."""
        n_left = [_n_left(request) for request, _ in prompts]
        totals: Counter[Hashable] = Counter()
        for (_, group), n_tokens in zip(prompts, n_left, strict=True):
            totals[group.fair_share_key] += n_tokens
        ranks = [(totals[g.fair_share_key], n) for (_, g), n in zip(prompts, n_left, strict=True)]
        shortest = ranks.index(min(ranks))
        prompts.insert(0, prompts.pop(shortest))

        room, n_rows = self._backend.max_step_tokens - len(batch), MAX_OUTPUTS - len(batch)
        groups = {item.group for item in batch} | {group for _, group in prompts}
        is_awaited = len(groups) > 1 and (batch or ranks[shortest][0] <= _SHORT_PROMPT_TOKENS)
        if not self.keeps_long_steps:
            room = self._shorten(room, bool(is_awaited or is_restoring))
        is_lone_score = not batch and len(prompts) == 1 and isinstance(prompts[0][0].task, Score)
        if is_lone_score or self.output == "hidden":
            n_rows = room  # The outputs go to an array that has a row for each token.
        for index, (request, group) in enumerate(prompts):
            cache = request.cache
            n_unwanted = max(0, request.task.first_output(request) - cache.n_computed)
            n_tokens = room // 2 if shortest and not index else room
            n_tokens = min(n_tokens, n_unwanted + n_rows, cache.longest_chunk())
            if cache.images:
                n_taken = sum(len(item.chunk.tokens) for item in batch)
                n_tokens = cache.whole_images(n_tokens, self._backend.max_step_tokens - n_taken)
            if n_tokens and n_rows:
                n_outputs = max(0, n_tokens - n_unwanted)
                batch.append(Scheduled(request, group, cache.chunk(n_tokens, n_outputs)))
                room = max(0, room - n_tokens)
                n_rows -= n_outputs

    def _shorten(self, room: int, is_awaited: bool) -> int:
        seconds_since_stop = perf_counter() - self._stopped_at
        if is_awaited or seconds_since_stop < _BUSY_SECONDS:
            return min(room, self.shared_tokens)
        return min(room, USUAL_STEP_TOKENS) if seconds_since_stop < _SHARED_SECONDS else room


def _n_left(request: Request) -> int:
    return len(request.tokens) - request.cache.n_computed


def is_whole(request: Request) -> bool:
    """Whether it is an encoder's, as all the others of its engine then are."""
    return isinstance(request.task, Pool) and request.task.is_whole


def _pack_texts(texts: list[tuple[Request, RequestGroup]]) -> list[Scheduled]:
    """Each text is one chunk. The oldest always runs, and then the callers take turns."""
    n_ahead: Counter[Hashable] = Counter()
    turns = []
    for _, group in texts:
        turns.append(n_ahead[group.fair_share_key])
        n_ahead[group.fair_share_key] += 1
    batch: list[Scheduled] = []
    room = ENCODER_STEP_TOKENS
    for index in sorted(range(len(texts)), key=turns.__getitem__):
        request, group = texts[index]
        n_tokens, task = request.n_prompt, request.task
        if batch and n_tokens > room:
            continue
        assert isinstance(task, Pool)
        chunk = request.cache.chunk(n_tokens, n_tokens)
        chunk.second_text = task.second_text
        # However long the oldest is, half of the step is left for the others.
        room -= n_tokens if batch else min(n_tokens, room // 2)
        batch.append(Scheduled(request, group, chunk))
    return batch
