"""Filling the device's buffers. The host holds one packed matrix at a time."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from contextlib import nullcontext
from typing import cast

import numpy as np
from numpy.typing import NDArray

from nybble import _core
from nybble.backends.cpu.layouts import Storages
from nybble.backends.cpu.weights import pack_weights
from nybble.backends.cpu.workers import start_workers
from nybble.backends.gpu.device import Device
from nybble.backends.gpu.memory import GpuBuffer, MemoryPlan, WeightBytes
from nybble.checkpoints.tensor import Tensor
from nybble.errors import ResourceError
from nybble.models.operations import Expert, Vector
from nybble.reporting import progress, showing_progress

Places = dict[Tensor, list[tuple[GpuBuffer, int, slice]]]  # where to, and which of a matrix's bytes


def find_places(gpu_buffers: Iterable[GpuBuffer]) -> Places:
    places: Places = {}
    for gpu_buffer in gpu_buffers:
        contents, n_bytes = gpu_buffer.contents, gpu_buffer.n_bytes
        if gpu_buffer.read_tail:
            n_bytes -= gpu_buffer.read_tail().nbytes
        if isinstance(contents, WeightBytes):
            piece = slice(contents.start, contents.start + n_bytes)
            places.setdefault(contents.tensor, []).append((gpu_buffer, 0, piece))
        elif isinstance(contents, tuple):
            size = n_bytes // len(contents)
            for index, tensor in enumerate(contents):
                places.setdefault(tensor, []).append((gpu_buffer, index * size, slice(size)))
    return places


def upload(
    device: Device,
    gpu_buffers: Collection[GpuBuffer],
    storages: Storages,
    energies: Mapping[Tensor, Vector],
    threads: int,
) -> None:
    for gpu_buffer in gpu_buffers:
        if gpu_buffer.read_tail:
            tail = gpu_buffer.read_tail()
            device.write(gpu_buffer, tail, gpu_buffer.n_bytes - tail.nbytes)
        if isinstance(gpu_buffer.contents, np.ndarray):
            device.write(gpu_buffer, gpu_buffer.contents)

    parts = find_places(gpu_buffers)
    workers = start_workers(threads)
    with (
        progress("Loading the GPU", sum(tensor.n_bytes for tensor in parts), "bytes") as advance,
        showing_progress(lambda *_: nullcontext(advance)),  # each matrix's bar is part of this one
    ):
        for tensor, targets in parts.items():
            strips = _pack({tensor: storages[tensor].in_strips}, energies, workers)
            for gpu_buffer, offset, piece in targets:
                device.write(gpu_buffer, strips[piece], offset)
            del strips
    device.drain()


def overwrite_expert(
    device: Device,
    memory: MemoryPlan,
    places: Places,
    old: Expert,
    new: Expert,
    packed: NDArray[np.uint8],
) -> None:
    """`packed` has the new expert's matrices, one after another."""
    vectors = {
        (old.up, "gate_bias"): new.gate_bias,
        (old.up, "bias"): new.up_bias,
        (old.down, "bias"): new.down_bias,
    }
    for target, source in zip(old.matrices, new.matrices, strict=True):
        for gpu_buffer, offset, piece in places[target]:
            device.write(gpu_buffer, packed[piece], offset)
        packed = packed[memory.storages[target].n_bytes :]
        if source.row_scales is not None:
            picked = slice(None) if source.row_numbers is None else source.row_numbers
            vectors[target, "row_scales"] = source.row_scales[picked]
    for key, vector in vectors.items():
        if vector is not None:
            for gpu_buffer, offset, rows in memory.vector_places[key]:
                device.write(gpu_buffer, vector[rows.start : rows.stop], offset)


def _pack(
    one: Storages, energies: Mapping[Tensor, Vector], workers: _core.Workers
) -> NDArray[np.uint8]:
    try:
        owner = pack_weights(one, energies, workers).owner
    except MemoryError:
        raise ResourceError(
            "The system refused memory for a matrix on its way to the GPU. Close other programs."
        ) from None
    return cast("tuple[NDArray[np.uint8], object]", owner)[0]
