"""Fitting a model and its KV pool to a GPU, and starting it there. Imported only for a GPU."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

from nybble._core import PAGE_TOKENS
from nybble.backends.base import USUAL_STEP_TOKENS, Backend
from nybble.backends.cpu import Workers
from nybble.backends.gpu.adapters import Adapter
from nybble.backends.gpu.memory import BASELINE, OutOfGpuMemory
from nybble.backends.gpu.states import USUAL_STATES
from nybble.backends.split import Placement, Wishes, place, start_backend
from nybble.backends.split.priorities import usual_rows
from nybble.checkpoints import Checkpoint
from nybble.engine.cache.manager import SPARE_STATES_SHARE
from nybble.engine.scheduler import MAX_RUNNING
from nybble.errors import OptionError, ResourceError
from nybble.loading.budget import LEAST_LAZY_BYTES, Allotment
from nybble.loading.config import ResolvedConfig
from nybble.loading.devices import ALL_LAYERS
from nybble.loading.memory import check_budget
from nybble.loading.options import LoadOptions
from nybble.loading.split_memory import allot_beside_gpu, cache_bytes, cpu_share, page_bytes
from nybble.loading.streaming import StreamingForecast, announce_streaming
from nybble.machine import available_memory, format_bytes
from nybble.models.firing import firing_counts
from nybble.reporting import say_once

CAPPED_CONTEXT = 4096
_SHARE_OF_OWN_MEMORY = 0.8  # the rest is for the driver and the desktop
_SHARE_OF_FREE_RAM = 0.5
_BACK_OFF = 0.75
_MOST_STATES = 2 * MAX_RUNNING
_USE_RAM = ("integrated", "software")


@dataclass(frozen=True)
class Fit:
    placement: Placement
    context: int
    n_pages: int
    budget: int | None  # as given, or from the rule


class Started(NamedTuple):
    backend: Backend
    fit: Fit
    allotment: Allotment | None
    streaming: StreamingForecast | None


class GpuPlanner:
    """Chooses a placement and a context without reading weights, and starts the back end.

    `configs` are the model's and then the draft model's, if there is one. Without an adapter, it
    plans for the least that any adapter offers.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        configs: Sequence[ResolvedConfig],
        options: LoadOptions,
        adapter: Adapter | None,
    ) -> None:
        assert options.gpu is not None
        self._name, self._configs, self._config = checkpoint.name, configs, configs[0]
        self._options, self._share, self._adapter = options, options.gpu, adapter
        # An adapter's factors span all of a layer's neurons.
        self._firing = (
            None if self._config.adapters else firing_counts(checkpoint, self._config.spec)
        )
        self._page_bytes = PAGE_TOKENS * sum(config.costs.kv_bytes for config in configs)
        self._wishes = Wishes(
            n_cpu_moe=self._share.n_cpu_moe,
            may_send=may_send(adapter),
            kept=self._config.mtp.plan.hidden if self._config.mtp else None,
        )
        self._capabilities = adapter.capabilities if adapter else BASELINE
        self._pair_bytes = 2 * sum(config.costs.state_bytes for config in configs)
        check_budget(options.cache_budget, PAGE_TOKENS, self._page_bytes + self._pair_bytes)

    def fit(self) -> Fit:
        """The placement and context that loading tries first."""
        if self._share.budget is not None:
            return self._fit_within(self._share.budget)
        room = safe_budget(self._adapter)
        try:
            return self._fit_within(room)
        except OptionError as error:
            if self._share.is_asked or room is None:
                raise
            raise OptionError(
                f"With no vram_budget, nybble takes {format_bytes(room)} on {self._adapter}. "
                f"{error}"
            ) from None

    def allot(self, fit: Fit, free_bytes: int) -> Allotment | None:
        """How the CPU's share divides a memory budget, or the free memory if it exceeds that."""
        configs, pool_bytes, adapter_bytes = self._in_ram(fit.placement)
        budget, least_step = self._options.memory_budget, self._config.plan.max_rows or 0
        allotment = allot_beside_gpu(
            self._name, configs, pool_bytes, adapter_bytes, budget, free_bytes, least_step
        )
        if allotment is None or not allotment.is_streaming:
            return allotment
        shares = fit.placement.experts
        on_cpu = 1 - sum(each.n_on_gpu for each in shares) / sum(each.n_experts for each in shares)
        return replace(allotment, resident_share=1 - on_cpu * (1 - allotment.resident_share))

    def start(self, workers: Workers, free_bytes: int) -> Started:
        """Backs off when an allocation fails, unless the user chose the share."""
        fit = self.fit()
        while True:
            allotment, streaming = self.allot(fit, free_bytes), None
            if allotment is None:
                self._warn_if_too_large(fit)
            elif allotment.is_streaming:
                streaming = announce_streaming(self._name, self._config, allotment)
            try:
                backend = self._start(fit, allotment, workers)
            except OutOfGpuMemory:
                pass  # The traceback holds the attempt's memory until this block ends.
            else:
                self._announce(fit)
                return Started(backend, fit, allotment, streaming)
            fit = self._back_off(fit)

    def _fit_within(self, room: int | None) -> Fit:
        """Weights come first: the context grows past the cap only into room that they leave."""
        trained = self._config.context
        is_given = self._options.context is not None or self._options.cache_budget is not None
        if is_given or self._config.spec.is_encoder:
            return self._place(trained, room)
        fit = self._place(min(trained, CAPPED_CONTEXT), room)
        if room is None or not (fit.placement.is_complete or self._share.n_layers):
            return fit
        # With a count of layers and no budget, `place` tells the size and cannot refuse.
        n_layers = self._share.n_layers or ALL_LAYERS
        while fit.context < trained:
            longer = self._place(min(2 * fit.context, trained), None, n_layers)
            if longer.placement.footprint.total > room or self._crowds_ram(longer, fit):
                break
            fit = replace(longer, budget=fit.budget)
        return fit

    def _crowds_ram(self, longer: Fit, fit: Fit) -> bool:
        """Whether the longer context takes RAM that the CPU's weights need."""
        if sum(self._in_ram(longer.placement)[1:]) <= sum(self._in_ram(fit.placement)[1:]):
            return False
        try:
            allotment = self.allot(longer, available_memory())
        except ResourceError:
            return True
        return allotment is not None and allotment.is_streaming

    def _place(self, context: int, room: int | None, n_layers: int | None = None) -> Fit:
        config, options, wishes = self._config, self._options, self._wishes
        n_pages, n_states = self._size_pools(context)
        n_layers = n_layers or self._share.n_layers
        budget = room if n_layers is None else None
        placement = place(
            config.plan,
            config.storages,
            quant=config.quant,
            kv=options.kv,
            activations=options.activations,
            n_pages=n_pages,
            n_states=n_states,
            capabilities=self._capabilities,
            budget=budget,
            n_layers=n_layers,
            firing=self._firing,
            wishes=replace(wishes, most_rows=min(wishes.most_rows, n_pages * PAGE_TOKENS)),
        )
        return Fit(placement, context, n_pages, budget)

    def _size_pools(self, context: int) -> tuple[int, int]:
        """The numbers of KV pages and of recurrent states."""
        n_pages, budget = -(-context // PAGE_TOKENS), self._options.cache_budget
        state_bytes, n_spare = self._config.costs.state_bytes, USUAL_STATES - 2
        if state_bytes:
            room = max(n_pages * self._page_bytes, n_spare * state_bytes)
            if budget is not None:
                least = self._pair_bytes + self._page_bytes
                room = min(int(SPARE_STATES_SHARE * budget), budget - least)
            largest = max(4 * prod(slot.shape) for slot in self._config.plan.recurrent_slots)
            # Half a binding leaves room for a slot's padding.
            most = min(_MOST_STATES, self._capabilities.binding_bytes // 2 // largest)
            n_spare = max(0, min(room // state_bytes, most - 2))
        if budget is not None and self._page_bytes:
            room = budget - self._pair_bytes - n_spare * state_bytes
            n_pages = bisect_right(range(1, room + 1), room, key=self._pool_bytes)
        return n_pages, 2 + n_spare

    def _pool_bytes(self, n_pages: int) -> int:
        """Over both devices and any draft model. Layers with a window take fewer pages."""
        return sum(page_bytes(each.plan, self._options.kv, n_pages) for each in self._configs)

    def _start(self, fit: Fit, allotment: Allotment | None, workers: Workers) -> Backend:
        assert self._adapter is not None
        backend = start_backend(
            fit.placement,
            self._adapter,
            quant=self._config.quant,
            kv=self._options.kv,
            activations=self._options.activations,
            threads=self._config.threads.count,
            workers=workers,
            cpus=self._config.threads.cpus,
            lazy_experts=fit.placement.cpu_weight_bytes >= LEAST_LAZY_BYTES,
            expert_bounds=allotment.expert_bounds if allotment else None,
            n_adapters=len(self._config.adapters),
        )
        if allotment is not None:
            backend.max_step_tokens = min(backend.max_step_tokens, allotment.step_tokens)
        return backend

    def _back_off(self, failed: Fit) -> Fit:
        n_bytes = failed.placement.footprint.total
        problem = f"{self._adapter} could not allocate {format_bytes(n_bytes)} for {self._name}"
        if self._share.n_layers and failed.placement.max_rows > usual_rows(self._config.plan):
            self._wishes = replace(self._wishes, most_rows=USUAL_STEP_TOKENS, may_send=False)
            say_once(f"{problem}, so nybble is trying shorter steps, which read prompts slower.")
            return self.fit()
        if self._share.is_asked:
            raise OutOfGpuMemory(
                f"{problem}. Lower vram_budget or the layers, close other programs that use the "
                'GPU, or give only device="gpu" to let nybble find what fits.'
            )
        try:
            fit = self._fit_within(int(_BACK_OFF * n_bytes))
        except OptionError:
            raise ResourceError(
                f"{problem}, and much less would not hold a layer. Close other programs that use "
                'the GPU, lower the context, or use device="cpu".'
            ) from None
        say_once(
            f"{problem}, so nybble is trying {format_bytes(fit.placement.footprint.total)}. "
            "Set vram_budget to skip the search."
        )
        return fit

    def _in_ram(self, placement: Placement) -> tuple[list[ResolvedConfig], int, int]:
        """The CPU's share of the models, its part of the pools, and what the adapter takes."""
        configs = [cpu_share(self._config, placement), *self._configs[1:]]
        uses_ram = self._adapter is not None and self._adapter.kind in _USE_RAM
        pool_bytes = cache_bytes(configs, placement, self._options.kv)
        return configs, pool_bytes, placement.footprint.total * uses_ram

    def _warn_if_too_large(self, fit: Fit) -> None:
        """Warn if the placement exceeds the machine's free RAM, which some adapters share."""
        configs, pool_bytes, adapter_bytes = self._in_ram(fit.placement)
        needed = sum(config.weight_bytes for config in configs) + pool_bytes + adapter_bytes
        if needed > (free := available_memory()):
            say_once(
                f"as placed, {self._name} needs {format_bytes(needed)} of RAM, but "
                f"{format_bytes(free)} is free. Lower the context, or use fewer bits."
            )

    def _announce(self, fit: Fit) -> None:
        assert self._adapter is not None
        line = f"{self._name} on {self._adapter}: {fit.placement.describe()}."
        if self._adapter.kind == "software":
            line += ' A software adapter is far slower than device="cpu".'
        say_once(line)
        if fit.context < self._config.context:
            say_once(
                f"the context is {fit.context:,} tokens, not {self._config.context:,}, to leave "
                "the memory to the weights. Set context for more."
            )


def may_send(adapter: Adapter | None) -> bool:
    """A software adapter runs on the cores that sending experts is meant to relieve."""
    return adapter is None or adapter.kind != "software"


def safe_budget(adapter: Adapter | None) -> int | None:
    """The budget to use when none is given, since wgpu does not tell how much memory is free."""
    if adapter is None:
        return None
    limits = []
    if adapter.memory_bytes is not None:
        limits.append(int(_SHARE_OF_OWN_MEMORY * adapter.memory_bytes))
    if adapter.kind in _USE_RAM:
        limits.append(int(_SHARE_OF_FREE_RAM * available_memory()))
    return min(limits, default=None)
