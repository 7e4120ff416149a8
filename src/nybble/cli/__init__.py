"""The `nybble` command. Each command imports what it needs when it runs, to start quickly."""

from __future__ import annotations

from nybble.cli import terminal
from nybble.errors import NybbleError

# What a shell reports for a program that SIGINT or SIGPIPE ended.
_INTERRUPTED = 130
_READER_LEFT = 141


def main() -> int:
    """Run the command in sys.argv and return its exit status."""
    terminal.prepare()
    try:
        from nybble.cli.app import dispatch

        return dispatch()
    except (NybbleError, OSError) as error:
        terminal.complain(str(error))
    except MemoryError:
        terminal.complain("Out of memory. Close other programs, or use a smaller model or input.")
    except KeyboardInterrupt:
        return _INTERRUPTED
    except terminal.ReaderLeft:
        return _READER_LEFT
    return 1
