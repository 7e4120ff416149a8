"""What the engine needs from a back end."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

# One sequence's share of a step: (tokens, position of the first, page table, n_logits).
# The page table covers every position up to the last token's. Logits are returned for the last
# n_logits tokens. A plain tuple, because one is built for every token generated.
Chunk = tuple[list[int], int, list[int], int]


class Backend(Protocol):
    """Not thread-safe: the engine makes one call at a time."""

    n_vocab: int
    page_tokens: int  # positions in a KV page
    page_bytes: int
    max_step_tokens: int  # the most tokens that the chunks of one step may add up to
    is_sparse: bool  # whether a prompt's positions are computed differently from later ones

    def allocate_page(self) -> int:
        """A page for any sequence, with undefined contents. Raises ResourceError."""

    def free_page(self, page: int) -> None: ...

    def copy_page(self, source: int, target: int) -> None: ...

    def step(
        self,
        chunks: Sequence[Chunk],
        logits: NDArray[np.float32],
        should_stop: Callable[[], bool],
        n_prompts: Sequence[int] = (),
    ) -> bool:
        """Write the chunks' K and V to their pages, and fill `logits` in the chunks' order.

        `n_prompts` has each chunk's first sparse position. Without it, all positions are dense.
        `logits` is C-contiguous, [at least the sum of n_logits, n_vocab]. The GIL is released.
        About every 50 ms the step checks for signals and calls `should_stop`. It returns False
        once that is true, and raises what a signal handler or the callback raises. The positions
        that such a step was writing are then undefined; earlier ones are untouched.
        """

    def close(self) -> None:
        """Free the weights, pages and threads now, without the garbage collector's help."""
