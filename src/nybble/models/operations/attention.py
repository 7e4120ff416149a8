"""Operations on a sequence's keys and values."""

from __future__ import annotations

from dataclasses import dataclass

from nybble.models.operations.base import (
    Buffer,
    Operand,
    Operation,
    Vector,
    Weight,
    present_weights,
)
from nybble.models.state import BLOCK_TOKENS, KVSlot


@dataclass(frozen=True, eq=False)
class Rope:
    """Rotates the first 2 * len(frequencies) dimensions of each head by position * frequency."""

    frequencies: Vector
    adjacent: bool  # pairs dimension 2i with 2i + 1, not i with i + len(frequencies)
    magnitude: float = 1.0  # multiplies the cosines and sines


@dataclass(frozen=True, eq=False)
class RelativeBias:
    """A query's score for a key `d` positions back gains its head's mixes . profiles[:, d].

    Keys past the end of the profiles gain nothing.
    """

    mixes: Buffer  # [n_heads, n_profiles] in each row
    profiles: Vector  # [n_profiles, extent]


@dataclass(frozen=True)
class StoreKV(Operation):
    """Writes each row's key (rotated) and value to the cache.

    For a latent slot, `key` and `value` are joined in that order, and stored as one key.
    """

    label = "KV store"

    key: Buffer
    value: Buffer
    slot: KVSlot
    rope: Rope | None

    def reads(self) -> tuple[Operand, ...]:
        return self.key, self.value

    def writes(self) -> tuple[Operand, ...]:
        return (self.slot,)

    def weights(self) -> tuple[Weight, ...]:
        return ()

    def rare_trait(self) -> str | None:
        return None if self.slot.value_size else "a latent cache"


@dataclass(frozen=True)
class Attend(Operation):
    """Causal attention of each row's query (rotated) over its sequence's cache.

    Several of these may read one slot. If the slot is Windowed, `window` is the slot's.
    """

    label = "attention"

    query: Buffer
    out: Buffer
    slot: KVSlot
    rope: Rope | None
    n_heads: int
    scale: float
    window: int | None = None  # a query sees only this many positions, its own included
    soft_cap: float | None = None  # scaled scores become soft_cap * tanh(score / soft_cap)
    slopes: Vector | None = None  # by head; then adds slope * (key's position - query's)
    log_length: int | None = None  # a query at position p, from 1, past L is scaled by ln p / ln L
    sinks: Vector | None = None  # by head; one more score in the softmax, whose value is zero
    # An Indexed slot needs this list from ChooseBlocks. A query sees only those blocks' positions.
    blocks: Buffer | None = None
    sink_scores: Buffer | None = None  # in place of `sinks`, if each row has its own
    relative: RelativeBias | None = None

    @property
    def reach(self) -> int | None:
        """The most positions that a query reads, if there is such a limit."""
        return self.blocks.width * BLOCK_TOKENS - 1 if self.blocks else self.window

    def reads(self) -> tuple[Operand, ...]:
        mixes = self.relative.mixes if self.relative else None
        return self.query, self.slot, *filter(None, [self.blocks, self.sink_scores, mixes])

    def writes(self) -> tuple[Operand, ...]:
        return (self.out,)

    def weights(self) -> tuple[Weight, ...]:
        profiles = self.relative.profiles if self.relative else None
        return present_weights(("sinks", self.sinks), ("profiles", profiles))

    def rare_trait(self) -> str | None:
        if self.relative:
            return "a relative bias"
        return "sinks" if self.sinks is not None or self.sink_scores else None
