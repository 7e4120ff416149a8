"""Deciding, without reading a weight, how much of a model goes to the GPU."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nybble.backends.cpu.layouts import Storages, choose_storage, packed_bytes
from nybble.backends.gpu.compiling import GpuFootprint, count_bytes
from nybble.backends.gpu.memory import Capabilities, row_stride
from nybble.backends.gpu.states import USUAL_STATES
from nybble.backends.split.neurons import why_not_by_neuron
from nybble.backends.split.priorities import Priorities, Wishes, usual_rows
from nybble.backends.split.stages import Side, Split
from nybble.errors import OptionError
from nybble.machine import format_bytes
from nybble.models.operations import Experts
from nybble.models.plan import Plan


class ExpertShare(NamedTuple):
    """The routed experts of a layer."""

    layer: int
    n_experts: int
    n_on_gpu: int


@dataclass(frozen=True)
class Placement:
    footprint: GpuFootprint  # on the GPU
    cpu_weight_bytes: int
    gpu_layers: int  # the last layers, whose cold neurons stay on the CPU if `hot_neurons` is set
    n_layers: int
    hot_neurons: tuple[int, ...] | None  # for each layer, if firing counts placed them
    ffn_width: int | None  # set together with `hot_neurons`
    experts: tuple[ExpertShare, ...]
    head_on_gpu: bool
    is_complete: bool  # A larger budget would place no more.
    why_by_layer: str | None  # if there were firing counts and they were not used
    n_pages: int
    n_states: int
    parts: Split | Side = field(repr=False)  # a Side is the whole model

    @property
    def is_whole(self) -> bool:
        return isinstance(self.parts, Side)

    @property
    def embedding_on_gpu(self) -> bool:
        return self.is_whole

    @property
    def max_rows(self) -> int:
        return usual_rows(self.parts.plan if isinstance(self.parts, Side) else self.parts.gpu.plan)

    @property
    def n_cpu_moe(self) -> int:
        """The value of llama.cpp's flag that leaves the GPU as many experts, or just more."""
        shares = [each for each in self.experts if each.layer >= self.n_layers - self.gpu_layers]
        n_absent = sum(each.n_experts - each.n_on_gpu for each in shares)
        n_mixtures = n_absent // shares[0].n_experts if shares else 0
        return shares[n_mixtures - 1].layer + 1 if n_mixtures else 0

    def describe(self) -> str:
        on_gpu = f"on the GPU ({format_bytes(self.footprint.total)})"
        if self.is_whole:
            return f"the whole model {on_gpu}"
        parts = [f"{self.gpu_layers} of {self.n_layers} layers"]
        if self.hot_neurons is not None and self.ffn_width:
            parts[0] = f"the attention of {parts[0]}"
            parts.append(f"{sum(self.hot_neurons):,} of {self.n_layers * self.ffn_width:,} neurons")
        n_hot = sum(each.n_on_gpu for each in self.experts)
        first = self.n_layers - self.gpu_layers
        if any(each.n_on_gpu < each.n_experts for each in self.experts if each.layer >= first):
            parts[0] += " (without their routed experts)" * (n_hot == 0)
            n_experts = sum(each.n_experts for each in self.experts)
            parts += [f"{n_hot:,} of {n_experts:,} routed experts"] * (n_hot > 0)
        if self.head_on_gpu:
            parts.append("the head")
        listed = " and ".join(filter(None, (", ".join(parts[:-1]), parts[-1])))
        line = f"{listed} {on_gpu}, the rest on the CPU ({format_bytes(self.cpu_weight_bytes)})"
        return f"{line}; by layer, because {self.why_by_layer}" if self.why_by_layer else line

    def facts(self) -> dict[str, Any]:
        return {
            "whole": self.is_whole,
            "layers": self.n_layers,
            "gpu_layers": self.gpu_layers,
            "head_on_gpu": self.head_on_gpu,
            "embedding_on_gpu": self.embedding_on_gpu,
            "hot_neurons": None if self.hot_neurons is None else list(self.hot_neurons),
            "experts": [each._asdict() for each in self.experts],
            "n_cpu_moe": self.n_cpu_moe,
            "step_tokens": self.max_rows,
            "why_by_layer": self.why_by_layer,
            "gpu_bytes": self.footprint.total,
            "gpu_weight_bytes": self.footprint.weights,
            "gpu_kv_bytes": self.footprint.kv,
            "gpu_scratch_bytes": self.footprint.scratch,
            "cpu_weight_bytes": self.cpu_weight_bytes,
        }


