"""An opened model: its config and a view of each tensor."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from nybble.checkpoints.fields import Fields
from nybble.checkpoints.files import read_json
from nybble.checkpoints.folder import CONFIG, GENERATION_CONFIG, read_config
from nybble.checkpoints.generation import generation_from_gguf, generation_from_json
from nybble.checkpoints.gguf import read_gguf
from nybble.checkpoints.hub import ConfigCheck
from nybble.checkpoints.locate import locate
from nybble.checkpoints.safetensors import read_safetensors
from nybble.checkpoints.tensor import BLOCKS, Tensor


@dataclass(eq=False, repr=False)
class Checkpoint:
    name: str  # the hub name, or that of the folder or file
    path: Path  # the folder, or the GGUF file
    format: Literal["safetensors", "gguf"]
    config: Mapping[str, Any]  # config.json, or the GGUF metadata
    tensors: Mapping[str, Tensor]
    is_quantized: bool
    end_tokens: frozenset[int]
    sampling_defaults: dict[str, Any]  # under nybble's option names; only what the model states

    def close(self) -> None:
        """Let go of the tensors. A file is unmapped once no Tensor from it is held elsewhere."""
        self.tensors = {}

    def __enter__(self) -> Checkpoint:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def open_checkpoint(
    model: str | os.PathLike[str], *, check_config: ConfigCheck | None = None
) -> Checkpoint:
    """Map a folder, a GGUF or safetensors file, or a hub model, which is downloaded if need be.

    Only headers are read. Pass `nybble.models.describe_config` as `check_config` to refuse an
    unsupported hub model before its weights are downloaded. Raises CheckpointError for a missing
    or damaged model, and UnsupportedError for a format that is not implemented.
    """
    name, path, shards = locate(model, check_config)
    if shards:
        config = read_config(path)
        tensors = read_safetensors(shards)
        generation = generation_from_json(
            Fields(config, str(path / CONFIG)), _optional_fields(path / GENERATION_CONFIG)
        )
    else:
        config, tensors = read_gguf(path)
        generation = generation_from_gguf(Fields(config, str(path)))
    return Checkpoint(
        name=name,
        path=path,
        format="safetensors" if shards else "gguf",
        config=config,
        tensors=tensors,
        is_quantized=any(t.encoding in BLOCKS and not t.is_float for t in tensors.values()),
        end_tokens=generation.end_tokens,
        sampling_defaults=generation.sampling_defaults,
    )


def _optional_fields(path: Path) -> Fields | None:
    return Fields(read_json(path), str(path)) if os.path.lexists(path) else None
