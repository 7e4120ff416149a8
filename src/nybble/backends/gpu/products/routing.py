"""Choosing each token's experts, and adding up their weighted results.

kernels.py describes `routes`. A token's items are its choices.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from nybble.backends.gpu.kernel import Argument, Raw, bind
from nybble.backends.gpu.memory import Dispatch, GpuBuffer, MemoryPlan, row_stride
from nybble.backends.gpu.products.binding import THREADS
from nybble.backends.gpu.products.jobs import MANY_ROWS
from nybble.backends.gpu.products.traits import divide_up
from nybble.backends.gpu.wgsl import shader
from nybble.models.operations import Buffer, Experts

_MOST_THREADS = 256


def route(memory: MemoryPlan, op: Experts) -> tuple[GpuBuffer, list[Dispatch]]:
    """The routes, and the dispatches that fill them."""
    n_experts, n_rows = len(op.experts), memory.max_rows
    routes = memory.scratch("routes", 4 * (2 * n_rows * op.n_chosen + n_experts * (1 + n_rows)))
    common = _common(memory, op) | {"routes": Raw(routes, "array<u32>", is_written=True)}
    arguments: dict[str, Argument] = common | {"scores": op.scores}
    if op.is_routed:
        code = shader("rows", "routes", "take_routes", THREADS=THREADS)
    else:
        n_threads = min(_MOST_THREADS, memory.capabilities.workgroup_threads, row_stride(n_experts))
        code = shader("rows", "routes", "choose_experts", THREADS=n_threads, N_EXPERTS=n_experts)
        factors = np.array([expert.factor for expert in op.experts], np.float32)
        arguments |= {
            "renormalizes": op.renormalize,
            "is_sigmoid": op.sigmoid is not None,
            "epsilon": float(op.sigmoid.epsilon if op.sigmoid else 0),
            "bias": op.sigmoid.bias if op.sigmoid else None,
            "factors": factors * np.float32(op.sigmoid.factor if op.sigmoid else 1),
        }
    listing = bind(
        memory,
        shader("rows", "routes", "list_items", THREADS=THREADS),
        lambda _: (divide_up(n_experts, THREADS), 1, 1),
        common,
    )
    choosing = bind(memory, code, lambda n_rows: (n_rows, 1, 1), arguments)
    return routes, [choosing, replace(listing, row_counts=MANY_ROWS)]


def add_results(
    memory: MemoryPlan,
    op: Experts,
    routes: GpuBuffer | None,
    results: GpuBuffer | None,
    shared_result: Buffer | None,
) -> Dispatch:
    shared, width = op.shared, op.out.width
    arguments: dict[str, Argument] = {
        "out": op.out,
        "width": width,
        "accumulates": op.accumulate,
        "shared_result": shared_result,
        "shared_score": shared.score if shared else None,
        "has_score": bool(shared and shared.score),
        "shared_factor": float(shared.factor if shared else 0),
    }
    parts = ["no_routed_results"]
    if routes and results:
        parts = ["rows", "routes", "routed_results"]
        arguments |= _common(memory, op)
        arguments |= {"routes": Raw(routes, "array<u32>"), "results": Raw(results)}
    code = shader(*parts, "add_experts", THREADS=THREADS)
    return bind(memory, code, lambda n_rows: (divide_up(width, THREADS), n_rows, 1), arguments)


def _common(memory: MemoryPlan, op: Experts) -> dict[str, Argument]:
    return {"rows": Raw(memory.rows, "Rows"), "n_experts": len(op.experts), "n_chosen": op.n_chosen}
