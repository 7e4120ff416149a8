"""The state that callers share with the scheduler.

There is no lock on it: every field has one writer at a time, and each write is atomic.
"""

from __future__ import annotations

from collections.abc import Callable
from threading import get_ident
from typing import TYPE_CHECKING

from nybble import _core
from nybble.engine.results import FinishReason, TokenLogprob
from nybble.errors import NybbleError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from nybble.engine.options import Event, Options
    from nybble.grammars import Constraint


class PromptLogprobs:
    """Takes a prompt's logits as an array would, and keeps what they say of each next token."""

    def __init__(self, prompt: list[int], n_top: int) -> None:
        self.entries: list[TokenLogprob] = []
        self._next_tokens = prompt[1:]
        self._n_top = n_top

    def __setitem__(self, positions: slice, logits: NDArray[np.float32]) -> None:
        self.entries[positions] = [
            TokenLogprob(token, *_core.log_probabilities(row, token, self._n_top))
            for token, row in zip(self._next_tokens[positions], logits, strict=False)
        ]


class Request:
    """One sequence: a prompt to continue, or tokens whose logits are wanted.

    With `scores` all of them are, so the prefix cache has no part in it. With `tail` it has.
    """

    def __init__(
        self,
        prompt: list[int],
        options: Options,
        *,
        context: int,
        end_tokens: frozenset[int] = frozenset(),
        scores: NDArray[np.float32] | None = None,  # [len(prompt), n_vocab], filled in place
        constraint: Constraint | None = None,
        n_dense: int | None = None,
        tail: NDArray[np.float32] | None = None,  # like `scores`, for the last positions alone
    ) -> None:
        self.options = options
        self.n_prompt = len(prompt)
        self.n_dense = len(prompt) if n_dense is None else n_dense  # the first sparse position
        room = context if options.max_tokens is None else len(prompt) + options.max_tokens
        self.max_length = min(context, room)
        if options.end_tokens is not None:
            end_tokens = options.end_tokens
        self.end_tokens = frozenset() if options.ignore_eos else end_tokens
        self.has_penalty = options.has_penalty
        self.constraint = constraint
        self.tail = tail
        self.scores: NDArray[np.float32] | PromptLogprobs | None = scores
        self.prompt_logprobs: list[TokenLogprob] | None = None
        if options.prompt_logprobs is not None:
            # The scheduler clears this once the prompt is read, and goes on to the reply.
            self.scores = PromptLogprobs(prompt, options.prompt_logprobs)
            self.prompt_logprobs = self.scores.entries

        # Written by the scheduler. `tokens` only grows, and is complete once `finish` is set.
        self.tokens = prompt
        self.logprobs: list[TokenLogprob] = []
        self.finish: FinishReason | None = None
        self.sampler: _core.Sampler | None = None
        self.pages: list[int] = []
        self.n_indexed = 0  # leading pages that the prefix cache shares
        self.n_computed = 0  # leading tokens whose K and V are in `pages`
        self.n_cached: int | None = None  # n_computed when first admitted
        self.n_prompt_done = 0  # the most that n_computed has been, up to n_prompt
        self.first_token_at: float | None = None
        self.prefill_seconds = 0.0
        self.decode_seconds = 0.0
        self.n_decode_steps = 0  # draws after the first, several of which may share a step
        self.n_drafted = 0
        self.n_accepted = 0

        # Written by the reader.
        self.n_read = len(prompt)  # leading tokens that it has taken
        self.abandoned = False  # it wants no more


class Call:
    """The requests of one method call, which have one reader and end together."""

    def __init__(
        self,
        requests: list[Request],
        *,
        cancel: Event | None = None,
        paced: bool = False,
        every_token: bool = False,
    ) -> None:
        self.requests = requests
        self.cancel = cancel
        self.paced = paced  # a stream: pause when too far ahead of the reader
        self.every_token = every_token or paced  # otherwise only a request's end is news
        self.thread = get_ident()
        self.news: dict[Request, None] = {}  # the scheduler adds and the reader removes
        self.wake: Callable[[], object] | None = None  # set while the reader sleeps
        self.paused = False
        self.dropped = False
        self.n_prompt_done = 0  # summed over the requests
        # Not an exception: once raised, that would form a cycle through its traceback.
        self.failure: tuple[type[NybbleError], str] | None = None
        self.raised: Exception | None = None  # by the caller's own logits processor

    @property
    def cancelled(self) -> bool:
        return self.dropped or (self.cancel is not None and self.cancel.is_set())

    def ring(self) -> None:
        wake = self.wake
        if wake is not None:
            wake()

    def fail(self, kind: type[NybbleError], message: str) -> None:
        self.failure = (kind, message)
        self.ring()
