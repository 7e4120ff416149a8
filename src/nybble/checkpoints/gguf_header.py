"""The header of a GGUF file: typed key-value pairs, then a table of tensors.

Every count and length is checked against the file's size and a limit before it is used.
"""

from __future__ import annotations

import struct
from typing import Any, NamedTuple

import numpy as np

from nybble.checkpoints import powerinfer
from nybble.checkpoints.files import MappedFile, damaged, identify, quote
from nybble.errors import CheckpointError, UnsupportedError

MAGICS = (b"GGUF", powerinfer.MAGIC)
MAX_HEADER_BYTES = 128 << 20
MAX_ENTRIES = 1 << 16  # of keys, and of tensors
MAX_STRINGS = 1 << 21  # in all arrays together; Llama 3 has 408,403 tokens and merges
MAX_DIMENSIONS = 4
MAX_ALIGNMENT = 1 << 20

_WINDOW_BYTES = 32 << 10
_SLOW_STRINGS = 128
_U32, _U64 = struct.Struct("<I"), struct.Struct("<Q")
_STRING, _ARRAY = 8, 9
_SCALARS = {
    type_id: struct.Struct(f"<{code}")
    for type_id, code in zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True)
}


class TensorEntry(NamedTuple):
    name: str
    shape: tuple[int, ...]  # row-major, the reverse of the file's order
    type_id: int
    offset: int  # from the start of the file


class Header(NamedTuple):
    metadata: dict[str, Any]  # arrays of strings are lists; other arrays are numpy arrays
    tensors: list[TensorEntry]
    data_start: int
    alignment: int


def read_header(file: MappedFile) -> Header:
    if not any(magic.startswith(file.data[:4]) for magic in MAGICS):
        raise identify(file.path) or CheckpointError(
            f"{file.path} is not a GGUF file: it starts with {file.data[:4]!r}. Give a GGUF file, "
            "or the folder that holds a model's config.json and safetensors files."
        )
    cursor = _Cursor(file)
    cursor.skip(4)
    version = cursor.number(_U32)
    if version not in (2, 3):
        found = "big-endian GGUF" if version in (2 << 24, 3 << 24) else f"GGUF version {version}"
        raise UnsupportedError(
            f"{file.path} is {found}. Use a little-endian file of version 2 or 3."
        )
    n_tensors = cursor.count(_U64, MAX_ENTRIES, "tensors")
    n_keys = cursor.count(_U64, MAX_ENTRIES, "keys")

    metadata: dict[str, Any] = {}
    for _ in range(n_keys):
        key = cursor.string()
        if key in metadata:
            raise damaged(file.path, f"the key {quote(key)} appears twice")
        metadata[key] = cursor.value(key)
    alignment = metadata.get("general.alignment", 32)
    if (
        type(alignment) is not int
        or not 0 < alignment <= MAX_ALIGNMENT
        or alignment.bit_count() > 1
    ):
        raise damaged(
            file.path,
            f"general.alignment is {quote(alignment)}, not a power of two up to {MAX_ALIGNMENT:,}",
        )

    entries = [cursor.tensor_entry(alignment) for _ in range(n_tensors)]
    file.drop_pages(0, cursor.position)
    data_start = cursor.position + -cursor.position % alignment
    entries = [entry._replace(offset=data_start + entry.offset) for entry in entries]
    return Header(metadata, entries, data_start, alignment)


class _Cursor:
    def __init__(self, file: MappedFile) -> None:
        self.position = 0
        self._file = file
        self._n_strings = 0

    def skip(self, n_bytes: int) -> int:
        """Move past `n_bytes` and return where they start."""
        start = self.position
        self.position += n_bytes
        if self.position > MAX_HEADER_BYTES:
            raise damaged(
                self._file.path,
                f"it declares a header of at least {self.position:,} bytes, "
                f"and the limit is {MAX_HEADER_BYTES:,}",
            )
        self._file.require(self.position, "its header")
        return start

    def number(self, layout: struct.Struct) -> Any:
        return layout.unpack_from(self._file.data, self.skip(layout.size))[0]

    def count(self, layout: struct.Struct, limit: int, things: str) -> int:
        count: int = self.number(layout)
        if count > limit:
            raise damaged(
                self._file.path, f"it declares {count:,} {things}, and the limit is {limit:,}"
            )
        return count

    def string(self) -> str:
        start = self.skip(self.number(_U64))
        return self._file.data[start : self.position].decode("utf-8", "replace")

    def value(self, key: str) -> Any:
        type_id = self.number(_U32)
        is_array = type_id == _ARRAY
        if is_array:
            type_id = self.number(_U32)
        if type_id == _STRING:
            return self._strings() if is_array else self.string()
        if type_id not in _SCALARS:
            raise damaged(self._file.path, f"the key {quote(key)} has no valid type")
        layout = _SCALARS[type_id]
        if not is_array:
            return self.number(layout)
        start = self.skip(self.number(_U64) * layout.size)
        return np.frombuffer(self._file.data[start : self.position], layout.format)

    def tensor_entry(self, alignment: int) -> TensorEntry:
        name = self.string()
        n_dimensions = self.count(_U32, MAX_DIMENSIONS, "dimensions for a tensor")
        shape = tuple(reversed([self.number(_U64) for _ in range(n_dimensions)]))
        type_id, offset = self.number(_U32), self.number(_U64)
        if offset % alignment:
            raise damaged(self._file.path, f"tensor {quote(name)} is not aligned")
        return TensorEntry(name, shape, type_id, offset)

    def _strings(self) -> list[str]:
        count = self.count(_U64, MAX_STRINGS - self._n_strings, "strings")
        self._n_strings += count
        strings: list[str] = []
        while len(strings) < count:
            window = self._file.data[self.position : self.position + _WINDOW_BYTES]
            run, run_bytes = _short_strings(window, count - len(strings))
            self.skip(run_bytes)
            strings += run
            if len(run) < _SLOW_STRINGS:  # so that odd strings do not cost a window each
                strings += [self.string() for _ in range(min(_SLOW_STRINGS, count - len(strings)))]
        return strings


def _short_strings(window: bytes, most: int) -> tuple[list[str], int]:
    """The strings that `window` starts with, as far as each has 1 to 255 bytes and no NUL, and
    the bytes they take. A loop in Python would spend half a second on a large vocabulary.

    The length of such a string is one byte and seven zeros, and there are no other zeros. So
    every seventh zero marks a string, which is taken only if it ends where the next begins.
    """
    data = np.frombuffer(window, np.uint8).copy()
    zeros = np.flatnonzero(data == 0)[: 7 * (most + 1)]
    starts = zeros[::7] - 1
    if len(starts) < 2 or starts[0] != 0:
        return [], 0
    begins, ends = starts[:-1], starts[1:]
    is_regular = (zeros[6::7][: len(begins)] == begins + 7) & (begins + 8 + data[begins] == ends)
    count = len(begins) if is_regular.all() else int(is_regular.argmin())
    n_bytes = int(starts[count])
    data[begins[:count]] = 0
    return data[:n_bytes].tobytes().decode("utf-8", "replace").split("\0" * 8)[1:], n_bytes
