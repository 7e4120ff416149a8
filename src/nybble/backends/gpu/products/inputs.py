"""Putting a product's inputs in its matrix's order or transform, and rounding them to int8."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, partial

from nybble.backends.cpu.layouts import Storage
from nybble.backends.gpu.fusing import Rounding, with_rounding
from nybble.backends.gpu.memory import Dispatch, GpuBuffer, MemoryPlan, Shader, row_stride
from nybble.backends.gpu.products.binding import GRID_WGSL, THREADS, grid
from nybble.backends.gpu.products.hadamard import transform
from nybble.backends.gpu.products.matrices import MatrixPart
from nybble.backends.gpu.products.traits import GROUP, TRAITS, divide_up
from nybble.backends.gpu.wgsl import declare, uniform
from nybble.checkpoints.tensor import Hadamard

# The 16-byte vectors in a group. shaders/round.wgsl describes a rounded one.
FLOAT_VECTORS, ROUNDED_VECTORS = 8, 3

_MAIN = """
struct Job { n_quads: u32, source_stride: u32, rows_per_token: u32 }

@compute @workgroup_size(THREADS)
fn main(place: Place) {
  let index = count_off(place.workgroup, place.grid) * THREADS + place.thread;
  let row = index / job.n_quads;
  let is_live = row < rows.count * job.rows_per_token;
  var x = vec4f();
  if (is_live) { x = fetch(row * job.source_stride, index % job.n_quads); }
  KEEP
}
"""
_IN_PLACE = "fn fetch(row: u32, quad: u32) -> vec4f { return source[row + quad]; }"
_IN_ORDER = """
fn pick(row: u32, input: i32) -> f32 {
  if (input < 0) { return 0.0; }
  return source[row + u32(input) / 4][input % 4];
}
fn fetch(row: u32, quad: u32) -> vec4f {
  let inputs = order[quad];
  return vec4f(pick(row, inputs.x), pick(row, inputs.y), pick(row, inputs.z), pick(row, inputs.w));
}
"""
_AS_FLOATS = "if (is_live) { out[index] = x; }"
_ROUNDED = "round_quad(place.thread, index, x, is_live);"


@dataclass(frozen=True)
class Input:
    gpu_buffer: GpuBuffer
    stride: int  # in vectors
    is_rounded: bool


class Inputs:
    """The forms of one source that its matrices ask for. `dispatches` makes each once."""

    def __init__(
        self,
        memory: MemoryPlan,
        source: GpuBuffer,
        width: int,
        *,
        may_round: bool,
        rows_per_token: int = 1,
    ) -> None:
        self.dispatches: list[Dispatch] = []
        self.plain = Input(source, row_stride(width) // 4, False)
        self._memory, self._rows_per_token = memory, rows_per_token
        self._rounds = may_round and memory.rounds_inputs and memory.capabilities.has_packed_dot
        self._forms: dict[tuple[Hadamard | None, bool, bytes], Input] = {
            (None, False, b""): self.plain
        }

    def suit(self, part: MatrixPart) -> Input:
        storage, hadamard = part.storage, part.hadamard
        unrounded = hadamard, False, b""
        if hadamard and unrounded not in self._forms:
            out = self._allocate(self.plain.stride)
            self.dispatches.append(
                transform(self._memory, hadamard, self.plain.gpu_buffer, out, self._rows_per_token)
            )
            self._forms[unrounded] = Input(out, self.plain.stride, False)
        rounded = self._rounds and TRAITS[storage.layout].has_byte_levels
        key = hadamard, rounded, b"" if storage.order is None else storage.order.tobytes()
        if key not in self._forms:
            self._forms[key] = self._prepare(self._forms[unrounded], storage, *key[1:])
        return self._forms[key]

    def _allocate(self, stride: int, owner: GpuBuffer | None = None) -> GpuBuffer:
        n_rows = self._memory.max_rows * self._rows_per_token
        return self._memory.scratch(("inputs", owner or len(self._forms)), 16 * stride * n_rows)

    def _prepare(self, source: Input, storage: Storage, rounded: bool, order_key: bytes) -> Input:
        memory, per_token = self._memory, self._rows_per_token
        n_groups = divide_up(storage.n_in, GROUP)
        n_quads = n_groups * FLOAT_VECTORS
        stride = n_groups * ROUNDED_VECTORS if rounded else n_quads
        # Each source has its own place for this form, which its writer may then fill.
        only_rounds = source is self.plain and storage.order is None and n_quads == source.stride
        out = self._allocate(stride, source.gpu_buffer if only_rounds else None)
        bindings = [
            uniform(memory, n_quads, source.stride, per_token),
            memory.rows,
            source.gpu_buffer,
        ]
        if storage.order is not None:
            bindings.append(memory.shared(order_key, partial(memory.constant, storage.order)))
        dispatch = Dispatch(
            _shader(rounded, storage.order is not None),
            (*bindings, *[out] * (not rounded)),
            grid(memory, lambda n_rows: divide_up(n_rows * per_token * n_quads, THREADS)),
        )
        if rounded:
            dispatch = with_rounding(dispatch, out)
        if only_rounds:
            dispatch = Rounding(**vars(dispatch), source=source.gpu_buffer, rounded=out)
        self.dispatches.append(dispatch)
        return Input(out, stride, rounded)


@cache
def _shader(rounded: bool, ordered: bool) -> Shader:
    variables = declare(
        "<uniform> job: Job",
        "<storage> rows: Rows",
        "<storage> source: array<vec4f>",
        *["<storage> order: array<vec4i>"] * ordered,
        *["<storage, read_write> out: array<vec4f>"] * (not rounded),
    )
    functions = _IN_ORDER if ordered else _IN_PLACE
    main = _MAIN.replace("KEEP", _ROUNDED if rounded else _AS_FLOATS)
    return Shader("round" if rounded else "reorder", GRID_WGSL + variables + functions + main)
