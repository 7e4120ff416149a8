"""Adding each row's LoRA update to a product's sums, or to a table's rows.

The matrices first give their plain sums. Two more dispatches then take the down product, and the up
product with the projection's epilogue.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from nybble.backends.gpu.kernel import Argument, Raw, bind
from nybble.backends.gpu.lora import AdaptedEmbed, AdaptedProjection, Updates
from nybble.backends.gpu.memory import Dispatch, GpuBuffer, MemoryPlan, Shader
from nybble.backends.gpu.products.binding import THREADS
from nybble.backends.gpu.products.embedding import embed
from nybble.backends.gpu.products.epilogue import FINISH_WGSL, Epilogues, vector_reader
from nybble.backends.gpu.products.projections import linear
from nybble.backends.gpu.products.traits import divide_up
from nybble.backends.gpu.wgsl import pack_fields, reduction, shader
from nybble.models.operations import Buffer, Linear, Projection

_HEADER_WORDS = 4  # of an Update in shaders/low_rank.wgsl


def is_adapted(op: Linear) -> bool:
    return any(isinstance(each, AdaptedProjection) for each in op.projections)


def adapted_linear(memory: MemoryPlan, op: Linear) -> list[Dispatch]:
    plain: list[Projection] = []
    after: list[Dispatch] = []
    for nth, each in enumerate(op.projections):
        if not isinstance(each, AdaptedProjection):
            plain.append(each)
            continue
        sums = Buffer(f"adapted sums {nth}", each.out.width) if each.accumulate else each.out
        plain.append(Projection(each.weight, sums))
        gate_sums = None
        if each.gate:
            gate_sums = Buffer(f"adapted gate {nth}", each.out.width)
            plain.append(Projection(each.gate, gate_sums))
        after += _update(memory, each, each.updates, op.source, sums, gate_sums)
    return linear(memory, replace(op, projections=tuple(plain))) + after


def adapted_embed(memory: MemoryPlan, op: AdaptedEmbed) -> list[Dispatch]:
    projection = Projection(op.table, op.out)
    return embed(memory, op) + _update(memory, projection, op.updates, None, op.out, None)


def _update(
    memory: MemoryPlan,
    projection: Projection,
    updates: Updates,
    source: Buffer | None,
    sums: Buffer,
    gate_sums: Buffer | None,
) -> list[Dispatch]:
    """Without a source, the input is the row's token, as a one-hot row."""
    listed = [each for own in updates for each in own]
    most_rank, width = max(len(each.down) for each in listed), sums.width
    hidden = memory.scratch("adapters' hidden", 4 * memory.max_rows * 2 * most_rank)
    key = "factors", *(id(each.down) for each in listed)  # A looped model keeps them once.
    factors = memory.shared(key, partial(_place_factors, memory, updates))
    common: dict[str, Argument] = {
        "rows": Raw(memory.rows, "Rows"),
        "factors": Raw(factors, "array<u32>"),
        "n_adapters": len(updates),
        "most_rank": most_rank,
        "is_half": listed[0].down.dtype == np.float16,
        "n_in": listed[0].down.shape[1],
    }
    down = bind(
        memory,
        shader("rows", reduction(memory), "low_rank", "lora_down", THREADS=THREADS),
        lambda n_rows: (most_rank, n_rows, 1 + (gate_sums is not None)),
        common | {"source": source, "is_table": not source, "hidden": Raw(hidden, is_written=True)},
    )
    epilogues = Epilogues()
    epilogue = memory.constant(pack_fields(*epilogues.add(projection, range(width))))
    vectors = epilogues.bindings(memory)
    code = shader("rows", "low_rank", "lora_up", THREADS=THREADS)
    arguments: dict[str, Argument] = {
        "out": projection.out,
        "sums": sums,
        "gate_sums": gate_sums,
        "hidden": Raw(hidden),
        "epilogue": Raw(epilogue, "Epilogue"),
        "width": width,
    }
    up = bind(
        memory,
        Shader(code.label, FINISH_WGSL + vector_reader(bool(vectors)) + code.source),
        lambda n_rows: (divide_up(width, THREADS), n_rows, 1),
        common | arguments | ({"vectors": Raw(vectors[0])} if vectors else {}),
    )
    return [down, up]


def _place_factors(memory: MemoryPlan, updates: Updates) -> GpuBuffer:
    """An Update for each adapter's weight and gate, and then the factors that they point to."""
    headers = np.zeros((len(updates), 2, _HEADER_WORDS), np.uint32)
    pieces: list[NDArray[np.uint32]] = [headers.reshape(-1)]
    for adapter, own in enumerate(updates):
        for each in own:
            down, up = (factor.reshape(-1).view(np.uint32) for factor in (each.down, each.up))
            start, scale = sum(map(len, pieces)), np.float32(each.scale).view(np.uint32)
            headers[adapter, int(each.is_gate)] = len(each.down), start, start + len(down), scale
            pieces += [down, up]
    return memory.constant(np.concatenate(pieces))
