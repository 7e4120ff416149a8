"""Cutting a ReLU layer's FFN into hot neurons, for the GPU, and cold ones, for the CPU."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from nybble.backends.cpu.layouts import Storages
from nybble.backends.gpu.memory import LayerBuffer
from nybble.backends.split.stages import Join, Work
from nybble.checkpoints.tensor import Tensor
from nybble.models.operations import Buffer, Linear, Operation, Projection, Vector

Neurons = NDArray[np.intp]


def why_not_by_neuron(
    layers: Sequence[Sequence[Operation]], firing: NDArray[np.float64]
) -> str | None:
    """Why these counts cannot place these layers."""
    for layer in layers:
        up, scorer = _find(layer, "up"), _find(layer, "predictor_out")
        if up is None or up.projections[0].activation != "relu":
            return "not every layer has a plain ReLU FFN"
        if firing.shape != (len(layers), up.projections[0].out.width):
            return "the firing counts are for a model of another shape"
        for cut in (op.projections[0] for op in (up, scorer) if op):
            if any(t and t.grouped and t.grouped.packing == "awq" for t in (cut.weight, cut.gate)):
                return "AWQ packs eight neurons into each word"
    return None if firing.any() else "the firing counts are all zero"


@dataclass
class Cutter:
    """Enters each part that it cuts from a matrix in these, as a piece of the whole."""

    storages: Storages
    energies: dict[Tensor, Vector]

    def cut(self, layer: Sequence[Operation], hot: Neurons, cold: Neurons) -> Iterator[Work]:
        """All but the cold neurons goes to the GPU. Both lists are sorted."""
        up, down = _find(layer, "up"), _find(layer, "down")
        assert up is not None
        assert down is not None
        scorer, is_cut = _find(layer, "predictor_out"), len(hot) > 0 and len(cold) > 0
        for op in layer:
            if is_cut and op is scorer:
                whole = op.projections[0]
                parts = self._rows(whole, hot, "hot"), self._rows(whole, cold, "cold")
                yield Work(gpu=[replace(op, projections=parts)])
            elif is_cut and op is up:
                yield from self._ffn(up, down, hot, cold)
            elif (op is not up and op is not down) or len(cold) == 0:
                yield Work(gpu=[op])
            elif not is_cut:
                yield Work(cpu=[op])

    def _ffn(self, up: Linear, down: Linear, hot: Neurons, cold: Neurons) -> Iterator[Work]:
        hot_up, cold_up = self._up(up, hot, "hot"), self._up(up, cold, "cold")
        hot_hidden, cold_hidden = hot_up.projections[0].out, cold_up.projections[0].out
        whole = down.projections[0]
        if not whole.transposed:
            # A neuron is a column here, and shares its scales with its neighbours.
            columns = np.concatenate((hot, cold)).argsort()
            yield Work([hot_up], [cold_up], Join(hot_hidden, cold_hidden, down.source, columns))
            yield Work(cpu=[down])
            return
        cold_sum = Buffer("cold sum", whole.out.width)
        hot_part = replace(whole, weight=self._pick(whole.weight, hot, transposed=True))
        cold_weight = self._pick(whole.weight, cold, transposed=True)
        cold_part = replace(whole, weight=cold_weight, out=cold_sum, bias=None, accumulate=False)
        yield Work(
            [hot_up, replace(down, source=hot_hidden, projections=(hot_part,))],
            [cold_up, replace(down, source=cold_hidden, projections=(cold_part,))],
            Join(whole.out, cold_sum, whole.out),
        )

    def _up(self, up: Linear, rows: Neurons, kind: str) -> Linear:
        gating = up.gating and replace(up.gating, scores=_part(up.gating.scores, rows, kind))
        return replace(up, projections=(self._rows(up.projections[0], rows, kind),), gating=gating)

    def _rows(self, whole: Projection, rows: Neurons, kind: str) -> Projection:
        return replace(
            whole,
            weight=self._pick(whole.weight, rows),
            out=_part(whole.out, rows, kind),
            bias=None if whole.bias is None else whole.bias[rows],
            gate=None if whole.gate is None else self._pick(whole.gate, rows),
            gate_bias=None if whole.gate_bias is None else whole.gate_bias[rows],
            factors=None if whole.factors is None else whole.factors[rows],
        )

    def _pick(self, tensor: Tensor, rows: Neurons, *, transposed: bool = False) -> Tensor:
        part, storage = tensor.pick_rows(rows), self.storages[tensor]
        self.storages[part] = (
            replace(storage, n_in=len(rows)) if transposed else replace(storage, n_out=len(rows))
        )
        if tensor in self.energies:
            self.energies[part] = self.energies[tensor]
        return part


def _part(buffer: Buffer, rows: Neurons, kind: str) -> Buffer:
    return LayerBuffer(f"{kind} {buffer.name}", len(rows))


def _find(layer: Sequence[Operation], role: str) -> Linear | None:
    linears = (op for op in layer if isinstance(op, Linear))
    return next((op for op in linears if op.projections[0].role == role), None)
