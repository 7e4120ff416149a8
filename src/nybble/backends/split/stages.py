"""From stages of work on two devices to a Plan for each, and the buffers that pass between them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from nybble.backends.cpu.layouts import Storages
from nybble.checkpoints.tensor import Tensor
from nybble.models import operations as ops
from nybble.models.operations import Buffer, Operation, Vector
from nybble.models.plan import Plan

Rows = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Join:
    """out = hot + cold or, with `columns`, their columns side by side in that order."""

    hot: Buffer
    cold: Buffer
    out: Buffer
    columns: NDArray[np.intp] | None = None

    def __call__(self, hot: Rows, cold: Rows) -> Rows:
        if self.columns is None:
            return hot + cold
        return np.concatenate((hot, cold), axis=1).take(self.columns, axis=1)


@dataclass(frozen=True, eq=False)
class Routing:
    """The host chooses the experts of `whole`, and writes each device's routes."""

    whole: ops.Experts
    hot: Buffer
    cold: Buffer
    slots: tuple[ops.Expert, ...]  # on the GPU, each named by the expert that it holds at first
    sent: ops.Experts | None  # This runs a batch of the experts that a prompt sends to the GPU.


@dataclass
class Work:
    """What the two devices do at the same time. Neither sees the other's results."""

    gpu: list[Operation] = field(default_factory=list)
    cpu: list[Operation] = field(default_factory=list)
    join: Join | None = None  # afterwards
    routing: Routing | None = None  # before


@dataclass
class Segment:
    """A range of one device's Plan, and the buffers that it takes from and gives to the host."""

    start: int
    stop: int
    inputs: list[Buffer] = field(default_factory=list)
    outputs: list[Buffer] = field(default_factory=list)


@dataclass(frozen=True)
class Stage:
    gpu: Segment | None
    cpu: Segment | None
    join: Join | None
    drops_rows: bool  # it holds the GPU's SelectOutputRows
    routing: Routing | None = None
    sent: Segment | None = None  # of `routing.sent`, which runs any number of times


@dataclass(frozen=True)
class Side:
    plan: Plan
    storages: Storages


@dataclass(frozen=True)
class Split:
    gpu: Side
    cpu: Side
    stages: tuple[Stage, ...]

    @property
    def exported(self) -> frozenset[Buffer]:
        """The buffers that ever leave the GPU."""
        return frozenset(out for stage in self.stages if stage.gpu for out in stage.gpu.outputs)


def connect(
    works: Iterable[Work],
    whole: Plan,
    storages: Storages,
    energies: Mapping[Tensor, Vector],
    max_rows: int,
    kept: Buffer | None,
) -> Split:
    """SelectOutputRows must be on the GPU. The CPU gets an empty one, to drop the same rows.

    The host has the last values of `kept` at the end.
    """
    gpu, cpu, host = _Device(), _Device(), set[Buffer]()
    writers: dict[Buffer, Segment] = {}
    stages, cpu_must_drop, has_all_rows = [], False, True

    def fetch(buffer: Buffer) -> None:
        if buffer not in host:
            writers[buffer].outputs.append(buffer)
            host.add(buffer)

    def outdate(buffer: Buffer) -> None:
        for current in (gpu.current, cpu.current, host):
            current.discard(buffer)

    for work in _merged(works):
        if cpu_must_drop and work.cpu:
            # The selection stays outside the segment, whose inputs have lost their rows already.
            cpu.operations.append(ops.SelectOutputRows(()))
            cpu_must_drop = False
        if routing := work.routing:
            fetch(routing.whole.scores)
            for routes in (routing.hot, routing.cold):
                outdate(routes)
                host.add(routes)
        on_gpu, on_cpu, sent = gpu.add(work.gpu), cpu.add(work.cpu), None
        if routing and routing.sent and has_all_rows:
            gpu.current.discard(routing.hot)
            # A segment that may not run cannot bring what later ones would count on.
            if gpu.current.issuperset((routing.sent.source, routing.sent.out)):
                sent = gpu.add([routing.sent])
        for added in filter(None, (on_gpu, on_cpu)):
            # An operation that fills a part of a buffer reads it, even if nothing has written it.
            added.inputs = [each for each in added.inputs if each in writers or each in host]
            for buffer in added.inputs:
                fetch(buffer)
        for device, segment, operations in (gpu, on_gpu, work.gpu), (cpu, on_cpu, work.cpu):
            for buffer in (each for op in operations for each in op.buffers_written()):
                assert segment is not None
                outdate(buffer)
                device.current.add(buffer)
                writers[buffer] = segment
        if work.join:
            fetch(work.join.hot)
            fetch(work.join.cold)
            outdate(work.join.out)
            host.add(work.join.out)
        drops_rows = any(isinstance(operation, ops.SelectOutputRows) for operation in work.gpu)
        cpu_must_drop |= drops_rows
        has_all_rows &= not drops_rows
        stages.append(Stage(on_gpu, on_cpu, work.join, drops_rows, routing, sent))
    if kept:
        fetch(kept)

    def side(device: _Device) -> Side:
        plan = replace(
            whole,
            operations=tuple(device.operations),
            layer_starts=(),
            energies=energies,
            max_rows=max_rows,
        )
        tensors = (each for operation in plan.operations for each in operation.matrices())
        return Side(plan, {tensor: storages[tensor] for tensor in tensors})

    return Split(side(gpu), side(cpu), tuple(stages))


@dataclass
class _Device:
    operations: list[Operation] = field(default_factory=list)
    current: set[Buffer] = field(default_factory=set)  # those whose newest values it has

    def add(self, operations: Sequence[Operation]) -> Segment | None:
        if not operations:
            return None
        segment = Segment(len(self.operations), len(self.operations) + len(operations))
        self.operations += operations
        for operation in operations:
            for buffer in operation.buffers_read():
                if buffer not in self.current:
                    segment.inputs.append(buffer)
                    self.current.add(buffer)
            self.current.update(operation.buffers_written())
        return segment


def _merged(works: Iterable[Work]) -> list[Work]:
    """Joins the neighbours that are one device's alone."""
    merged: list[Work] = []
    for work in works:
        last = merged[-1] if merged else None
        if last and (not (last.cpu or work.cpu) or not (last.gpu or work.gpu)):
            merged[-1] = Work(last.gpu + work.gpu, last.cpu + work.cpu)
        else:
            merged.append(work)
    return merged
