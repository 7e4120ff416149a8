"""Runs a script as Python would, but with llama_cpp, awq and ipex_llm mapped to nybble's."""

from __future__ import annotations

import os
import runpy
import sys

from nybble.compat.aliases import install

_USAGE = "usage: python -m nybble.compat (SCRIPT | -m MODULE) [ARGUMENT ...]"


def main(arguments: list[str]) -> int:
    first = arguments[0] if arguments else "-"
    if first in ("-h", "--help"):
        print(f"{_USAGE}\n\n{__doc__}")
        return 0
    is_module = first == "-m" and len(arguments) > 1
    if first.startswith("-") and not is_module:
        print(_USAGE, file=sys.stderr)
        return 2
    if not is_module and not os.path.exists(first):
        print(f"nybble: error: There is no script {first}. Check its path.", file=sys.stderr)
        return 1
    install()
    sys.argv = arguments[is_module:]
    if is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        if not getattr(sys.flags, "safe_path", False):
            sys.path[0] = os.path.dirname(os.path.realpath(first))
        runpy.run_path(first, run_name="__main__")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
