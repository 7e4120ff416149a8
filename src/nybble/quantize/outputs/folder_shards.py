"""Writes safetensors files without holding more than one layer's tensors."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Sequence
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nybble.checkpoints import safetensors

SHARD_BYTES = 4_000_000_000  # so that a shard fits FAT32, unless one tensor is larger


class Entry(NamedTuple):
    name: str
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]

    @property
    def n_bytes(self) -> int:
        return prod(self.shape) * safetensors.ELEMENT_BYTES[self.dtype]


class Bundle(NamedTuple):
    """Tensors that are made together. The arrays' bytes, end to end, are the entries'."""

    entries: Sequence[Entry]
    arrays: Callable[[], Iterable[NDArray[Any]]]

    @property
    def n_bytes(self) -> int:
        return sum(entry.n_bytes for entry in self.entries)


def write_shards(
    folder: Path,
    bundles: Iterable[Bundle],
    advance: Callable[[int], None],
    shard_bytes: int | None = None,
) -> None:
    # The format has no padding, so whatever would put 32-bit words out of line goes last.
    in_line = sorted(bundles, key=lambda bundle: bundle.n_bytes % 4 != 0)
    shards = _split(in_line, shard_bytes or SHARD_BYTES)
    if len(shards) == 1:
        _write_file(folder / safetensors.WHOLE, shards[0], advance)
        return
    homes: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}{safetensors.SUFFIX}"
        _write_file(folder / name, shard, advance)
        homes |= {entry.name: name for bundle in shard for entry in bundle.entries}
    total = sum(bundle.n_bytes for shard in shards for bundle in shard)
    write_json(folder / safetensors.INDEX, {"metadata": {"total_size": total}, "weight_map": homes})


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_bytes(json.dumps(content, indent=2).encode() + b"\n")


def _split(bundles: Iterable[Bundle], shard_bytes: int) -> list[list[Bundle]]:
    shards: list[list[Bundle]] = []
    room = 0
    for bundle in bundles:
        if not shards or bundle.n_bytes > room:
            shards.append([])
            room = shard_bytes
        shards[-1].append(bundle)
        room -= bundle.n_bytes
    return shards


def _write_file(path: Path, bundles: Sequence[Bundle], advance: Callable[[int], None]) -> None:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for entry in (entry for bundle in bundles for entry in bundle.entries):
        start, end = end, end + entry.n_bytes
        header[entry.name] = {
            "dtype": entry.dtype,
            "shape": entry.shape,
            "data_offsets": [start, end],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for bundle in bundles:
            stop = file.tell() + bundle.n_bytes
            for array in bundle.arrays():
                advance(file.write(np.ascontiguousarray(array).data))
            assert file.tell() == stop, bundle.entries
