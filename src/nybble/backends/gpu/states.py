"""The pool of recurrent states on the device, and what a step tells the shaders of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from nybble.backends.base import NO_STATE, Backend, Chunk
from nybble.backends.gpu.memory import Dispatch, GpuBuffer
from nybble.errors import ResourceError

# A running sequence takes two, and its snapshots for a retry and for a chat's next turn two more.
USUAL_STATES = 4
# The shaders log what a step's first rows did to the state. The longest draft has this many.
LOGGED_ROWS = 16
_FIELDS = 4  # of a Run in shaders/runs.wgsl


class StatePool:
    """A state is one place in each slot's buffer."""

    def __init__(self, n_states: int, max_rows: int) -> None:
        self.n_states = n_states
        self.state_bytes = 0
        self.runs = GpuBuffer(4 * _FIELDS * (1 + max_rows), "scratch")
        self.replays: list[Dispatch] = []  # They advance one run's state from the logs alone.
        self._free = list(reversed(range(n_states)))

    def add_slot(self, n_floats: int) -> GpuBuffer:
        self.state_bytes += 4 * n_floats
        return GpuBuffer(4 * n_floats * self.n_states, "kv")

    def add_log(self, row_floats: int) -> GpuBuffer:
        return GpuBuffer(4 * LOGGED_ROWS * row_floats, "scratch")

    def allocate(self) -> int:
        if not self._free:
            raise ResourceError(
                f"All {self.n_states} recurrent states on the GPU are in use. "
                "Raise cache_budget, or run fewer sequences at once."
            )
        return self._free.pop()

    def free(self, state: int) -> None:
        self._free.append(state)

    def pack(self, chunks: Sequence[Chunk], first_row: int = 0) -> NDArray[np.int32]:
        """The contents of `runs`. Raises ValueError for a state that does not exist."""
        words = [len(chunks)]
        for chunk in chunks:
            n_states = self.n_states
            if not (NO_STATE <= chunk.state < n_states and 0 <= chunk.next_state < n_states):
                raise ValueError("A chunk names a recurrent state that does not exist.")
            words += [first_row, len(chunk.tokens), chunk.state, chunk.next_state]
            first_row += len(chunk.tokens)
        return np.array(words, np.int32)


def is_logged(chunks: Sequence[Chunk]) -> bool:
    return sum(len(chunk.tokens) for chunk in chunks) <= LOGGED_ROWS


def shorten(chunk: Chunk, n_tokens: int) -> Chunk:
    return replace(chunk, tokens=chunk.tokens[:n_tokens], n_outputs=0, is_draft=False)


def run_again(backend: Backend, chunk: Chunk, n_tokens: int) -> None:
    """Rewind a chunk of a step that was too long for the logs."""
    no_logits = np.empty((0, backend.n_vocab), np.float32)
    backend.step([shorten(chunk, n_tokens)], no_logits, lambda: False)
