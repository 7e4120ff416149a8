"""Rows of a table."""

from __future__ import annotations

from functools import cache

from nybble._core import Layout
from nybble.backends.gpu.memory import Dispatch, MemoryPlan, Shader
from nybble.backends.gpu.products.binding import GRID_WGSL, THREADS, grid
from nybble.backends.gpu.products.hadamard import transform
from nybble.backends.gpu.products.matrices import cut_matrix
from nybble.backends.gpu.products.reading import READING_WGSL, reader
from nybble.backends.gpu.products.traits import GROUP, divide_up
from nybble.backends.gpu.wgsl import declare, uniform
from nybble.models.operations import Embed

_MAIN = """
struct Job { table: Matrix, start: u32, stop: u32, width: u32, by_position: u32, factor: f32 }

@compute @workgroup_size(THREADS)
fn main(place: Place) {
  let index = count_off(place.workgroup, place.grid) * THREADS + place.thread;
  let token = index / job.table.n_groups;
  let group = index % job.table.n_groups;
  if (token >= rows.count) { return; }
  let row = select(rows.each[token].token, rows.each[token].position, job.by_position != 0);
  if (row < job.start || row >= job.stop) { return; }
  var weights = read_table(job.table, row - job.start, group);
  for (var quad = 0u; quad < 8; quad++) {
    var y = weights[quad] * job.factor;
    if (job.by_position != 0) { y = out[index * 8 + quad] + weights[quad]; }
    let columns = group * 32 + quad * 4 + vec4u(0, 1, 2, 3);
    out[index * 8 + quad] = select(vec4f(), y, columns < vec4u(job.width));
  }
}
"""


def embed(memory: MemoryPlan, op: Embed) -> list[Dispatch]:
    n_groups = divide_up(op.out.width, GROUP)
    dispatches, out = [], memory.buffer(op.out)
    for part in cut_matrix(memory, op.table):
        start, stop = part.rows.start, part.rows.stop
        job = [start, stop, op.out.width, op.index == "position", float(op.factor)]
        constants = uniform(memory, *part.fields(start), *job)
        dispatches.append(
            Dispatch(
                _shader(part.storage.layout, bool(part.row_scales)),
                (constants, memory.rows, part.gpu_buffer, out),
                grid(memory, lambda n_rows: divide_up(n_rows * n_groups, THREADS)),
            )
        )
    if op.table.hadamard:
        assert op.index == "token"
        dispatches.append(transform(memory, op.table.hadamard, out, out))
    return dispatches


@cache
def _shader(layout: Layout, is_scaled: bool) -> Shader:
    variables = declare(
        "<uniform> job: Job",
        "<storage> rows: Rows",
        "<storage> table: array<u32>",
        "<storage, read_write> out: array<vec4f>",
    )
    read = reader("table", layout, rounded=False, has_f16=False, is_scaled=is_scaled)
    return Shader(f"embed {layout.name}", GRID_WGSL + READING_WGSL + variables + read + _MAIN)
