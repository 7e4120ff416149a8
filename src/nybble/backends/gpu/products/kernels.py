"""WGSL for products with matrices whose rows are outputs.

A dispatch runs one or more jobs, each a range of one projection's outputs. An item is a row of the
result: a token or, among experts, one of a token's choices.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from nybble._core import Layout
from nybble.backends.gpu.memory import Shader
from nybble.backends.gpu.products.binding import GRID_WGSL
from nybble.backends.gpu.products.epilogue import EPILOGUE_WGSL, vector_reader
from nybble.backends.gpu.products.inputs import FLOAT_VECTORS, ROUNDED_VECTORS
from nybble.backends.gpu.products.reading import READING_WGSL, element_type, reader
from nybble.backends.gpu.products.traits import TRAITS
from nybble.backends.gpu.wgsl import declare

TILE_ITEMS = 16


class Operand(NamedTuple):
    layout: Layout
    is_rounded: bool
    input: int  # which of the dispatch's inputs it reads
    is_scaled: bool  # It has row scales.


class Form(NamedTuple):
    """All that a shader's text depends on."""

    jobs: tuple[tuple[Operand, ...], ...]  # the weight, and then any gate
    has_vectors: bool
    has_gating: bool
    is_routed: bool
    has_f16: bool
    n_slices: int  # threads that share a row of a matrix-vector product


_COMMON = """
struct Job {
  weight: Matrix,
  gate: Matrix,
  epilogue: Epilogue,
  n_outputs: u32,
  first_expert: u32,
  n_experts: u32,  // they lie one after another, each padded to whole strips
  n_chosen: u32,
  items_per_input: u32,
  spare0: u32, spare1: u32, spare2: u32,
}

// The job that a tile of outputs belongs to, and its first output there.
fn find_job(tile: u32, tile_rows: u32) -> vec2u {
  var rest = tile;
  for (var job = 0u; job < N_JOBS; job++) {
    let n_tiles = (jobs[job].n_outputs + tile_rows - 1) / tile_rows;
    if (rest < n_tiles) { return vec2u(job, rest * tile_rows); }
    rest -= n_tiles;
  }
  return vec2u(N_JOBS, 0);
}
fn expert_rows(job: u32) -> u32 { return (jobs[job].n_outputs + 31) / 32 * 32; }
fn place_of(job: u32, item: u32, output: u32) -> u32 {
  return item * jobs[job].epilogue.out_stride + jobs[job].epilogue.first_output + output;
}
"""

_UNROUTED = """
fn count_items() -> u32 { return rows.count; }
fn count_experts() -> u32 { return 1; }
fn expert_of(item: u32) -> u32 { return 0; }
fn count_listed(expert: u32) -> u32 { return rows.count; }
fn listed(expert: u32, index: u32) -> u32 { return index; }
fn input_of(item: u32) -> u32 { return item; }
"""

# `routes` holds each item's expert, then each item's weight, then a list for each expert: a count
# and that many items. Here experts count from the job's first, and so wrap if they are before it.
_ROUTED = """
fn count_items() -> u32 { return rows.count * jobs[0].n_chosen; }
fn count_experts() -> u32 { return jobs[0].n_experts; }
fn expert_of(item: u32) -> u32 { return routes[item] - jobs[0].first_expert; }
fn list_of(expert: u32) -> u32 {
  return 2 * rows.count * jobs[0].n_chosen + (jobs[0].first_expert + expert) * (1 + rows.count);
}
fn count_listed(expert: u32) -> u32 { return routes[list_of(expert)]; }
fn listed(expert: u32, index: u32) -> u32 { return routes[list_of(expert) + 1 + index]; }
fn input_of(item: u32) -> u32 { return item / jobs[0].items_per_input; }
"""

