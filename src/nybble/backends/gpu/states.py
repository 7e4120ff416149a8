"""The pool of recurrent states on the device, and what a step tells the shaders of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from nybble.backends.base import NO_STATE, Backend, Chunk
from nybble.backends.gpu.memory import GpuBuffer
from nybble.errors import ResourceError

# A running sequence takes two, and its snapshots for a retry and for a chat's next turn two more.
USUAL_STATES = 4
_FIELDS = 4  # of a Run in shaders/runs.wgsl


class StatePool:
    """A state is one place in each slot's buffer."""

    def __init__(self, n_states: int, max_rows: int) -> None:
        self.n_states = n_states
        self.state_bytes = 0
        self.runs = GpuBuffer(4 * _FIELDS * (1 + max_rows), "scratch")
        self._free = list(reversed(range(n_states)))

    def add_slot(self, n_floats: int) -> GpuBuffer:
        self.state_bytes += 4 * n_floats
        return GpuBuffer(4 * n_floats * self.n_states, "kv")

    def allocate(self) -> int:
        if not self._free:
            raise ResourceError(
                f"All {self.n_states} recurrent states on the GPU are in use. "
                "Raise cache_budget, or run fewer sequences at once."
            )
        return self._free.pop()

    def free(self, state: int) -> None:
        self._free.append(state)

    def pack(self, chunks: Sequence[Chunk]) -> NDArray[np.int32]:
        """The contents of `runs`. Raises ValueError for a state that does not exist."""
        words, first_row = [len(chunks)], 0
        for chunk in chunks:
            n_states = self.n_states
            if not (NO_STATE <= chunk.state < n_states and 0 <= chunk.next_state < n_states):
                raise ValueError("A chunk names a recurrent state that does not exist.")
            words += [first_row, len(chunk.tokens), chunk.state, chunk.next_state]
            first_row += len(chunk.tokens)
        return np.array(words, np.int32)


def rewind(backend: Backend, chunk: Chunk, n_tokens: int) -> None:
    """Run the chunk's first tokens again. A log of their inputs would take memory from weights."""
    kept = replace(chunk, tokens=chunk.tokens[:n_tokens], n_outputs=0, is_draft=False)
    backend.step([kept], np.empty((0, backend.n_vocab), np.float32), lambda: False)
