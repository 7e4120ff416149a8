"""The KV cache's buffers, and the dispatches of StoreKV and Attend."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from nybble import _core
from nybble.backends.cpu.cache import head_size
from nybble.backends.gpu.memory import Dispatch, GpuBuffer, MemoryPlan, Shader, row_stride
from nybble.backends.gpu.steps import StepLayout
from nybble.backends.gpu.wgsl import reduction, shader, uniform
from nybble.models.operations import Attend, Buffer, Rope, StoreKV
from nybble.models.state import KVSlot

_THREADS = _core.PAGE_TOKENS
_TILE_QUERIES = 4
# With few rows, a context is split until there are about this many workgroups.
_ENOUGH_WORKGROUPS = 512
_MOST_SPLITS = 32
_NO_WINDOW = 2**32 - 1
_LOG2_E = math.log2(math.e)


@dataclass(frozen=True)
class Bank:
    """The pages of one slot that fit in one binding."""

    gpu_buffer: GpuBuffer
    pages: range
    page_bytes: int


class Cache:
    def __init__(self, memory: MemoryPlan, layout: StepLayout, kv: str, n_pages: int) -> None:
        self._memory, self._layout, self._kv, self._n_pages = memory, layout, kv, n_pages
        self._quad_bytes = 4 if kv == "int8" else 8
        self.banks: dict[KVSlot, list[Bank]] = {}

    def store(self, op: StoreKV) -> list[Dispatch]:
        code, n_kv_heads = self._shader("store_kv", op.slot), op.slot.n_kv_heads
        value = self._memory.buffer(op.value)
        return [
            Dispatch(
                code,
                (*self._common(op.slot, bank, op.key, op.rope), value, bank.gpu_buffer),
                lambda n_rows: (n_kv_heads, n_rows, 1),
            )
            for bank in self._banks(op.slot)
        ]

    def attend(self, op: Attend) -> list[Dispatch]:
        memory, slot = self._memory, op.slot
        group_heads, most_splits = op.n_heads // slot.n_kv_heads, min(_MOST_SPLITS, self._n_pages)
        grids, most_workgroups = _grids(slot.n_kv_heads, group_heads, most_splits, memory.max_rows)
        partials = memory.scratch("attention", most_workgroups * (head_size(slot) + 2) * 16)
        scoring = uniform(
            memory,
            group_heads,
            min(op.window or _NO_WINDOW, _NO_WINDOW),
            op.log_length or 0,
            float(op.scale) * _LOG2_E,
            float(op.soft_cap or 0) * _LOG2_E,
        )
        by_head = np.zeros(op.n_heads) if op.slopes is None else op.slopes * _LOG2_E
        slopes = memory.shared(
            ("slopes", by_head.tobytes()), lambda: memory.constant(by_head.astype(np.float32))
        )
        dispatches = [
            Dispatch(
                self._shader("attend", slot),
                (
                    *self._common(slot, bank, op.query, op.rope),
                    scoring,
                    slopes,
                    bank.gpu_buffer,
                    partials,
                ),
                grids.__getitem__,
            )
            for bank in self._banks(slot)
        ]
        merging = uniform(
            memory, group_heads, row_stride(op.out.width), most_splits, _ENOUGH_WORKGROUPS
        )
        merge = Dispatch(
            shader(
                "rows",
                "heads",
                "merge",
                THREADS=_THREADS,
                SIZE=head_size(slot),
                IS_INT8=self._kv == "int8",
            ),
            (merging, memory.rows, partials, memory.buffer(op.out)),
            lambda n_rows: (*grids[n_rows][1:], 1),
        )
        return [*dispatches, merge]

    def _shader(self, name: str, slot: KVSlot) -> Shader:
        parts = "rows", reduction(self._memory), f"kv_{self._kv}", "heads", "cache", name
        return shader(*parts, THREADS=_THREADS, SIZE=head_size(slot))

    def _common(
        self, slot: KVSlot, bank: Bank, source: Buffer, rope: Rope | None
    ) -> tuple[GpuBuffer, ...]:
        """The bindings of shaders/cache.wgsl."""
        rotation = (0, 0, False)
        if rope:
            rotation = len(rope.frequencies), self._layout.angle_starts[rope], rope.adjacent
        fields = uniform(
            self._memory,
            bank.pages.start,
            len(bank.pages),
            slot.n_kv_heads,
            bank.page_bytes // slot.n_kv_heads // self._quad_bytes,
            row_stride(source.width),
            *rotation,
        )
        return fields, self._memory.rows, self._layout.words, self._memory.buffer(source)

    def _banks(self, slot: KVSlot) -> list[Bank]:
        if slot not in self.banks:
            quads = 2 * -(-head_size(slot) // 4) + (2 if self._kv == "int8" else 0)
            # A page is no smaller than on the CPU, so that a cache budget buys as many on both.
            page_bytes = slot.n_kv_heads * max(
                quads * _core.PAGE_TOKENS * self._quad_bytes,
                _core.page_head_bytes(_core.KVType[self._kv], head_size(slot)),
            )
            most = max(1, self._memory.capabilities.binding_bytes // page_bytes)
            shares = [range(self._n_pages)[i : i + most] for i in range(0, self._n_pages, most)]
            self.banks[slot] = [
                Bank(GpuBuffer(len(pages) * page_bytes, "kv"), pages, page_bytes)
                for pages in shares
            ]
        return self.banks[slot]


@cache
def _grids(
    n_kv_heads: int, group_heads: int, most_splits: int, max_rows: int
) -> tuple[dict[int, tuple[int, int, int]], int]:
    """(splits, KV heads, tiles) for each number of rows, and the largest product.

    The context's length plays no part, so a step can be encoded before it is known.
    """
    grids = {}
    for n_rows in range(1, max_rows + 1):
        n_tiles = -(-n_rows * group_heads // _TILE_QUERIES)
        n_splits = max(1, min(most_splits, _ENOUGH_WORKGROUPS // (n_kv_heads * n_tiles)))
        grids[n_rows] = n_splits, n_kv_heads, n_tiles
    return grids, max(map(math.prod, grids.values()))
