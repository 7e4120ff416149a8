"""Compiling a Plan into buffers and dispatches, which needs no device."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from nybble.backends.base import USUAL_STEP_TOKENS
from nybble.backends.cpu.layouts import Storages
from nybble.backends.gpu import attention, encoder, products, recurrent, rowwise, sparse_attention
from nybble.backends.gpu.fusing import fuse_rounding
from nybble.backends.gpu.lora import AdaptedEmbed
from nybble.backends.gpu.memory import (
    BufferView,
    Capabilities,
    Dispatch,
    GpuBuffer,
    MemoryPlan,
    row_stride,
)
from nybble.backends.gpu.pages import Pool
from nybble.backends.gpu.products import low_rank
from nybble.backends.gpu.products.heads import head_linear
from nybble.backends.gpu.scaling import compile_scaling
from nybble.backends.gpu.states import USUAL_STATES, StatePool
from nybble.backends.gpu.steps import StepLayout
from nybble.models import operations as ops
from nybble.models.plan import Plan

MAX_LOGIT_ROWS = 64
_MOST_STAGING_BYTES = 8 << 20  # beyond a step's own upload
_LEAST_READBACK_BYTES = 16
_REFUSAL = "The GPU back end", 'Use device="cpu".'


@dataclass(frozen=True)
class GpuFootprint:
    """Bytes on the device."""

    weights: int
    kv: int  # with the recurrent states
    scratch: int

    @property
    def total(self) -> int:
        return self.weights + self.kv + self.scratch


@dataclass(frozen=True)
class Program:
    memory: MemoryPlan
    layout: StepLayout
    dispatches: list[list[Dispatch]]  # for each operation
    read_bytes: list[int]  # the weights and KV that each operation may read
    first_wanted: int  # from this operation on, only the wanted rows are live
    logits_writer: int | None
    pool: Pool
    states: StatePool
    readback: GpuBuffer
    gpu_buffers: list[GpuBuffer]  # all that are allocated
    staging_bytes: int

    @property
    def footprint(self) -> GpuFootprint:
        sizes = {"weights": 0, "kv": 0, "scratch": self.staging_bytes}
        for gpu_buffer in self.gpu_buffers:
            sizes[gpu_buffer.kind] += gpu_buffer.n_bytes
        return GpuFootprint(**sizes)


def count_bytes(
    plan: Plan,
    storages: Storages,
    *,
    kv: str,
    activations: str,
    n_pages: int,
    capabilities: Capabilities,
    exported: Collection[ops.Buffer] = (),
    n_states: int = USUAL_STATES,
) -> GpuFootprint:
    """What a GpuBackend with the same arguments allocates."""
    return compile_plan(
        plan,
        storages,
        kv=kv,
        activations=activations,
        n_pages=n_pages,
        capabilities=capabilities,
        exported=exported,
        n_states=n_states,
    ).footprint


def compile_plan(
    plan: Plan,
    storages: Storages,
    *,
    kv: str,
    activations: str,
    n_pages: int,
    capabilities: Capabilities,
    exported: Collection[ops.Buffer] = (),
    n_states: int = USUAL_STATES,
) -> Program:
    operations = plan.operations
    max_rows = plan.max_rows or USUAL_STEP_TOKENS
    layout = StepLayout(plan, n_pages, max_rows)
    memory = MemoryPlan(
        capabilities,
        storages,
        activations == "int8",
        layout.all_rows,
        plan.logits,
        MAX_LOGIT_ROWS,
        max_rows,
    )
    pool = Pool(memory, plan.cache_groups, kv, n_pages)
    states = StatePool(n_states, max_rows)
    logits_writer = _find_logits_writer(plan)
    first_wanted = plan.row_selection
    if first_wanted is None:  # A piece that has the head but no SelectOutputRows lies after it.
        first_wanted = len(operations) if logits_writer is None else 0
    assert not any(op.slots_written() for op in operations[first_wanted:])

    dispatches = []
    for index, op in enumerate(operations):
        if index == first_wanted:
            memory.rows = layout.wanted_rows
        dispatches.append(_compile_operation(memory, layout, pool, states, op))
    dispatches = fuse_rounding(memory, operations, dispatches)

    if plan.is_encoder and any(plan.hidden in op.writes() for op in operations):
        exported = [*exported, *filter(None, [plan.hidden])]
    outputs = list(dict.fromkeys(memory.buffer(buffer) for buffer in exported))
    n_returned_bytes = sum(gpu_buffer.n_bytes for gpu_buffer in outputs)
    if logits_writer is not None:  # A step returns either logits or hidden states.
        widest = max(plan.logits.width, plan.hidden.width if plan.hidden else 0)
        n_returned_bytes += 4 * MAX_LOGIT_ROWS * row_stride(widest)
    readback = GpuBuffer(_LEAST_READBACK_BYTES + n_returned_bytes, "scratch")
    bound = [
        gpu_buffer
        for each in (*dispatches, states.replays)
        for dispatch in each
        for gpu_buffer in dispatch.bindings
    ]
    wholes = (
        gpu_buffer.whole if isinstance(gpu_buffer, BufferView) else gpu_buffer
        for gpu_buffer in bound
    )
    gpu_buffers = list(
        dict.fromkeys(
            [
                readback,
                pool.relay,
                *(bank.gpu_buffer for bank in pool.banks),
                layout.gpu_buffer,
                *outputs,
                *wholes,
            ]
        )
    )
    largest = max(
        gpu_buffer.n_bytes
        for gpu_buffer in gpu_buffers
        if gpu_buffer.kind != "kv" and gpu_buffer is not readback
    )
    staging_bytes = layout.gpu_buffer.n_bytes + min(_MOST_STAGING_BYTES, largest) // 16 * 16
    return Program(
        memory,
        layout,
        dispatches,
        list(map(_count_read_bytes, operations, dispatches)),
        first_wanted,
        logits_writer,
        pool,
        states,
        readback,
        gpu_buffers,
        staging_bytes,
    )


def _count_read_bytes(op: ops.Operation, dispatches: list[Dispatch]) -> int:
    if isinstance(op, ops.Embed | ops.StoreKV | ops.StoreIndex | ops.Convolve):
        return 0
    gpu_buffers = {gpu_buffer for dispatch in dispatches for gpu_buffer in dispatch.bindings}
    return sum(gpu_buffer.n_bytes for gpu_buffer in gpu_buffers if gpu_buffer.kind != "scratch")


def _find_logits_writer(plan: Plan) -> int | None:
    for index, op in enumerate(plan.operations):
        if plan.logits in op.writes():
            return index
    return None


def _compile_operation(
    memory: MemoryPlan, layout: StepLayout, pool: Pool, states: StatePool, op: ops.Operation
) -> list[Dispatch]:
    match op:
        case AdaptedEmbed():
            return low_rank.adapted_embed(memory, op)
        case ops.Linear() if low_rank.is_adapted(op):
            return low_rank.adapted_linear(memory, op)
        case ops.Embed():
            return products.embed(memory, op)
        case ops.Norm():
            return rowwise.norm(memory, op)
        case ops.Linear():
            return products.linear(memory, op)
        case ops.StoreKV():
            return attention.store(memory, layout, op, pool.heads[op.slot])
        case ops.Attend():
            return attention.attend(memory, layout, op, pool.heads[op.slot])
        case ops.StoreIndex():
            return sparse_attention.store_index(memory, layout, op, pool.indexes[op.slot])
        case ops.ChooseBlocks():
            return sparse_attention.choose_blocks(memory, layout, op, pool.indexes[op.slot])
        case ops.HeadLinear():
            return head_linear(memory, op)
        case ops.EncoderAttend():
            return encoder.attend(memory, layout, op, pool)
        case ops.WriteAngles():
            return encoder.write_angles(memory, layout, op)
        case ops.AddTokenTypes():
            return encoder.add_token_types(memory, op)
        case ops.Experts():
            return products.experts(memory, op)
        case ops.SelectOutputRows():
            return rowwise.select_rows(memory, op)
        case ops.Convolve():
            return recurrent.convolve(memory, states, op)
        case ops.DeltaRule():
            return recurrent.delta_rule(memory, states, op)
        case ops.SelectiveScan():
            return recurrent.selective_scan(memory, states, op)
    if (dispatches := compile_scaling(memory, op)) is None:
        raise op.unsupported_by(*_REFUSAL)
    return dispatches
