"""Making `import llama_cpp`, `import awq` and `import ipex_llm` find our modules."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

PACKAGES = ("llama_cpp", "awq", "ipex_llm")


class _Aliases(MetaPathFinder, Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] not in PACKAGES:
            return None
        if find_spec(f"nybble.compat.{name}") is None:
            raise ModuleNotFoundError(
                f"nybble has no stand-in for {name}. Its docs/migrating.md lists what it has.",
                name=name,
            )
        return ModuleSpec(name, self)

    def exec_module(self, module: ModuleType) -> None:
        # An import gives whatever it finds here afterwards, so both names are one module.
        sys.modules[module.__name__] = import_module(f"nybble.compat.{module.__name__}")


def install() -> None:
    """For the rest of this process, even if the originals are installed."""
    if not any(isinstance(finder, _Aliases) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Aliases())
