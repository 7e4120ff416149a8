"""WGSL for a product's inner loops: for one item at a time, and for a tile of items."""

from __future__ import annotations

from typing import NamedTuple

from nybble._core import Layout
from nybble.backends.gpu.products.inputs import FLOAT_VECTORS, ROUNDED_VECTORS
from nybble.backends.gpu.products.reading import has_shift
from nybble.backends.gpu.products.traits import TRAITS, divide_up

TILE_ITEMS, TILE_OUTPUTS = 16, 64
_TILE_SLICES, _TILE_THREADS = 4, 128


class Operand(NamedTuple):
    layout: Layout
    is_rounded: bool
    input: int  # which of the dispatch's inputs it reads
    is_scaled: bool  # It has row scales.

    @property
    def n_vectors(self) -> int:
        """In a group of its inputs."""
        return ROUNDED_VECTORS if self.is_rounded else FLOAT_VECTORS


class Slicing(NamedTuple):
    """How a workgroup shares a matrix-vector product."""

    n_outputs: int
    n_slices: int  # threads that share a row
    n_reads: int  # groups that a thread asks for before it uses the first


# A workgroup takes some outputs of one item. Items run side by side, to share a cache.
_FEW = """
var<workgroup> partial: array<vec2f, OUTPUTS * SLICES>;
var<workgroup> results: array<f32, OUTPUTS>;

@compute @workgroup_size(OUTPUTS * SLICES)
fn main(place: Place) {
  let index = count_off(place.workgroup, place.grid);
  let item = index % count_items();
  let found = find_job(index / count_items(), OUTPUTS);
  let job = found.x;
  let expert = expert_of(item);
  if (job == N_JOBS || expert >= count_experts()) { return; }
  let thread = place.thread;
  let output = found.y + thread % OUTPUTS;
  let is_real = output < jobs[job].n_outputs;
  var sums = vec2f();
  if (is_real && is_wanted(job, item, output)) {
    sums = multiply(job, expert * expert_rows(job) + output, input_of(item), thread / OUTPUTS);
  }
  partial[thread] = sums;
  workgroupBarrier();
  if (thread < OUTPUTS && is_real) {
    for (var slice = 1u; slice < SLICES; slice++) { sums += partial[OUTPUTS * slice + thread]; }
    results[thread] = store(job, item, output, sums);
  }
  if (ROUNDS) {  // The outputs are then one group, whose padding is zero from the start.
    workgroupBarrier();
    let i = 4 * thread % OUTPUTS;
    let x = vec4f(results[i], results[i + 1], results[i + 2], results[i + 3]);
    round_quad(thread, place_of(job, item, found.y) / 4 + thread, x, thread < 8);
  }
}
"""

# A thread unpacks a group of two rows into registers, for a tile of items whose inputs the
# workgroup shares. Reading those inputs would limit a card if each served only one row. Each 32
# threads are a slice, which takes every fourth group, and in the end finishes four of the items.
MANY_WGSL = f"""
const ITEMS = {TILE_ITEMS}u;
const SLICES = {_TILE_SLICES}u;
var<workgroup> staged: array<vec4u, ITEMS * SLICES * {FLOAT_VECTORS}>;
var<workgroup> items: array<u32, ITEMS>;
var<workgroup> input_rows: array<u32, ITEMS>;

// Column `slice` of the sum of all slices' sums for the thread's row.
fn add_slices(thread: u32, sums: mat4x4f) -> vec4f {{
  let at = thread / 32 * 128 + thread % 32;
  staged[at] = bitcast<vec4u>(sums[0]);
  staged[at + 32] = bitcast<vec4u>(sums[1]);
  staged[at + 64] = bitcast<vec4u>(sums[2]);
  staged[at + 96] = bitcast<vec4u>(sums[3]);
  workgroupBarrier();
  var total = vec4f();
  for (var slice = 0u; slice < SLICES; slice++) {{
    total += bitcast<vec4f>(staged[128 * slice + thread]);
  }}
  workgroupBarrier();
  return total;
}}

@compute @workgroup_size({_TILE_THREADS})
fn main(place: Place) {{
  let index = count_off(place.workgroup, place.grid);
  let n_tiles = (rows.count + ITEMS - 1) / ITEMS;
  let first = index % n_tiles * ITEMS;
  let expert = index / n_tiles % count_experts();
  let found = find_job(index / n_tiles / count_experts(), {TILE_OUTPUTS});
  let job = found.x;
  if (job == N_JOBS || first >= count_listed(expert)) {{ return; }}
  let thread = place.thread;
  let n_items = min(ITEMS, count_listed(expert) - first);
  if (thread < ITEMS) {{
    items[thread] = listed(expert, first + min(thread, n_items - 1));
    input_rows[thread] = input_of(items[thread]);
  }}
  workgroupBarrier();
  let outputs = found.y + thread % 32 + vec2u(0, 32);
  let both = expert * expert_rows(job) + min(outputs, vec2u(jobs[job].n_outputs - 1));
  var sums = multiply(job, both, thread, n_items);
  let mine = thread / 32 * 4;
  for (var i = 0u; i < 8 && mine + i / 2 < n_items; i++) {{
    if (outputs[i % 2] < jobs[job].n_outputs) {{
      let pair = vec2f(sums[0][i % 2][i / 2], sums[1][i % 2][i / 2]);
      store(job, items[mine + i / 2], outputs[i % 2], pair);
    }}
  }}
}}
"""


