"""The GGUF container: keys, a table of tensors, and their bytes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nybble.checkpoints import Tensor
from nybble.checkpoints.tensor import BLOCKS

CHUNK_WEIGHTS = 1 << 22
_ALIGNMENT = 32
_START_BYTES = 24  # the magic number, the version and two counts

Chunks = Iterable[NDArray[Any]]


class Entry(NamedTuple):
    kind: str
    shape: tuple[int, ...]
    chunks: Chunks = ()  # Its bytes are read only as they are written.

    @property
    def n_bytes(self) -> int:
        block = BLOCKS[self.kind]
        return prod(self.shape) // block.n_weights * block.n_bytes


def copy_of(tensor: Tensor) -> Entry:
    def chunks() -> Iterator[NDArray[np.uint8]]:
        step = max(1, CHUNK_WEIGHTS // tensor.shape[-1])
        for start in range(0, prod(tensor.shape[:-1]), step):
            yield tensor.read_rows(start, start + step)
            tensor.drop_pages()

    return Entry(tensor.encoding, tensor.shape, chunks())


def key_bytes(metadata: Mapping[str, Any]) -> int:
    return sum(_value_bytes(key, key) + 4 + _value_bytes(key, v) for key, v in _stated(metadata))


def file_bytes(n_key_bytes: int, entries: Mapping[str, Entry]) -> int:
    """The exact size of what `write_file` writes."""
    table = sum(_value_bytes(name, name) + 16 + 8 * len(e.shape) for name, e in entries.items())
    sizes = [_START_BYTES + n_key_bytes + table, *(entry.n_bytes for entry in entries.values())]
    return sum(size + -size % _ALIGNMENT for size in sizes)


def write_file(
    path: Path,
    metadata: Mapping[str, Any],
    entries: Mapping[str, Entry],
    advance: Callable[[int], None],
) -> None:
    import gguf

    writer = gguf.GGUFWriter(path, str(metadata["general.architecture"]))
    types = gguf.GGUFValueType
    for key, value in _stated(metadata):
        if isinstance(value, np.ndarray):
            writer.add_key_value(key, value.tolist(), types.ARRAY, types[value.dtype.name.upper()])
        elif type(value) is int:
            writer.add_key_value(key, value, types[_integer_type(key, value).name.upper()])
        elif key != "general.architecture":
            writer.add_key_value(key, value, types.get_type(value))
    for name, entry in entries.items():
        kind = gguf.GGMLQuantizationType[entry.kind]
        writer.add_tensor_info(name, entry.shape, np.dtype(np.float32), entry.n_bytes, kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    # The package's writer wants each tensor whole, and a stack of experts may take gigabytes.
    with path.open("ab") as file:
        advance(file.tell() + file.write(bytes(-file.tell() % _ALIGNMENT)))
        for entry in entries.values():
            for chunk in entry.chunks:
                advance(file.write(chunk.tobytes()))
            advance(file.write(bytes(-file.tell() % _ALIGNMENT)))


def _stated(metadata: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """The package cannot write an empty array."""
    return [(k, v) for k, v in metadata.items() if not isinstance(v, list | np.ndarray) or len(v)]


def _integer_type(key: str, value: int) -> np.dtype[Any]:
    """The type that llama.cpp asks of such a key."""
    is_signed = value < 0 or key.startswith("general.sampling.")
    bits = 32 if value.bit_length() + is_signed <= 32 else 64
    return np.dtype(f"{'' if is_signed else 'u'}int{bits}")


def _value_bytes(key: str, value: Any) -> int:
    if isinstance(value, str):
        return 8 + len(value.encode())
    if isinstance(value, list):
        return 12 + 8 * len(value) + len("".join(value).encode())
    if isinstance(value, np.ndarray):
        return 12 + value.nbytes
    return (
        _integer_type(key, value).itemsize
        if type(value) is int
        else 1
        if type(value) is bool
        else 4
    )
