"""Reads a person's messages from the terminal."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from nybble.cli import terminal


def messages() -> Iterator[str]:
    """Yield each message until the input ends. Ctrl-C drops the one being typed."""
    with _echoing_to_terminal():
        _enable_editing()
    while True:
        try:
            with _echoing_to_terminal():
                message = _read_message()
        except KeyboardInterrupt:
            terminal.note("\nCtrl-D leaves.", dim=True)
        except EOFError:
            terminal.note("")
            return
        else:
            if message.strip():
                yield message


def _read_message() -> str:
    lines = [input("> ")]
    while lines[-1].endswith("\\"):
        lines[-1] = lines[-1][:-1]
        lines.append(input("  "))
    return "\n".join(lines)


def _enable_editing() -> None:
    """Importing readline gives `input` editing and history. The Windows console has its own."""
    if sys.platform != "win32":
        with suppress(ImportError):
            import readline

            if "GNU" in (readline.__doc__ or ""):
                # Pasted lines then arrive as one message.
                readline.parse_and_bind("set enable-bracketed-paste on")


@contextmanager
def _echoing_to_terminal() -> Iterator[None]:
    """`input` prompts and echoes on standard output, which may be a file that collects replies."""
    if sys.stdout.isatty():
        yield
        return
    output = sys.stdout.fileno()
    saved = os.dup(output)
    try:
        os.dup2(sys.stderr.fileno(), output)
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, output)
        os.close(saved)
