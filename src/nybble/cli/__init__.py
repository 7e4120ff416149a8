"""The `nybble` command. Each command imports what it needs when it runs, to start quickly."""

from __future__ import annotations

import gc
import os
import sys

from nybble.cli import terminal
from nybble.errors import NybbleError

# What a shell reports for a program that SIGINT or SIGPIPE ended.
_INTERRUPTED = 130
_READER_LEFT = 141


def main() -> int:
    """Run the command in sys.argv and return its exit status."""
    terminal.prepare()
    if sys.argv[1:2] == ["run"]:
        _hasten_first_token()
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


def _hasten_first_token() -> None:
    """Settings for the whole process, so not for commands that start or measure other programs."""
    # Importing numpy would start a BLAS thread on every core, to spin while the model loads.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports and the vocabulary make some 200,000 objects and next to no garbage.
    gc.set_threshold(200_000)
