"""Cutting projections into jobs that fit the adapter's bindings, and dispatching them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from nybble.backends.gpu.fusing import offer_rounding
from nybble.backends.gpu.memory import ANY_ROWS, Dispatch, GpuBuffer, MemoryPlan
from nybble.backends.gpu.products.binding import grid
from nybble.backends.gpu.products.epilogue import Epilogues, has_vectors
from nybble.backends.gpu.products.inputs import Input, Inputs
from nybble.backends.gpu.products.kernels import Form, product_shader
from nybble.backends.gpu.products.matrices import MatrixPart, cut_matrix
from nybble.backends.gpu.products.tiles import TILE_ITEMS, TILE_OUTPUTS, Operand, Slicing
from nybble.backends.gpu.products.traits import GROUP, PANEL_ROWS, divide_up
from nybble.backends.gpu.wgsl import uniform
from nybble.models.operations import Gating, Projection

FEW_ROWS = range(1, 5)
MANY_ROWS = range(FEW_ROWS.stop, ANY_ROWS.stop)
_MOST_THREADS = 256
# A large card needs about 2 MB on the way from its memory at all times, and a matrix of 4,096 rows
# has threads for only half of that if each asks for one group at a time.
_MOST_READS = 4


@dataclass(frozen=True)
class Job:
    projection: Projection
    outputs: range
    operands: tuple[tuple[MatrixPart, Input], ...]  # the weight, and then any gate
    out: GpuBuffer


@dataclass(frozen=True)
class Routing:
    routes: GpuBuffer
    experts: range  # those that the job's buffers hold
    n_chosen: int
    items_per_input: int


def cut_jobs(
    memory: MemoryPlan, projection: Projection, inputs: Inputs, out: GpuBuffer
) -> Iterator[Job]:
    matrices = [cut_matrix(memory, each) for each in (projection.weight, projection.gate) if each]
    edges = sorted({0, *(part.rows.stop for parts in matrices for part in parts)})
    for start, stop in pairwise(edges):
        parts = [part for parts in matrices for part in parts if start in part.rows]
        operands = tuple((part, inputs.suit(part)) for part in parts)
        yield Job(projection, range(start, stop), operands, out)


def count_bindings(jobs: Sequence[Job]) -> int:
    """The storage bindings of a dispatch without gating or routing."""
    own = sum(len(job.operands) + 1 for job in jobs)
    return 1 + len(_inputs_of(jobs)) + own + any(has_vectors(job.projection) for job in jobs)


def _inputs_of(jobs: Sequence[Job]) -> list[Input]:
    return list(dict.fromkeys(source for job in jobs for _, source in job.operands))


def dispatch_jobs(
    memory: MemoryPlan,
    jobs: Sequence[Job],
    gating: Gating | None = None,
    routing: Routing | None = None,
) -> list[Dispatch]:
    """One dispatch for few rows, and one for many."""
    experts, n_chosen = (routing.experts, routing.n_chosen) if routing else (range(1), 1)
    inputs, epilogues = _inputs_of(jobs), Epilogues()
    fields: list[int | float] = []
    gpu_buffers = [memory.rows, *(each.gpu_buffer for each in inputs)]
    for job in jobs:
        for part, source in (job.operands[0], job.operands[-1]):
            fields += part.fields(job.outputs.start, source.stride)
        fields += epilogues.add(job.projection, job.outputs, gating.threshold if gating else 0)
        fields += [len(job.outputs), experts.start, len(experts), n_chosen]
        fields += [routing.items_per_input if routing else 1, 0, 0, 0]
        gpu_buffers += [*(part.gpu_buffer for part, _ in job.operands), job.out]
    gpu_buffers += epilogues.bindings(memory)
    gpu_buffers += [memory.buffer(gating.scores)] if gating else []
    gpu_buffers += [routing.routes] if routing else []
    is_scaled = any(part.row_scales for job in jobs for part, _ in job.operands)
    form = Form(
        tuple(
            tuple(
                Operand(a.storage.layout, b.is_rounded, inputs.index(b), bool(a.row_scales))
                for a, b in job.operands
            )
            for job in jobs
        ),
        has_vectors=any(has_vectors(job.projection) for job in jobs),
        has_gating=gating is not None,
        is_routed=routing is not None,
        has_f16=memory.capabilities.has_f16 and not is_scaled,
    )
    bindings = (uniform(memory, *fields), *gpu_buffers)
    n_groups = divide_up(jobs[0].operands[0][0].storage.n_in, GROUP)

    def few(n_outputs: int) -> Dispatch:
        code = product_shader(form, _slice(memory, n_outputs, n_groups))
        n_parts = n_chosen * sum(divide_up(len(job.outputs), n_outputs) for job in jobs)
        return Dispatch(code, bindings, grid(memory, lambda n_rows: n_rows * n_parts), FEW_ROWS)

    n_tiles = len(experts) * sum(divide_up(len(job.outputs), TILE_OUTPUTS) for job in jobs)
    many = grid(memory, lambda n_rows: divide_up(n_rows, TILE_ITEMS) * n_tiles)
    only_out = jobs[0].out if len(jobs) == 1 else None
    return [
        offer_rounding(memory, few(PANEL_ROWS), only_out, lambda: few(GROUP)),
        Dispatch(product_shader(form, None), bindings, many, MANY_ROWS),
    ]


def _slice(memory: MemoryPlan, n_outputs: int, n_groups: int) -> Slicing:
    n_slices = min(_MOST_THREADS, memory.capabilities.workgroup_threads) // n_outputs
    n_own = divide_up(n_groups, n_slices)
    n_reads = divide_up(n_own, divide_up(n_own, _MOST_READS)) if n_own > 2 else 1
    return Slicing(n_outputs, n_slices, n_reads)
