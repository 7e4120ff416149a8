"""The parts of GGUF models that read images or sound, which text never passes through."""

from __future__ import annotations

import re
import struct
from pathlib import Path
from typing import Any

from nybble.checkpoints.files import peek
from nybble.checkpoints.tensor import Tensor

_PROJECTOR = b"general.architecture" + struct.pack("<IQ", 8, 4) + b"clip"  # a string of 4 bytes
_TENSOR_PREFIXES = ("v.", "a.", "mm.")
_KEY = re.compile(r"[^.]+\.(vision|audio|mm)\.")


def is_projector(path: Path) -> bool:
    """Whatever the file's name. Writers put the architecture first."""
    return _PROJECTOR in peek(path, 1024)


def text_only(
    metadata: dict[str, Any], tensors: dict[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Ollama keeps an encoder in the same file as its language model."""
    return (
        {key: value for key, value in metadata.items() if not _KEY.match(key)},
        {name: tensor for name, tensor in tensors.items() if not name.startswith(_TENSOR_PREFIXES)},
    )
