"""Where a matrix lies on the device."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nybble.backends.cpu.layouts import Storage
from nybble.backends.gpu.memory import GpuBuffer, MemoryPlan, VectorPlace, WeightBytes
from nybble.backends.gpu.products.compact import codebook_words
from nybble.backends.gpu.products.reading import SCALE_TYPES
from nybble.backends.gpu.products.traits import (
    GROUP,
    STRIP_ROWS,
    TRAITS,
    block_of,
    divide_up,
    strip_bytes,
)
from nybble.checkpoints.tensor import Hadamard, Tensor
from nybble.errors import UnsupportedError


@dataclass(frozen=True)
class MatrixPart:
    """Whole strips of a matrix, in one binding, and after them any row scales and codebook."""

    gpu_buffer: GpuBuffer
    storage: Storage
    rows: range
    hadamard: Hadamard | None
    row_scales: int  # These two are places in words, or 0 for none.
    codebook: int

    def fields(self, first_row: int, input_stride: int = 0) -> list[int]:
        """The shaders' struct Matrix, for a job that starts at this row of the whole matrix."""
        block = block_of(self.storage)
        return [
            strip_bytes(self.storage) // 8,
            block.n_words,
            block.n_groups.bit_length() - 1,
            SCALE_TYPES.index(block.scale_type),
            block.codes,
            divide_up(self.storage.n_in, GROUP),
            first_row - self.rows.start,
            input_stride,
            *(self.row_scales, self.codebook, 0, 0),
        ]


def cut_matrix(memory: MemoryPlan, tensor: Tensor) -> list[MatrixPart]:
    """Cut a matrix into parts that the adapter can bind, as few and as equal as possible."""
    storage = memory.storages[tensor].in_strips
    n_bytes = strip_bytes(storage) + 4 * STRIP_ROWS * (tensor.row_scales is not None)
    limit = memory.capabilities.binding_bytes - _read_codebook(tensor, storage).nbytes
    if n_bytes > limit:
        raise UnsupportedError(
            f"{STRIP_ROWS} rows of tensor {tensor.name!r} take {n_bytes:,} bytes, but this GPU "
            f"binds at most {limit:,} at once. Use fewer bits, or the CPU."
        )
    n_strips = divide_up(storage.n_out, STRIP_ROWS)
    step = divide_up(n_strips, divide_up(n_strips, limit // n_bytes))
    parts = []
    for start in range(0, n_strips, step):
        rows = range(start * STRIP_ROWS, min(storage.n_out, (start + step) * STRIP_ROWS))
        contents = WeightBytes(tensor, start * strip_bytes(storage))
        parts.append(_place(memory, contents, (tensor,), rows))
    return parts


def stack_matrices(memory: MemoryPlan, tensors: tuple[Tensor, ...]) -> MatrixPart:
    """Whole matrices with the same storage. The MatrixPart describes the first."""
    return _place(memory, tensors, tensors, range(memory.storages[tensors[0]].in_strips.n_out))


def count_stackable(memory: MemoryPlan, tensor: Tensor) -> int:
    """How many matrices like this one fit in a binding."""
    storage = memory.storages[tensor].in_strips
    n_scales = divide_up(storage.n_out, STRIP_ROWS) * STRIP_ROWS * (tensor.row_scales is not None)
    room = memory.capabilities.binding_bytes - _read_codebook(tensor, storage).nbytes
    return room // (storage.n_bytes + 4 * n_scales)


def _place(
    memory: MemoryPlan,
    contents: WeightBytes | tuple[Tensor, ...],
    tensors: tuple[Tensor, ...],
    rows: range,
) -> MatrixPart:
    first, n_strips = tensors[0], divide_up(len(rows), STRIP_ROWS)
    storage = memory.storages[first].in_strips
    codebook = _read_codebook(first, storage)
    n_words = len(tensors) * n_strips * strip_bytes(storage) // 4
    n_scales = len(tensors) * n_strips * STRIP_ROWS * (first.row_scales is not None)

    def read_tail() -> NDArray[np.uint32]:
        scales = np.zeros((len(tensors), n_scales // len(tensors)), np.float32)
        for own, tensor in zip(scales, tensors, strict=True):
            if tensor.row_scales is not None:
                picked = slice(None) if tensor.row_numbers is None else tensor.row_numbers
                own[: len(rows)] = tensor.row_scales[picked][rows.start : rows.stop]
        return np.concatenate([scales.view(np.uint32).ravel(), codebook])

    def make() -> GpuBuffer:
        n_after = n_scales + len(codebook)
        tail = read_tail if n_after else None
        gpu_buffer = GpuBuffer(4 * (n_words + n_after), "weights", contents, read_tail=tail)
        for index, tensor in enumerate(tensors if n_scales else ()):
            place = VectorPlace(gpu_buffer, 4 * (n_words + index * n_strips * STRIP_ROWS), rows)
            memory.vector_places[tensor, "row_scales"].append(place)
        return gpu_buffer

    places = n_words * bool(n_scales), (n_words + n_scales) * bool(len(codebook))
    return MatrixPart(memory.shared(contents, make), storage, rows, first.hadamard, *places)


def _read_codebook(tensor: Tensor, storage: Storage) -> NDArray[np.uint32]:
    has_one = TRAITS[storage.layout].index_bits
    return codebook_words(tensor.encoding) if has_one else np.empty(0, np.uint32)
