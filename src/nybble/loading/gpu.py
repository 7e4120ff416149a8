"""Fitting a model and its KV pool to a GPU, and starting it there. Imported only for a GPU."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

from nybble._core import PAGE_TOKENS
from nybble.backends.base import Backend
from nybble.backends.cpu import Workers
from nybble.backends.cpu.cache import cache_groups
from nybble.backends.cpu.steps import step_tokens
from nybble.backends.gpu.adapters import Adapter
from nybble.backends.gpu.memory import BASELINE, OutOfGpuMemory
from nybble.backends.gpu.pages import count_pages
from nybble.backends.gpu.states import USUAL_STATES
from nybble.backends.split import Placement, place, start_backend
from nybble.checkpoints import Checkpoint
from nybble.engine.cache.manager import SPARE_STATES_SHARE
from nybble.engine.scheduler import MAX_RUNNING
from nybble.errors import OptionError, ResourceError
from nybble.loading.config import ResolvedConfig
from nybble.loading.devices import ALL_LAYERS
from nybble.loading.memory import check_budget
from nybble.loading.options import LoadOptions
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
        self._firing = firing_counts(checkpoint, self._config.spec)
        self._page_bytes = PAGE_TOKENS * sum(config.costs.kv_bytes for config in configs)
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

    def start(self, workers: Workers) -> tuple[Backend, Fit]:
        """Backs off when an allocation fails, unless the user chose the share."""
        fit = self.fit()
        self._warn_if_too_large(fit)
        while True:
            try:
                backend = self._start(fit, workers)
            except OutOfGpuMemory:
                pass  # The traceback holds the attempt's memory until this block ends.
            else:
                self._announce(fit)
                return backend, fit
            fit = self._back_off(fit)

    def _fit_within(self, room: int | None) -> Fit:
        """Weights come first: the context grows past the cap only into room that they leave."""
        trained = self._config.context
        is_given = self._options.context is not None or self._options.cache_budget is not None
        if is_given or self._config.spec.is_encoder:
            return self._place(trained, room)
        fit = self._place(min(trained, CAPPED_CONTEXT), room)
        if room is None or not (fit.placement.is_whole or self._share.n_layers):
            return fit
        # With a count of layers and no budget, `place` tells the size and cannot refuse.
        n_layers = self._share.n_layers or ALL_LAYERS
        while fit.context < trained:
            longer = self._place(min(2 * fit.context, trained), None, n_layers)
            if longer.placement.footprint.total > room:
                break
            fit = replace(longer, budget=fit.budget)
        return fit

    def _place(self, context: int, room: int | None, n_layers: int | None = None) -> Fit:
        config, options = self._config, self._options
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
        return sum(
            page_bytes * count_pages(window, n_pages, step_tokens(config.plan))
            for config in self._configs
            for page_bytes, window, _ in cache_groups(config.plan, self._options.kv)
        )

    def _start(self, fit: Fit, workers: Workers) -> Backend:
        assert self._adapter is not None
        return start_backend(
            fit.placement,
            self._adapter,
            quant=self._config.quant,
            kv=self._options.kv,
            activations=self._options.activations,
            threads=self._config.threads.count,
            workers=workers,
            cpus=self._config.threads.cpus,
        )

    def _back_off(self, failed: Fit) -> Fit:
        n_bytes = failed.placement.footprint.total
        problem = f"{self._adapter} could not allocate {format_bytes(n_bytes)} for {self._name}"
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

    def _warn_if_too_large(self, fit: Fit) -> None:
        """Warn if the placement exceeds the machine's free RAM, which some adapters share."""
        assert self._adapter is not None
        placement, drafts = fit.placement, self._configs[1:]
        pool = self._pool_bytes(fit.n_pages) + placement.n_states * self._config.costs.state_bytes
        needed = placement.cpu_weight_bytes + sum(draft.weight_bytes for draft in drafts)
        needed += max(pool - placement.footprint.kv, 0)
        if self._adapter.kind in _USE_RAM:
            needed += placement.footprint.total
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
                "the GPU's memory to the weights. Set context for more."
            )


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
