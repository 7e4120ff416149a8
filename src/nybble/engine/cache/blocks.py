"""Counts the references to KV pages and recurrent states, and frees those that have none."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from nybble.backends.base import NO_PAGE
from nybble.engine.cache.budget import Account
from nybble.engine.cache.kinds import PagedGroup, RecurrentStates
from nybble.errors import ResourceError

_PIECE_BYTES = 1 << 20  # Copying this much holds the GIL for a fraction of a millisecond.


@dataclass(slots=True, eq=False)
class CacheBlock:
    """A page or a recurrent state. Once it has been freed, its `id` is NO_PAGE."""

    kind: PagedGroup | RecurrentStates
    id: int = NO_PAGE
    n_users: int = 0  # the sequences that need it
    n_keepers: int = 0  # the entries of the prefix cache that hold it, all of which can be evicted
    lent: list[memoryview] | None = None

    def lend(self) -> list[memoryview]:
        """Its memory, in pieces that any thread may copy from or to, but must not slice.

        Such a copy holds the GIL throughout. So it is either done before `take_back`, or raises
        ValueError, and no lock is needed.
        """
        if self.lent is None:
            memory = self.kind.memory(self.id)
            starts = range(0, len(memory), _PIECE_BYTES)
            self.lent = [memory[start : start + _PIECE_BYTES] for start in starts]
        return self.lent

    def take_back(self) -> None:
        """Undo `lend`, before the memory is freed or overwritten."""
        for piece in self.lent or ():
            piece.release()
        self.lent = None


class BlockPool:
    """Not thread-safe. Every method but `transfer` passes over a block that has been freed."""

    def __init__(self, max_bytes: int, account: Account | None) -> None:
        self.max_bytes = max_bytes
        self.n_bytes = 0
        self.n_used: Counter[PagedGroup | RecurrentStates] = Counter()  # those that sequences need
        self._account = account
        self._holder = object()
        self._blocks: set[CacheBlock] = set()

    @property
    def used_bytes(self) -> int:
        return sum(kind.block_bytes * n for kind, n in self.n_used.items())

    def allocate(self, kind: PagedGroup | RecurrentStates) -> CacheBlock | None:
        """A block with one user, or None if there is no room for it."""
        n_bytes = self.n_bytes + kind.block_bytes
        if n_bytes > self.max_bytes:
            return None
        if self._account is not None and not self._account.claim(self._holder, n_bytes):
            return None
        block = CacheBlock(kind, n_users=1)
        try:
            block.id = kind.allocate()
        except ResourceError:  # The machine's limit is lower than the budget.
            self._set_bytes(self.n_bytes)
            return None
        self._blocks.add(block)
        self.n_bytes = n_bytes
        self.n_used[kind] += 1
        return block

    def use(self, block: CacheBlock) -> None:
        if block.id != NO_PAGE:
            block.n_users += 1
            if block.n_users == 1:
                self.n_used[block.kind] += 1

    def release(self, block: CacheBlock) -> None:
        if block.id != NO_PAGE:
            block.n_users -= 1
            if not block.n_users:
                self.n_used[block.kind] -= 1
                self._free_if_unwanted(block)

    def keep(self, block: CacheBlock) -> None:
        if block.id != NO_PAGE:
            block.n_keepers += 1

    def discard(self, block: CacheBlock) -> None:
        """Undo `keep`."""
        if block.id != NO_PAGE:
            block.n_keepers -= 1
            self._free_if_unwanted(block)

    def transfer(self, block: CacheBlock) -> CacheBlock:
        """Give a block's memory to its only user, to overwrite. To all others it looks freed."""
        block.take_back()
        heir = CacheBlock(block.kind, block.id, n_users=1)
        self._blocks.remove(block)
        self._blocks.add(heir)
        block.id = NO_PAGE
        return heir

    def take_back_all(self) -> None:
        for block in self._blocks:
            block.take_back()

    def clear(self) -> None:
        """Free every block, whatever an interrupted method has done to the counts."""
        self.take_back_all()
        while self._blocks:
            block = self._blocks.pop()
            block.kind.free(block.id)
        self.n_used.clear()
        self._set_bytes(0)

    def _free_if_unwanted(self, block: CacheBlock) -> None:
        if not block.n_users and not block.n_keepers:
            block.take_back()
            self._blocks.remove(block)
            block.kind.free(block.id)
            block.id = NO_PAGE
            self._set_bytes(self.n_bytes - block.kind.block_bytes)

    def _set_bytes(self, n_bytes: int) -> None:
        self.n_bytes = n_bytes
        if self._account is not None:
            self._account.record(self._holder, n_bytes)