def place(
    plan: Plan,
    storages: Storages | None,
    *,
    quant: str,
    kv: str,
    activations: str,
    n_pages: int,
    capabilities: Capabilities,
    budget: int | None,
    n_layers: int | None,
    firing: NDArray[np.float64] | None,
    n_states: int = USUAL_STATES,
    wishes: Wishes = Wishes(),  # noqa: B008
) -> Placement:
    """The last `n_layers`, or else as much as fits in `budget` bytes, or else everything.

    Raises OptionError if those layers, or even one, do not fit. A caller that has already called
    `choose_storage` passes the result as `storages`.
    """
    _check(plan, n_layers)
    whole = Side(plan, storages or choose_storage(plan, quant, activations))
    why_by_layer = None
    if firing is not None:
        why_by_layer = why_not_by_neuron(plan.layers, firing)
        if n_layers is not None:
            why_by_layer = "a number of layers was asked for"
    firing = None if why_by_layer else firing
    most_rows = min(wishes.most_rows, _bindable_rows(plan, capabilities))
    wishes = replace(wishes, is_counted=bool(n_layers), most_rows=most_rows)
    order = Priorities(plan, whole.storages, firing, wishes)

    @cache
    def take(n_parts: int, n_rows: int | None = None) -> Placement:
        split = None if order.is_whole(n_parts) else order.split(n_parts, n_rows)
        gpu = split.gpu if split else whole
        footprint = count_bytes(
            gpu.plan,
            gpu.storages,
            kv=kv,
            activations=activations,
            n_pages=n_pages,
            n_states=n_states,
            capabilities=capabilities,
            exported=split.exported if split else (),
        )
        hot_experts = order.hot_experts(n_parts).items()
        return Placement(
            footprint=footprint,
            cpu_weight_bytes=packed_bytes(split.cpu.storages) if split else 0,
            gpu_layers=order.gpu_layers(n_parts),
            n_layers=order.n_layers,
            hot_neurons=order.hot_neurons(n_parts),
            ffn_width=None if firing is None else firing.shape[1],
            experts=tuple(ExpertShare(each.layer, len(each.experts), n) for each, n in hot_experts),
            head_on_gpu=n_parts > order.n_layers,
            is_complete=n_parts == order.n_parts,
            why_by_layer=why_by_layer if split else None,
            n_pages=n_pages,
            n_states=n_states,
            parts=split or whole,
        )

    def size(n_parts: int) -> int:
        return take(n_parts).footprint.total

    def fits(n_parts: int, budget: int) -> bool:
        """Counting all the bytes of many experts is slow, and their own often settle it."""
        hot = order.hot_experts(n_parts).items()
        return sum(n * each.least_bytes for each, n in hot) <= budget and size(n_parts) <= budget

    if n_layers is not None:
        n_parts = n_layers if n_layers <= order.n_layers else order.n_parts
        if budget is not None and size(n_parts) > budget:
            raise OptionError(
                f"With {take(n_parts).gpu_layers} of {order.n_layers} layers on the GPU, this "
                f"model needs {_at_least(size(n_parts))} there, but vram_budget is "
                f"{format_bytes(budget)}. Ask for fewer layers, or give the budget alone."
            )
        return take(n_parts)
    if budget is None or fits(order.n_parts, budget):
        return take(order.n_parts)
    if size(1) > budget:
        raise OptionError(
            f"A vram_budget of {format_bytes(budget)} is too small for even one layer of this "
            f"model. Give at least {_at_least(min(size(1), size(order.n_parts)))}, lower the "
            "context, or use the CPU."
        )
    # Placing more parts can need less scratch memory, so the sizes are not sorted. A larger budget
    # still never places fewer parts: both searches try the same counts until one fits only the
    # larger budget, which then searches higher.
    n_parts, too_many = 1, order.n_parts
    while too_many - n_parts > 1:
        middle = (n_parts + too_many) // 2
        n_parts, too_many = (middle, too_many) if fits(middle, budget) else (n_parts, middle)
    if n_parts == order.n_layers:  # Longer steps can use the room that is too small for the head.
        longer = (take(n_parts, n_rows) for n_rows in order.step_lengths[:0:-1])
        return next((each for each in longer if each.footprint.total <= budget), take(n_parts))
    return take(n_parts)


def _bindable_rows(plan: Plan, capabilities: Capabilities) -> int:
    """The rows of the widest buffer that a binding holds. Experts have a row for each choice."""
    buffers = {each for op in plan.operations for each in op.buffers_written()} - {plan.logits}
    widths = [row_stride(each.width) for each in buffers]
    mixtures = (op for op in plan.operations if isinstance(op, Experts))
    widths += [op.n_chosen * row_stride(max(op.experts[0].down.shape)) for op in mixtures]
    return capabilities.binding_bytes // (4 * max(widths))


def _check(plan: Plan, n_layers: int | None) -> None:
    if n_layers is not None and n_layers < 1:
        raise OptionError(f"The GPU needs at least 1 layer, not {n_layers}. For none, use the CPU.")
    if plan.is_sparse:
        raise OptionError("sparsity works only on the CPU. Leave it out, or use the CPU alone.")


def _at_least(n_bytes: int) -> str:
    """The size as text, rounded up so that it is enough when the user types it back."""
    unit = 10 ** max(0, len(str(n_bytes)) - 3)
    return format_bytes(-(-n_bytes // unit) * unit)
