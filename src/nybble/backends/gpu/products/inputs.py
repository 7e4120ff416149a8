"""Putting a product's inputs in its matrix's order or transform, and rounding them to int8."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, partial

from nybble.backends.cpu.layouts import Storage
from nybble.backends.gpu.memory import Dispatch, GpuBuffer, MemoryPlan, Shader, row_stride
from nybble.backends.gpu.products.binding import GRID_WGSL, THREADS, grid
from nybble.backends.gpu.products.hadamard import transform
from nybble.backends.gpu.products.matrices import MatrixPart
from nybble.backends.gpu.products.traits import GROUP, TRAITS, divide_up
from nybble.backends.gpu.wgsl import declare, uniform
from nybble.checkpoints.tensor import Hadamard

# The 16-byte vectors in a group. A rounded one has two of codes, and then its scale and the sums of
# the codes in each half.
FLOAT_VECTORS, ROUNDED_VECTORS = 8, 3

_MAIN = """
struct Job { n_groups: u32, source_stride: u32, rows_per_token: u32 }

@compute @workgroup_size(THREADS)
fn main(place: Place) {
  let index = count_off(place.workgroup, place.grid) * THREADS + place.thread;
  let row = index / job.n_groups;
  if (row >= rows.count * job.rows_per_token) { return; }
  var x: array<vec4f, 8>;
  for (var quad = 0u; quad < 8; quad++) {
    x[quad] = fetch(row * job.source_stride, index % job.n_groups * 8 + quad);
  }
  keep(index, &x);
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
_AS_FLOATS = """
fn keep(index: u32, x: ptr<function, array<vec4f, 8>>) {
  for (var quad = 0u; quad < 8; quad++) { out[index * 8 + quad] = bitcast<vec4u>((*x)[quad]); }
}
"""
_ROUNDED = """
fn keep(index: u32, x: ptr<function, array<vec4f, 8>>) {
  // Sizes compare as bit patterns, so a NaN wins and reaches the result through the scale.
  var sizes = vec4u();
  for (var quad = 0u; quad < 8; quad++) {
    sizes = max(sizes, bitcast<vec4u>((*x)[quad]) & vec4u(0x7fffffff));
  }
  let largest = bitcast<f32>(max(max(sizes.x, sizes.y), max(sizes.z, sizes.w)));
  let steps = select(0.0, 127 / largest, largest > 1e-30);
  var sums = vec2i();
  for (var side = 0u; side < 2; side++) {
    var words = vec4u();
    for (var quad = 0u; quad < 4; quad++) {
      let codes = vec4i(round((*x)[4 * side + quad] * steps));
      let bytes = (bitcast<vec4u>(codes) & vec4u(255)) << vec4u(0, 8, 16, 24);
      words[quad] = bytes.x | bytes.y | bytes.z | bytes.w;
      sums[side] += codes.x + codes.y + codes.z + codes.w;
    }
    out[index * 3 + side] = words;
  }
  out[index * 3 + 2] = bitcast<vec4u>(vec4f(largest * (1.0 / 127), vec2f(sums), 0.0));
}
"""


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

    def _allocate(self, stride: int) -> GpuBuffer:
        n_rows = self._memory.max_rows * self._rows_per_token
        return self._memory.scratch(("inputs", len(self._forms)), 16 * stride * n_rows)

    def _prepare(self, source: Input, storage: Storage, rounded: bool, order_key: bytes) -> Input:
        memory, per_token = self._memory, self._rows_per_token
        n_groups = divide_up(storage.n_in, GROUP)
        stride = n_groups * (ROUNDED_VECTORS if rounded else FLOAT_VECTORS)
        out = self._allocate(stride)
        constants = uniform(memory, n_groups, source.stride, per_token)
        bindings = [constants, memory.rows, source.gpu_buffer, out]
        if storage.order is not None:
            bindings.append(memory.shared(order_key, partial(memory.constant, storage.order)))
        self.dispatches.append(
            Dispatch(
                _shader(rounded, storage.order is not None),
                tuple(bindings),
                grid(memory, lambda n_rows: divide_up(n_rows * per_token * n_groups, THREADS)),
            )
        )
        return Input(out, stride, rounded)


@cache
def _shader(rounded: bool, ordered: bool) -> Shader:
    variables = declare(
        "<uniform> job: Job",
        "<storage> rows: Rows",
        "<storage> source: array<vec4f>",
        "<storage, read_write> out: array<vec4u>",
        *["<storage> order: array<vec4i>"] * ordered,
    )
    functions = (_IN_ORDER if ordered else _IN_PLACE) + (_ROUNDED if rounded else _AS_FLOATS)
    return Shader("round" if rounded else "reorder", GRID_WGSL + variables + functions + _MAIN)
