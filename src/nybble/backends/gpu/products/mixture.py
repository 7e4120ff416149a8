"""Experts, chosen and run on the device."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import groupby

from nybble.backends.gpu.memory import Dispatch, GpuBuffer, MemoryPlan, Shader, row_stride
from nybble.backends.gpu.products.binding import GRID_WGSL, THREADS, declare, grid
from nybble.backends.gpu.products.inputs import Input, Inputs
from nybble.backends.gpu.products.jobs import MANY_ROWS, Job, Routing, cut_jobs, dispatch_jobs
from nybble.backends.gpu.products.matrices import stack_matrices
from nybble.backends.gpu.products.traits import divide_up
from nybble.backends.gpu.wgsl import uniform
from nybble.models.operations import Buffer, Experts, Projection

# kernels.py describes `routes`. A token's items are its choices, in the order of their indices.
_COMMON = """
struct Job { n_experts: u32, n_chosen: u32, renormalize: u32, scores_stride: u32, n_quads: u32 }
fn weight_at(item: u32) -> u32 { return rows.count * job.n_chosen + item; }
fn list_of(expert: u32) -> u32 { return 2 * rows.count * job.n_chosen + expert * (1 + rows.count); }
"""

_CHOOSE = """
var<workgroup> is_chosen: array<u32, N_EXPERTS>;

// Integers in the order of the scores. Even with NaNs, no two experts then have the same rank.
fn key_of(score: f32) -> i32 {
  let bits = bitcast<i32>(score);
  return select(bits, -(bits & 0x7fffffff), bits < 0);
}

