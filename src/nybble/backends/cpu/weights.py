"""Choosing a layout for each of a Plan's matrices, and packing them into one block of memory."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nybble import _core
from nybble._core import Layout
from nybble.checkpoints.tensor import Tensor
from nybble.errors import CheckpointError, ResourceError
from nybble.machine import available_memory, format_bytes
from nybble.models.plan import Embed, Linear, Plan
from nybble.reporting import Advance, progress, say_once

# For each `quant`: the layout of the layers' matrices, and that of the embedding and the head,
# whose errors cost more.
_QUANTIZED_LAYOUTS = {"int8": (Layout.FLAT8, Layout.FLAT8), "int4": (Layout.FLAT4, Layout.FLAT6)}

# This much of the file is mapped in at a time, which bounds the memory that loading adds.
_SLICE_BYTES = 32 << 20


def choose_layouts(plan: Plan, quant: str) -> dict[Tensor, Layout]:
    """Every matrix, once, in the order that a step reads them."""
    layouts = {}

    def add(tensor: Tensor, *, outer: bool, keep: bool = False) -> None:
        if keep or quant == "none" or not tensor.is_float:
            layouts[tensor] = _core.lossless_layout(tensor.encoding)
        else:
            layouts[tensor] = _QUANTIZED_LAYOUTS[quant][outer]

    for operation in plan.operations:
        if isinstance(operation, Embed):
            # A table of positions is small, and a step reads only its own rows.
            add(operation.table, outer=True, keep=operation.index == "position")
        elif isinstance(operation, Linear):
            for projection in operation.projections:
                if projection.gate is not None:
                    add(projection.gate, outer=False)
                add(projection.weight, outer=projection.out == plan.logits)
    return layouts


def matrix_bytes(tensor: Tensor, layout: Layout) -> int:
    n_out, n_in = tensor.shape
    return _core.matrix_bytes(layout, n_out, n_in)


def packed_bytes(plan: Plan, quant: str) -> int:
    """The memory that the Plan's matrices take once loaded."""
    return sum(matrix_bytes(*entry) for entry in choose_layouts(plan, quant).items())


def pack_weights(
    plan: Plan, quant: str, workers: _core.Workers
) -> tuple[NDArray[np.uint8], dict[Tensor, _core.Matrix]]:
    """The block of memory, and the matrices, which are valid only while it lives."""
    layouts = choose_layouts(plan, quant)
    memory = _allocate(packed_bytes(plan, quant))
    matrices = {}
    offset = 0
    with progress("Loading", sum(tensor.blocks.size for tensor in layouts), "bytes") as advance:
        for tensor, layout in layouts.items():
            n_out, n_in = tensor.shape
            end = offset + matrix_bytes(tensor, layout)
            matrices[tensor] = _core.Matrix(layout, n_out, n_in, memory[offset:end])
            _fill(matrices[tensor], tensor, workers, advance)
            offset = end
    return memory, matrices


def _fill(matrix: _core.Matrix, tensor: Tensor, workers: _core.Workers, advance: Advance) -> None:
    n_out = tensor.shape[0]
    strip_bytes = _core.STRIP_ROWS * tensor.blocks[0].size
    slice_rows = _core.STRIP_ROWS * max(1, _SLICE_BYTES // strip_bytes)
    for start in range(0, n_out, slice_rows):
        rows = tensor.read_rows(start, min(n_out, start + slice_rows))
        if not workers.repack(matrix, start, tensor.encoding, rows):
            raise CheckpointError(
                f"Tensor {tensor.name!r} holds a weight that is NaN, infinite or above 65504, so "
                "it cannot be quantized. The checkpoint looks damaged; download it again."
            )
        advance(rows.size)
        tensor.drop_pages()


def _allocate(n_bytes: int) -> NDArray[np.uint8]:
    free = available_memory()
    if n_bytes <= free:
        return _core.allocate(n_bytes)
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "nybble")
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