def few_wgsl(slicing: Slicing) -> str:
    return f"const OUTPUTS = {slicing.n_outputs}u;\nconst SLICES = {slicing.n_slices}u;{_FEW}"


def row_loop(name: str, operand: Operand, n_reads: int) -> str:
    """Defines multiply_<name>, for one slice of a row and one item."""
    reads, sums = "", ""
    for i in range(1 if TRAITS[operand.layout].is_float else n_reads):
        reads += f"""
    let group{i} = min(first + {i} * SLICES, m.n_groups - 1);
    let weights{i} = read_{name}(m, m.first_row + row, group{i});"""
        sums += f"""
    let dot{i} = dot_{name}(weights{i}, input * m.input_stride + group{i} * {operand.n_vectors});
    sum += select(0.0, dot{i}, first + {i} * SLICES < m.n_groups);"""
    return f"""{_dot(name, operand, f"input{operand.input}")}
fn multiply_{name}(m: Matrix, row: u32, input: u32, slice: u32) -> f32 {{
  var sum = 0.0;
  for (var first = slice; first < m.n_groups; first += {i + 1} * SLICES) {{{reads}{sums}
  }}
  return sum;
}}
"""


def tile_loop(name: str, operand: Operand) -> str:
    """Defines multiply_<name>, which gives two rows' sums for the thread's four items."""
    n_vectors = operand.n_vectors
    item_vectors = _TILE_SLICES * n_vectors
    upper, lower = (
        ", ".join(f"dot_{name}({weights}, at + {i * item_vectors})" for i in range(4))
        for weights in ("upper_weights", "lower_weights")
    )
    return f"""{_dot(name, operand, "staged")}
fn multiply_{name}(m: Matrix, both: vec2u, thread: u32, n_items: u32) -> mat2x4f {{
  let slice = thread / 32;
  var upper = mat4x4f();
  var lower = mat4x4f();
  for (var first = 0u; first < m.n_groups; first += SLICES) {{
    let group = min(first + slice, m.n_groups - 1);
    let upper_weights = read_{name}(m, m.first_row + both.x, group);
    let lower_weights = read_{name}(m, m.first_row + both.y, group);
    for (var turn = 0u; turn < {divide_up(TILE_ITEMS * item_vectors, _TILE_THREADS)}; turn++) {{
      let i = turn * {_TILE_THREADS} + thread;
      let start = input_rows[i / {item_vectors} % ITEMS] * m.input_stride;
      let vector = min(first * {n_vectors} + i % {item_vectors}, m.n_groups * {n_vectors} - 1);
      staged[i] = input{operand.input}[start + vector];
    }}
    workgroupBarrier();
    // The columns rotate, since indexing by a variable would push them out of registers.
    for (var item = 0u; item < ITEMS; item += 4) {{
      var upper_column = upper[0];
      var lower_column = lower[0];
      if (item < n_items && first + slice < m.n_groups) {{
        let at = item * {item_vectors} + slice * {n_vectors};
        upper_column += vec4f({upper});
        lower_column += vec4f({lower});
      }}
      upper = mat4x4f(upper[1], upper[2], upper[3], upper_column);
      lower = mat4x4f(lower[1], lower[2], lower[3], lower_column);
    }}
    workgroupBarrier();
  }}
  return mat2x4f(add_slices(thread, upper), add_slices(thread, lower));
}}
"""


def _dot(name: str, operand: Operand, source: str) -> str:
    """Defines dot_<name>(weights, at), for the group of inputs at source[at]."""
    if not operand.is_rounded:
        terms = " +\n    ".join(f"w[{i}] * bitcast<vec4f>({source}[at + {i}])" for i in range(8))
        return f"""
fn dot_{name}(w: Floats, at: u32) -> f32 {{
  let sums = {terms};
  return (sums.x + sums.y) + (sums.z + sums.w);
}}"""
    low, high = (
        " + ".join(f"dot4I8Packed(w.quads[{first + i}], {side}[{i}])" for i in range(4))
        for first, side in ((0, "low"), (4, "high"))
    )
    traits = TRAITS[operand.layout]
    # Each is the sum of some products, the sum of their inputs, and whose scale they have.
    parts = [(f"{low} + {high}", "facts.w", "x")]
    if traits.n_smalls == 2:
        parts = [(low, "facts.y", "x"), (high, "facts.z", "y")]
    form = "(f32({0})" + " + w.shift * {1}" * has_shift(operand.layout) + ") * w.scales.{2}"
    form += " + w.offsets.{2} * {1}" * (traits.has_offsets and not traits.has_shift)
    return f"""
fn dot_{name}(w: Levels, at: u32) -> f32 {{
  let low = {source}[at];
  let high = {source}[at + 1];
  let facts = bitcast<vec4f>({source}[at + 2]);
  return ({" + ".join(form.format(*part) for part in parts)}) * facts.x;
}}"""
