"""Run low-bit language models fast on ordinary CPUs."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from nybble.errors import NybbleError

__all__ = ["LLM", "Completion", "NybbleError", "Piece", "Timings"]

if TYPE_CHECKING:
    from nybble.engine.results import Completion, Piece, Timings
    from nybble.llm import LLM
else:
    # Loaded on first use, so that `nybble --help` does not wait for numpy and the core.
    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'nybble' has no attribute {name!r}")
        home = "nybble.llm" if name == "LLM" else "nybble.engine.results"
        globals()[name] = getattr(_import_module(home), name)
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *__all__})


del TYPE_CHECKING
