"""A Plan: a model as a flat list of operations, which is all that a back end knows of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

from nybble.checkpoints.tensor import Tensor
from nybble.models.operations import (
    Buffer,
    Embed,
    EmbedNgrams,
    EmbedStored,
    EncoderAttend,
    Linear,
    Operation,
    SelectOutputRows,
    Vector,
)
from nybble.models.state import Recurrent, Slot, SlotGroup

# An encoder's step takes texts up to about this many tokens, or one longer text besides.
ENCODER_STEP_TOKENS = 512


@dataclass(frozen=True)
class Plan:
    operations: tuple[Operation, ...]
    logits: Buffer  # written by the last operation, a Linear; its width is the vocabulary's size
    layer_starts: tuple[int, ...] = ()  # each layer's first operation, and then the one after all
    hidden: Buffer | None = None  # the final hidden states, which the last operation reads
    # For a part of a model: the whole's `guess_energies`, so that it is quantized the same way.
    energies: Mapping[Tensor, Vector] | None = field(default=None, compare=False)
    # The most rows in a step, where a whole text or image must fit in one, or a split chose it.
    max_rows: int | None = None

    @cached_property
    def linears(self) -> tuple[Linear, ...]:
        """In a whole model's Plan, the last of these is the head."""
        return tuple(op for op in self.operations if isinstance(op, Linear))

    @cached_property
    def layers(self) -> tuple[tuple[Operation, ...], ...]:
        return tuple(self.operations[start:stop] for start, stop in pairwise(self.layer_starts))

    @cached_property
    def is_encoder(self) -> bool:
        """An encoder has no slots and no head."""
        return any(isinstance(op, EncoderAttend) for op in self.operations)

    @property
    def embedded(self) -> Buffer | None:
        """What the first operation writes if it embeds the tokens. Images' rows replace these."""
        return next((op.out for op in self.operations[:1] if isinstance(op, Embed)), None)

    @property
    def is_sparse(self) -> bool:
        return any(linear.sparsity for linear in self.linears)

    @cached_property
    def row_selection(self) -> int | None:
        """The index of SelectOutputRows, which a part of a model may lack."""
        indices = (i for i, op in enumerate(self.operations) if isinstance(op, SelectOutputRows))
        return next(indices, None)

    @cached_property
    def slots(self) -> tuple[Slot, ...]:
        """Each slot once, in the order of first use."""
        used = (slot for op in self.operations for slot in (*op.slots_read(), *op.slots_written()))
        return tuple(dict.fromkeys(used))

    @cached_property
    def cache_groups(self) -> tuple[SlotGroup, ...]:
        """The KV slots by window: first those without one, if any, then from short to long."""
        slots = [slot for slot in self.slots if not isinstance(slot, Recurrent)]
        windows = sorted({slot.window for slot in slots}, key=lambda window: window or 0)
        return tuple(
            SlotGroup(window, tuple(slot for slot in slots if slot.window == window))
            for window in windows
        )

    @cached_property
    def tables_on_disk(self) -> tuple[Tensor, ...]:
        """The tensors that steps read from their files, a few rows at a time."""
        lookups = (op for op in self.operations if isinstance(op, EmbedNgrams | EmbedStored))
        return tuple(part for op in lookups for part in op.table)

    @cached_property
    def recurrent_slots(self) -> tuple[Recurrent, ...]:
        return tuple(slot for slot in self.slots if isinstance(slot, Recurrent))


def count_parameters(plan: Plan) -> int:
    """A weight that several operations share, such as a tied matrix, counts once."""
    weights = {id(each.values): each.values for op in plan.operations for each in op.weights()}
    return sum(
        each.n_weights if isinstance(each, Tensor) else each.size for each in weights.values()
    )


def live_buffers(operations: Sequence[Operation]) -> set[Buffer]:
    """The buffers whose present values these operations will read."""
    live: set[Buffer] = set()
    for operation in reversed(operations):
        live.difference_update(operation.buffers_written())
        live.update(operation.buffers_read())
    return live
