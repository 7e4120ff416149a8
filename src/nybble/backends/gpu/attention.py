"""The dispatches of StoreKV and Attend."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from nybble import _core
from nybble.backends.gpu.fusing import offer_rounding
from nybble.backends.gpu.memory import ANY_ROWS, Dispatch, GpuBuffer, MemoryPlan, Shader, row_stride
from nybble.backends.gpu.pages import Bank
from nybble.backends.gpu.steps import StepLayout
from nybble.backends.gpu.wgsl import reduction, shader, uniform
from nybble.errors import UnsupportedError
from nybble.models.operations import Attend, Buffer, Rope, StoreKV, Vector

THREADS = _core.PAGE_TOKENS
# With few rows, a context is split until there are about this many workgroups.
_ENOUGH_WORKGROUPS = 512
_MOST_SPLITS = 64
# A step of more rows than this is mostly prompts, whose neighbouring queries read the same keys.
_MOST_DECODED_ROWS = 64
_LEAST_WIDE_TILES = 128
# A tile's queries take 8 KB of workgroup memory at most, and its sums 64 registers a thread.
_MOST_FOURS, _TILE_DIMENSIONS = 4, 512
_MOST_MERGING_THREADS = 128
_FAR = 2**30
_NO_SINK = -1e30
_LOG2_E = math.log2(math.e)


@dataclass(frozen=True)
class _Tiling:
    """The context's length plays no part in a grid, so a step can be encoded before it is known."""

    n_kv_heads: int
    group_heads: int
    most_splits: int
    n_fours: int  # A tile has four times as many queries.
    row_counts: range

    def attending(self, n_rows: int) -> tuple[int, int, int]:
        n_tiles = -(-n_rows * self.group_heads // (4 * self.n_fours))
        n_splits = min(self.most_splits, _ENOUGH_WORKGROUPS // (self.n_kv_heads * n_tiles))
        return max(1, n_splits), self.n_kv_heads, n_tiles

    def merging(self, n_rows: int) -> tuple[int, int, int]:
        return self.n_kv_heads, -(-n_rows * self.group_heads // 4), 1

    @property
    def most_partials(self) -> int:
        n_unsplit = self.n_kv_heads * self.attending(self.row_counts[-1])[2]
        return self.n_fours * max(n_unsplit, min(_ENOUGH_WORKGROUPS, n_unsplit * self.most_splits))


def store(
    memory: MemoryPlan, layout: StepLayout, op: StoreKV, banks: Sequence[Bank]
) -> list[Dispatch]:
    code = bank_shader(banks[0], reduction(memory), "store_kv")
    value, n_kv_heads = memory.buffer(op.value), op.slot.n_kv_heads
    return [
        Dispatch(
            code,
            (*bank_bindings(memory, layout, bank, op.key, op.rope), value, bank.gpu_buffer),
            lambda n_rows: (n_kv_heads, n_rows, 1),
        )
        for bank in banks
    ]


def attend(
    memory: MemoryPlan,
    layout: StepLayout,
    op: Attend,
    banks: Sequence[Bank],
    ahead: int | None = None,
) -> list[Dispatch]:
    """A query sees the later rows that the step shows it, but only `ahead` of them."""
    assert not (op.blocks and op.relative)
    size, group_heads = banks[0].size, op.n_heads // op.slot.n_kv_heads
    if -(-memory.max_rows * max(group_heads, 4) // 4) > ANY_ROWS[-1]:
        raise UnsupportedError(
            f"A step of {memory.max_rows:,} tokens is more than a GPU can start at once. "
            'Lower the context, or use device="cpu".'
        )
    extra = op.relative.mixes if op.relative else op.blocks or op.query
    profiles = op.relative.profiles if op.relative else np.zeros((0, 1), np.float32)
    slopes = np.zeros(op.n_heads, np.float32) if op.slopes is None else op.slopes
    scoring = (
        uniform(
            memory,
            group_heads,
            min(op.window or 0, _FAR),
            _FAR if ahead is None else min(ahead, _FAR),
            op.log_length or 0,
            float(op.scale) * _LOG2_E,
            float(op.soft_cap or 0) * _LOG2_E,
            extra.width,
            *profiles.shape,
        ),
        _shared_floats(memory, np.concatenate([slopes, profiles.ravel()]) * _LOG2_E),
        memory.buffer(extra),
    )
    if op.sink_scores:
        sinks, sinks_stride = memory.buffer(op.sink_scores), row_stride(op.sink_scores.width)
    else:
        by_head = np.full(op.n_heads, _NO_SINK) if op.sinks is None else op.sinks
        sinks, sinks_stride = _shared_floats(memory, by_head), 0
    merge = shader(
        "rows",
        "heads",
        "queries",
        "merge",
        THREADS=min(row_stride(size), _MOST_MERGING_THREADS),
        SIZE=size,
        FOURS=1,
        IS_INT8=banks[0].kv == "int8",
    )

    dispatches = []
    for tiling in _choose_tilings(op, banks[-1].pages.stop, memory.max_rows):
        partials = memory.scratch("attention", tiling.most_partials * (size + 2) * 16)
        code = bank_shader(
            banks[0],
            *(reduction(memory), "queries", "scores", "attend"),
            FOURS=tiling.n_fours,
            PARTS=-(-size // (4 * THREADS)),
            IS_SPARSE=op.blocks is not None,
            IS_RELATIVE=op.relative is not None,
        )
        for bank in banks:
            common = bank_bindings(memory, layout, bank, op.query, op.rope)
            bindings = (*common, *scoring, bank.gpu_buffer, partials)
            dispatches.append(Dispatch(code, bindings, tiling.attending, tiling.row_counts))
        strides = row_stride(op.out.width), sinks_stride
        splitting = tiling.n_fours, tiling.most_splits, _ENOUGH_WORKGROUPS
        merging = uniform(memory, group_heads, *strides, *splitting)
        out = memory.buffer(op.out)
        bindings = (merging, memory.rows, sinks, partials, out)
        dispatch = Dispatch(merge, bindings, tiling.merging, tiling.row_counts)
        may_round = size % 32 == 0 and tiling.n_fours == 1
        dispatches.append(offer_rounding(memory, dispatch, out if may_round else None))
    return dispatches


def _choose_tilings(op: Attend, n_pages: int, max_rows: int) -> list[_Tiling]:
    """Tiles of four queries, and wider ones for the steps that have enough to fill a GPU."""
    n_kv_heads = op.slot.n_kv_heads
    tiling = partial(_Tiling, n_kv_heads, op.n_heads // n_kv_heads, min(_MOST_SPLITS, n_pages))
    n_fours = min(_MOST_FOURS, _TILE_DIMENSIONS // op.slot.key_size)
    first_wide = max(_MOST_DECODED_ROWS + 1, _LEAST_WIDE_TILES * 4 * n_fours // op.n_heads)
    if op.blocks or n_fours < 2 or first_wide > max_rows:
        return [tiling(1, range(1, max_rows + 1))]
    return [tiling(1, range(1, first_wide)), tiling(n_fours, range(first_wide, max_rows + 1))]


def bank_shader(bank: Bank, *parts: str, **constants: int | bool) -> Shader:
    """A shader that begins with shaders/cache.wgsl."""
    common = {"THREADS": THREADS, "SIZE": bank.size, "IS_LATENT": bank.is_latent, "FOURS": 1}
    return shader("rows", f"kv_{bank.kv}", "heads", "cache", *parts, **common | constants)


def bank_bindings(
    memory: MemoryPlan,
    layout: StepLayout,
    bank: Bank,
    source: Buffer,
    rope: Rope | None,
    lag: int = 0,
) -> tuple[GpuBuffer, ...]:
    """The bindings of shaders/cache.wgsl. Rows turn as for the position `lag` before their own."""
    rotation = (0, 0, False)
    if rope:
        rotation = len(rope.frequencies), layout.angle_starts[rope, lag], rope.adjacent
    pages = bank.group, bank.pages.start, len(bank.pages)
    fields = uniform(memory, *pages, bank.n_heads, bank.head_quads, source.width, *rotation)
    return fields, memory.rows, layout.words, memory.buffer(source)


def _shared_floats(memory: MemoryPlan, values: Vector) -> GpuBuffer:
    floats = values.astype(np.float32)
    return memory.shared(("floats", floats.tobytes()), lambda: memory.constant(floats))