# A workgroup takes one panel and one item. The items of a panel run side by side, to share a cache.
_FEW = """
var<workgroup> partial: array<vec2f, 16 * SLICES>;

@compute @workgroup_size(16 * SLICES)
fn main(place: Place) {
  let index = count_off(place.workgroup, place.grid);
  let item = index % count_items();
  let found = find_job(index / count_items(), 16);
  let job = found.x;
  let expert = expert_of(item);
  if (job == N_JOBS || expert >= count_experts()) { return; }
  let output = found.y + place.thread % 16;
  let is_real = output < jobs[job].n_outputs;
  var sums = vec2f();
  if (is_real && is_wanted(job, item, output)) {
    sums = multiply(job, expert * expert_rows(job) + output, input_of(item), place.thread / 16);
  }
  partial[place.thread] = sums;
  workgroupBarrier();
  if (place.thread < 16 && is_real) {
    for (var slice = 1u; slice < SLICES; slice++) { sums += partial[16 * slice + place.thread]; }
    store(job, item, output, sums);
  }
}
"""

# A thread unpacks each group of its row once, into registers, for a tile of items whose inputs the
# workgroup shares.
_MANY = f"""
const ITEMS = {TILE_ITEMS}u;
var<workgroup> staged: array<vec4u, ITEMS * {FLOAT_VECTORS}>;
var<workgroup> items: array<u32, ITEMS>;

@compute @workgroup_size(THREADS)
fn main(place: Place) {{
  let index = count_off(place.workgroup, place.grid);
  let n_tiles = (rows.count + ITEMS - 1) / ITEMS;
  let first = index % n_tiles * ITEMS;
  let expert = index / n_tiles % count_experts();
  let found = find_job(index / n_tiles / count_experts(), THREADS);
  let job = found.x;
  if (job == N_JOBS || first >= count_listed(expert)) {{ return; }}
  let n_items = min(ITEMS, count_listed(expert) - first);
  if (place.thread < ITEMS) {{
    items[place.thread] = listed(expert, first + min(place.thread, n_items - 1));
  }}
  workgroupBarrier();
  let output = found.y + place.thread;
  let is_real = output < jobs[job].n_outputs;
  var is_needed = false;
  for (var i = 0u; is_real && !is_needed && i < n_items; i++) {{
    is_needed = is_wanted(job, items[i], output);
  }}
  var sums = multiply(job, expert * expert_rows(job) + output, place.thread, is_needed);
  for (var i = 0u; is_real && i < n_items; i++) {{
    store(job, items[i], output, vec2f(sums[0][i / 4][i % 4], sums[1][i / 4][i % 4]));
  }}
}}
"""


@cache
def product_shader(form: Form, *, many: bool) -> Shader:
    """Binds the jobs, rows, inputs, each job's matrices and out, vectors, scores and routes."""
    operands = [operand for job in form.jobs for operand in job]
    variables = [f"<uniform> jobs: array<Job, {len(form.jobs)}>", "<storage> rows: Rows"]
    n_inputs = 1 + max(operand.input for operand in operands)
    variables += [f"<storage> input{i}: array<vec4u>" for i in range(n_inputs)]
    functions, products, stores = "", [], []
    for index, job in enumerate(form.jobs):
        calls = []
        for role, operand in zip(("weight", "gate"), job, strict=False):
            name, element = f"{role}{index}", element_type(operand.layout, form.has_f16)
            variables.append(f"<storage> {name}: array<{element}>")
            functions += reader(
                name,
                operand.layout,
                rounded=operand.is_rounded,
                has_f16=form.has_f16,
                is_scaled=operand.is_scaled,
            )
            functions += (_tile if many else _row)(name, operand)
            calls.append(f"multiply_{name}(jobs[{index}].{role}, row, a, b)")
        out = f"out{index}"
        variables.append(f"<storage, read_write> {out}: array<f32>")
        pair = ", ".join([*calls, "mat4x4f()" if many else "0.0"][:2])
        products.append(f"return {'array' if many else 'vec2f'}({pair});")
        stores.append(f"if (e.accumulate != 0) {{ y += {out}[at]; }} {out}[at] = y;")
    variables += ["<storage> vectors: array<f32>"] * form.has_vectors
    variables += ["<storage> scores: array<f32>"] * form.has_gating
    variables += ["<storage> routes: array<u32>"] * form.is_routed

    wanted = "!(scores[place_of(job, item, output)] < jobs[job].epilogue.threshold)"
    signature = "b: bool) -> array<mat4x4f, 2>" if many else "b: u32) -> vec2f"
    functions += f"""
const N_JOBS = {len(form.jobs)}u;
const SLICES = {form.n_slices}u;
fn is_wanted(job: u32, item: u32, output: u32) -> bool {{
  return {wanted if form.has_gating else "true"};
}}
fn multiply(job: u32, row: u32, a: u32, {signature} {{ {_by_job(products)} }}
fn store(job: u32, item: u32, output: u32, sums: vec2f) {{
  let e = jobs[job].epilogue;
  let at = place_of(job, item, output);
  let in_vectors = expert_of(item) * jobs[job].n_outputs + output;
  var y = select(0.0, finish(e, in_vectors, sums), is_wanted(job, item, output));
  {_by_job(stores)}
}}
"""
    uses_f16 = any(element_type(each.layout, form.has_f16) == "f16" for each in operands)
    pieces = (
        "enable f16;" * uses_f16,
        *(GRID_WGSL, READING_WGSL, EPILOGUE_WGSL, vector_reader(form.has_vectors), _COMMON),
        _ROUTED if form.is_routed else _UNROUTED,
        *(declare(*variables), functions, _MANY if many else _FEW),
    )
    layouts = " ".join(each.layout.name for each in operands)
    return Shader(f"matrix-{'matrix' if many else 'vector'} {layouts}", "".join(pieces))


