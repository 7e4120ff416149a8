"""Measuring a card: each shader's time, and the bandwidth of its memory."""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass

from nybble.backends.gpu.adapters import Adapter
from nybble.backends.gpu.device import Device
from nybble.backends.gpu.memory import Dispatch, GpuBuffer, OutOfGpuMemory
from nybble.backends.gpu.wgsl import shader

_THREADS, _VECTORS = 256, 8  # Each thread reads so many vectors of 16 bytes.
_PART_BYTES = 512 << 20
_CARD_BYTES = 1 << 30  # eight times the largest cache of any card
_LEAST_BYTES = 16 << 20
_ROUNDS = 5


@dataclass
class ShaderTime:
    """The totals of one shader's dispatches for one kind of operation."""

    n_dispatches: int = 0
    seconds: float = 0.0
    weight_bytes: int = 0  # those that are bound; an embedding or a mixture reads only some

    def add(self, dispatch: Dispatch, seconds: float) -> None:
        self.n_dispatches += 1
        self.seconds += seconds
        self.weight_bytes += sum(
            each.n_bytes for each in dispatch.bindings if each.kind == "weights"
        )


def measure_read_bandwidth(adapter: Adapter) -> float:
    """The bytes a second that a shader reads from the adapter's memory, in its best round."""
    n_bytes = _LEAST_BYTES if adapter.kind == "software" else _CARD_BYTES
    while True:
        try:
            return n_bytes / _time_reading(adapter, n_bytes)
        except OutOfGpuMemory:
            if (n_bytes := n_bytes // 2) < _LEAST_BYTES:
                raise


def _time_reading(adapter: Adapter, n_bytes: int) -> float:
    part_bytes = min(n_bytes, _PART_BYTES, 1 << adapter.capabilities.binding_bytes.bit_length() - 1)
    parts = [GpuBuffer(part_bytes, "scratch") for _ in range(n_bytes // part_bytes)]
    grid = part_bytes // (16 * _THREADS * _VECTORS), 1, 1

    def stream(*, fills: bool) -> list[tuple[Dispatch, int]]:
        code = shader("stream", THREADS=_THREADS, VECTORS=_VECTORS, FILLS=fills)
        return [(Dispatch(code, (part,), lambda _: grid), 1) for part in parts]

    readback = GpuBuffer(16, "scratch")
    with closing(Device(adapter, staging_bytes=0, readback=readback)) as device:
        device.allocate([readback, *parts])
        device.submit(device.encode(stream(fills=True)))
        return min(sum(device.time(stream(fills=False))) for _ in range(_ROUNDS))
