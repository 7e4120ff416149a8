"""WGSL for products with matrices whose rows are outputs.

A dispatch runs one or more jobs, each a range of one projection's outputs. An item is a row of the
result: a token or, among experts, one of a token's choices.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from nybble.backends.gpu.memory import Shader
from nybble.backends.gpu.products.binding import GRID_WGSL
from nybble.backends.gpu.products.epilogue import EPILOGUE_WGSL, vector_reader
from nybble.backends.gpu.products.reading import READING_WGSL, element_type, reader
from nybble.backends.gpu.products.tiles import (
    MANY_WGSL,
    Operand,
    Slicing,
    few_wgsl,
    row_loop,
    tile_loop,
)
from nybble.backends.gpu.wgsl import declare


class Form(NamedTuple):
    """All that a shader's text depends on, besides its Slicing."""

    jobs: tuple[tuple[Operand, ...], ...]  # the weight, and then any gate
    has_vectors: bool
    has_gating: bool
    is_routed: bool
    has_f16: bool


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


@cache
def product_shader(form: Form, slicing: Slicing | None) -> Shader:
    """Binds the jobs, rows, inputs, each job's matrices and out, vectors, scores and routes.

    With a Slicing it is for few rows, and offers to round them. Without, it is for many.
    """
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
            functions += (
                row_loop(name, operand, slicing.n_reads) if slicing else tile_loop(name, operand)
            )
            calls.append(f"multiply_{name}(jobs[{index}].{role}, row, a, b)")
        out = f"out{index}"
        variables.append(f"<storage, read_write> {out}: array<f32>")
        pair = ", ".join([*calls, "0.0" if slicing else "mat2x4f()"][:2])
        products.append(f"return {'vec2f' if slicing else 'array'}({pair});")
        stores.append(f"if (e.accumulate != 0) {{ y += {out}[at]; }} {out}[at] = y;")
    variables += ["<storage> vectors: array<f32>"] * form.has_vectors
    variables += ["<storage> scores: array<f32>"] * form.has_gating
    variables += ["<storage> routes: array<u32>"] * form.is_routed

    wanted = "!(scores[place_of(job, item, output)] < jobs[job].epilogue.threshold)"
    row, result = ("u32", "vec2f") if slicing else ("vec2u", "array<mat2x4f, 2>")
    functions += f"""
const N_JOBS = {len(form.jobs)}u;
fn is_wanted(job: u32, item: u32, output: u32) -> bool {{
  return {wanted if form.has_gating else "true"};
}}
fn multiply(job: u32, row: {row}, a: u32, b: u32) -> {result} {{ {_by_job(products)} }}
fn store(job: u32, item: u32, output: u32, sums: vec2f) -> f32 {{
  let e = jobs[job].epilogue;
  let at = place_of(job, item, output);
  let in_vectors = expert_of(item) * jobs[job].n_outputs + output;
  var y = select(0.0, finish(e, in_vectors, sums), is_wanted(job, item, output));
  {_by_job(stores)}
  return y;
}}
"""
    uses_f16 = any(element_type(each.layout, form.has_f16) == "f16" for each in operands)
    pieces = (
        "enable f16;" * uses_f16,
        *(GRID_WGSL, READING_WGSL, EPILOGUE_WGSL, vector_reader(form.has_vectors), _COMMON),
        _ROUTED if form.is_routed else _UNROUTED,
        *(declare(*variables), functions, few_wgsl(slicing) if slicing else MANY_WGSL),
    )
    layouts = " ".join(each.layout.name for each in operands)
    return Shader(f"matrix-{'vector' if slicing else 'matrix'} {layouts}", "".join(pieces))


def _by_job(statements: list[str]) -> str:
    branches = (f"if (job == {i}) {{ {each} }} else " for i, each in enumerate(statements[:-1]))
    return f"{''.join(branches)}{{ {statements[-1]} }}"
