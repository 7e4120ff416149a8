"""Experts, chosen and run on the device."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from nybble.backends.gpu.memory import Dispatch, GpuBuffer, MemoryPlan, row_stride
from nybble.backends.gpu.products.epilogue import ExpertProjection
from nybble.backends.gpu.products.inputs import Inputs
from nybble.backends.gpu.products.jobs import Job, Routing, cut_jobs, dispatch_jobs
from nybble.backends.gpu.products.matrices import count_stackable, stack_matrices
from nybble.backends.gpu.products.routing import add_results, route
from nybble.models.operations import Buffer, Expert, Experts


def experts(memory: MemoryPlan, op: Experts) -> list[Dispatch]:
    n_chosen, n_items = op.n_chosen, memory.max_rows * op.n_chosen
    sources = Inputs(memory, memory.buffer(op.source), op.source.width, may_round=True)
    first: list[Dispatch] = []
    # The second products reuse the memory of the sources' forms, and so follow all the first.
    second: list[Dispatch] = []
    routes = results = shared_result = None
    if op.experts:
        hidden = Buffer("experts' hidden", op.experts[0].up.shape[0])
        result = Buffer("experts' results", op.out.width)
        hiddens, results = (
            memory.scratch((each, n_chosen), 4 * n_items * row_stride(each.width))
            for each in (hidden, result)
        )
        routes, first = route(memory, op)
        ups = [_up(op, expert, hidden) for expert in op.experts]
        for indices, job in _stack_jobs(memory, ups, sources, hiddens):
            first += dispatch_jobs(
                memory, [job], routing=Routing(routes, indices, n_chosen, n_chosen)
            )
        middles = Inputs(memory, hiddens, hidden.width, may_round=True, rows_per_token=n_chosen)
        downs = [ExpertProjection(each.down, result, each.down_bias) for each in op.experts]
        for indices, job in _stack_jobs(memory, downs, middles, results):
            second += dispatch_jobs(memory, [job], routing=Routing(routes, indices, n_chosen, 1))
        second = middles.dispatches + second
    if shared := op.shared:
        hidden = Buffer("shared expert's hidden", shared.up.shape[0])
        shared_result = Buffer("shared expert's result", op.out.width)
        first += _project(memory, _up(op, shared, hidden), sources)
        middles = Inputs(memory, memory.buffer(hidden), hidden.width, may_round=True)
        down = ExpertProjection(shared.down, shared_result, shared.down_bias)
        products = _project(memory, down, middles)
        second += middles.dispatches + products
    adding = add_results(memory, op, routes, results, shared_result)
    return [*sources.dispatches, *first, *second, adding]


def _up(op: Experts, expert: Expert, hidden: Buffer) -> ExpertProjection:
    return ExpertProjection(
        expert.up,
        hidden,
        expert.up_bias,
        op.activation,
        expert.gate,
        expert.gate_bias,
        soft_caps=op.soft_caps,
    )


def _project(memory: MemoryPlan, projection: ExpertProjection, inputs: Inputs) -> list[Dispatch]:
    jobs = cut_jobs(memory, projection, inputs, memory.buffer(projection.out))
    return [dispatch for job in jobs for dispatch in dispatch_jobs(memory, [job])]


def _stack_jobs(
    memory: MemoryPlan, projections: Sequence[ExpertProjection], inputs: Inputs, out: GpuBuffer
) -> Iterator[tuple[range, Job]]:
    """Neighbouring experts that are stored alike share a job, as far as a binding holds them."""
    matrices = [tuple(filter(None, (each.weight, each.gate))) for each in projections]

    def kind(index: int) -> list[object]:
        own = projections[index]
        found: list[object] = [own.bias is None, own.gate_bias is None]
        for tensor in matrices[index]:
            storage = memory.storages[tensor]
            order = None if storage.order is None else storage.order.tobytes()
            found += [storage.shape, order, tensor.hadamard, tensor.row_scales is None]
        return found

    for _, run in groupby(range(len(matrices)), kind):
        alike = list(run)
        step = max(1, min(count_stackable(memory, tensor) for tensor in matrices[alike[0]]))
        for start in alike[::step]:
            indices, first = range(start, min(start + step, alike[-1] + 1)), projections[start]
            if len(indices) == 1:
                yield from ((indices, job) for job in cut_jobs(memory, first, inputs, out))
                continue
            stacks = zip(*matrices[start : indices.stop], strict=True)
            parts = [stack_matrices(memory, tensors) for tensors in stacks]
            operands = tuple((part, inputs.suit(part)) for part in parts)
            first = replace(first, stacked=tuple(projections[start + 1 : indices.stop]))
            yield indices, Job(first, parts[0].rows, operands, out)
