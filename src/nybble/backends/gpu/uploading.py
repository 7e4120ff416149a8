"""Filling the device's buffers. The host holds one packed matrix at a time."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import cast

import numpy as np
from numpy.typing import NDArray

from nybble import _core
from nybble.backends.cpu.layouts import Storages
from nybble.backends.cpu.weights import pack_weights
from nybble.backends.cpu.workers import start_workers
from nybble.backends.gpu.device import Device
from nybble.backends.gpu.memory import GpuBuffer, WeightBytes
from nybble.checkpoints.tensor import Tensor
from nybble.errors import ResourceError
from nybble.models.operations import Vector
from nybble.reporting import progress, showing_progress


def upload(
    device: Device,
    gpu_buffers: Iterable[GpuBuffer],
    storages: Storages,
    energies: Mapping[Tensor, Vector],
    threads: int,
) -> None:
    parts: dict[Tensor, list[tuple[GpuBuffer, int, slice]]] = {}  # where to, and which bytes
    for gpu_buffer in gpu_buffers:
        n_bytes = gpu_buffer.n_bytes
        if gpu_buffer.read_tail:
            tail = gpu_buffer.read_tail()
            n_bytes -= tail.nbytes
            device.write(gpu_buffer, tail, n_bytes)
        if isinstance(gpu_buffer.contents, WeightBytes):
            start = gpu_buffer.contents.start
            target = gpu_buffer, 0, slice(start, start + n_bytes)
            parts.setdefault(gpu_buffer.contents.tensor, []).append(target)
        elif isinstance(gpu_buffer.contents, tuple):
            size = n_bytes // len(gpu_buffer.contents)
            for index, tensor in enumerate(gpu_buffer.contents):
                parts.setdefault(tensor, []).append((gpu_buffer, index * size, slice(size)))
        elif gpu_buffer.contents is not None:
            device.write(gpu_buffer, gpu_buffer.contents)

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
