"""One model's buffers and commands on an adapter."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from nybble import _core
from nybble.backends.gpu.adapters import Adapter
from nybble.backends.gpu.connection import Guard, connect
from nybble.backends.gpu.memory import BufferView, Dispatch, GpuBuffer, Shader
from nybble.errors import ResourceError

if TYPE_CHECKING:
    from nybble.backends.gpu.native import Commands, Recording

Copy = tuple[GpuBuffer, int, GpuBuffer, int, int]  # source and offset, target and offset, bytes

# A sleeping thread wakes tens of microseconds late, which counts when a token changes devices at
# every layer. So while waits are as short as this, the host spins instead.
_SPIN_S = 1e-3
_PATIENCE_S = 0.05  # A shorter wait is not stopped.


def never() -> bool:
    return False


class Device:
    """One model's buffers on an adapter, and its way to the queue.

    wgpu stages each write in memory of its own until the queue has run it. `staging_bytes` bounds
    that memory, and is in the ledger from the start.
    """

    def __init__(self, adapter: Adapter, *, staging_bytes: int, readback: GpuBuffer) -> None:
        from nybble.backends.gpu import native

        self._native = native
        self._connection = connect(adapter)
        self._device = self._connection.device
        self._queue = native.Queue(self._device)
        self._guard = Guard(adapter, self._connection)
        self._guard.allocated_bytes = staging_bytes
        self._buffers: dict[GpuBuffer, Any] = {}
        # Each has the addresses of its pipeline and of itself.
        self._bind_groups: dict[tuple[Shader, tuple[GpuBuffer, ...]], tuple[int, int, Any]] = {}
        self._staging_bytes, self._staged_bytes = staging_bytes, 0
        self._readback = readback
        self._mapping: _core.GpuMapping | None = None  # a read that has not been finished
        # An interrupt can lose `_mapping`, and a copy to a mapped buffer would abort the process.
        self._may_be_mapped = False
        self._mapping_bytes = self._staged_before_mapping = 0
        self._running: deque[int] = deque()  # the submissions that may not have ended
        self._last_submission = self._mapping_submission = 0  # The open read waits for the second.
        self._spin_s = 0.0

    @property
    def allocated_bytes(self) -> int:
        return self._guard.allocated_bytes

    def allocate(self, gpu_buffers: Iterable[GpuBuffer]) -> None:
        import wgpu

        for gpu_buffer in gpu_buffers:
            if gpu_buffer is self._readback:
                usage = wgpu.BufferUsage.MAP_READ
            elif gpu_buffer.is_uniform:
                usage = wgpu.BufferUsage.UNIFORM
            else:
                usage = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC
            with self._guard:
                self._buffers[gpu_buffer] = self._device.create_buffer(
                    size=gpu_buffer.n_bytes, usage=usage | wgpu.BufferUsage.COPY_DST
                )
            self._guard.allocated_bytes += gpu_buffer.n_bytes

    def write(self, gpu_buffer: GpuBuffer, values: NDArray[np.generic], offset: int = 0) -> None:
        """Queue a write, which takes effect after all that has been submitted."""
        data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        if len(data) % 4:
            data = np.pad(data, (0, -len(data) % 4))
        for start in range(0, len(data), self._staging_bytes):
            piece = data[start : start + self._staging_bytes]
            if self._staged_bytes + len(piece) > self._staging_bytes:
                self.drain()
            with self._guard:
                self._queue.write(self._buffers[gpu_buffer], offset + start, piece)
            self._staged_bytes += len(piece)

    def record(
        self, dispatches: Sequence[tuple[Dispatch, int]], copies: Iterable[Copy] = ()
    ) -> Recording:
        """The dispatches, each with its number of rows, and then the copies, for `replay`."""
        with self._guard:
            rows = [(*self._bind(each), *each.workgroups(n_rows)) for each, n_rows in dispatches]
        return self._native.Recording(
            np.array(rows, np.uint64).reshape(-1, 5),
            [
                (self._buffers[source], start, self._buffers[target], offset, n_bytes)
                for source, start, target, offset, n_bytes in copies
            ],
        )

    def replay(self, recording: Recording) -> Commands:
        with self._guard:
            return self._queue.encode(recording)

    def encode(
        self, dispatches: Sequence[tuple[Dispatch, int]], copies: Iterable[Copy] = ()
    ) -> Commands:
        """Record and replay, for commands that are needed once."""
        return self.replay(self.record(dispatches, copies))

    def submit(self, commands: Commands) -> None:
        with self._guard:
            self._queue.probe()
            self._guard.check()
            self._last_submission = self._queue.submit(commands)
            self._running.append(self._last_submission)

    def time(self, dispatches: Sequence[tuple[Dispatch, int]]) -> list[float]:
        """Run the dispatches, and return each one's seconds.

        On an adapter without timestamps, each includes a round trip to the device.
        """
        seconds: list[float] = []
        if "timestamp-query" in self._device.features:
            rows, most = self.record(dispatches).dispatches, self._native.MOST_TIMED
            for start in range(0, len(rows), most):
                with self._guard:
                    seconds += self._queue.time(rows[start : start + most])
            return seconds
        self.drain()
        for each in dispatches:
            commands, started = self.encode([each]), perf_counter()
            self.submit(commands)
            self.drain()
            seconds.append(perf_counter() - started)
        return seconds

    def start_read(self, n_bytes: int) -> None:
        """Ask for the read-back buffer. Until `finish_read`, no submission may copy to it."""
        if self._mapping is None:
            self._mapping_bytes, self._staged_before_mapping = n_bytes, self._staged_bytes
            self._mapping_submission = self._last_submission
            with self._guard:
                self._unmap()
                self._may_be_mapped = True
                self._mapping = self._queue.map(self._buffers[self._readback], n_bytes)

    def finish_read(
        self, should_stop: Callable[[], bool], take: Callable[[memoryview], None] | None = None
    ) -> bool:
        """Wait, and lend the bytes to `take`. If stopped, return False and keep the read open."""
        mapping = self._mapping
        if mapping is None:
            self._unmap()
            return True
        if not self._wait(mapping, self._mapping_submission, should_stop):
            return False
        while not mapping.status:  # Another thread's poll may be about to call back.
            self._guard.check()
            self._queue.wait(mapping, self._mapping_submission, 0)
        self._connection.is_lost |= self._queue.has_failed(mapping)
        with self._guard:
            self._mapping = None
            if take:
                take(self._queue.view(self._buffers[self._readback], self._mapping_bytes))
            self._unmap()
        self._staged_bytes -= self._staged_before_mapping
        return True

    def drain(self, should_stop: Callable[[], bool] = never) -> bool:
        """Wait for all that has been written or submitted."""
        if not self.finish_read(should_stop):
            return False
        self.submit(self.encode(()))
        if not self._wait(None, self._last_submission, should_stop):
            return False
        self._staged_bytes = 0
        return True

    def close(self) -> None:
        with suppress(ResourceError):
            self.drain()
        self._bind_groups.clear()
        while self._buffers:
            self._buffers.popitem()[1].destroy()
        with suppress(ResourceError):
            self.submit(self.encode(()))  # wgpu frees destroyed buffers as it submits

    def _unmap(self) -> None:
        if self._may_be_mapped:
            self._guard.check()
            self._queue.unmap(self._buffers[self._readback])
            self._may_be_mapped = False

    def _wait(
        self, mapping: _core.GpuMapping | None, last: int, should_stop: Callable[[], bool]
    ) -> bool:
        """Wait for submissions up to `last`, one at a time, since wgpu's wait has no timeout."""
        running, started = self._running, perf_counter()
        while running and running[0] <= last:
            if perf_counter() - started > _PATIENCE_S and should_stop():
                return False
            with self._guard:
                self._queue.wait(mapping, running[0], self._spin_s)
            running.popleft()
        self._spin_s = _SPIN_S if perf_counter() - started < _SPIN_S else 0.0
        return True

    def _bind(self, dispatch: Dispatch) -> tuple[int, int]:
        shader, key = dispatch.shader, (dispatch.shader, dispatch.bindings)
        if key not in self._bind_groups:
            pipelines = self._connection.pipelines
            if shader not in pipelines:
                module = self._native.compile_shader(self._device, shader.label, shader.source)
                pipeline = self._device.create_compute_pipeline(
                    label=shader.label,
                    layout="auto",
                    compute={"module": module, "entry_point": "main"},
                )
                self._guard.check()
                pipelines[shader] = pipeline, pipeline.get_bind_group_layout(0)
            pipeline, layout = pipelines[shader]
            entries = [
                {"binding": index, "resource": self._resource(gpu_buffer)}
                for index, gpu_buffer in enumerate(dispatch.bindings)
            ]
            group = self._device.create_bind_group(layout=layout, entries=entries)
            address_of = self._native.address_of
            self._bind_groups[key] = address_of(pipeline), address_of(group), group
        return self._bind_groups[key][:2]

    def _resource(self, gpu_buffer: GpuBuffer) -> dict[str, Any]:
        whole, start = (
            (gpu_buffer.whole, gpu_buffer.start)
            if isinstance(gpu_buffer, BufferView)
            else (gpu_buffer, 0)
        )
        return {"buffer": self._buffers[whole], "offset": start, "size": gpu_buffer.n_bytes}
