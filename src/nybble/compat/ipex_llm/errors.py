"""Refusals with the types that ipex-llm's callers catch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from nybble.errors import CheckpointError, NybbleError


class ArgumentError(NybbleError, RuntimeError):
    """An argument or a model cannot be used."""


class FileError(CheckpointError, OSError):
    """A model cannot be read or written."""


@contextmanager
def as_the_original() -> Iterator[None]:
    try:
        yield
    except (ArgumentError, FileError):
        raise
    except (CheckpointError, OSError) as error:
        raise FileError(str(error)) from None
    except NybbleError as error:
        raise ArgumentError(str(error)) from None
