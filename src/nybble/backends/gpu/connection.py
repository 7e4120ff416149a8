"""Opening an adapter's device, noticing its loss, and wording wgpu's errors."""

from __future__ import annotations

import logging
import threading
from dataclasses import dataclass, field
from typing import Any

from nybble.backends.gpu.adapters import Adapter, refuse_after_fork
from nybble.backends.gpu.memory import OutOfGpuMemory, Shader
from nybble.errors import ResourceError, UnsupportedError
from nybble.machine import format_bytes


@dataclass
class SharedDevice:
    """wgpu's device. A process keeps one for each adapter, so that models share pipelines."""

    device: Any
    pipelines: dict[Shader, tuple[Any, Any]] = field(default_factory=dict)  # with their layouts
    is_lost: bool = False


class _LossListener(logging.Handler):
    """wgpu may tell of a lost device only in its log, and without saying which."""

    def emit(self, record: logging.LogRecord) -> None:
        if "device was lost" in record.getMessage():
            for connection in list(_connections.values()):
                connection.is_lost = True


_connections: dict[Any, SharedDevice] = {}
# Lost devices are kept, because releasing one would be logged as another loss.
_lost: list[SharedDevice] = []
_connecting = threading.Lock()
_listener = _LossListener()


def connect(adapter: Adapter) -> SharedDevice:
    refuse_after_fork()
    with _connecting:
        logging.getLogger("wgpu").addHandler(_listener)
        handle = adapter.handle
        if handle in _connections and _connections[handle].is_lost:
            _lost.append(_connections.pop(handle))
        if handle not in _connections:
            features = sorted({"shader-f16", "subgroup", "timestamp-query"} & set(handle.features))
            try:
                device = handle.request_device_sync(
                    required_features=features, required_limits=dict(handle.limits)
                )
            except RuntimeError as error:
                raise ResourceError(
                    f"{adapter.name} could not be opened ({_gist(error)}). Close other programs "
                    'that use it, update its driver, or use device="cpu".'
                ) from None
            _connections[handle] = SharedDevice(device)
        return _connections[handle]


def _gist(error: Exception) -> str:
    return " ".join(str(error).split())[:300]


class Guard:
    """A context that turns wgpu's errors into ours, and refuses a lost device."""

    def __init__(self, adapter: Adapter, connection: SharedDevice) -> None:
        self._name, self._connection = adapter.name, connection
        self.allocated_bytes = 0

    def check(self) -> None:
        refuse_after_fork()
        if self._connection.is_lost:
            raise ResourceError(
                f"The GPU ({self._name}) was lost: its driver was reset, or it ran out of "
                'memory. Load the model again, with a smaller vram_budget or with device="cpu".'
            )

    __enter__ = check

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            return self.check() if self._connection.is_lost else None
        import wgpu

        if not isinstance(error, wgpu.GPUError | MemoryError):
            return None
        self._connection.is_lost |= "device is lost" in str(error)
        self.check()
        is_memory = isinstance(error, wgpu.GPUOutOfMemoryError | MemoryError)
        if is_memory or "not enough memory" in str(error).lower():
            raise OutOfGpuMemory(
                f"{self._name} ran out of memory after {format_bytes(self.allocated_bytes)}. "
                "Lower vram_budget or context, or close other programs that use it."
            ) from None
        raise UnsupportedError(
            f"{self._name} refused a command ({_gist(error)}). "
            'Update its driver, or use device="cpu".'
        ) from error
