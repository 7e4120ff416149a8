"""Each head's product with a matrix of its own."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from itertools import groupby

from nybble._core import Layout
from nybble.backends.gpu.memory import Dispatch, MemoryPlan, Shader, row_stride
from nybble.backends.gpu.products.binding import GRID_WGSL, THREADS, grid
from nybble.backends.gpu.products.matrices import count_stackable, stack_matrices
from nybble.backends.gpu.products.reading import READING_WGSL, reader
from nybble.backends.gpu.products.traits import STRIP_ROWS, divide_up
from nybble.backends.gpu.wgsl import declare, uniform
from nybble.errors import UnsupportedError
from nybble.models.operations import HeadLinear

# A workgroup takes some outputs of one head for four tokens, one in each component.
_MAIN = """
struct Job {
  matrix: Matrix,
  first_head: u32,
  n_heads: u32,
  head_rows: u32,  // from one head's matrix to the next
  n_out: u32,
  first_input: u32,
  source_size: u32,  // of a head
  source_stride: u32,
  out_size: u32,
  out_stride: u32,
}

const STAGED_GROUPS = 8u;
var<workgroup> staged: array<vec4f, 32 * STAGED_GROUPS>;

fn read_source(at: vec4u) -> vec4f {
  return vec4f(source[at.x], source[at.y], source[at.z], source[at.w]);
}

fn write_out(at: vec4u, y: vec4f) {
  out[at.x] = y.x;
  if (at.y > at.x) { out[at.y] = y.y; }
  if (at.z > at.y) { out[at.z] = y.z; }
  if (at.w > at.z) { out[at.w] = y.w; }
}

fn times(i: u32, weights: vec4f) -> vec4f {
  return mat4x4f(staged[i], staged[i + 1], staged[i + 2], staged[i + 3]) * weights;
}

@compute @workgroup_size(THREADS)
fn main(place: Place) {
  let index = count_off(place.workgroup, place.grid);
  let n_fours = (rows.count + 3) / 4;
  let n_tiles = (job.n_out + THREADS - 1) / THREADS;
  let head = index / n_fours / n_tiles;
  if (head >= job.n_heads) { return; }
  let output = index / n_fours % n_tiles * THREADS + place.thread;
  let tokens = min(index % n_fours * 4 + vec4u(0, 1, 2, 3), vec4u(rows.count - 1));
  let source_start = tokens * job.source_stride + (job.first_head + head) * job.source_size;
  let row = head * job.head_rows + min(output, job.n_out - 1);
  var sum = vec4f();
  for (var first = 0u; first < job.matrix.n_groups; first += STAGED_GROUPS) {
    let n_groups = min(STAGED_GROUPS, job.matrix.n_groups - first);
    workgroupBarrier();
    for (var i = place.thread; i < 32 * n_groups; i += THREADS) {
      staged[i] = read_source(source_start + job.first_input + 32 * first + i);
    }
    workgroupBarrier();
    for (var group = 0u; group < n_groups; group++) {
      let w = read_weights(job.matrix, row, first + group);
      let i = 32 * group;
      sum += times(i, w[0]) + times(i + 4, w[1]) + times(i + 8, w[2]) + times(i + 12, w[3]);
      sum += times(i + 16, w[4]) + times(i + 20, w[5]) + times(i + 24, w[6]) + times(i + 28, w[7]);
    }
  }
  let n_copied = job.out_size - job.n_out;
  let out_start = tokens * job.out_stride + (job.first_head + head) * job.out_size;
  if (output < job.n_out) { write_out(out_start + n_copied + output, sum); }
  for (var i = output; i < n_copied; i += n_tiles * THREADS) {
    write_out(out_start + i, read_source(source_start + job.source_size - n_copied + i));
  }
}
"""


def head_linear(memory: MemoryPlan, op: HeadLinear) -> list[Dispatch]:
    return [_multiply(memory, op, heads) for heads in _stack_heads(memory, op)]


def _multiply(memory: MemoryPlan, op: HeadLinear, heads: range) -> Dispatch:
    stack = stack_matrices(memory, op.heads[heads.start : heads.stop])
    n_out, buffers = stack.storage.n_out, (op.source, op.out)
    job = [heads.start, len(heads), divide_up(n_out, STRIP_ROWS) * STRIP_ROWS, n_out, op.first]
    for buffer in buffers:
        job += [buffer.width // len(op.heads), row_stride(buffer.width)]
    constants = uniform(memory, *stack.fields(0), *job)
    n_tiles = len(heads) * divide_up(n_out, THREADS)
    return Dispatch(
        _shader(stack.storage.layout, is_scaled=bool(stack.row_scales)),
        (constants, memory.rows, stack.gpu_buffer, *map(memory.buffer, buffers)),
        grid(memory, lambda n_rows: n_tiles * divide_up(n_rows, 4)),
    )


def _stack_heads(memory: MemoryPlan, op: HeadLinear) -> Iterator[range]:
    """Neighbouring heads that are stored alike share a buffer, as far as a binding holds them."""
    storages = [memory.storages[tensor].in_strips for tensor in op.heads]
    for tensor, storage in zip(op.heads, storages, strict=True):
        is_reordered = storage.arrangement and storage.arrangement.order is not None
        if is_reordered or tensor.hadamard:
            raise UnsupportedError(
                f"Tensor {tensor.name!r} has reordered or transformed inputs, which latent "
                'attention on the GPU does not apply. Use device="cpu".'
            )
    for _, run in groupby(range(len(storages)), lambda head: storages[head].shape):
        alike = list(run)
        step = max(1, count_stackable(memory, op.heads[alike[0]]))
        yield from (range(start, min(start + step, alike[-1] + 1)) for start in alike[::step])


@cache
def _shader(layout: Layout, *, is_scaled: bool) -> Shader:
    variables = declare(
        "<uniform> job: Job",
        "<storage> rows: Rows",
        "<storage> weights: array<u32>",
        "<storage> source: array<f32>",
        "<storage, read_write> out: array<f32>",
    )
    read = reader("weights", layout, rounded=False, has_f16=False, is_scaled=is_scaled)
    return Shader(f"heads {layout.name}", GRID_WGSL + READING_WGSL + variables + read + _MAIN)
