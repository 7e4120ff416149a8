"""One branch of a layer, run as it is and with noise in some of its weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from functools import partial

import numpy as np
from numpy.typing import NDArray

from nybble.checkpoints import Tensor
from nybble.models import operations as ops
from nybble.models.operations import Buffer, Operation
from nybble.quantize.calibrating.executor import ParallelExecutor
from nybble.quantize.calibrating.forward import Forward, Site, Supply, read_floats
from nybble.quantize.calibrating.kernels import Packed, Rows, pack
from nybble.quantize.calibrating.lowering import Stage, needed_by
from nybble.quantize.grids.kinds import Floats
from nybble.quantize.sizing.noise import column_powers, with_noise

Buffers = dict[Buffer, Floats]
Lookup = ops.Embed | ops.EmbedStored | ops.EmbedNgrams


def split_branches(stages: Sequence[Stage]) -> Iterator[Stage]:
    """Cut each stage wherever nothing is needed but what the stages hand on."""
    given: frozenset[Buffer] = frozenset()
    for operations, carried in stages:
        start = 0
        for stop in range(1, len(operations)):
            if (needed := needed_by(operations[stop:], carried)) <= given & carried:
                yield Stage(operations[start:stop], frozenset(needed))
                start = stop
        yield Stage(operations[start:], carried)
        given = carried


class Branch:
    """Products have 8 bits. Each matrix that `is_rounded` is packed once for all the runs."""

    def __init__(
        self, stage: Stage, is_rounded: Callable[[Tensor], bool], executor: ParallelExecutor
    ) -> None:
        self._stage, self._is_rounded, self._executor = stage, is_rounded, executor
        self._packed: dict[Tensor, Packed] = {}
        self._sites: dict[Tensor, Site] = {}
        self.lookups = [op for op in stage.operations if isinstance(op, Lookup)]

    @property
    def sites(self) -> dict[Tensor, Site]:
        """Of the matrices that `observe` reached, in the Plan's order."""
        matrices = (each for op in self._stage.operations for each in op.matrices())
        return {each: self._sites[each] for each in matrices if each in self._sites}

    def observe(self, windows: NDArray[np.int32], given: Buffers) -> Buffers:
        def supply(site: Site) -> Mapping[Tensor, Rows | Packed]:
            self._sites |= dict.fromkeys(filter(self._is_rounded, site.tensors), site)
            return self._supply(site)

        return self._run(windows, given, *self._stage, supply)

    def run(self, windows: NDArray[np.int32], given: Buffers) -> Buffers:
        return self._run(windows, given, *self._stage, self._supply)

    def run_with_noise(
        self, windows: NDArray[np.int32], given: Buffers, seeds: Mapping[Tensor, int], power: float
    ) -> Buffers:
        """The matrices in `seeds`, which must have been observed, get noise."""

        def noisy(tensor: Tensor) -> Rows:
            powers = power * column_powers(self._sites[tensor].inputs)
            return lambda rows: with_noise(
                read_floats(tensor, rows), powers, [seeds[tensor], rows.start]
            )

        def supply(site: Site) -> Mapping[Tensor, Rows | Packed]:
            changed = {each: noisy(each) for each in site.tensors if each in seeds}
            return {**self._supply(site), **changed}

        return self._run(windows, given, *self._stage, supply)

    def run_with_noisy_rows(
        self, windows: NDArray[np.int32], given: Buffers, lookup: Lookup, power: float
    ) -> Buffers:
        """A row of the table gets the same noise each time that it is looked up."""
        operations, carried = self._stage
        stop = 1 + next(index for index, op in enumerate(operations) if op is lookup)
        wanted = needed_by(operations[stop:], carried)
        buffers = self._run(windows, given, operations[:stop], wanted, self._supply)
        rows, places = np.unique(buffers[lookup.out], axis=0, return_inverse=True)
        buffers[lookup.out] = with_noise(rows, power, [stop])[places.ravel()]
        return self._run(windows, buffers, operations[stop:], carried, self._supply)

    def _run(
        self,
        windows: NDArray[np.int32],
        given: Buffers,
        operations: Sequence[Operation],
        wanted: Set[Buffer],
        supply: Supply,
    ) -> Buffers:
        forward = Forward(self._executor, windows, given, int8=True)
        forward.run(operations, wanted, supply)
        return forward.buffers

    def _supply(self, site: Site) -> Mapping[Tensor, Rows | Packed]:
        tensors = list(filter(self._is_rounded, site.tensors))
        for each in tensors:
            if each not in self._packed:
                rows = partial(read_floats, each)
                self._packed[each] = pack(each, rows, self._executor, int8=True)
        return {each: self._packed[each] for each in tensors}
