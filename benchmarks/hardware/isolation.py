"""Each measurement has a process of its own, since a driver may crash or hang."""

from __future__ import annotations

import logging
import multiprocessing
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing import resource_tracker
from threading import Event
from time import monotonic
from typing import Any, TypeVar

Result = TypeVar("Result")

OUT_OF_TIME = "out of time"
_POLL_SECONDS = 0.1


def isolated(
    deadline: float, function: Callable[..., Result], *arguments: Any, stop: Event | None = None
) -> Result | str:
    """The function's result, or why there is none. `deadline` is on the monotonic clock.

    Ctrl-C reaches only the main thread, so a call on another is ended by `stop`.
    """
    if monotonic() >= deadline:
        return OUT_OF_TIME
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_answer, args=(theirs, function, arguments), daemon=True)
    with _holding_ctrl_c():
        process.start()
    theirs.close()
    try:
        while not ours.poll(_POLL_SECONDS):
            if monotonic() >= deadline or (stop is not None and stop.is_set()):
                return OUT_OF_TIME
        return ours.recv()
    except EOFError:
        process.join()
        return f"the process ended with status {process.exitcode}"
    finally:
        process.kill()
        process.join()
        ours.close()


@contextmanager
def _holding_ctrl_c() -> Iterator[None]:
    """A process that starts meanwhile never sees Ctrl-C, and so prints no traceback for it."""
    if sys.platform == "win32":
        yield
        return
    resource_tracker.ensure_running()  # Its first start would unblock the signal.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _answer(pipe: Any, function: Callable[..., object], arguments: tuple[Any, ...]) -> None:
    logging.getLogger("nybble").setLevel(logging.ERROR)
    try:
        pipe.send(function(*arguments))
    except Exception as error:
        pipe.send(f"{type(error).__name__}: {error}")
