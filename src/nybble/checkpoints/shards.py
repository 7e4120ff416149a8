"""The weight files of a folder: safetensors or torch archives, whole or sharded."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from nybble.checkpoints import safetensors
from nybble.checkpoints.files import MappedFile, damaged, quote, read_json
from nybble.checkpoints.tensor import Tensor
from nybble.errors import CheckpointError

INDEX_SUFFIX = ".index.json"
ARCHIVE = "pytorch_model.bin"
ARCHIVE_INDEX = ARCHIVE + INDEX_SUFFIX

_PLAIN_FILE_NAME = re.compile(r"[^/\\:\x00-\x1f\ud800-\udfff]{1,200}")


def shard_names(weights: Path) -> list[str]:
    """The file's own name or, for an index, those it lists, which must be in its own folder."""
    if not weights.name.endswith(INDEX_SUFFIX):
        return [weights.name]
    suffix = Path(weights.name.removesuffix(INDEX_SUFFIX)).suffix
    weight_map = read_json(weights).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise damaged(weights, 'it has no "weight_map" from tensors to files')
    for name in weight_map.values():
        if not (
            isinstance(name, str) and _PLAIN_FILE_NAME.fullmatch(name) and name.endswith(suffix)
        ):
            raise CheckpointError(
                f"{weights} names {quote(name)}, but a shard must be a {suffix} file "
                "in the model's own folder. Get the model from a source you trust."
            )
    return sorted(set(weight_map.values()))


def are_archives(paths: Sequence[Path]) -> bool:
    return not paths[0].name.endswith(safetensors.SUFFIX)


def read_shards(paths: Sequence[Path]) -> dict[str, Tensor]:
    """The tensors of all the shards of one model."""
    read = safetensors.read_file
    if are_archives(paths):
        from nybble.checkpoints.archives.tensors import read_archive

        read = read_archive
    tensors: dict[str, Tensor] = {}
    for path in paths:
        if not os.path.exists(path):
            raise CheckpointError(f"{path} is missing. Download it into the model's folder.")
        shard = read(MappedFile(path))
        if repeated := shard.keys() & tensors.keys():
            raise damaged(path, f"tensor {quote(min(repeated))} is in another shard too")
        tensors |= shard
    return tensors
