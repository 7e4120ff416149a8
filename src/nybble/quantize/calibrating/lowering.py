"""A Plan's operations in a form that can stop before any matrix, and go on from arrays alone."""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Set
from dataclasses import fields, replace
from typing import Any, NamedTuple

from nybble.models import operations as ops
from nybble.models.operations import Buffer, Operation
from nybble.models.plan import live_buffers
from nybble.models.state import Recurrent, Slot
from nybble.quantize.source import Source


class Stage(NamedTuple):
    operations: tuple[Operation, ...]
    carried: frozenset[Buffer]  # Later stages read these buffers.


def lower(source: Source) -> list[Stage]:
    """What comes before the layers, each layer, and what leads from them to the head's input.

    Keys and values wait in buffers, and are stored just before each operation that reads them.
    A shared expert becomes an FFN of its own.
    """
    stores: dict[Slot, list[Operation]] = {}
    lowered = [
        tuple(each for op in source.operations(index) for each in _lower(op, stores))
        for index in range(-1, source.spec.n_layers + 1)
    ]
    live = live_buffers(lowered[-1][-1:])
    lowered[-1] = lowered[-1][:-1]
    # An operation that fills a part of a buffer counts as reading it, even the first time.
    first_writes = {
        buffer: index
        for index, operations in reversed(list(enumerate(lowered)))
        for op in operations
        for buffer in op.buffers_written()
    }
    stages: list[Stage] = []
    for index, operations in reversed(list(enumerate(lowered))):
        carried = frozenset(buffer for buffer in live if first_writes[buffer] <= index)
        stages.insert(0, Stage(operations, carried))
        live = needed_by(operations, carried)
    return stages


def needed_by(operations: Sequence[Operation], wanted: Set[Buffer]) -> set[Buffer]:
    """The buffers whose present values matter, if those `wanted` are read after the operations."""
    return live_buffers([*operations, ops.SelectOutputRows(tuple(wanted))])


def expert_operations(
    op: ops.Experts, expert: ops.Expert, out: Buffer, *, accumulate: bool
) -> Iterator[Operation]:
    """One expert as an FFN, without the weight that routing gives it."""
    hidden = Buffer("expert's hidden", expert.up.shape[0])
    up = ops.Projection(expert.up, hidden, expert.up_bias)
    if op.soft_caps and expert.gate:
        gate = ops.Projection(expert.gate, Buffer("expert's gate", hidden.width), expert.gate_bias)
        capped = replace(gate, out=Buffer("capped", hidden.width), soft_cap=op.soft_caps[0])
        yield ops.Linear(op.source, (gate, capped, replace(up, soft_cap=op.soft_caps[1])))
        yield ops.Gate(hidden, capped.out, hidden, None)
        yield ops.Gate(hidden, gate.out, hidden, "sigmoid")
    else:
        up = replace(up, activation=op.activation, gate=expert.gate, gate_bias=expert.gate_bias)
        yield ops.Linear(op.source, (up,))
    down = ops.Projection(expert.down, out, expert.down_bias, accumulate=accumulate)
    yield ops.Linear(hidden, (down,))


def _lower(op: Operation, stores: dict[Slot, list[Operation]]) -> Iterator[Operation]:
    if slots := [slot for slot in op.slots_written() if not isinstance(slot, Recurrent)]:
        waiting = stores.setdefault(slots[0], [])
        prefix = f"slot {list(stores).index(slots[0])} store {len(waiting)}"
        copies = {each: Buffer(f"{prefix} {each.name}", each.width) for each in op.buffers_read()}
        yield from (ops.Scale(buffer, copy) for buffer, copy in copies.items())
        waiting.append(_with_buffers(op, copies))
    elif isinstance(op, ops.Experts) and (shared := op.shared):
        yield replace(op, shared=None)
        if shared.score is None and shared.factor == 1:
            yield from expert_operations(op, shared, op.out, accumulate=True)
            return
        result = Buffer("shared expert", op.out.width)
        yield from expert_operations(op, shared, result, accumulate=False)
        if shared.score:
            yield ops.Gate(result, shared.score, result, "sigmoid")
        yield ops.Scale(result, op.out, shared.factor, accumulate=True)
    elif not isinstance(op, ops.SelectOutputRows):  # Calibration wants every row.
        for slot in op.slots_read():
            yield from stores.get(slot, ())
        yield op


def _with_buffers(op: Any, new: dict[Buffer, Buffer]) -> Any:
    values = {each.name: getattr(op, each.name) for each in fields(op)}
    return replace(op, **{name: new[x] for name, x in values.items() if isinstance(x, Buffer)})
