"""How PowerInfer's files differ from GGUF, which it forked in late 2023."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from nybble.checkpoints.files import peek
from nybble.errors import CheckpointError

MAGIC = b"PWRI"
NAME_ENDING = ".powerinfer"  # before ".gguf"
SPLIT_SUFFIX = ".gpuidx"
FIRST_OWN_TYPE = 16
OWN_TYPE_NAMES = {16: "I8", 17: "I16", 18: "I32"}
COUNTS_FILE = re.compile(r"activation/activation_[0-9]+\.pt")

_LATER_KEYS: dict[str, dict[str, object]] = {
    "falcon": {"tokenizer.ggml.pre": "falcon"},
    "opt": {"tokenizer.ggml.pre": "gpt-2", "tokenizer.ggml.add_bos_token": True},
}


def is_powerinfer(path: Path) -> bool:
    return peek(path, len(MAGIC)) == MAGIC


def counts_path(model: Path, layer: int) -> Path:
    return model.parent / "activation" / f"activation_{layer}.pt"


def with_later_keys(metadata: dict[str, Any]) -> dict[str, Any]:
    """Add what its converters never write, and the architecture implies."""
    return _LATER_KEYS.get(str(metadata.get("general.architecture")), {}) | metadata


def refuse_split(path: Path, metadata: dict[str, Any]) -> None:
    if "split.vram_capacity" in metadata or path.name.endswith(SPLIT_SUFFIX):
        raise CheckpointError(
            f"{path} is a {SPLIT_SUFFIX} file, PowerInfer's list of the neurons to keep on a GPU, "
            "not a model. Give the .powerinfer.gguf file that it was made for."
        )
