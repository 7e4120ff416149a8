"""The reader's side of a request: tokens to text, stop strings and the final result.

This runs in the caller's own thread, so the scheduler deals in tokens alone.
"""

from __future__ import annotations

from time import perf_counter

from nybble.engine.requests import Request
from nybble.engine.results import Completion, FinishReason, Piece, Timings
from nybble.text import StopStrings, Tokenizer


class Reply:
    """Not thread-safe."""

    def __init__(
        self, request: Request, tokenizer: Tokenizer, called_at: float, *, is_chat: bool
    ) -> None:
        self.request = request
        self.finish: FinishReason | None = None
        self.pieces: list[Piece] = []  # finished ones that nobody has taken yet
        self.called_at = called_at
        # An answer is a text of its own, whereas a continuation keeps its leading space.
        self._detokenizer = tokenizer.detokenizer([] if is_chat else request.tokens)
        self._stops = StopStrings(request.options.stop) if request.options.stop else None
        self._texts: list[str] = []  # one for each token read
        self._n_held = 0  # characters that may be the start of a stop string
        # The last token's Piece waits while text is held back: if the reply ends here, it is the
        # only one that can carry that text.
        self._delayed = False
        self._ended_at = called_at

    def read(self) -> bool:
        """Take in the next token or the request's end. False if there is neither yet."""
        request = self.request
        finish, tokens, index = request.finish, request.tokens, request.n_read  # in this order
        if index == len(tokens):
            if finish is not None:
                self.end(finish)
            return finish is not None

        token = tokens[index]
        request.n_read = index + 1
        if self._delayed:
            self._delayed = False
            self.pieces.append(Piece(tokens[index - 1], self._texts[-1]))
        text = self._detokenizer.push(token)
        if self._stops is not None:
            self._n_held += len(text)
            text = self._stops.push(text)
            self._n_held -= len(text)
            if self._stops.stopped:
                self._texts.append(text)
                self._delayed = True
                self.end("stop")
                return True
        self._texts.append(text)
        if self._n_held or self._detokenizer.inside_character:
            self._delayed = True
        else:
            self.pieces.append(Piece(token, text))
        return True

    def read_all(self) -> None:
        """Take in all there is, for a caller that wants no pieces."""
        while self.finish is None and self.read():
            self.pieces.clear()

    def end(self, reason: FinishReason) -> None:
        """End at the last token read, releasing what was held back."""
        request, stops = self.request, self._stops
        request.abandoned = True
        if self._delayed:
            self._delayed = False
            if stops is None:
                self._texts[-1] += self._detokenizer.flush()
            elif not stops.stopped:
                self._texts[-1] += stops.push(self._detokenizer.flush())
                if stops.stopped:
                    reason = "stop"
                else:
                    self._texts[-1] += stops.flush()
            self.pieces.append(Piece(request.tokens[request.n_read - 1], self._texts[-1]))
        self._ended_at = perf_counter()
        self.finish = reason

    def completion(self) -> Completion:
        request = self.request
        assert self.finish is not None
        tokens = request.tokens[request.n_prompt : request.n_read]
        n_cached = request.n_cached or 0
        first_token_at = request.first_token_at or self._ended_at
        return Completion(
            text="".join(self._texts),
            tokens=tokens,
            finish_reason=self.finish,
            logprobs=None if request.options.logprobs is None else request.logprobs[: len(tokens)],
            timings=Timings(
                prompt_tokens=request.n_prompt,
                cached_tokens=n_cached,
                first_token_seconds=first_token_at - self.called_at,
                prefill_tokens_per_second=_rate(
                    request.n_prompt_done - n_cached, request.prefill_seconds
                ),
                decode_tokens_per_second=_rate(request.n_decode_steps, request.decode_seconds),
            ),
        )


def _rate(n_tokens: int, seconds: float) -> float:
    return n_tokens / seconds if seconds else 0.0
