"""The parts of GGUF models that read images or sound, which text never passes through."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from nybble.checkpoints.files import peek, visible_children
from nybble.checkpoints.tensor import Tensor

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")

# A tower runs in 8 bits, so a file of more only takes longer to fetch.
_PROJECTOR_TYPES = ("q8_0", "-f16", ".f16", "bf16")
_WITH_TOWERS = re.compile(rb"general\.architecture.{12}(gemma[34]|qwen35|qwen4exp)", re.DOTALL)
_PROJECTOR = b"general.architecture" + struct.pack("<IQ", 8, 4) + b"clip"  # a string of 4 bytes
_TENSOR_PREFIXES = ("v.", "a.", "mm.")
_KEY = re.compile(r"[^.]+\.(vision|audio|mm)\.")


def is_projector(path: Path) -> bool:
    """Whatever the file's name. Writers put the architecture first."""
    return _PROJECTOR in peek(path, 1024)


def projectors_beside(model: Path) -> list[Path]:
    """The parts of a split model often have a folder of their own, below the projector's."""
    folders = [model.parent, *[model.absolute().parent.parent] * ("-of-" in model.name)]
    files = (path for folder in folders for path in visible_children(folder))
    return [path for path in files if path.suffix == ".gguf" and is_projector(path)]


def projector_path(model: Path) -> Path:
    """Where `nybble quantize` puts a model's projector."""
    return model.with_name(f"mmproj-{model.name.removesuffix('.gguf')}.gguf")


def projector_rank(name: str) -> int:
    """Among one model's projectors, the one with the lowest rank is used."""
    is_kind = [kind in name.lower() for kind in _PROJECTOR_TYPES]
    return [*is_kind, True].index(True)


def projector_to_fetch(model: Path, files: Iterable[str]) -> str | None:
    """That one of a repository's files which the downloaded model needs for images, if any."""
    projectors = [file for file in files if re.fullmatch(r"[^/]*mmproj[^/]*\.gguf", file.lower())]
    # SmolVLM's architecture is Llama's, and so is that of LLaVA, whose tower is not read.
    is_wanted = "smolvlm" in model.name.lower() or _WITH_TOWERS.search(peek(model, 1024))
    return min(projectors, key=projector_rank, default=None) if is_wanted else None


def text_only(
    metadata: dict[str, Any], tensors: dict[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Ollama keeps an encoder in the same file as its language model."""
    return (
        {key: value for key, value in metadata.items() if not _KEY.match(key)},
        {name: tensor for name, tensor in tensors.items() if not name.startswith(_TENSOR_PREFIXES)},
    )