def _by_job(statements: list[str]) -> str:
    branches = (f"if (job == {i}) {{ {each} }} else " for i, each in enumerate(statements[:-1]))
    return f"{''.join(branches)}{{ {statements[-1]} }}"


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
    traits, halves = TRAITS[operand.layout], "dots * w.scales"
    if traits.has_shift:
        halves = "(dots + w.shift * facts.yz) * w.scales"
    elif traits.has_offsets:
        halves += " + w.offsets * facts.yz"
    return f"""
fn dot_{name}(w: Levels, at: u32) -> f32 {{
  let low = {source}[at];
  let high = {source}[at + 1];
  let facts = bitcast<vec4f>({source}[at + 2]);
  let dots = vec2f(vec2i({low},
                         {high}));
  let halves = {halves};
  return (halves.x + halves.y) * facts.x;
}}"""


def _row(name: str, operand: Operand) -> str:
    n_vectors = ROUNDED_VECTORS if operand.is_rounded else FLOAT_VECTORS
    return f"""{_dot(name, operand, f"input{operand.input}")}
fn multiply_{name}(m: Matrix, row: u32, input: u32, slice: u32) -> f32 {{
  var sum = 0.0;
  for (var group = slice; group < m.n_groups; group += SLICES) {{
    let weights = read_{name}(m, m.first_row + row, group);
    sum += dot_{name}(weights, input * m.input_stride + group * {n_vectors});
  }}
  return sum;
}}
"""


def _tile(name: str, operand: Operand) -> str:
    n_vectors = ROUNDED_VECTORS if operand.is_rounded else FLOAT_VECTORS
    dots = ", ".join(f"dot_{name}(weights, at + {i * n_vectors})" for i in range(4))
    return f"""{_dot(name, operand, "staged")}
fn multiply_{name}(m: Matrix, row: u32, thread: u32, is_needed: bool) -> mat4x4f {{
  var sums = mat4x4f();
  for (var group = 0u; group < m.n_groups; group++) {{
    for (var i = thread; i < ITEMS * {n_vectors}; i += THREADS) {{
      let start = input_of(items[i / {n_vectors}]) * m.input_stride + group * {n_vectors};
      staged[i] = input{operand.input}[start + i % {n_vectors}];
    }}
    workgroupBarrier();
    if (is_needed) {{
      let weights = read_{name}(m, m.first_row + row, group);
      // The columns rotate, since indexing by a variable would push them out of registers.
      for (var at = 0u; at < ITEMS * {n_vectors}; at += {4 * n_vectors}) {{
        sums = mat4x4f(sums[1], sums[2], sums[3], sums[0] + vec4f({dots}));
      }}
    }}
    workgroupBarrier();
  }}
  return sums;
}}
"""
