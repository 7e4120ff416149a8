"""The KV pool: how many pages each cache group has, where they lie, and which are free."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nybble import _core
from nybble.backends.base import CacheGroup
from nybble.backends.cpu.cache import head_size
from nybble.backends.gpu.device import Copy
from nybble.backends.gpu.memory import GpuBuffer, MemoryPlan
from nybble.errors import ResourceError
from nybble.models.state import BLOCK_TOKENS, Indexed, KVSlot, SlotGroup

PAGE_BLOCKS = _core.PAGE_TOKENS // BLOCK_TOKENS
_QUAD_BYTES = {"int8": 4, "float16": 8, "float32": 16}
# A chat needs the window at its reply's end, and a snapshot of the one at its prompt's end. The
# pages of the longest step come on top.
_LEAST_WINDOWS = 2
# Short sequences need as many windowed pages as others, so a large pool has more than that.
_WINDOWED_SHARE = 4


def count_pages(window: int | None, n_pages: int, max_rows: int) -> int:
    """A group's part of a pool in which the layers without a window have `n_pages`."""
    if window is None:
        return n_pages
    n_least = _LEAST_WINDOWS * (window + _core.SEGMENT_TOKENS) + max_rows
    return min(n_pages, max(-(-n_least // _core.PAGE_TOKENS), n_pages // _WINDOWED_SHARE))


@dataclass(frozen=True)
class Bank:
    """The pages of one slot's heads, or of its index, that fit in one binding."""

    gpu_buffer: GpuBuffer
    group: int
    pages: range
    page_bytes: int
    kv: str  # the type of its values
    n_heads: int
    size: int  # of a head
    is_latent: bool = False

    @property
    def head_quads(self) -> int:
        return self.page_bytes // self.n_heads // _QUAD_BYTES[self.kv]


class Pool:
    """The banks of a Plan's slots."""

    def __init__(
        self, memory: MemoryPlan, slot_groups: Sequence[SlotGroup], kv: str, n_pages: int
    ) -> None:
        self._memory = memory
        self.heads: dict[KVSlot, list[Bank]] = {}
        self.indexes: dict[KVSlot, list[Bank]] = {}
        self.banks: list[Bank] = []
        self.groups: list[CacheGroup] = []
        self._borrowed: dict[tuple[int, int], list[Bank]] = {}
        for group, each in enumerate(slot_groups):
            n_own = count_pages(each.window, n_pages, memory.max_rows)
            for slot in each.slots:
                shape = kv, slot.n_kv_heads, head_size(slot), not slot.value_size
                self.heads[slot] = self._cut(group, n_own, _count_page_bytes(*shape), *shape)
                self.banks += self.heads[slot]
                if isinstance(slot, Indexed):
                    shape = "float16", 1, slot.index_size, False
                    page_bytes = -(-slot.index_size // 4) * PAGE_BLOCKS * _QUAD_BYTES["float16"]
                    self.indexes[slot] = self._cut(group, n_own, page_bytes, *shape)
                    self.banks += self.indexes[slot]
            page_bytes = sum(bank.page_bytes for bank in self._holding(group, 0))
            self.groups.append(CacheGroup(page_bytes, each.window, n_own))
        # A buffer cannot be copied to itself, so a page passes through this one.
        self.relay = GpuBuffer(max((bank.page_bytes for bank in self.banks), default=16), "scratch")

    def borrow(self, n_heads: int, size: int) -> list[Bank]:
        """Pages for the keys and values of a step's rows, which an encoder's layers use in turn."""
        if (n_heads, size) not in self._borrowed:
            shape = "float32", n_heads, size, False
            n_pages = -(-self._memory.max_rows // _core.PAGE_TOKENS)
            banks = self._borrowed[n_heads, size] = self._cut(
                0, n_pages, _count_page_bytes(*shape), *shape
            )
            for bank in banks:
                bank.gpu_buffer.kind = "scratch"
        return self._borrowed[n_heads, size]

    def copies(self, group: int, source: int, target: int) -> Iterator[Copy]:
        """What copies a page."""
        for old, new in zip(
            self._holding(group, source), self._holding(group, target), strict=True
        ):
            size = old.page_bytes
            yield old.gpu_buffer, old.pages.index(source) * size, self.relay, 0, size
            yield self.relay, 0, new.gpu_buffer, new.pages.index(target) * size, size

    def _holding(self, group: int, page: int) -> list[Bank]:
        return [bank for bank in self.banks if bank.group == group and page in bank.pages]

    def _cut(
        self,
        group: int,
        n_pages: int,
        page_bytes: int,
        kv: str,
        n_heads: int,
        size: int,
        is_latent: bool,
    ) -> list[Bank]:
        most = max(1, self._memory.capabilities.binding_bytes // page_bytes)
        shares = [range(n_pages)[i : i + most] for i in range(0, n_pages, most)]
        shape = kv, n_heads, size, is_latent
        return [
            Bank(GpuBuffer(len(pages) * page_bytes, "kv"), group, pages, page_bytes, *shape)
            for pages in shares
        ]


def _count_page_bytes(kv: str, n_heads: int, size: int, is_latent: bool) -> int:
    quads = (1 if is_latent else 2) * -(-size // 4) + (2 if kv == "int8" else 0)
    head_bytes = quads * _core.PAGE_TOKENS * _QUAD_BYTES[kv]
    if kv == "float32":
        return n_heads * head_bytes
    # A page is no smaller than on the CPU, so that a cache budget buys as many on both.
    return n_heads * max(head_bytes, _core.page_head_bytes(_core.KVType[kv], size, is_latent))


class FreePages:
    """Hands out the pages of groups that have a fixed number, lowest first."""

    def __init__(self, groups: Sequence[CacheGroup]) -> None:
        self._groups = groups
        self._free = [list(range(group.n_pages or 0)) for group in groups]

    def take(self, group: int) -> int:
        if not self._free[group]:
            n_tokens = (self._groups[group].n_pages or 0) * _core.PAGE_TOKENS
            raise ResourceError(
                f"The GPU's KV cache is full ({n_tokens} tokens). "
                "Raise cache_budget, or run fewer sequences at once."
            )
        return heapq.heappop(self._free[group])

    def give_back(self, group: int, page: int) -> None:
        heapq.heappush(self._free[group], page)
