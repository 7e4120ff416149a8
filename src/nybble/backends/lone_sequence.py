"""One sequence on a back end without the engine, for measurements."""

from __future__ import annotations

from itertools import cycle, islice

from nybble.backends.base import NO_STATE, Backend, Chunk


class LoneSequence:
    """Holds pages for `n_positions` and two recurrent states, until it is closed."""

    def __init__(self, backend: Backend, n_positions: int) -> None:
        self._backend = backend
        n_pages = -(-n_positions // backend.page_tokens)
        # A fixed pool has fewer pages for a window, which then takes them in turn.
        self._pages = [
            [backend.allocate_page(index) for _ in range(n_pages)[: group.window and group.n_pages]]
            for index, group in enumerate(backend.groups)
        ]
        self._page_tables = [list(islice(cycle(pages), n_pages)) for pages in self._pages]
        self._states = [
            backend.allocate_state() if backend.state_bytes else NO_STATE for _ in range(2)
        ]

    def chunk(self, tokens: list[int], start: int, n_outputs: int) -> Chunk:
        """The next chunk. Unless it starts at 0, it reads the state that the last one wrote."""
        self._states.reverse()
        state = self._states[0] if start else NO_STATE
        return Chunk(
            tokens, start, self._page_tables, n_outputs, state=state, next_state=self._states[1]
        )

    def close(self) -> None:
        for group, table in enumerate(self._pages):
            for page in table:
                self._backend.free_page(group, page)
        for state in self._states if self._backend.state_bytes else ():
            self._backend.free_state(state)
