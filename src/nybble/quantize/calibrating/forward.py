"""Some of a Plan's operations over all the calibration windows."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from nybble.checkpoints import Tensor
from nybble.errors import CheckpointError
from nybble.models import operations as ops
from nybble.models.operations import Buffer, Operation
from nybble.quantize.calibrating.executor import ParallelExecutor
from nybble.quantize.calibrating.kernels import Packed, Program, Rows, pack
from nybble.quantize.calibrating.lowering import expert_operations, needed_by
from nybble.quantize.calibrating.products import sum_products
from nybble.quantize.calibrating.routing import Routing, Visit
from nybble.quantize.grids.kinds import Floats

_EXPERT_TOKENS = 256  # in a piece of work
# Each thread takes whole experts if their inputs are no wider than this. Wider ones have
# statistics that are too large to hold for every thread, and enough work to share.
_NARROW_EXPERT = 3072


@dataclass(frozen=True, eq=False)
class Site:
    """Some matrices, and the activations that they are about to multiply."""

    tensors: tuple[Tensor, ...]
    inputs: Floats  # [n_tokens, n_in]
    residual: Floats | None = None  # what the product will be added to
    # Only a routed expert has these: each token's weight, and for its first matrices the mean of
    # x x^T over all the layer's tokens, whose count is `n_layer_tokens`.
    weights: Floats | None = None
    prior: Floats | None = None
    n_layer_tokens: int = 0


# It gives the weights to use for any of the site's tensors that are not to keep their own.
# Several threads may call it at once, for different experts.
Supply = Callable[[Site], Mapping[Tensor, Rows | Packed]]


def read_floats(tensor: Tensor, rows: slice | NDArray[np.intp] = np.s_[:]) -> Floats:
    picked = tensor.pick_rows(np.arange(tensor.shape[0])[rows])
    values = picked.to_float32()
    tensor.drop_pages()
    if not np.isfinite(values).all():
        raise CheckpointError(
            f"Tensor {tensor.name!r} holds NaN or infinity. Download the model again."
        )
    return values


class Forward:
    """No array changes once it is written, so a Site stays valid for as long as it is kept.

    With `int8`, products round their weights and inputs as they do in a model of 8 bits. With
    `runners_up`, an expert's sites also have the tokens that nearly chose it, and a prior.
    """

    def __init__(
        self,
        executor: ParallelExecutor,
        windows: NDArray[np.int32],
        buffers: Mapping[Buffer, Floats] | None = None,
        *,
        int8: bool = False,
        runners_up: bool = False,
    ) -> None:
        self.buffers = dict(buffers or {})
        self._executor, self._int8, self._runners_up = executor, int8, runners_up
        self._tokens, self._window_tokens = windows.ravel(), windows.shape[1]

    def run(
        self, operations: Sequence[Operation], wanted: Set[Buffer], supply: Supply | None = None
    ) -> None:
        """Run lowered operations, after which `buffers` holds only those `wanted`."""
        waiting: list[Operation] = []  # These run together, so their other buffers stay in cache.
        packed: dict[Tensor, Packed] = {}
        for place, op in enumerate(operations):
            if op.matrices():
                self._run_in_core(waiting, packed, needed_by(operations[place:], wanted))
                waiting, packed = [], {}
            if isinstance(op, ops.Embed):
                self._embed(op)
            elif isinstance(op, ops.Experts):
                self._mix(op, supply)
            else:
                waiting.append(op)
                for site in self._sites(op):
                    packed |= self._pack(op, site, supply(site) if supply else {})
        self._run_in_core(waiting, packed, wanted)

    def _sites(self, op: Operation) -> Iterator[Site]:
        if isinstance(op, ops.Linear):
            first = op.projections[0]
            is_added = first.accumulate and len(op.matrices()) == 1
            residual = self.buffers[first.out] if is_added else None
            yield Site(tuple(dict.fromkeys(op.matrices())), self.buffers[op.source], residual)
        elif isinstance(op, ops.HeadLinear):
            heads = np.split(self.buffers[op.source], len(op.heads), axis=1)
            for tensor, x in zip(op.heads, heads, strict=True):
                yield Site((tensor,), x[:, op.first : op.first + tensor.shape[1]])

    def _pack(
        self, op: Operation, site: Site, given: Mapping[Tensor, Rows | Packed]
    ) -> dict[Tensor, Packed]:
        int8 = self._int8 and not (isinstance(op, ops.Linear) and op.keep_floats)
        chosen = {each: given.get(each) or partial(read_floats, each) for each in site.tensors}
        return {
            each: x if isinstance(x, Packed) else pack(each, x, self._executor, int8=int8)
            for each, x in chosen.items()
        }

    def _run_in_core(
        self, operations: list[Operation], packed: dict[Tensor, Packed], wanted: Set[Buffer]
    ) -> None:
        executor, n_tokens = self._executor, len(self._tokens)
        written = {buffer for op in operations for buffer in op.buffers_written()} & set(wanted)
        outputs = {buffer: executor.allocate(n_tokens, buffer.width) for buffer in written}
        if outputs:
            read = needed_by(operations, set())
            inputs = {buffer: x for buffer, x in self.buffers.items() if buffer in read}
            program = Program(operations, packed, self._window_tokens, executor, int8=self._int8)

            def run_window(rows: slice) -> None:
                views = ({key: x[rows] for key, x in each.items()} for each in (inputs, outputs))
                program.run(self._tokens[rows].tolist(), *views)

            executor.run(run_window, n_tokens, self._window_tokens)
        self.buffers = {key: x for key, x in self.buffers.items() if key in wanted} | outputs

    def _embed(self, op: ops.Embed) -> None:
        """The core would need the whole table in memory."""
        out = self._executor.allocate(len(self._tokens), op.out.width)

        def fill(rows: slice) -> None:
            if op.index == "token":
                out[rows] = read_floats(op.table, self._tokens[rows].astype(np.intp)) * op.factor
            else:
                positions = read_floats(op.table, np.s_[: self._window_tokens])
                out[rows] = self.buffers[op.out][rows] + positions * op.factor

        self._executor.run(fill, len(out), self._window_tokens)
        self.buffers[op.out] = out

    def _mix(self, op: ops.Experts, supply: Supply | None) -> None:
        executor, x = self._executor, self.buffers[op.source]
        routing, prior = Routing(op, self.buffers[op.scores]), None
        if self._runners_up:
            evenly = np.full(len(x), len(x) ** -0.5, np.float32)
            prior = sum_products(x.__getitem__, None, evenly, (op.source.width,) * 2, executor)

        def run_expert(which: slice) -> tuple[NDArray[np.intp], Floats]:
            visit = routing.visit(which.start, with_runners_up=self._runners_up)
            return visit.tokens, self._run_expert(op, op.experts[which.start], visit, prior, supply)

        n_experts = len(op.experts)
        if max(op.experts[0].up.shape) <= _NARROW_EXPERT:
            results = executor.results(run_expert, n_experts, 1)
        else:
            results = (run_expert(slice(number, number + 1)) for number in range(n_experts))
        total = executor.allocate(len(x), op.out.width)
        total[:] = self.buffers[op.out] if op.accumulate else 0
        for tokens, result in results:
            total[tokens] += result
        self.buffers[op.out] = total

    def _run_expert(
        self,
        op: ops.Experts,
        expert: ops.Expert,
        visit: Visit,
        prior: Floats | None,
        supply: Supply | None,
    ) -> Floats:
        if not len(visit.tokens):
            return np.empty((0, op.out.width), np.float32)
        x, out = self.buffers[op.source][visit.tokens], Buffer("expert", op.out.width)

        def supply_weighted(site: Site) -> Mapping[Tensor, Rows | Packed]:
            site = replace(site, weights=visit.weights)
            if site.inputs is x:
                site = replace(site, prior=prior, n_layer_tokens=len(self._tokens))
            return supply(site) if supply else {}

        own = Forward(
            self._executor, self._tokens[None, visit.tokens], {op.source: x}, int8=self._int8
        )
        own._window_tokens = _EXPERT_TOKENS  # An FFN's rows need not form a sequence.
        own.run(list(expert_operations(op, expert, out, accumulate=False)), {out}, supply_weighted)
        return own.buffers[out] * (visit.shares[:, None] * np.float32(expert.factor))
