"""The load option `lora`, checked without opening any file."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import NamedTuple

from nybble.engine.checks import show
from nybble.errors import OptionError


class LoraSource(NamedTuple):
    name: str
    path: str | os.PathLike[str]  # or a hub name
    is_default: bool = False  # It applies to requests that name no adapter.
    scale: float = 1.0


def check_lora(lora: object) -> tuple[LoraSource, ...]:
    if lora is None:
        return ()
    if not isinstance(lora, Mapping):
        path = _check_path(lora)
        return (LoraSource(own_name(path), path, is_default=True),)
    for name in lora:
        if not isinstance(name, str) or not name.strip():
            raise OptionError(f"An adapter's name must be text, not {show(name)}.", field="lora")
    return tuple(LoraSource(name, _check_path(path)) for name, path in lora.items())


def own_name(path: str | os.PathLike[str]) -> str:
    """The last part of a hub name or path."""
    return os.path.basename(os.path.abspath(path)).removesuffix(".gguf")


def _check_path(path: object) -> str | os.PathLike[str]:
    if isinstance(path, str | os.PathLike):
        text = os.fspath(path)
        if isinstance(text, str) and text.strip() and "\0" not in text:
            return path
    raise OptionError(
        "lora must be a PEFT folder, a hub name or a GGUF file, or a dict of them by name, "
        f"not {show(path)}.",
        field="lora",
    )
