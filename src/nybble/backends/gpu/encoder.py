"""The dispatches of an encoder's own operations."""

from __future__ import annotations

from collections.abc import Callable

from nybble.backends.gpu import attention
from nybble.backends.gpu.attention import THREADS
from nybble.backends.gpu.memory import Dispatch, MemoryPlan, row_stride
from nybble.backends.gpu.pages import Pool
from nybble.backends.gpu.steps import StepLayout
from nybble.backends.gpu.wgsl import shader, uniform
from nybble.models.operations import (
    AddTokenTypes,
    Attend,
    Buffer,
    EncoderAttend,
    StoreKV,
    WriteAngles,
)
from nybble.models.state import Paged


def attend(memory: MemoryPlan, layout: StepLayout, op: EncoderAttend, pool: Pool) -> list[Dispatch]:
    """The keys and values go to pages, where a decoder's shaders read them side by side."""
    size = op.head_size
    slot = Paged(op.key.width // size, size, size)
    banks = pool.borrow(slot.n_kv_heads, size)
    window = None if op.radius is None else op.radius + 1
    reading = Attend(op.query, op.out, slot, None, op.query.width // size, op.scale, window)
    return [
        *([_rotate(memory, op, op.angles)] if op.angles else []),
        *attention.store(memory, layout, StoreKV(op.key, op.value, slot, None), banks),
        *attention.attend(memory, layout, reading, banks, op.radius),
    ]


def _rotate(memory: MemoryPlan, op: EncoderAttend, angles: Buffer) -> Dispatch:
    n_pairs, part_size = angles.width // (2 * op.n_axes), op.head_size // op.n_axes
    widths = op.query.width, op.key.width
    shape = n_pairs, part_size, op.n_axes, row_stride(angles.width)
    return Dispatch(
        shader("rotate", THREADS=THREADS),
        (
            uniform(memory, *shape, *widths, *map(row_stride, widths)),
            *map(memory.buffer, (angles, op.query, op.key)),
        ),
        _threads_for_each_row(op.query.width // part_size * n_pairs),
    )


def write_angles(memory: MemoryPlan, layout: StepLayout, op: WriteAngles) -> list[Dispatch]:
    width = op.out.width
    fields = uniform(memory, width, row_stride(width), layout.angle_starts[op.rope, 0])
    bindings = (fields, memory.rows, layout.words, memory.buffer(op.out))
    code = shader("rows", "write_angles", THREADS=THREADS)
    return [Dispatch(code, bindings, _threads_for_each_row(width))]


def add_token_types(memory: MemoryPlan, op: AddTokenTypes) -> list[Dispatch]:
    width = op.out.width
    fields = uniform(memory, width, row_stride(width), width * (len(op.table) > 1))
    bindings = (fields, memory.rows, memory.constant(op.table[:2]), memory.buffer(op.out))
    code = shader("rows", "add_token_types", THREADS=THREADS)
    return [Dispatch(code, bindings, _threads_for_each_row(width))]


def _threads_for_each_row(n_threads: int) -> Callable[[int], tuple[int, int, int]]:
    return lambda n_rows: (-(-n_threads // THREADS), n_rows, 1)
