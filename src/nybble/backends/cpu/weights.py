"""Packing a Plan's matrices into one block of memory."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from threading import Thread

import numpy as np
from numpy.typing import NDArray

from nybble import _core
from nybble._core import Placement
from nybble.backends.cpu import codebooks
from nybble.backends.cpu.importance import column_energies
from nybble.backends.cpu.layouts import Storage, Storages, packed_bytes
from nybble.checkpoints.tensor import Tensor
from nybble.errors import CheckpointError, ResourceError, UnsupportedError
from nybble.machine import available_memory, format_bytes
from nybble.machine.files import cache_folder
from nybble.models.operations import Vector
from nybble.reporting import Advance, progress, say_once

# This much of the file is mapped in at a time, which bounds the memory that loading adds.
_SLICE_BYTES = 32 << 20
# A slice holds the thread pool. While other models run, one should take about as long as their
# turns, which is 10 ms. This is set for such a load.
shares_pool: ContextVar[bool] = ContextVar("nybble_shares_pool", default=False)
_SHORT_SLICE_BYTES_PER_THREAD = 1 << 19
_PAGE_BYTES = 4096
_allocated_ahead: ContextVar[list[tuple[NDArray[np.uint8], Thread, int]]] = ContextVar(
    "nybble_ahead"
)


@dataclass(frozen=True)
class PackedWeights:
    owner: list[object]  # the matrices are valid only while it lives
    matrices: dict[Tensor, _core.Matrix]
    column_energies: dict[Tensor, Vector]  # of the matrices placed by input


def pack_weights(
    storages: Storages, energies: Mapping[Tensor, Vector], workers: _core.Workers
) -> PackedWeights:
    memory = _allocate(packed_bytes(storages))
    owned: list[object] = [memory]
    packed = PackedWeights(owned, {}, {})
    moved = [each for each in storages.values() if each.placement != Placement.strips]
    staging = _core.allocate(max((each.in_strips.n_bytes for each in moved), default=1))
    offset = 0
    with progress("Loading", sum(tensor.n_bytes for tensor in storages), "bytes") as advance:
        for tensor, storage in storages.items():
            end, first = offset + storage.n_bytes, storage.in_strips
            band_rows = _band_rows(storage.n_out, workers.n_threads)
            matrix = strips = shape_matrix(tensor, storage, memory[offset:end], owned, band_rows)
            if storage.placement != Placement.strips:
                strips = _core.Matrix(*first.shape, staging[: first.n_bytes])
                if storage.order is not None:
                    strips.set_order(storage.order, tensor.shape[1])
            fill_strips(strips, tensor, storage, energies_of(tensor, energies), workers, advance)
            if strips is not matrix:
                workers.rearrange(strips, matrix)
            if storage.placement == Placement.by_input:
                packed.column_energies[tensor] = column_energies(strips, storage, workers)
            packed.matrices[tensor] = matrix
            offset = end
    return packed


def shape_matrix(
    tensor: Tensor,
    storage: Storage,
    memory: NDArray[np.uint8] | None,
    owned: list[object],
    band_rows: int = _core.SLICE_ROWS,
) -> _core.Matrix:
    """An unfilled matrix. It points into arrays that this adds to `owned`."""
    matrix = _core.Matrix(*storage.shape, memory, band_rows)
    if storage.order is not None:
        matrix.set_order(storage.order, tensor.shape[1])
        owned.append(storage.order)
    owned += _attach(matrix, tensor)
    return matrix


def energies_of(tensor: Tensor, energies: Mapping[Tensor, Vector]) -> Vector | None:
    """A Hadamard transform evens out the inputs, so that none deserves more care."""
    return energies.get(tensor) if tensor.is_float and not tensor.hadamard else None


def fill_strips(
    matrix: _core.Matrix,
    tensor: Tensor,
    storage: Storage,
    energies: Vector | None,
    workers: _core.Workers,
    advance: Advance = lambda n_bytes: None,
) -> None:
    if tensor.grouped:
        _fill_grouped(matrix, tensor, storage, workers)
        advance(tensor.n_bytes)
    else:
        _fill(matrix, tensor, energies, workers, advance)


def _attach(matrix: _core.Matrix, tensor: Tensor) -> Iterator[object]:
    """Give a matrix what its weights need besides their blocks, and yield what it points into."""
    if tensor.encoding in codebooks.ENCODINGS:
        codebook = codebooks.codebook(tensor.encoding)
        matrix.set_codebook(codebook)
        yield codebook
    if tensor.row_scales is not None:
        rows = slice(None) if tensor.row_numbers is None else tensor.row_numbers
        scales = np.require(tensor.row_scales[rows], np.float32, ["C", "A"])
        if padding := -len(scales) % _core.STRIP_ROWS:
            scales = np.pad(scales, (0, padding))
        matrix.set_row_scales(scales)
        yield scales
    if tensor.hadamard:
        matrix.set_hadamard(tensor.hadamard.factors, tensor.hadamard.size)
        if tensor.hadamard.order is not None:
            matrix.set_order(tensor.hadamard.order, tensor.shape[1])
        yield tensor.hadamard


def _band_rows(n_out: int, threads: int) -> int:
    """The widest bands that share out evenly: longer runs are read faster."""
    n_bands = threads * -(-n_out // (threads * _core.MAX_BAND_ROWS))
    return _core.SLICE_ROWS * -(-n_out // (n_bands * _core.SLICE_ROWS))


def _fill_grouped(
    matrix: _core.Matrix, tensor: Tensor, storage: Storage, workers: _core.Workers
) -> None:
    codes, rows = tensor.grouped, tensor.row_numbers
    assert codes is not None
    assert storage.arrangement is not None
    words, (scales, zeros) = codes.words, codes.read_parameters()
    if rows is not None:
        columns = _whole_words(tensor, rows) if codes.packing == "awq" else rows
        words = words[:, columns]

    blocks = storage.arrangement.block_sources

    def encode(values: NDArray[np.generic], encoding: str) -> NDArray[np.uint8]:
        stored: NDArray[np.generic] = values if rows is None else values[:, rows]
        stored = stored.astype("<f2" if encoding == "F16" else "<f4")
        if encoding == "BF16":
            stored = (stored.view("<u4") >> 16).astype("<u2")
        return np.ascontiguousarray(stored[blocks]).view(np.uint8)

    if codes.packing in ("nf4", "fp8"):
        offsets = np.empty((0, 0), np.uint8)
    elif codes.packing == "affine":
        offsets = encode(zeros, codes.scale_encoding)
    else:
        offsets = encode((128 if codes.bits == 8 else 0) - zeros, "F16")
    packing = _core.Packing["stream" if codes.packing in ("fp8", "affine") else codes.packing]
    workers.repack_grouped(matrix, packing, words, encode(scales, codes.scale_encoding), offsets)
    tensor.drop_pages()


def _whole_words(tensor: Tensor, rows: NDArray[np.intp]) -> NDArray[np.intp]:
    """The columns of AWQ's words that hold these rows."""
    columns = rows[::8] // 8
    if not np.array_equal(rows, (8 * columns[:, None] + np.arange(8)).ravel()):
        raise UnsupportedError(
            f"The parts of the fused AWQ tensor {tensor.name!r} are not multiples of 8 rows. "
            "Use the model's GPTQ or float checkpoint."
        )
    return columns


