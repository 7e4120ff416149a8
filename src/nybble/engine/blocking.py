"""Waiting for requests in the caller's thread."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from time import perf_counter
from typing import TYPE_CHECKING

from nybble.engine.requests import Call, Request
from nybble.engine.results import Completion, Piece
from nybble.reporting import progress

if TYPE_CHECKING:
    from nybble.engine.engine import Engine
    from nybble.engine.reply import Reply

LONG_PROMPT_TOKENS = 256  # shorter ones report no progress


def complete(engine: Engine, replies: list[Reply]) -> list[Completion]:
    """Run replies that have the same options as one batch."""
    options = replies[0].request.options
    unfinished = {reply.request: reply for reply in replies}
    call = Call(list(unfinished), cancel=options.cancel, every_token=bool(options.stop))

    def read_news() -> bool:
        while call.news:
            request = call.news.popitem()[0]
            if (reply := unfinished.get(request)) is not None:
                reply.read_all()
                if reply.finish is not None:
                    del unfinished[request]
        return bool(unfinished) and not call.cancelled

    _run(engine, call, read_news)
    for reply in unfinished.values():
        reply.read_all()
        if reply.finish is None:
            reply.end("cancelled")
    return [reply.completion() for reply in replies]


def score(engine: Engine, request: Request) -> None:
    """Fill `request.scores` or `request.tail`."""
    call = Call([request])

    def read_news() -> bool:
        call.news.clear()
        return request.finish is None

    _run(engine, call, read_news)


def _run(engine: Engine, call: Call, read_news: Callable[[], bool]) -> None:
    try:
        engine.submit(call)
        _read_prompts(engine, call, read_news)
        while read_news():
            engine.advance(call)
    finally:
        call.dropped = True  # before any call, where a second Ctrl-C could strike
        engine.drop(call)


def _read_prompts(engine: Engine, call: Call, read_news: Callable[[], bool]) -> None:
    """If the prompts are long, wait for them while reporting progress."""
    total = sum(request.n_prompt for request in call.requests)
    if total < LONG_PROMPT_TOKENS:
        return
    n_reported = 0
    with progress("Reading the prompt", total, "tokens") as report:
        while n_reported < total and read_news():
            engine.advance(call)
            if (n_done := call.n_prompt_done) > n_reported:
                report(n_done - n_reported)
                n_reported = n_done


class Stream(Iterator[Piece]):
    """The Pieces of one reply. Work starts with the first `next`.

    Closing it, or dropping the last reference to it, stops the work and frees its pages.
    """

    def __init__(self, engine: Engine, reply: Reply) -> None:
        self._reply = reply
        self._call = Call([reply.request], cancel=reply.request.options.cancel, paced=True)
        self._pieces = _pieces(engine, self._call, reply, perf_counter())

    def __next__(self) -> Piece:
        return next(self._pieces)

    def close(self) -> None:
        """End the stream. Any thread may call this, also while another waits for a Piece."""
        self._call.dropped = True
        self._call.ring()
        self._pieces = iter(())  # the generator cleans up once nobody is running it

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _completion(self) -> Completion | None:
        """The whole reply, once the stream has ended or been closed."""
        if self._reply.finish is None:
            if not self._call.dropped:
                return None
            self._reply.end("cancelled")
        return self._reply.completion()


def _pieces(engine: Engine, call: Call, reply: Reply, created_at: float) -> Iterator[Piece]:
    reply.called_at += perf_counter() - created_at  # the time before the first read is not ours
    pieces, news, cancel = reply.pieces, call.news, call.cancel
    try:
        engine.check()
        engine.submit(call)
        _read_prompts(engine, call, lambda: not news and not call.cancelled)
        while not call.dropped:
            if engine.refusal is not None:
                engine.check()
            if pieces:
                yield pieces.pop(0)
            elif reply.finish is not None:
                return
            elif cancel is not None and cancel.is_set():
                reply.end("cancelled")
            else:
                news.clear()
                if not reply.read():
                    if call.paused:
                        engine.submit(call)
                    engine.advance(call)
    finally:
        call.dropped = True
        engine.drop(call)
