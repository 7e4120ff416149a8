"""Each measurement has a process of its own, since a driver may crash or hang."""

from __future__ import annotations

import logging
import multiprocessing
from collections.abc import Callable
from time import monotonic
from typing import Any, TypeVar

Result = TypeVar("Result")

OUT_OF_TIME = "out of time"


def isolated(deadline: float, function: Callable[..., Result], *arguments: Any) -> Result | str:
    """The function's result, or why there is none. `deadline` is on the monotonic clock."""
    if monotonic() >= deadline:
        return OUT_OF_TIME
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_answer, args=(theirs, function, arguments), daemon=True)
    process.start()
    theirs.close()
    try:
        return ours.recv() if ours.poll(max(0, deadline - monotonic())) else OUT_OF_TIME
    except EOFError:
        process.join()
        return f"the process ended with status {process.exitcode}"
    finally:
        process.kill()
        process.join()
        ours.close()


def _answer(pipe: Any, function: Callable[..., object], arguments: tuple[Any, ...]) -> None:
    logging.getLogger("nybble").setLevel(logging.ERROR)
    try:
        pipe.send(function(*arguments))
    except Exception as error:
        pipe.send(f"{type(error).__name__}: {error}")