def _fill(
    matrix: _core.Matrix,
    tensor: Tensor,
    energies: Vector | None,
    workers: _core.Workers,
    advance: Advance,
) -> None:
    n_out = tensor.shape[0]
    strip_bytes = _core.STRIP_ROWS * tensor.blocks[0].size
    n_strips = max(1, _SLICE_BYTES // strip_bytes)
    if shares_pool.get():
        n_each = max(1, _SHORT_SLICE_BYTES_PER_THREAD // strip_bytes)
        n_strips = min(n_strips, n_each * workers.n_threads)
    slice_rows = _core.STRIP_ROWS * n_strips
    for start in range(0, n_out, slice_rows):
        rows = tensor.read_rows(start, min(n_out, start + slice_rows))
        if not workers.repack(matrix, start, tensor.encoding, rows, energies):
            raise CheckpointError(
                f"Tensor {tensor.name!r} holds a weight or scale that is NaN, infinite or above "
                "65504. The checkpoint looks damaged; download it again."
            )
        advance(rows.size)
        tensor.drop_pages()


@contextmanager
def allocating_ahead(n_bytes: int, n_touched: int) -> Iterator[None]:
    """Have a thread fetch the first pages for weights of this size, while the caller does more.

    Getting fresh pages from the system takes most of a load's time.
    """
    waiting = []
    with suppress(MemoryError, RuntimeError):  # Packing then allocates, or reports the shortage.
        memory = _core.allocate(n_bytes)
        thread = Thread(target=memory[:n_touched:_PAGE_BYTES].fill, args=[0], daemon=True)
        thread.start()
        waiting.append((memory, thread, min(n_bytes, n_touched)))
    token = _allocated_ahead.set(waiting)
    try:
        yield
    finally:
        _allocated_ahead.reset(token)


def bytes_fetched_ahead() -> int:
    """What `allocating_ahead` has taken of the free memory, on the weights' behalf."""
    waiting = _allocated_ahead.get(None) or []
    for _, thread, _ in waiting:
        thread.join()
    return sum(n_touched for _, _, n_touched in waiting)


def _allocate(n_bytes: int) -> NDArray[np.uint8]:
    if (waiting := _allocated_ahead.get(None)) and len(waiting[0][0]) == n_bytes:
        memory, thread, _ = waiting.pop()
        thread.join()
        return memory
    free = available_memory()
    if n_bytes <= free:
        return _core.allocate(n_bytes)
    folder = cache_folder()
    say_once(
        f"The weights need {format_bytes(n_bytes)}, but {format_bytes(free)} are free, so they "
        f"will be read from a temporary file in {folder} for every token, which is very slow. "
        "Close other programs, or use fewer bits or a smaller model."
    )
    return _map_temporary_file(folder, n_bytes)


def _map_temporary_file(folder: Path, n_bytes: int) -> NDArray[np.uint8]:
    import mmap
    import tempfile

    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            # Claim the space now: a full disk under a mapping would kill the process.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, n_bytes)
            else:
                for start in range(0, n_bytes, _SLICE_BYTES):
                    file.write(bytes(min(_SLICE_BYTES, n_bytes - start)))
                file.flush()
            return np.frombuffer(mmap.mmap(file.fileno(), n_bytes), np.uint8)
    except OSError as error:
        raise ResourceError(
            f"The weights need {format_bytes(n_bytes)}, which fit neither in memory nor in "
            f"{folder} ({error.strerror}). Free some space, or use a smaller model."
        ) from None
