"""What a step's logits mean for its requests: their next tokens, and their ends."""

from __future__ import annotations

from time import perf_counter
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from nybble import _core
from nybble.backends.base import Backend, Chunk
from nybble.engine.checks import check_finite
from nybble.engine.pages import PageCache
from nybble.engine.requests import Call, Request
from nybble.engine.results import FinishReason, TokenLogprob
from nybble.engine.reuse import ReuseWatch
from nybble.engine.roster import MAX_RUNNING, Roster
from nybble.errors import NybbleError, OptionError
from nybble.reporting import say_once

if TYPE_CHECKING:
    from nybble.engine.options import LogitsProcessor

MAX_UNREAD = 16  # tokens that a stream may run ahead of its reader

Batch = list[tuple[Request, Call, int]]  # with the number of tokens that the step computes


class Recorder:
    """Not thread-safe. `started` is always when the step began."""

    def __init__(
        self,
        backend: Backend,
        roster: Roster,
        cache: PageCache,
        max_pages: int,
        reuse: ReuseWatch | None,
    ) -> None:
        self.logits = np.empty((MAX_RUNNING, backend.n_vocab), np.float32)
        self.capacity = max_pages * backend.page_tokens
        self._rows: list[NDArray[np.float32]] = list(self.logits)
        self._page_tokens = backend.page_tokens
        self._roster = roster
        self._cache = cache
        self._reuse = reuse

    def record(self, batch: Batch, in_own_buffer: bool, started: float) -> None:
        row = 0
        for request, call, n_tokens in batch:
            end = self._advance(request, call, n_tokens)
            if request.scores is not None:
                if in_own_buffer:
                    request.scores[end - n_tokens : end] = self.logits[row : row + n_tokens]
                row += n_tokens
                if end < request.n_prompt:
                    request.prefill_seconds += perf_counter() - started
                elif request.prompt_logprobs is None:
                    self._finish(request, call, "length")
                else:
                    request.scores = None
                    self._continue(request, call, self._rows[row - 1], started)
            elif request.tail is not None:
                n_filled = end - (request.n_prompt - len(request.tail))
                n_new = max(0, min(n_tokens, n_filled))
                if n_new:
                    request.tail[n_filled - n_new : n_filled] = self.logits[row : row + n_new]
                row += n_new
                if end == request.n_prompt:
                    self._finish(request, call, "length")
            elif end == len(request.tokens):
                self._continue(request, call, self._rows[row], started)
                row += 1
            elif request.first_token_at is None:
                request.prefill_seconds += perf_counter() - started
            else:
                request.decode_seconds += perf_counter() - started

    def record_drafted(self, batch: Batch, chunks: list[Chunk], started: float) -> None:
        """The same for a step in which each chunk is a request's last token and then its draft.

        A request goes one token at a time, just as it would over several steps, for as long as it
        draws the draft's tokens. So `n_computed` never covers a rejected position.
        """
        first_row, running = 0, self._roster.running
        for (request, call, n_tokens), (tokens, start, _, _) in zip(batch, chunks, strict=True):
            request.n_drafted += n_tokens - 1
            if n_tokens == 1:
                self._advance(request, call, 1)
                self._continue(request, call, self._rows[first_row], started)
            else:
                earlier_seconds = request.decode_seconds
                for index in range(n_tokens):
                    self._advance(request, call, 1)
                    counted_until = started + (request.decode_seconds - earlier_seconds)
                    self._continue(request, call, self._rows[first_row + index], counted_until)
                    guess = tokens[index + 1 : index + 2]
                    if not guess or request.tokens[start + index + 1 :] != guess:
                        break
                    request.n_accepted += 1
                    if request not in running:
                        break
                self._roster.trim(request)
            first_row += n_tokens

    def _advance(self, request: Request, call: Call, n_tokens: int) -> int:
        end = request.n_computed = request.n_computed + n_tokens
        if request.n_prompt_done < request.n_prompt:
            n_done = max(request.n_prompt_done, min(end, request.n_prompt))
            call.n_prompt_done += n_done - request.n_prompt_done
            request.n_prompt_done = n_done
        if end // self._page_tokens > request.n_indexed:
            self._cache.share(request)
        return end

    def _continue(
        self, request: Request, call: Call, logits: NDArray[np.float32], started: float
    ) -> None:
        """Add a token to the request or end it. A failure is its call's alone."""
        processed: NDArray[np.float32] | None = logits
        if request.options.process_logits is not None:
            try:
                processed = _process(request, request.options.process_logits, logits)
            except Exception as error:
                self._roster.retire(request)
                call.raised = error
                call.fail(OptionError, f"The logits processor failed: {error}")
                return
        try:
            token = None if processed is None else _sample(request, processed)
            self._add(request, call, token, logits, started)
        except NybbleError as error:
            self._roster.retire(request)
            call.fail(type(error), str(error))

    def _add(
        self,
        request: Request,
        call: Call,
        token: int | None,
        logits: NDArray[np.float32],
        started: float,
    ) -> None:
        tokens, constraint = request.tokens, request.constraint
        now = perf_counter()
        if request.first_token_at is None:
            request.first_token_at = now
            request.prefill_seconds += now - started
            if self._reuse is not None:
                self._reuse.record(tokens, request.n_cached or 0)
        else:
            request.decode_seconds += now - started
            request.n_decode_steps += 1

        max_length = request.max_length if request.max_length < self.capacity else self.capacity
        if len(tokens) < max_length:
            if token is None or token in request.end_tokens:
                self._finish(request, call, "stop")
                return
            n_top = request.options.logprobs
            if n_top is not None:
                logprob, top = _core.log_probabilities(logits, token, n_top)
                request.logprobs.append(TokenLogprob(token, logprob, top))
            tokens.append(token)

        if constraint is not None and constraint.is_finished(tokens, request.n_prompt):
            self._finish(request, call, "stop")
        elif len(tokens) >= max_length:
            if max_length < request.max_length:
                say_once(
                    f"a reply was cut off because the KV cache holds only {max_length:,} tokens. "
                    "Raise cache_budget for more."
                )
            self._finish(request, call, "length")
        elif call.every_token:
            if call.paced and len(tokens) - request.n_read >= MAX_UNREAD:
                self._roster.pause(request)  # before the news, which makes the reader look at it
            call.news[request] = None
            if call.wake is not None:
                call.ring()

    def _finish(self, request: Request, call: Call, reason: FinishReason) -> None:
        request.finish = reason
        self._roster.retire(request)
        call.news[request] = None
        call.ring()


def _process(
    request: Request, process: LogitsProcessor, logits: NDArray[np.float32]
) -> NDArray[np.float32] | None:
    check_finite(logits, len(request.tokens))
    result = process(request.tokens.copy(), logits.copy())
    if result is None:
        return None
    result = np.ascontiguousarray(result, np.float32)
    if result.shape != logits.shape or not np.isfinite(result.max()):
        raise OptionError(
            f"A logits processor must return {len(logits)} numbers, with none NaN or +inf, and "
            "not all -inf."
        )
    return result


def _sample(request: Request, logits: NDArray[np.float32]) -> int | None:
    """The next token, or None if the request's grammar has ended."""
    tokens, allowed = request.tokens, logits
    if request.constraint is not None:
        restricted = request.constraint.restrict(logits, tokens, request.n_prompt)
        if restricted is None:
            return None
        allowed = restricted
    sampler = request.sampler
    if sampler is None:
        sampler = request.sampler = request.options.new_sampler()
    recent = request.options.penalized(tokens) if request.has_penalty else ()
    token = sampler.sample(allowed, recent, len(tokens))
    if token < 0:
        check_finite(logits, len(tokens))
        raise OptionError("logit_bias bans every token that the grammar allows. Ban fewer.")
    return token
