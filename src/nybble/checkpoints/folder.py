"""Which of the files in a folder or hub repository make up the model."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from nybble.checkpoints import gguf, safetensors
from nybble.checkpoints.files import quote, read_json
from nybble.errors import CheckpointError, UnsupportedError

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"

_TORCH_WEIGHTS = re.compile(r"pytorch_model.*\.bin|.*\.pth?")


def list_files(folder: Path) -> list[str]:
    """Names of everything but subfolders and hidden files, such as the ._ copies of macOS."""
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        raise CheckpointError(f"Cannot read {folder}: {error.strerror}.") from None
    return [name for name in names if name[0] != "." and not os.path.isdir(folder / name)]


def read_config(folder: Path) -> dict[str, Any]:
    """config.json, unless it says that the weights are in a quantized layout."""
    path = folder / CONFIG
    if not os.path.lexists(path):
        raise CheckpointError(
            f"{folder} has no {CONFIG}. Download it and the tokenizer's files into that folder."
        )
    config = read_json(path)
    for key in ("quantization_config", "quantization", "compression_config"):
        if settings := config.get(key):
            method = settings.get("quant_method") if isinstance(settings, dict) else None
            named = f" ({quote(method)})" if method else ""
            raise UnsupportedError(
                f"{path} has a {key}{named}, and nybble does not read quantized safetensors. "
                "Use the original model, which nybble can quantize on load, or its GGUF version."
            )
    return config


def choose_safetensors(names: Collection[str]) -> str | None:
    """The one file that holds the weights or lists their shards."""
    for name in (safetensors.WHOLE, safetensors.INDEX):
        if name in names:
            return name
    found = [name for name in names if name.endswith(safetensors.SUFFIX)]
    if len(found) == 1 and not re.search(r"-of-[0-9]+\.", found[0]):
        return found[0]
    return None


def gguf_models(names: Collection[str]) -> list[str]:
    """One name for each model among GGUF files, leaving out vision projectors."""
    return sorted({gguf.first_part(name) for name in names if "mmproj" not in name.lower()})


def no_weights(origin: str, names: Collection[str]) -> CheckpointError | UnsupportedError:
    """The error for files among which `choose_safetensors` and `gguf_models` find nothing."""
    if any(name.endswith(safetensors.SUFFIX) for name in names):
        return CheckpointError(
            f"{origin} has safetensors files but no {safetensors.INDEX} to say which make up the "
            "model. Download that index, or give the path of the one file that holds the model."
        )
    if archives := [name for name in names if _TORCH_WEIGHTS.fullmatch(name)]:
        return UnsupportedError(
            f"{origin} has its weights only as a torch archive ({archives[0]}), which nybble does "
            "not read. Use a safetensors or GGUF version of the model."
        )
    return CheckpointError(
        f"{origin} holds no model weights. Give a folder with {CONFIG} and {safetensors.WHOLE}, "
        "or a GGUF file."
    )
