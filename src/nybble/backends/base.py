"""What the engine needs from a back end."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

USUAL_STEP_TOKENS = 256  # Only a model with experts gains from longer steps.
NO_PAGE = -1  # stands in a page table for a page that its window has left behind
NO_STATE = -1  # stands for the recurrent state before the first token, which is all zeros
NO_ADAPTER = -1
ALL_DENSE = 2**31 - 1
NO_SECOND_TEXT = 2**31 - 1

# "hidden" is the final norm's output, which the head would turn into logits.
Output = Literal["logits", "hidden"]


class CacheGroup(NamedTuple):
    """The KV slots that share a window, and so a page table."""

    page_bytes: int
    window: int | None = None  # A query sees this many positions, its own included, or all.
    n_pages: int | None = None  # if the back end has allocated a fixed number


class Bidirectional(IntEnum):
    """The layers in which an image's tokens see the later ones of the same image."""

    NOWHERE = 0
    WINDOWED = 1
    EVERYWHERE = 2


@dataclass(eq=False, kw_only=True)
class ImageSpan:
    """Consecutive positions whose embeddings come from an image, and not from their tokens."""

    start: int
    n_tokens: int
    key: int  # This negative hash of the image stands for each of the tokens in the prefix cache.
    # With multimodal RoPE the tokens form a grid of this many columns. Pairs 1, 4, 7... of a head
    # then turn with the row and pairs 2, 5, 8... with the column, as far as these counts go.
    n_columns: int = 0
    n_row_pairs: int = 0
    n_column_pairs: int = 0
    bidirectional: Bidirectional = Bidirectional.NOWHERE  # If so, no chunk may end inside it.
    rows: NDArray[np.float32] | None = None  # [n_tokens, width], once a step needs them

    @property
    def end(self) -> int:
        return self.start + self.n_tokens

    def overlap(self, start: int, n_tokens: int) -> range:
        """Its positions among `n_tokens` from `start` on."""
        return range(max(start, self.start), min(start + n_tokens, self.end))


@dataclass(slots=True)
class Chunk:
    """One sequence's share of a step."""

    tokens: list[int]
    start: int  # the position of the first token
    # Each cache group has a table, which covers every position up to the last token's. A windowed
    # group may have NO_PAGE in the whole segments that lie before the first token's window.
    page_tables: Sequence[list[int]]
    n_outputs: int  # The step returns a row for each of this many tokens at the chunk's end.
    n_dense: int = ALL_DENSE  # With sparsity, this is the first position that skips weights.
    # The step reads the recurrent state at `start` from `state`, which it never changes and which
    # other chunks may share. It writes the state after the last token to `next_state`.
    state: int = NO_STATE
    next_state: int = NO_STATE
    is_draft: bool = False  # The step then keeps what `Backend.rewind_state` needs.
    images: Sequence[ImageSpan] = ()  # all those of the sequence, in order
    second_text: int = NO_SECOND_TEXT  # For a cross-encoder, a pair's second text starts here.
    adapter: int = NO_ADAPTER  # the number of the sequence's LoRA adapter


def image_rows(chunks: Sequence[Chunk]) -> dict[int, NDArray[np.float32]]:
    """The embeddings that images supply, by the first of the step's rows that each run fills."""
    found, first_row = {}, 0
    for chunk in chunks:
        for image in chunk.images:
            if positions := image.overlap(chunk.start, len(chunk.tokens)):
                assert image.rows is not None
                rows = image.rows[positions.start - image.start : positions.stop - image.start]
                found[first_row + positions.start - chunk.start] = rows
        first_row += len(chunk.tokens)
    return found


class ExpertCounts(NamedTuple):
    """A step uses an expert once, however many of its tokens have chosen it."""

    n_hits: int = 0  # uses of an expert that was in memory
    n_misses: int = 0
    n_read_bytes: int = 0


class ExpertSource(Protocol):
    """Reads experts from their files while a back end runs."""

    is_bounded: bool  # whether it evicts, and so never stops reading

    def counts(self) -> ExpertCounts:
        """Of all steps so far."""


class Backend(Protocol):
    """A model on a device. It is not thread-safe, so the engine makes one call at a time."""

    n_vocab: int
    hidden_size: int
    groups: Sequence[CacheGroup]  # A model without attention has none.
    page_tokens: int  # the positions in a page of any group
    segment_tokens: int  # Attention reads aligned runs of this many positions from their start.
    state_bytes: int  # the size of one sequence's recurrent state, or 0 if the model has none
    max_step_tokens: int  # the most tokens that the chunks of one step may add up to
    is_sparse: bool  # whether a prompt's positions are computed differently from later ones

    def allocate_page(self, group: int) -> int:
        """A page with undefined contents. Each group numbers its own. Raises ResourceError."""

    def free_page(self, group: int, page: int) -> None:
        """Give a page's memory back to the system."""

    def copy_page(self, group: int, source: int, target: int) -> None: ...

    def allocate_state(self) -> int:
        """Room for one recurrent state, with undefined contents. Raises ResourceError."""

    def free_state(self, state: int) -> None:
        """Give a state's memory back to the system."""

    def step(
        self,
        chunks: Sequence[Chunk],
        out: NDArray[np.float32],
        should_stop: Callable[[], bool],
        output: Output = "logits",
    ) -> bool:
        """Write the chunks' K, V and next states, and fill `out` in the chunks' order.

        `out` is C-contiguous, [at least the sum of n_outputs, n_vocab or hidden_size]. The GIL is
        released. About every 50 ms the step checks for signals and calls `should_stop`. It returns
        False once that is true, and raises what a signal handler or the callback raises. The
        positions and next states that such a step was writing are then undefined, and all else is
        untouched.
        """

    def rewind_state(self, chunk_index: int, n_tokens: int) -> None:
        """Make a drafted chunk's `next_state` the state after its first `n_tokens` alone.

        The chunk is one of the last step's, and both of its states are still allocated. The bits
        are those of a step that had only these tokens.
        """

    def close(self) -> None:
        """Free the weights, pages and threads now, without the garbage collector's help."""


class HostMemory(Protocol):
    """What the cache on disk needs of a back end. The bytes are opaque.

    A view keeps the model's memory alive, and is valid until its page or state is freed.
    """

    def page_memory(self, group: int, page: int) -> memoryview: ...

    def state_memory(self, state: int) -> memoryview: ...
