"""The fixed order in which a model's parts go to the GPU, and what each prefix of it amounts to."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from nybble._core import MAX_STEP_TOKENS
from nybble.backends.base import USUAL_STEP_TOKENS
from nybble.backends.cpu.energies import guess_energies
from nybble.backends.cpu.layouts import Storages
from nybble.backends.cpu.steps import step_tokens
from nybble.backends.split.mixtures import Mixture, MixtureCutter, find_mixtures, key_of
from nybble.backends.split.neurons import Cutter
from nybble.backends.split.stages import Split, Work, connect
from nybble.models import operations as ops
from nybble.models.plan import Plan
from nybble.models.state import Slot

BLOCK_NEURONS = 256
_READ_FROM_DISK = (ops.EmbedStored, ops.ReadTokens, ops.EmbedNgrams)  # Only the CPU runs these.


@dataclass(frozen=True)
class Wishes:
    """What a placement must respect besides its size."""

    n_cpu_moe: int = 0  # The routed experts of this many first layers stay on the CPU.
    is_counted: bool = False  # A layer brings all its other experts along, as in llama.cpp.
    most_rows: int = MAX_STEP_TOKENS  # For experts on the CPU, steps may grow up to this length.
    may_send: bool = False  # A long step may send experts to the GPU.
    kept: ops.Buffer | None = None  # The host reads this after each step, and keeps the embedding.


def usual_rows(plan: Plan) -> int:
    """The tokens in a step of this Plan on a GPU."""
    return plan.max_rows or USUAL_STEP_TOKENS


def most_rows(plan: Plan) -> int:
    """The tokens in the longest step that any placement has."""
    return max(usual_rows(plan), step_tokens(replace(plan, max_rows=None)))


def _possible_cuts(plan: Plan) -> list[int]:
    """The layers that can be the GPU's first.

    A slot stays on one device, so no cut falls between two layers that use it. The GPU must also
    hold the layer that selects the output rows.
    """
    first_users: dict[Slot, int] = {}
    forbidden: set[int] = set()
    for index, layer in enumerate(plan.layers):
        for op in layer:
            for slot in (*op.slots_read(), *op.slots_written()):
                forbidden.update(range(first_users.setdefault(slot, index) + 1, index + 1))
        if plan.row_selection is not None and plan.layer_starts[index] > plan.row_selection:
            forbidden.add(index)
    return [index for index in range(len(plan.layers)) if index not in forbidden]


class Priorities:
    """Layers from the last backwards, the head, any experts or neurons, and last the embedding.

    A layer goes without its routed experts. After the head come the buffers for longer steps, the
    slots for sent experts, and then the slots for hot ones. With `firing`, a layer goes without its
    FFN, whose neurons follow by falling count.
    """

    def __init__(
        self,
        plan: Plan,
        storages: Storages,
        firing: NDArray[np.float64] | None,
        wishes: Wishes = Wishes(),
    ) -> None:
        self._plan, self._storages, self._wishes = plan, storages, wishes
        self._energies = guess_energies(plan)
        self.n_layers = len(plan.layers)
        self._cuts = _possible_cuts(plan)
        self._ranked: NDArray[np.intp] | None = None  # [n_layers, ffn_width], busiest first
        self._block_layers = np.empty(0, np.intp)
        if firing is not None:
            counts = firing.astype(np.float64)
            self._ranked = np.argsort(-counts, axis=1, kind="stable")
            self._block_layers = _order_blocks(np.take_along_axis(counts, self._ranked, axis=1))
        self._mixtures = find_mixtures(plan, storages)
        free = [each for each in self._mixtures.values() if each.layer >= wishes.n_cpu_moe]
        self._brought = {each: len(each.experts) for each in free if wishes.is_counted}
        self._slots = [] if wishes.is_counted else _order_slots(free)
        self.step_lengths = [usual_rows(plan)]
        longest = min(most_rows(plan), wishes.most_rows // USUAL_STEP_TOKENS * USUAL_STEP_TOKENS)
        while self.step_lengths[-1] < longest:
            self.step_lengths.append(min(2 * self.step_lengths[-1], longest))
        self._may_send = wishes.may_send and bool(self._mixtures)
        self._n_before_slots = self.n_layers + len(self.step_lengths) + self._may_send
        self._can_be_whole = not (
            plan.tables_on_disk or wishes.kept or len(free) < len(self._mixtures)
        )
        n_blocks = len(self._slots) + len(self._block_layers)
        self.n_parts = self._n_before_slots + n_blocks + self._can_be_whole

    def is_whole(self, n_parts: int) -> bool:
        return self._can_be_whole and n_parts == self.n_parts

    def gpu_layers(self, n_parts: int) -> int:
        """A layer brings along the earlier ones that it cannot be parted from."""
        return self.n_layers - max(
            cut for cut in self._cuts if cut <= max(0, self.n_layers - n_parts)
        )

    def hot_neurons(self, n_parts: int) -> tuple[int, ...] | None:
        if self._ranked is None:
            return None
        taken = self._block_layers[: max(0, n_parts - self.n_layers - 1)]
        n_blocks = np.bincount(taken, minlength=self.n_layers)
        return tuple(np.minimum(n_blocks * BLOCK_NEURONS, self._ranked.shape[1]).tolist())

    def hot_experts(self, n_parts: int) -> dict[Mixture, int]:
        """How many of each mixture's routed experts the GPU holds."""
        first, counts = self.n_layers - self.gpu_layers(n_parts), Counter(self._brought)
        for mixture, n_experts in self._slots[: max(0, n_parts - self._n_before_slots)]:
            counts[mixture] += n_experts
        layers = self._plan.layers[first:]
        used = {key_of(op) for layer in layers for op in layer if isinstance(op, ops.Experts)}
        return {each: counts[each] * (key in used) for key, each in self._mixtures.items()}

    def split(self, n_parts: int, n_rows: int | None = None) -> Split:
        """Put the first `n_parts` on the GPU, which must be at least one part and not the whole."""
        hot_experts, n_extras = self.hot_experts(n_parts), max(0, n_parts - self.n_layers - 1)
        if self._wishes.is_counted:
            first = self.n_layers - self.gpu_layers(n_parts)
            is_cut = any(first <= each.layer < self._wishes.n_cpu_moe for each in hot_experts)
            n_extras = self.n_parts * is_cut
        elif all(n == len(each.experts) for each, n in hot_experts.items()):
            n_extras = 0
        cutter = Cutter(dict(self._storages), dict(self._energies))
        sends = self._may_send and n_extras >= len(self.step_lengths)
        works = list(
            self._works(n_parts, cutter, MixtureCutter(cutter.storages, sends), hot_experts)
        )
        n_rows = n_rows or self.step_lengths[: n_extras + 1][-1]
        kept = self._wishes.kept
        return connect(works, self._plan, cutter.storages, cutter.energies, n_rows, kept)

    def _works(
        self,
        n_parts: int,
        cutter: Cutter,
        mixture_cutter: MixtureCutter,
        hot_experts: dict[Mixture, int],
    ) -> Iterator[Work]:
        operations, starts = self._plan.operations, self._plan.layer_starts
        first, hot_neurons = self.n_layers - self.gpu_layers(n_parts), self.hot_neurons(n_parts)
        yield Work(cpu=list(operations[: starts[first]]))
        if self._ranked is None or hot_neurons is None:
            for op in operations[starts[first] : starts[-1]]:
                if isinstance(op, ops.Experts):
                    mixture = self._mixtures[key_of(op)]
                    if hot_experts[mixture] < len(op.experts):
                        yield from mixture_cutter.cut(op, mixture, hot_experts[mixture])
                        continue
                yield Work(cpu=[op]) if isinstance(op, _READ_FROM_DISK) else Work(gpu=[op])
        else:
            for index in range(first, self.n_layers):
                is_hot = np.zeros(self._ranked.shape[1], np.bool_)
                is_hot[self._ranked[index, : hot_neurons[index]]] = True
                hot, cold = np.flatnonzero(is_hot), np.flatnonzero(~is_hot)
                yield from cutter.cut(self._plan.layers[index], hot, cold)
        head = list(operations[starts[-1] :])
        yield Work(gpu=head) if n_parts > self.n_layers else Work(cpu=head)


def _order_slots(mixtures: Sequence[Mixture]) -> list[tuple[Mixture, int]]:
    """Each part is some experts of a mixture. The mixtures take turns until all have half.

    A layer's hottest half serves most of its tokens. Beyond that it gains more to complete one
    layer after another, since a complete one needs no round trip to the CPU.
    """
    halves = {each: len(each.experts) // 2 if each.kind else 0 for each in reversed(mixtures)}
    turns = range(max(halves.values(), default=0))
    parts = [(each, 1) for turn in turns for each, half in halves.items() if turn < half]
    return parts + [(each, len(each.experts) - half) for each, half in halves.items()]


def _order_blocks(falling: NDArray[np.float64]) -> NDArray[np.intp]:
    """Each block's layer, by falling mean count. Equal blocks take turns among the layers."""
    n_layers, width = falling.shape
    starts = np.arange(0, width, BLOCK_NEURONS)
    means = np.add.reduceat(falling, starts, axis=1) / np.diff(starts, append=width)
    layers: NDArray[np.intp] = np.argsort(-means.T, axis=None, kind="stable") % n_layers
    return layers
