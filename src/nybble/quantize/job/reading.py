"""Calibration text from a file: plain, or JSONL with "text" or "messages" on each line."""

from __future__ import annotations

import json
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import Any

import numpy as np

from nybble.errors import InputError, TemplateError
from nybble.quantize.job.encoder import N_HELD_OUT, Encoder, Windows
from nybble.text.files import Line, read_lines

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_WIDEST_SPACING = 16  # This count of windows bounds how much of a file is read.
_MARK = "\ufeff"  # Files that were joined end to end keep their byte order marks.


def read_windows(path: Path, encoder: Encoder, n_windows: int) -> Windows:
    """`n_windows` and then those to hold out, evenly spaced: neighbours would share a subject."""
    n_rows, n_each = n_windows + N_HELD_OUT, encoder.n_tokens - len(encoder.start)
    with closing(_sound_lines(path)) as lines:
        wanted = islice(_tokens(lines, path, encoder), _WIDEST_SPACING * n_rows * n_each)
        tokens = np.fromiter(wanted, np.int32)
    if len(tokens) < n_rows * n_each:
        n_possible = len(tokens) // n_each - N_HELD_OUT
        fewer = f"--windows {n_possible}, " if n_possible > 0 else ""
        raise InputError(
            f"{path} has only {len(tokens):,} tokens, but {n_windows} windows to calibrate on and "
            f"{N_HELD_OUT} to test on take {n_rows * n_each:,}. Use {fewer}a longer text, or no "
            "--calibration, so that the model writes its own."
        )
    starts = np.tile(np.array(encoder.start, np.int32), (n_rows, 1))
    firsts = np.arange(n_rows) * (len(tokens) // n_each) // n_rows * n_each
    return np.hstack([starts, tokens[firsts[:, None] + np.arange(n_each)]])


def _sound_lines(path: Path) -> Generator[Line, None, None]:
    for line in read_lines(path):
        if line.problem:
            raise InputError(f"Line {line.number:,} of {path} {line.problem}")
        yield line._replace(text=line.text.lstrip(_MARK))


def _tokens(lines: Iterator[Line], path: Path, encoder: Encoder) -> Iterator[int]:
    lines = dropwhile(lambda line: not line.text.strip(), lines)
    if (first := next(lines, None)) is None:
        return iter(())
    lines = chain([first], lines)
    if path.suffix.lower() in _JSON_SUFFIXES or _parse(first.text) is not None:
        return _records(lines, path, encoder)
    return encoder.text(f"{line.text}\n" for line in lines)


def _records(lines: Iterable[Line], path: Path, encoder: Encoder) -> Iterator[int]:
    for line in lines:
        if line.text.strip():
            try:
                yield from _record(_parse(line.text), encoder)
            except (InputError, TemplateError) as error:
                raise InputError(f"Line {line.number:,} of {path}: {error}") from None


def _record(fields: dict[str, Any] | None, encoder: Encoder) -> Iterator[int]:
    if fields is None:
        raise InputError('It is not a JSON object. Write one on each line, like {"text": "..."}.')
    if (messages := fields.get("messages", fields.get("conversations"))) is not None:
        messages = list(map(_from_sharegpt, messages)) if isinstance(messages, list) else messages
        yield from encoder.chat(messages, tools=fields.get("tools"), opens_reply=False)
        yield from encoder.start
    elif not isinstance(text := fields.get("text"), str):
        raise InputError('It needs a "text" string or a "messages" list. Rename the field to use.')
    elif text.strip():
        yield from encoder.text([text])
        yield from encoder.separator


def _from_sharegpt(turn: Any) -> Any:
    match turn:
        case {"from": str(speaker), "value": content}:
            return {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": content}
    return turn


def _parse(text: str) -> dict[str, Any] | None:
    try:
        value = json.loads(text.strip())
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
