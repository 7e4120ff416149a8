"""What a step asks of wgpu, through the C interface of wgpu-native.

wgpu's Python classes take several times as long as the calls that they wrap, and wait through
another thread. Importing this module loads wgpu's library.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from wgpu import BufferUsage, GPUValidationError
from wgpu.backends import wgpu_native
from wgpu.backends.wgpu_native import ffi, lib
from wgpu.backends.wgpu_native._api import libf  # These functions raise wgpu's errors.

from nybble import _core
from nybble.errors import UnsupportedError

Commands = Any  # wgpu's command buffer, which can be submitted once

# The types that core/bindings/gpu.cpp assumes.
_SIGNATURES = {
    "wgpuComputePassEncoderSetPipeline": "void(*)(WGPUComputePassEncoder, WGPUComputePipeline)",
    "wgpuComputePassEncoderSetBindGroup": (
        "void(*)(WGPUComputePassEncoder, uint32_t, WGPUBindGroup, size_t, uint32_t *)"
    ),
    "wgpuComputePassEncoderDispatchWorkgroups": (
        "void(*)(WGPUComputePassEncoder, uint32_t, uint32_t, uint32_t)"
    ),
    "wgpuDevicePoll": "uint32_t(*)(WGPUDevice, uint32_t, uint64_t *)",
}
_CALLBACK = "void(*)(WGPUMapAsyncStatus, WGPUStringView, void *, void *)"
MOST_TIMED = 2048  # A query set holds 4,096 timestamps.


class Recording(NamedTuple):
    """Commands that can be encoded any number of times, while the objects that they name live."""

    dispatches: NDArray[np.uint64]  # [n][pipeline, bind group, x, y, z]
    copies: Sequence[tuple[Any, int, Any, int, int]] = ()  # with wgpu's buffers


def address_of(wgpu_object: Any) -> int:
    return int(ffi.cast("uintptr_t", wgpu_object._internal))


@cache
def find_functions() -> list[int]:
    """The addresses of `_SIGNATURES`. A library that differs is refused, since it would crash."""
    view = [(name, field.type.kind) for name, field in ffi.typeof("WGPUStringView").fields]
    if (
        wgpu_native.lib_version_info[0] != wgpu_native.version_info[0]
        or ffi.typeof("WGPUBufferMapCallback") != ffi.typeof(_CALLBACK)
        or view != [("data", "pointer"), ("length", "primitive")]
        or any(ffi.typeof(getattr(lib, name)) != ffi.typeof(c) for name, c in _SIGNATURES.items())
    ):
        raise UnsupportedError(
            f"wgpu's library ({wgpu_native.lib_path}) is not a version that nybble can call. "
            'Unset WGPU_LIB_PATH, and run `pip install ".[gpu]"` in nybble\'s folder.'
        )
    return [int(ffi.cast("uintptr_t", getattr(lib, name))) for name in _SIGNATURES]


def compile_shader(device: Any, label: str, source: str) -> Any:
    """A module whose accesses are checked, but whose loops are trusted to end.

    wgpu would otherwise count down 64 bits in every loop, which keeps drivers from unrolling it.
    """
    name, code = (ffi.new("char[]", text.encode()) for text in (label, source))
    wgsl = ffi.new("WGPUShaderSourceWGSL *")
    wgsl.chain.sType, wgsl.code = lib.WGPUSType_ShaderSourceWGSL, (code, len(code) - 1)
    descriptor = ffi.new(
        "WGPUShaderModuleDescriptor *", (ffi.addressof(wgsl, "chain"), (name, len(name) - 1))
    )
    module = libf.wgpuDeviceCreateShaderModuleTrusted(
        device._internal, descriptor, lib.WGPUShaderRuntimeChecks_BoundsChecks
    )
    return wgpu_native.GPUShaderModule(label, module, device)


class Queue:
    """Arguments and results that are not annotated otherwise are wgpu's objects."""

    def __init__(self, device: Any) -> None:
        set_pipeline, set_bind_group, dispatch, self._poll = find_functions()
        self._encoding = set_pipeline, set_bind_group, dispatch
        self._device, self._address = device, address_of(device)
        self._handle, self._queue = device._internal, device.queue._internal
        self._mapping = ffi.new("WGPUBufferMapCallbackInfo *")
        self._mapping.mode = lib.WGPUCallbackMode_AllowProcessEvents
        self._mapping.callback = ffi.cast(_CALLBACK, _core.GpuMapping.callback())

    def write(self, buffer: Any, offset: int, data: NDArray[np.uint8]) -> None:
        libf.wgpuQueueWriteBuffer(
            self._queue, buffer._internal, offset, ffi.from_buffer(data), len(data)
        )

    def encode(self, recording: Recording) -> Commands:
        encoder = libf.wgpuDeviceCreateCommandEncoder(self._handle, ffi.NULL)
        try:
            if len(recording.dispatches):
                compute = libf.wgpuCommandEncoderBeginComputePass(encoder, ffi.NULL)
                try:
                    address = int(ffi.cast("uintptr_t", compute))
                    _core.replay_dispatches(*self._encoding, address, recording.dispatches)
                    libf.wgpuComputePassEncoderEnd(compute)
                finally:
                    lib.wgpuComputePassEncoderRelease(compute)
            for source, start, target, offset, n_bytes in recording.copies:
                libf.wgpuCommandEncoderCopyBufferToBuffer(
                    encoder, source._internal, start, target._internal, offset, n_bytes
                )
            commands = libf.wgpuCommandEncoderFinish(encoder, ffi.NULL)
            return ffi.gc(commands, lib.wgpuCommandBufferRelease)
        finally:
            lib.wgpuCommandEncoderRelease(encoder)

    def probe(self) -> None:
        """Have wgpu report a lost device. Submitting to one would abort the process instead."""
        lib.wgpuCommandEncoderRelease(libf.wgpuDeviceCreateCommandEncoder(self._handle, ffi.NULL))

    def submit(self, commands: Commands) -> int:
        """Returns the submission's number."""
        return int(libf.wgpuQueueSubmitForIndex(self._queue, 1, [commands]))

    def map(self, buffer: Any, n_bytes: int) -> _core.GpuMapping:
        mapping = _core.GpuMapping()
        self._mapping.userdata1 = ffi.cast("void *", mapping.share())
        libf.wgpuBufferMapAsync(
            buffer._internal, lib.WGPUMapMode_Read, 0, n_bytes, self._mapping[0]
        )
        return mapping

    def wait(self, mapping: _core.GpuMapping | None, submission: int, spin_s: float) -> None:
        """Wait until the submission ends. With a mapping, first spin for that to succeed."""
        if mapping is None:
            mapping, spin_s = _core.GpuMapping(), 0
        mapping.wait(self._poll, self._address, submission, spin_s)

    def has_failed(self, mapping: _core.GpuMapping) -> bool:
        return bool(mapping.status != lib.WGPUMapAsyncStatus_Success)

    def view(self, buffer: Any, n_bytes: int) -> memoryview:
        """The start of a mapped buffer. It must not be read after `unmap`."""
        start = libf.wgpuBufferGetConstMappedRange(buffer._internal, 0, n_bytes)
        return memoryview(ffi.buffer(start, n_bytes))

    def unmap(self, buffer: Any) -> None:
        """The buffer may be mapped, on its way to that, or neither."""
        with suppress(GPUValidationError):
            libf.wgpuBufferUnmap(buffer._internal)

    def time(self, dispatches: NDArray[np.uint64]) -> list[float]:
        """Run up to MOST_TIMED dispatches, and return each one's seconds by the device's clock."""
        device, n_stamps = self._device, 2 * len(dispatches)
        queries = device.create_query_set(type="timestamp", count=n_stamps)
        usage = BufferUsage.QUERY_RESOLVE | BufferUsage.COPY_SRC
        stamps = device.create_buffer(size=8 * n_stamps, usage=usage)
        encoder = device.create_command_encoder()
        for index in range(len(dispatches)):  # Metal has timestamps only around a pass.
            compute = encoder.begin_compute_pass(
                timestamp_writes={
                    "query_set": queries,
                    "beginning_of_pass_write_index": 2 * index,
                    "end_of_pass_write_index": 2 * index + 1,
                }
            )
            one = dispatches[index : index + 1]
            _core.replay_dispatches(*self._encoding, address_of(compute), one)
            compute.end()
        encoder.resolve_query_set(queries, 0, n_stamps, stamps, 0)
        device.queue.submit([encoder.finish()])
        begun, ended = np.frombuffer(device.queue.read_buffer(stamps), np.int64).reshape(-1, 2).T
        # A pass may begin while the one before it is still running.
        begun = np.maximum(begun, np.concatenate([begun[:1], ended[:-1]]))
        tick_s = 1e-9 * lib.wgpuQueueGetTimestampPeriod(self._queue)
        return [max(0, int(ticks)) * tick_s for ticks in ended - begun]
