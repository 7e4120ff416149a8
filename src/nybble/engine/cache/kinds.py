"""The kinds of state that a sequence can have, and the memory that each takes."""

from __future__ import annotations

from bisect import bisect_right
from typing import cast

from nybble.backends.base import Backend, HostMemory

UNLIMITED = 2**31 - 1  # tokens


class PagedGroup:
    """A group of KV slots that keeps every position."""

    def __init__(self, backend: Backend, group: int) -> None:
        self.group = group
        self.label = f"kv{group}"  # It ends the names of its files on disk.
        self.block_bytes = backend.groups[group].page_bytes
        self.n_pages = backend.groups[group].n_pages or UNLIMITED
        self._backend = backend
        self._page_tokens = backend.page_tokens

    def first_page(self, position: int) -> int:
        """The index of the first page that the token at `position` reads."""
        return 0

    def n_ahead(self) -> int:
        """For how many of the tokens that are yet to be computed pages are set aside."""
        return UNLIMITED

    def most_pages(self, n_tokens: int) -> int:
        """The most pages that a sequence needs at once on its way to `n_tokens`."""
        return -(-n_tokens // self._page_tokens)

    def allocate(self) -> int:
        return self._backend.allocate_page(self.group)

    def free(self, page: int) -> None:
        self._backend.free_page(self.group, page)

    def copy(self, source: int, target: int) -> None:
        self._backend.copy_page(self.group, source, target)

    def memory(self, page: int) -> memoryview:
        return cast(HostMemory, self._backend).page_memory(self.group, page)


class WindowedGroup(PagedGroup):
    """A group that needs only the segments that its window touches."""

    def __init__(self, backend: Backend, group: int, window: int) -> None:
        super().__init__(backend, group)
        self._window = window
        self._segment_tokens = backend.segment_tokens

    def first_page(self, position: int) -> int:
        n_segments = max(0, position + 1 - self._window) // self._segment_tokens
        return n_segments * self._segment_tokens // self._page_tokens

    def n_ahead(self) -> int:
        return self._backend.max_step_tokens

    def most_pages(self, n_tokens: int) -> int:
        n_behind = self._window - 1 + self._segment_tokens - 1
        return super().most_pages(min(n_tokens, n_behind + self.n_ahead()))


class RecurrentStates:
    """All the recurrent slots together. Their state is valid at one position only."""

    label = "state"

    def __init__(self, backend: Backend) -> None:
        self.block_bytes = backend.state_bytes
        self._backend = backend

    def allocate(self) -> int:
        return self._backend.allocate_state()

    def free(self, state: int) -> None:
        self._backend.free_state(state)

    def memory(self, state: int) -> memoryview:
        return cast(HostMemory, self._backend).state_memory(state)


class Footprint:
    """A back end's kinds of state, and what a sequence takes of them all."""

    def __init__(self, backend: Backend) -> None:
        self.groups = [
            PagedGroup(backend, index) if window is None else WindowedGroup(backend, index, window)
            for index, (_, window, _) in enumerate(backend.groups)
        ]
        self.windowed = [group for group in self.groups if isinstance(group, WindowedGroup)]
        self.unwindowed = [group for group in self.groups if group not in self.windowed]
        self.fixed = [group for group in self.groups if group.n_pages != UNLIMITED]
        self.recurrent = RecurrentStates(backend) if backend.state_bytes else None

    def bytes_for(self, n_tokens: int) -> int:
        """The most that a sequence takes on its way to `n_tokens`."""
        n_bytes = sum(group.most_pages(n_tokens) * group.block_bytes for group in self.groups)
        # A step reads one recurrent state and writes another.
        return n_bytes + (2 * self.recurrent.block_bytes if self.recurrent else 0)

    def pool_bytes(self, n_tokens: int) -> int:
        """The same, with the pages that fixed pools have beyond those."""
        spare = ((g.n_pages - g.most_pages(n_tokens)) * g.block_bytes for g in self.fixed)
        return self.bytes_for(n_tokens) + sum(spare)

    def longest(self, n_bytes: int) -> int:
        """The most tokens that a sequence can have within `n_bytes`."""

        def is_too_long(n_tokens: int) -> bool:
            pools = (group.most_pages(n_tokens) > group.n_pages for group in self.fixed)
            return self.bytes_for(n_tokens) > n_bytes or any(pools)

        return bisect_right(range(1, UNLIMITED), False, key=is_too_long)
