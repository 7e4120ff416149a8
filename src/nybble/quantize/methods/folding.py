"""Scaling and reordering a layer's channels, in ways that leave its function as it is.

A matrix's input is divided by some scales and its columns are multiplied by them, which gives the
channels that matter most a finer grid. The division is folded into what produces the input.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from nybble.checkpoints import Tensor
from nybble.models import operations as ops
from nybble.models.operations.base import Operand
from nybble.quantize.calibrating.forward import read_floats
from nybble.quantize.calibrating.lowering import Stage
from nybble.quantize.grids.kinds import Floats
from nybble.quantize.grids.rounding import Permutation
from nybble.quantize.source import Part, Source

Producer = ops.Norm | ops.Projection


class Change(NamedTuple):
    """Channel i becomes the old channel order[i], over its scale."""

    scales: Floats
    order: Permutation | None = None

    def of_channels(self, values: Floats) -> Floats:
        return self.reordered(values / self.scales)

    def reordered(self, values: Floats) -> Floats:
        return values if self.order is None else values.take(self.order, axis=-1, mode="wrap")


@dataclass(frozen=True, eq=False)
class Channels:
    """Some matrices' input, and the norm or projection that produces it."""

    producer: Producer
    consumers: tuple[Tensor, ...]
    owners: Permutation  # for each input, the producer's channel, which heads may share
    can_scale: bool
    can_reorder: bool

    def pool(self, energies: Floats) -> Floats:
        """From each input's energy, that of each channel of the producer."""
        return (np.bincount(self.owners, energies) / np.bincount(self.owners)).astype(np.float32)


@dataclass
class FoldedLayer:
    """A layer's float weights, with the changes made so far."""

    stage: Stage
    inputs: dict[Tensor, Change] = field(default_factory=dict)
    _outputs: dict[Tensor, Change] = field(default_factory=dict)
    _vectors: dict[int, tuple[ops.Vector, ops.Vector]] = field(default_factory=dict)  # by old id

    def fold(self, channels: Channels, change: Change) -> None:
        spread = change._replace(scales=change.scales[channels.owners])
        self.inputs |= dict.fromkeys(channels.consumers, spread)
        for values, is_scaled in _weights_of(channels.producer):
            own = change if is_scaled else change._replace(scales=np.ones_like(change.scales))
            if isinstance(values, Tensor):
                self._outputs[values] = own
            else:
                self._vectors[id(values)] = values, own.of_channels(values)

    def rows(self, tensor: Tensor, rows: slice) -> Floats:
        if change := self._outputs.get(tensor):
            picked = rows if change.order is None else change.order[rows]
            weights = read_floats(tensor, picked)
            weights /= change.scales[picked, None]
        else:
            weights = read_floats(tensor, rows)
        change = self.inputs.get(tensor)
        return change.reordered(weights * change.scales) if change else weights

    def changed_vectors(self, source: Source) -> dict[Part, ops.Vector]:
        return {source.part_of(old): new for old, new in self._vectors.values()}

    def operations(self) -> list[ops.Operation]:
        def changed(owner: Any, *names: str) -> Any:
            pairs = {name: self._vectors.get(id(getattr(owner, name))) for name in names}
            return replace(owner, **{name: pair[1] for name, pair in pairs.items() if pair})

        operations = list(self.stage.operations)
        for place, op in enumerate(operations):
            if isinstance(op, ops.Norm):
                operations[place] = changed(op, "weight", "bias")
            elif isinstance(op, ops.Linear):
                projections = tuple(changed(each, "bias", "gate_bias") for each in op.projections)
                operations[place] = replace(op, projections=projections)
        return operations


def foldable_weights(
    source: Source, is_quantized: Callable[[Tensor], bool]
) -> Callable[[Tensor | ops.Vector], bool]:
    """A test for the weights that may change: a file must take them, and only one use see them."""
    uses = Counter(id(each.values) for op in source.plan.operations for each in op.weights())
    written = {*map(id, source.vectors.values())}
    written |= {id(each) for each in source.matrices.values() if is_quantized(each)}
    return lambda values: id(values) in written and uses[id(values)] == 1


def find_channels(
    stage: Stage, can_change: Callable[[Tensor | ops.Vector], bool]
) -> Iterator[Channels]:
    """Those that reach nothing but matrices, through operations that are linear in them."""
    taken: set[Tensor] = set()
    for place, op in enumerate(stage.operations):
        producers = op.projections if isinstance(op, ops.Linear) else ()
        for producer in (op,) if isinstance(op, ops.Norm) else producers:
            found = _follow(producer, stage.operations[place + 1 :], stage.carried)
            if (
                found
                and (found.can_scale or found.can_reorder)
                and taken.isdisjoint(found.consumers)
            ):
                weights = [*found.consumers, *(values for values, _ in _weights_of(producer))]
                if all(map(can_change, weights)):
                    taken.update(found.consumers)
                    yield found


def _weights_of(producer: Producer) -> list[tuple[Tensor | ops.Vector, bool]]:
    """Each comes with whether the scales divide it. A gate's rows only follow the order."""
    pairs = [(producer.weight, True), (producer.bias, True)]
    if isinstance(producer, ops.Projection):
        pairs += [(producer.gate, False), (producer.gate_bias, False)]
    return [(values, is_scaled) for values, is_scaled in pairs if values is not None]


def _follow(
    producer: Producer, later: Sequence[ops.Operation], carried: frozenset[ops.Buffer]
) -> Channels | None:
    if producer.accumulate:
        return None
    owners = np.arange(producer.out.width)
    if isinstance(producer, ops.Norm):
        owners, can_scale, can_reorder = owners % len(producer.weight), True, False
    else:
        can_scale, can_reorder = _is_linear(producer), producer.factors is None
    changed: dict[Operand, Permutation] = {producer.out: owners}
    consumers: list[Tensor] = []
    seen: set[Operand] = set()
    for op in later:
        passed: dict[Operand, Permutation] | None = {}
        if read := [each for each in op.reads() if each in changed]:
            if isinstance(op, ops.Linear) and read == [op.source]:
                consumers += op.matrices()
                owners, seen = changed[op.source], seen | {op.source}
            else:
                passed, can_reorder = _pass_through(op, read, changed[read[0]]), False
        if passed is None:
            return None
        changed = {key: each for key, each in changed.items() if key not in op.writes()} | passed
    if len(seen) != 1 or not carried.isdisjoint(changed):
        return None
    return Channels(producer, tuple(consumers), owners, can_scale, can_reorder)


def _is_linear(projection: ops.Projection) -> bool:
    """Whether a positive factor on a row of its weight, and on its bias, multiplies the output."""
    if projection.clip or projection.soft_cap:
        return False
    if projection.gate:
        return projection.activation != "clamped_swiglu"
    return projection.activation in (None, "relu")


def _pass_through(
    op: ops.Operation, read: list[Operand], owners: Permutation
) -> dict[Operand, Permutation] | None:
    """Where scaled channels end up, or None if the operation is not linear in each of them."""
    match op:
        case ops.Scale(accumulate=False) if op.out.width == op.source.width:
            return {op.out: owners}
        case ops.Gate() if read == [op.source] or (read == [op.gate] and op.activation is None):
            return {op.out: owners}
        case ops.StoreKV() if read == [op.value] and op.slot.value_size:
            return {op.slot: owners}
        case ops.Attend() if read == [op.slot]:
            by_head = owners.reshape(op.slot.n_kv_heads, 1, -1)
            return {op.out: by_head.repeat(op.n_heads // len(by_head), axis=1).ravel()}
    return None
