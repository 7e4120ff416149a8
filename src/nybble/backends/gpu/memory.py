"""What a Plan compiles to, before any device is involved: buffers, and dispatches."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nybble.backends.cpu.layouts import Storages
from nybble.checkpoints.tensor import Tensor
from nybble.errors import ResourceError
from nybble.models.operations import Buffer

ANY_ROWS = range(1, 1 << 16)  # Every adapter can give each of this many rows a workgroup.

# The struct in `MemoryPlan.rows`, for a read-only storage binding.
ROWS_WGSL = (files("nybble.backends.gpu") / "shaders" / "rows.wgsl").read_text(encoding="utf-8")


class OutOfGpuMemory(ResourceError):
    """The device refused an allocation, so a smaller placement may still work."""


@dataclass(frozen=True)
class Capabilities:
    binding_bytes: int  # the most that one buffer or binding can hold
    storage_bindings: int  # in one shader
    workgroup_bytes: int
    workgroup_threads: int
    workgroups: int  # along one dimension of a dispatch
    has_f16: bool
    has_subgroups: bool
    has_packed_dot: bool


# WebGPU promises these limits on every adapter.
BASELINE = Capabilities(128 << 20, 8, 16384, 256, 65535, False, False, False)


@dataclass(frozen=True)
class WeightBytes:
    """A range of a matrix's bytes, as `Storage.in_strips` lays them (core/kernels/layout.h)."""

    tensor: Tensor
    start: int


@dataclass(eq=False)
class GpuBuffer:
    """One buffer on the device. What `contents` does not fill is zero."""

    n_bytes: int
    kind: Literal["weights", "kv", "scratch"]
    # A tuple stands for whole matrices of one size, which lie one after another.
    contents: NDArray[np.generic] | WeightBytes | tuple[Tensor, ...] | None = None
    is_uniform: bool = False
    read_tail: Callable[[], NDArray[np.uint32]] | None = None  # what follows the matrices


class VectorPlace(NamedTuple):
    """Where a matrix's bias or row scales lie, as float32 values."""

    gpu_buffer: GpuBuffer
    offset: int  # in bytes
    rows: range  # of the matrix


class BufferView(GpuBuffer):
    """A part of another buffer. It starts at a multiple of 256 bytes."""

    def __init__(self, whole: GpuBuffer, start: int, n_bytes: int) -> None:
        super().__init__(n_bytes, whole.kind)
        self.whole, self.start = whole, start


@dataclass(frozen=True)
class Shader:
    """WGSL with one entry point, `main`. Equal shaders share a pipeline."""

    label: str
    source: str


@dataclass(frozen=True)
class Dispatch:
    shader: Shader
    bindings: tuple[GpuBuffer, ...]  # group 0, in order; the shader must use them all
    workgroups: Callable[[int], tuple[int, int, int]]  # from the number of rows
    row_counts: range = ANY_ROWS  # it runs only with this many rows
    done_by: int = -1  # It is left out of a piece of a step that includes this operation.


class LayerBuffer(Buffer):
    """A buffer that only one layer uses. Those of one name share memory, whatever their widths."""


def row_stride(width: int) -> int:
    """The floats from one row to the next. A row's padding is zero, and must stay so."""
    return -(-width // 32) * 32


@dataclass
class MemoryPlan:
    """The buffers that a Plan's operations share. One is allocated only if a Dispatch binds it."""

    capabilities: Capabilities
    storages: Storages
    rounds_inputs: bool  # activations="int8"
    rows: GpuBuffer  # the live rows; SelectOutputRows replaces it
    logits: Buffer
    max_logit_rows: int
    max_rows: int  # tokens in a step
    # By the matrix, and "row_scales" or the name of the vector in its Projection.
    vector_places: defaultdict[tuple[Tensor, str], list[VectorPlace]] = field(
        default_factory=lambda: defaultdict(list)
    )
    _shared: dict[Hashable, GpuBuffer] = field(default_factory=dict)

    def buffer(self, buffer: Buffer) -> GpuBuffer:
        """The place of a Plan's buffer, as float32 values, [rows][row_stride(width)]."""
        n_rows = self.max_logit_rows if buffer == self.logits else self.max_rows
        # Padding must stay zero, so a buffer that has any keeps its own memory.
        is_shared = isinstance(buffer, LayerBuffer) and not buffer.width % 32
        key = ("unpadded", buffer.name) if is_shared else buffer
        return self.scratch(key, 4 * n_rows * row_stride(buffer.width))

    def scratch(self, key: Hashable, n_bytes: int) -> GpuBuffer:
        """The same buffer for the same key, as large as the most that was asked."""
        gpu_buffer = self.shared(key, lambda: GpuBuffer(0, "scratch"))
        gpu_buffer.n_bytes = max(gpu_buffer.n_bytes, n_bytes)
        return gpu_buffer

    def shared(self, key: Hashable, make: Callable[[], GpuBuffer]) -> GpuBuffer:
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def constant(self, values: NDArray[np.generic], *, is_uniform: bool = False) -> GpuBuffer:
        return GpuBuffer(-(-values.nbytes // 16) * 16, "weights", values, is_uniform)
