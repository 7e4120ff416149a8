"""Which of the files in a folder or hub repository make up the model."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from nybble.checkpoints import gguf, powerinfer, safetensors, shards, vision
from nybble.checkpoints.files import GGML_ADVICE, peek, read_json
from nybble.checkpoints.gguf_header import MAGICS
from nybble.errors import CheckpointError, UnsupportedError

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
CARD = "README.md"
LICENCE_FILE = re.compile(r"((MODEL_)?LICEN[CS]E|NOTICE|USE_POLICY)([-_]\w+)?(\.(txt|md))?", re.I)

_ARCHIVE = re.compile(r"(pytorch_model|gptq_model).*\.bin|.*\.pth?")
_NOT_WEIGHTS = re.compile(r"adapter_model|optimizer|scheduler|scaler|rng_state")  # from training


def list_files(folder: Path) -> list[str]:
    """Names of everything but subfolders and hidden files, such as the ._ copies of macOS."""
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        raise CheckpointError(f"Cannot read {folder}: {error.strerror}.") from None
    return [name for name in names if name[0] != "." and not os.path.isdir(folder / name)]


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / CONFIG
    if not os.path.lexists(path):
        raise CheckpointError(
            f"{folder} has no {CONFIG}. Download it and the tokenizer's files into that folder."
        )
    return read_json(path)


def choose_weights(names: Collection[str]) -> str | None:
    """The one file that holds the weights or lists their shards. Safetensors are preferred."""
    names = [name for name in names if not _NOT_WEIGHTS.match(name)]
    for usual_names, candidates in (
        ((safetensors.WHOLE, safetensors.INDEX), _safetensors_files(names)),
        ((shards.ARCHIVE, shards.ARCHIVE_INDEX), _archives(names)),
    ):
        for name in usual_names:
            if name in names:
                return name
        if len(candidates) == 1 and not re.search(r"-of-[0-9]+\.", candidates[0]):
            return candidates[0]
    return None


def find_gguf_models(folder: Path, names: Collection[str]) -> list[str]:
    """As `gguf_models`, for any files on disk. A bad file called .gguf counts, to be reported."""
    return gguf_models(
        [
            name
            for name in names
            if (name.endswith(gguf.SUFFIX) or is_gguf(folder / name))
            and not name.endswith(powerinfer.SPLIT_SUFFIX)
            and not vision.is_projector(folder / name)
        ]
    )


def is_gguf(path: Path) -> bool:
    return peek(path, 4) in MAGICS


def gguf_models(names: Collection[str]) -> list[str]:
    """One name for each model among GGUF files, leaving out vision projectors."""
    return sorted({gguf.first_part(name) for name in names if "mmproj" not in name.lower()})


def no_weights(origin: str, names: Collection[str]) -> CheckpointError | UnsupportedError:
    """The error for files among which `choose_weights` and `gguf_models` find nothing."""
    if any(name.startswith("adapter_model.") for name in names):
        return UnsupportedError(
            f"{origin} holds a LoRA adapter, not a model. Load its base model, and give this as "
            "lora (--lora)."
        )
    for kind, files, index in (
        ("safetensors files", _safetensors_files(names), safetensors.INDEX),
        ("torch archives", _archives(names), shards.ARCHIVE_INDEX),
    ):
        if files:
            return CheckpointError(
                f"{origin} has {kind} but no {index} to say which make up the model. "
                "Download that index, or give the path of the one file that holds the model."
            )
    if any(re.fullmatch(r"weights.*\.npz", name) for name in names):
        return UnsupportedError(
            f"{origin} is an MLX model in the early .npz layout, which nybble does not read. "
            "Use a newer conversion, or its GGUF version."
        )
    if any(re.fullmatch(r".*ggml.*\.bin", name.lower()) for name in names):
        return UnsupportedError(f"{origin} has its weights only in {GGML_ADVICE}")
    return CheckpointError(
        f"{origin} holds no model weights. Give a folder with {CONFIG} and {safetensors.WHOLE}, "
        "or a GGUF file."
    )


def _safetensors_files(names: Collection[str]) -> list[str]:
    return [name for name in names if name.endswith(safetensors.SUFFIX)]


def _archives(names: Collection[str]) -> list[str]:
    return [name for name in names if _ARCHIVE.fullmatch(name)]
