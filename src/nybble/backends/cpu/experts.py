"""Routed experts that are packed from their files when they are first needed."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import pairwise
from math import inf
from pathlib import Path
from threading import Event, Thread, current_thread
from time import monotonic
from typing import NamedTuple
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from nybble import _core
from nybble.backends.base import ExpertCounts
from nybble.backends.cpu.layouts import Storage, Storages
from nybble.backends.cpu.weights import energies_of, fill_strips, shape_matrix
from nybble.checkpoints.ranges import RangeFinder
from nybble.checkpoints.tensor import Tensor
from nybble.errors import CheckpointError, NybbleError
from nybble.machine import run_on
from nybble.models.operations import Buffer, Expert, Experts, Linear, Operation, Vector

# The background takes the thread pool only once no step has run for this long, and then for about
# this many bytes at a time, which is all that a new step may have to wait for.
_IDLE_SECONDS = 0.1
_FILL_BYTES = 8 << 20
_CLOSING_SECONDS = 1.0  # A read from a disk that has gone may never return.


class ExpertBounds(NamedTuple):
    room_bytes: int  # for the experts and the KV cache together
    n_buffers: int  # This many experts may be on their way from the disk.
    # Whether experts are expected to miss. Reads then pass by the system's file cache, and each
    # layer guesses what the next will read.
    is_short: bool


def routed_experts(operations: Iterable[Operation]) -> list[Expert]:
    """Each once, with those of an operation together."""
    layers = {op.experts[0].up: op.experts for op in operations if isinstance(op, Experts)}
    return [expert for experts in layers.values() for expert in experts]


class ExpertStore:
    """Implements ExpertSource. With `bounds` it is a cache, and otherwise it ends up full.

    `matrices` have no data: the core points an operation at its experts while it runs.
    """

    def __init__(
        self,
        experts: list[Expert],
        storages: Storages,
        energies: Mapping[Tensor, Vector],
        workers: _core.Workers,
        bounds: ExpertBounds | None = None,
    ) -> None:
        self.is_bounded = bounds is not None
        self._is_short = bounds is not None and bounds.is_short
        self._room_bytes = bounds.room_bytes if bounds else 0  # what the KV cache has left
        self.matrices: dict[Tensor, _core.Matrix] = {}
        self._numbers = {expert.up: number for number, expert in enumerate(experts)}
        self._owned: list[object] = list(energies.values())
        self._to_convert: dict[int, list[tuple[Tensor, Storage, Vector | None]]] = {}
        self._idle_from = monotonic() + _IDLE_SECONDS
        self._closed = Event()
        self._filler: Thread | None = None
        expert_bytes = sum(storages[tensor].n_bytes for tensor in experts[0].matrices)
        self._n_per_fill = max(1, _FILL_BYTES // expert_bytes)

        finder, to_convert = RangeFinder(), self._to_convert
        described = list(self._describe(experts, storages, energies, finder))
        # Experts that need converting are read through their mapping, and so from the file cache.
        is_direct = self._is_short and not to_convert

        def convert(number: int, part: int, matrix: _core.Matrix) -> None:
            fill_strips(matrix, *to_convert[number][part], workers)

        files = [
            (os.fsencode(file.path), _printable(file.path), is_direct) for file in finder.files
        ]
        with _as_checkpoint_errors():
            self._store = _core.ExpertStore(
                workers, files, described, convert, bounds and bounds[:2]
            )
        for file in finder.files:
            file.check_unchanged()

    def _describe(
        self,
        experts: list[Expert],
        storages: Storages,
        energies: Mapping[Tensor, Vector],
        finder: RangeFinder,
    ) -> Iterator[_core.StoredExpert]:
        shapes: dict[object, _core.Matrix] = {}
        for number, expert in enumerate(experts):
            tensors = expert.matrices
            for tensor in tensors:
                storage = storages[tensor]
                key = storage if tensor.row_scales is None and not tensor.hadamard else tensor
                if (matrix := shapes.get(key)) is None:
                    matrix = shapes[key] = shape_matrix(tensor, storage, None, self._owned)
                self.matrices[tensor] = matrix
            ranges = list(filter(None, map(finder.plain_range, tensors)))
            if len(ranges) == len(tensors):
                parts = [(self.matrices[t], t.encoding, energies_of(t, energies)) for t in tensors]
                yield parts, ranges
            else:
                self._to_convert[number] = [
                    (t, storages[t], energies_of(t, energies)) for t in tensors
                ]
                yield [(self.matrices[t], None, None) for t in tensors], finder.ranges(tensors)

    def serve(self, translated: _core.Experts, op: Experts) -> None:
        self._store.serve(translated, self._numbers[op.experts[0].up])

    def look_ahead(
        self,
        operations: Sequence[Operation],
        matrices: Mapping[Tensor, _core.Matrix],
        buffers: Mapping[Buffer, int],
    ) -> None:
        """Have each layer start to read the experts that the next is likely to choose."""
        if not self._is_short:
            return
        layers = [
            (router.source, router.projections[0], op)
            for router, op in pairwise(operations)
            if isinstance(router, Linear) and isinstance(op, Experts)
            if router.projections[0].out == op.scores
        ]
        for (source, _, op), (next_source, router, next_op) in pairwise(layers):
            if source.width == next_source.width:
                biases = router.bias, next_op.sigmoid.bias if next_op.sigmoid else None
                listed: list[list[float]] = [
                    [] if each is None else each.tolist() for each in biases
                ]
                bias, sigmoid_bias = listed
                first, next_first = (self._numbers[each.experts[0].up] for each in (op, next_op))
                arguments = buffers[source], matrices[router.weight], bias, sigmoid_bias, next_first
                self._store.add_lookahead(first, *arguments)

    def start(self, cpus: frozenset[int] | None) -> None:
        """Let go of the Plan's tensors, and fill the free room whenever no step is running."""
        self.matrices, self._numbers = {}, {}
        arguments = (cpus, self._fill_when_idle)
        self._filler = Thread(target=run_on, args=arguments, name="nybble-experts", daemon=True)
        with suppress(RuntimeError):  # Without a thread, steps still pack what they need.
            self._filler.start()
        if not self.is_bounded:
            _unbounded_stores.add(self)

    def fill(self) -> None:
        """Fill the free room now."""
        while self._fill_some():
            pass

    def fetch(self, numbers: Sequence[int]) -> None:
        """Make these experts present one after another, as a step would."""
        with _as_checkpoint_errors():
            self._store.fetch(numbers)

    def packed(self, number: int) -> NDArray[np.uint8]:
        """The matrices of the expert at this place in `routed_experts`, one after another."""
        with _as_checkpoint_errors():
            return self._store.packed(number)

    @contextmanager
    def in_step(self) -> Iterator[None]:
        self._store.restart_if_forked()
        self._idle_from = inf
        try:
            with _as_checkpoint_errors():
                yield
        finally:
            self._idle_from = monotonic() + _IDLE_SECONDS

    def give_way(self, n_bytes: int) -> None:
        if self.is_bounded:
            self._room_bytes -= n_bytes
            self._store.set_limit(max(0, self._room_bytes))

    def counts(self) -> ExpertCounts:
        return ExpertCounts(*self._store.counts())

    def close(self) -> None:
        _unbounded_stores.discard(self)
        if self._filler is not None and self._filler.is_alive():
            self._closed.set()
            if self._filler is not current_thread():
                self._filler.join(_CLOSING_SECONDS)

    def _fill_some(self) -> bool:
        with _as_checkpoint_errors():
            return self._store.fill(self._n_per_fill)

    def _fill_when_idle(self) -> None:
        # The step that needs the expert will meet the same error, and report it.
        with suppress(NybbleError, MemoryError):
            while not self._closed.is_set():
                if monotonic() < self._idle_from:
                    self._closed.wait(_IDLE_SECONDS / 2)
                elif not self._fill_some():
                    if not self.is_bounded:
                        self._to_convert.clear()  # This unmaps the files.
                    return


def _printable(path: Path) -> str:
    return str(path).encode(errors="backslashreplace").decode()


@contextmanager
def _as_checkpoint_errors() -> Iterator[None]:
    try:
        yield
    except _core.FileError as error:
        raise CheckpointError(str(error)) from None


_unbounded_stores: WeakSet[ExpertStore] = WeakSet()


def _fill_before_fork() -> None:
    """Children share the weights that their parent has packed, but each packs its own rest."""
    for store in list(_unbounded_stores):
        with suppress(NybbleError):
            store.fill()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_fill_before_fork)