@compute @workgroup_size(THREADS)
fn main(place: Place) {
  let token = count_off(place.workgroup, place.grid);
  if (token >= rows.count) { return; }
  let row = token * job.scores_stride;
  var best = scores[row];
  for (var expert = place.thread; expert < job.n_experts; expert += THREADS) {
    let own = key_of(scores[row + expert]);
    var rank = 0u;
    for (var other = 0u; other < job.n_experts; other++) {
      let key = key_of(scores[row + other]);
      rank += u32(key > own || (key == own && other < expert));
      best = max(best, scores[row + other]);
    }
    is_chosen[expert] = u32(rank < job.n_chosen);
  }
  workgroupBarrier();
  for (var expert = place.thread; expert < job.n_experts; expert += THREADS) {
    if (is_chosen[expert] == 0) { continue; }
    var item = token * job.n_chosen;
    var total = 0.0;
    for (var other = 0u; other < job.n_experts; other++) {
      if (other < expert) { item += is_chosen[other]; }
      if (is_chosen[other] != 0 || job.renormalize == 0) {
        total += exp(scores[row + other] - best);
      }
    }
    routes[item] = expert;
    routes[weight_at(item)] = bitcast<u32>(exp(scores[row + expert] - best) / total);
  }
}
"""

_LIST = """
@compute @workgroup_size(THREADS)
fn main(place: Place) {
  let expert = count_off(place.workgroup, place.grid) * THREADS + place.thread;
  if (expert >= job.n_experts) { return; }
  var count = 0u;
  for (var item = 0u; item < rows.count * job.n_chosen; item++) {
    if (routes[item] == expert) {
      count++;
      routes[list_of(expert) + count] = item;
    }
  }
  routes[list_of(expert)] = count;
}
"""

_SUM = """
@compute @workgroup_size(THREADS)
fn main(place: Place) {
  let index = count_off(place.workgroup, place.grid) * THREADS + place.thread;
  let token = index / job.n_quads;
  if (token >= rows.count) { return; }
  var y = out[index];
  for (var item = token * job.n_chosen; item < (token + 1) * job.n_chosen; item++) {
    y += bitcast<f32>(routes[weight_at(item)]) * results[item * job.n_quads + index % job.n_quads];
  }
  out[index] = y;
}
"""


def experts(memory: MemoryPlan, op: Experts) -> list[Dispatch]:
    n_experts, n_chosen = len(op.experts), op.n_chosen
    hidden = Buffer("experts' hidden", op.experts[0].up.shape[0])
    result = Buffer("experts' results", op.out.width)
    hiddens, results = (
        memory.scratch((each, n_chosen), 4 * memory.max_rows * n_chosen * row_stride(each.width))
        for each in (hidden, result)
    )
    routes = memory.scratch(
        "routes", 4 * (2 * memory.max_rows * n_chosen + n_experts * (1 + memory.max_rows))
    )
    n_quads = row_stride(op.out.width) // 4
    job = [n_experts, n_chosen, op.renormalize, row_stride(op.scores.width), n_quads]
    common = (uniform(memory, *job), memory.rows, routes)

    def project(
        projections: Sequence[Projection], inputs: Inputs, out: GpuBuffer, items_per_input: int
    ) -> list[Dispatch]:
        dispatches = []
        for indices, job in _stack_jobs(memory, projections, inputs, out):
            routing = Routing(routes, indices, n_chosen, items_per_input)
            dispatches += dispatch_jobs(memory, [job], routing=routing)
        return inputs.dispatches + dispatches

    ups = [Projection(e.up, hidden, activation=op.activation, gate=e.gate) for e in op.experts]
    downs = [Projection(expert.down, result) for expert in op.experts]
    sources = Inputs(memory, memory.buffer(op.source), op.source.width, may_round=True)
    middles = Inputs(memory, hiddens, hidden.width, may_round=True, rows_per_token=n_chosen)
    choosing, listing, summing = _shaders(n_experts)
    return [
        Dispatch(
            choosing, (*common, memory.buffer(op.scores)), grid(memory, lambda n_rows: n_rows)
        ),
        Dispatch(listing, common, grid(memory, lambda _: divide_up(n_experts, THREADS)), MANY_ROWS),
        *project(ups, sources, hiddens, n_chosen),
        *project(downs, middles, results, 1),
        Dispatch(
            summing,
            (*common, results, memory.buffer(op.out)),
            grid(memory, lambda n_rows: divide_up(n_rows * n_quads, THREADS)),
        ),
    ]


def _stack_jobs(
    memory: MemoryPlan, projections: Sequence[Projection], inputs: Inputs, out: GpuBuffer
) -> Iterator[tuple[range, Job]]:
    """Neighbouring experts that are stored alike share a job, as far as a binding holds them."""
    matrices = [tuple(filter(None, (each.weight, each.gate))) for each in projections]

    def kind(index: int) -> list[tuple[object, Input]]:
        storages = (memory.storages[tensor].in_strips for tensor in matrices[index])
        return [(storage.shape, inputs.suit(storage)) for storage in storages]

    for _, run in groupby(range(len(matrices)), kind):
        alike = list(run)
        largest = max(memory.storages[tensor].in_strips.n_bytes for tensor in matrices[alike[0]])
        step = max(1, memory.capabilities.binding_bytes // largest)
        for start in alike[::step]:
            indices, first = range(start, min(start + step, alike[-1] + 1)), projections[start]
            if len(indices) == 1:
                yield from ((indices, job) for job in cut_jobs(memory, first, inputs, out))
                continue
            stacks = zip(*matrices[start : indices.stop], strict=True)
            parts = [stack_matrices(memory, tensors) for tensors in stacks]
            operands = tuple((part, inputs.suit(part.storage)) for part in parts)
            yield indices, Job(first, parts[0].rows, operands, out)


@cache
def _shaders(n_experts: int) -> tuple[Shader, Shader, Shader]:
    def shader(label: str, main: str, *variables: str) -> Shader:
        common = "<uniform> job: Job", "<storage> rows: Rows"
        declared = declare(*common, "<storage, read_write> routes: array<u32>", *variables)
        return Shader(label, GRID_WGSL + _COMMON + declared + main)

    sums = "<storage> results: array<vec4f>", "<storage, read_write> out: array<vec4f>"
    choose = f"const N_EXPERTS = {n_experts};{_CHOOSE}"
    return (
        shader("choose experts", choose, "<storage> scores: array<f32>"),
        shader("list experts' items", _LIST),
        shader("sum experts", _SUM, *sums),
    )
