"""Where a prompt comes from: an argument, a file, standard input, or one of those and a pipe."""

from __future__ import annotations

import os
import re
import select
import sys

import click

from nybble.cli import terminal
from nybble.errors import InputError

_PATIENCE_S = 2.0
_ESCAPE = re.compile(rb"""\\([nrt'"\\]|x[0-9a-fA-F]{2})""")
_CONTROLS = {b"n": b"\n", b"r": b"\r", b"t": b"\t"}


def gather_prompt(text: str | None, file: str | None, *, raw: bool, escape: bool) -> str | None:
    """The whole prompt, or None if there is none and a person is at the terminal."""
    if text is not None and file is not None:
        raise click.UsageError("Give the prompt with -p or with -f, not both.")
    if file is not None and file != "-":
        text = read_filled_file(file, "prompt", raw=raw)
    if escape and text:
        text = expand_escapes(text)
    piped = ""
    if file == "-" or not sys.stdin.isatty():
        piped = _trim(_read_standard_input(explain_wait=text is not None), raw)
        if escape and file == "-":
            piped = expand_escapes(piped)
    elif text is None:
        return None
    if not piped and not text:
        raise click.UsageError("There is no prompt. Give one with -p, -f or a pipe.")
    return "\n\n".join(part for part in (text, piped) if part)


def read_filled_file(file: str, what: str, *, raw: bool = False) -> str:
    """Without blank lines around it, unless `raw`. Raises `InputError` if nothing is left."""
    from nybble.text import read_text_file

    if not (text := _trim(read_text_file(file), raw)):
        raise InputError(f"{file} is empty. Write the {what} in it.")
    return text


def expand_escapes(text: str) -> str:
    """As in llama.cpp, a hexadecimal escape is one byte, and an unknown one stays as it is."""

    def expand(match: re.Match[bytes]) -> bytes:
        code = match[1]
        return bytes([int(code[1:], 16)]) if len(code) > 1 else _CONTROLS.get(code, code)

    try:
        return _ESCAPE.sub(expand, text.encode()).decode()
    except UnicodeError:
        raise InputError("The text's \\x escapes are not UTF-8. Fix them, or drop -e.") from None


def repair_text(text: str) -> str:
    """Bytes that the locale could not decode get a second chance as UTF-8."""
    if not any("\udc80" <= character <= "\udcff" for character in text):
        return text
    try:
        return os.fsencode(text).decode("utf-8")
    except UnicodeError:
        raise InputError(
            "The text is neither UTF-8 nor in this locale's encoding. Use UTF-8."
        ) from None


def _read_standard_input(*, explain_wait: bool) -> str:
    from nybble.text.files import MAX_TEXT_BYTES, decode_text

    try:
        # A parent process may hand down a pipe that it never writes to or closes.
        if explain_wait and os.name == "posix" and not _is_ready():
            terminal.note("nybble: waiting for standard input. If there is none, add </dev/null.")
        data = sys.stdin.buffer.read(MAX_TEXT_BYTES + 1)
    except OSError:  # nohup leaves it open for writing only
        return ""
    return decode_text(data, "standard input")


def _is_ready() -> bool:
    return bool(select.select([sys.stdin], [], [], _PATIENCE_S)[0])


def _trim(text: str, raw: bool) -> str:
    """Editors and `echo` add a last newline. Further blank lines steer only a raw prompt."""
    if raw:
        return text.removesuffix("\n")
    lines = text.split("\n")
    filled = [index for index, line in enumerate(lines) if line.strip()]
    return "\n".join(lines[filled[0] : filled[-1] + 1]) if filled else ""
