"""Fitting a model into a memory budget, by streaming its experts from the disk if need be."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from nybble.backends.base import USUAL_STEP_TOKENS
from nybble.backends.cpu.experts import ExpertBounds, routed_experts
from nybble.backends.cpu.steps import step_tokens, working_bytes
from nybble.engine.batching import MAX_OUTPUTS
from nybble.errors import ResourceError
from nybble.loading.config import (
    CACHE_SHARE_OF_FREE_MEMORY,
    USEFUL_CONTEXT,
    ResolvedConfig,
    model_room,
)
from nybble.machine import available_memory, format_bytes
from nybble.models.operations import Experts

# What the process holds besides the model's arrays: Python with its libraries, the tokenizer, and
# the descriptions of the matrices.
_PROCESS_BYTES = 80_000_000
_BYTES_PER_VOCABULARY_TOKEN = 1_100  # Nearly half is the index that the first grammar builds.
_BYTES_PER_MATRIX = 2_000
_LEAST_CONTEXT = 1024  # The smallest budget holds this many tokens.
LEAST_LAZY_BYTES = 256_000_000  # A smaller model is packed in a moment, and then needs no file.
_HUGE_PAGE_BYTES = 2 << 20
# This much of the file may be on its way from the disk, in so many experts.
_READ_AHEAD_BYTES, _LEAST_BUFFERS, _MOST_BUFFERS = 24 << 20, 2, 16
# A prompt reads nearly all absent experts in every step, so long steps are worth this much of the
# memory that could hold experts instead.
_STEP_SHARE_OF_SPARE = 0.6
_LONGER_STEP_SHARE_OF_SPARE = 0.2  # for steps that would gain nothing with all experts in memory
_PREFIX_SHARE_OF_SPARE = 0.1


@dataclass(frozen=True)
class Allotment:
    """How a budget is divided."""

    budget: int
    step_tokens: int
    cache_bytes: int  # the most that the KV cache may take
    prefix_bytes: int  # the most of that which saved prompts may keep
    weight_bytes: int  # the most that the weights take
    expert_bounds: ExpertBounds | None = None  # None if every expert stays in memory
    resident_share: float = 1.0  # of the routed experts, at a short context

    @property
    def is_streaming(self) -> bool:
        return self.resident_share < 1


class MemoryNeeds:
    """What a model takes, with its draft model if `configs` has one. That one is never streamed.

    Steps must be able to take `least_step` tokens.
    """

    def __init__(self, configs: Sequence[ResolvedConfig], least_step: int = 0) -> None:
        self._configs = configs
        config = configs[0]
        self._experts = routed_experts(config.plan.operations)
        self._sizes = Counter(
            sum(config.storages[tensor].n_bytes for tensor in expert.matrices)
            for expert in self._experts
        )
        self.expert_bytes = sum(size * count for size, count in self._sizes.items())
        self.weight_bytes = sum(each.weight_bytes for each in configs)
        self._longest_step = max(step_tokens(config.plan), least_step)
        self._shortest_step = (
            max(USUAL_STEP_TOKENS, least_step) if self._experts else self._longest_step
        )
        self._least_cache = _cache_bytes(configs, _LEAST_CONTEXT)

    @property
    def least_bytes(self) -> int:
        """The smallest budget that will do."""
        experts = min(self.expert_bytes, self._streaming_bytes + self._least_store_bytes)
        return self._fixed_bytes(self._shortest_step) + self._least_cache + experts

    @property
    def overhead_bytes(self) -> int:
        """All but the weights and the KV cache, with steps of full length."""
        return self._fixed_bytes(self._longest_step) + self.expert_bytes - self.weight_bytes

    def allot(self, name: str, budget: int) -> Allotment:
        """Raises ResourceError if the budget is too small."""
        if budget < (least := self.least_bytes):
            fix = (
                "" if self._experts else " Only a mixture of experts can run in less than its size."
            )
            raise ResourceError(
                f"{name} needs at least {format_bytes(_round_up_bytes(least))}, but the memory "
                f"budget is {format_bytes(budget)}. Raise memory_budget (--memory-budget) to that, "
                f"or use fewer bits or a smaller model.{fix}"
            )
        whole = self._fixed_bytes(self._shortest_step) + self._least_cache + self.expert_bytes
        step = self._choose_step(budget - (whole if budget >= whole else least))
        if budget < whole:
            step = self._lengthen_step(step, budget - least)
        room = budget - self._fixed_bytes(step)
        beside_all = room - self.expert_bytes
        store_room = room - self._streaming_bytes
        most_cache = store_room - self._least_store_bytes
        full_cache = sum(config.cache_bytes for config in self._configs)
        if beside_all >= min(full_cache, most_cache) or not self._experts:
            return Allotment(budget, step, beside_all, beside_all, self.weight_bytes)
        first_page = sum(config.footprint.bytes_for(1) for config in self._configs)
        share = min(1.0, (store_room - first_page) / self.expert_bytes)
        return Allotment(
            budget,
            step,
            most_cache,
            max(store_room - self.expert_bytes, int(_PREFIX_SHARE_OF_SPARE * most_cache)),
            self.weight_bytes - max(0, self.expert_bytes - store_room),
            ExpertBounds(store_room, self._n_buffers, is_short=share < 1),
            share,
        )

    def _choose_step(self, spare_bytes: int) -> int:
        allowed = self._fixed_bytes(self._shortest_step) + _STEP_SHARE_OF_SPARE * spare_bytes
        step = self._longest_step
        while step > self._shortest_step and self._fixed_bytes(step) > allowed:
            step = max(step // 2, self._shortest_step)
        return step

    def _lengthen_step(self, step: int, spare_bytes: int) -> int:
        longer = step_tokens(self._configs[0].plan, is_streaming=True)
        allowed = self._fixed_bytes(step) + _LONGER_STEP_SHARE_OF_SPARE * spare_bytes
        is_worth = step == self._longest_step and self._fixed_bytes(longer) <= allowed
        return longer if is_worth else step

    def _fixed_bytes(self, step: int) -> int:
        """Everything but the routed experts and the KV cache."""
        n_vocab = self._configs[0].plan.logits.width
        n_bytes = (
            self.weight_bytes - self.expert_bytes + _PROCESS_BYTES + self._configs[0].host_bytes
        )
        n_bytes += n_vocab * (_BYTES_PER_VOCABULARY_TOKEN + 4 * MAX_OUTPUTS)
        for config in self._configs:
            n_bytes += working_bytes(config.plan, min(step, config.context))
            n_bytes += _BYTES_PER_MATRIX * len(config.storages)
        return n_bytes

    @cached_property
    def _largest_file_bytes(self) -> int:
        return max((sum(t.n_bytes for t in each.matrices) for each in self._experts), default=1)

    @property
    def _n_buffers(self) -> int:
        n_fitting = _READ_AHEAD_BYTES // self._largest_file_bytes
        return min(max(n_fitting, _LEAST_BUFFERS), _MOST_BUFFERS)

    @property
    def _streaming_bytes(self) -> int:
        """The read buffers, one more for converting, and each size's last huge page."""
        n_pages = len(self._sizes) + 1
        return (self._n_buffers + 1) * self._largest_file_bytes + n_pages * _HUGE_PAGE_BYTES

    @property
    def _least_store_bytes(self) -> int:
        """With this much, the store's one slot for each size stays within its limit."""
        rarest = min(self._sizes.values(), default=1)
        return -(-self.expert_bytes // rarest)


def allot_memory(
    name: str,
    configs: Sequence[ResolvedConfig],
    budget: int | None,
    free_bytes: int,
    least_step: int = 0,
) -> Allotment | None:
    """A mixture of experts that is too large for the free memory gets a budget even without one.

    None if no budget applies. Raises ResourceError if the given one is too small.
    """
    if not needs_streaming(configs, free_bytes):
        return None if budget is None else MemoryNeeds(configs, least_step).allot(name, budget)
    needs = MemoryNeeds(configs, least_step)
    own = max(int(free_bytes * CACHE_SHARE_OF_FREE_MEMORY), needs.least_bytes)
    return needs.allot(name, own if budget is None else min(budget, own))


def resident_room(config: ResolvedConfig, budget: int | None) -> int:
    """The most that weights and KV cache may take, if no expert is to be streamed."""
    room = int(model_room())
    if _has_experts(config):
        room = min(room, available_memory() - (config.fixed_bytes - config.weight_bytes))
    if budget is not None:
        room = min(room, budget - MemoryNeeds([config]).overhead_bytes)
    return max(1, room)


def _has_experts(config: ResolvedConfig) -> bool:
    return any(isinstance(op, Experts) for op in config.plan.operations)


def needs_streaming(configs: Sequence[ResolvedConfig], n_bytes: int) -> bool:
    needed = sum(each.fixed_bytes for each in configs) + _cache_bytes(configs, USEFUL_CONTEXT)
    return needed > n_bytes and _has_experts(configs[0])


def _cache_bytes(configs: Sequence[ResolvedConfig], n_tokens: int) -> int:
    n_tokens = min(configs[0].context, n_tokens)
    return sum(min(each.footprint.bytes_for(n_tokens), each.cache_bytes) for each in configs)


def _round_up_bytes(n_bytes: int) -> int:
    """To the three digits of `format_bytes`, so that the printed size is enough."""
    unit: int = 10 ** max(0, len(str(n_bytes)) - 3)
    return -(-n_bytes // unit) * unit
