"""Cutting a mixture into hot and shared experts, for the GPU, and cold ones, for the CPU."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from copy import copy
from dataclasses import dataclass, field, replace

from nybble.backends.cpu.layouts import Storages
from nybble.backends.split.stages import Routing, Work
from nybble.checkpoints.tensor import Tensor
from nybble.models.operations import Buffer, Expert, Experts, Scale
from nybble.models.plan import Plan

_SENT_BYTES = 64 << 20  # A long prompt sends about this much of a layer's experts at a time.


@dataclass(frozen=True, eq=False)
class Mixture:
    """The routed experts of a layer. A model with a loop has several layers that use them."""

    experts: tuple[Expert, ...]
    layer: int  # the first that uses them
    kind: Hashable | None  # Experts of one kind can take each other's place. None if they differ.
    least_bytes: int  # of an expert


def find_mixtures(plan: Plan, storages: Storages) -> dict[Tensor, Mixture]:
    """In the order of their layers, each under its `key_of`."""
    found: dict[Tensor, Mixture] = {}
    for layer, operations in enumerate(plan.layers):
        for op in operations:
            if isinstance(op, Experts) and key_of(op) not in found:
                kind, *others = {_kind_of(expert, storages) for expert in op.experts}
                least = min(_count_bytes(expert, storages) for expert in op.experts)
                found[key_of(op)] = Mixture(op.experts, layer, None if others else kind, least)
    return found


def key_of(op: Experts) -> Tensor:
    return op.experts[0].up


def _count_bytes(expert: Expert, storages: Storages) -> int:
    return sum(storages[tensor].n_bytes for tensor in expert.matrices)


def _kind_of(expert: Expert, storages: Storages) -> Hashable:
    """A shader has its own copy of an order or a transform of the inputs, which cannot change."""
    matrices = [
        (t.encoding, storages[t].shape, id(storages[t].order), t.hadamard, t.row_scales is None)
        for t in expert.matrices
    ]
    return *matrices, expert.gate_bias is None, expert.up_bias is None, expert.down_bias is None


@dataclass
class MixtureCutter:
    """With `sends`, it makes slots for the experts that a prompt sends, and enters them here."""

    storages: Storages
    sends: bool
    _sent_slots: dict[Hashable, tuple[Expert, ...]] = field(default_factory=dict)

    def cut(self, op: Experts, mixture: Mixture, n_hot: int) -> Iterator[Work]:
        """The CPU has all the routed experts, and the GPU starts with the first `n_hot` of them."""
        hot, cold = (Buffer(f"{side} routes", 2 * op.n_chosen) for side in ("hot", "cold"))
        cold_sum = Buffer("cold sum", op.out.width)
        routed = replace(op, is_routed=True, sigmoid=None)
        on_gpu = replace(routed, scores=hot, experts=_as_slots(op.experts[:n_hot]))
        on_cpu = replace(routed, scores=cold, out=cold_sum, shared=None, accumulate=False)
        sent = None
        if self.sends and mixture.kind is not None:
            sent = replace(on_gpu, experts=self._slots_for(mixture), shared=None, accumulate=True)
        yield Work(
            gpu=[on_gpu] if n_hot or op.shared or not op.accumulate else [],
            cpu=[on_cpu],
            routing=Routing(op, hot, cold, on_gpu.experts, sent),
        )
        yield Work(gpu=[Scale(cold_sum, op.out, accumulate=True)])

    def _slots_for(self, mixture: Mixture) -> tuple[Expert, ...]:
        """Layers of one kind take turns in the same slots."""
        if mixture.kind not in self._sent_slots:
            experts = mixture.experts[: max(1, _SENT_BYTES // mixture.least_bytes)]
            self._sent_slots[mixture.kind] = _as_slots(tuple(map(self._twin, experts)))
        return self._sent_slots[mixture.kind]

    def _twin(self, expert: Expert) -> Expert:
        """An equal expert, which gets memory of its own since tensors are compared by identity."""
        twin = replace(expert, gate=copy(expert.gate), up=copy(expert.up), down=copy(expert.down))
        for old, new in zip(expert.matrices, twin.matrices, strict=True):
            self.storages[new] = self.storages[old]
        return twin


def _as_slots(experts: tuple[Expert, ...]) -> tuple[Expert, ...]:
    """An expert's factor travels in the weights of its routes, so that a slot needs none."""
    return tuple(each if each.factor == 1 else replace(each, factor=1.0) for each in experts)
