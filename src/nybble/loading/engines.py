"""Starting the back ends and drafters of a model, and the engine over them."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

from nybble.backends.base import Backend
from nybble.backends.cpu import CpuBackend, Workers, choose_isa
from nybble.backends.cpu.experts import ExpertBounds
from nybble.backends.cpu.isa import warn_of_slow_kernels
from nybble.checkpoints import Checkpoint
from nybble.engine.cache import Account, CacheLimits, Footprint
from nybble.engine.cache.disk.store import BlockStore
from nybble.engine.engine import Engine
from nybble.engine.fetches import FetchCounter
from nybble.engine.pace import PaceWatch
from nybble.engine.speculation import Drafter, LookupDrafter, ModelDrafter
from nybble.loading.budget import LEAST_LAZY_BYTES, Allotment
from nybble.loading.config import ResolvedConfig
from nybble.loading.memory import cache_limits
from nybble.loading.model import GpuUse
from nybble.loading.mtp import start_mtp
from nybble.loading.options import LOOKUP, LoadOptions
from nybble.loading.streaming import StreamingForecast
from nybble.machine import usable_cpus

if TYPE_CHECKING:
    from nybble.backends.gpu.adapters import Adapter
    from nybble.loading.gpu import Started

_LEAST_WATCHED_BYTES = 64_000_000  # A smaller model's speed says little about the machine.


def start_on_cpu(
    configs: list[ResolvedConfig],
    options: LoadOptions,
    workers: Workers,
    account: Account | None,
    store: BlockStore | None,
    allotment: Allotment | None,
    streaming: StreamingForecast | None,
) -> Engine:
    """`configs` are the model's and then the draft model's, if there is one."""
    with ExitStack() as on_failure:
        backends: list[CpuBackend] = []
        for config in configs:
            bounds = allotment.expert_bounds if allotment and not backends else None
            backends.append(_start_backend(config, options, workers, bounds))
            on_failure.callback(backends[-1].close)
            if allotment is not None:
                backends[-1].max_step_tokens = min(
                    backends[-1].max_step_tokens, allotment.step_tokens
                )
        backend = backends[0]
        limits = cache_limits(backends, configs, options.cache_budget, account, allotment)
        fetches = _count_fetches(backend, streaming)
        pace = None
        if configs[0].costs.weight_bytes >= _LEAST_WATCHED_BYTES:
            pace = PaceWatch(backend.core_seconds, min(backend.threads, usable_cpus()))
            if options.sparsity:
                from nybble.loading.sparsity import warn_of_useless_sparsity

                warn_of_useless_sparsity(configs[0], options, backend, workers)
        drafters = _make_drafters(backends, configs, options, limits)
        if mtp := start_mtp(configs[0], options, backend, workers, backend.rows):
            on_failure.callback(mtp.close)
            drafters.insert(0, mtp)
        engine = Engine(backend, limits[0]._replace(store=store), pace, drafters, fetches)
        on_failure.pop_all()
    return engine


def start_on_gpu(
    checkpoint: Checkpoint,
    configs: list[ResolvedConfig],
    options: LoadOptions,
    adapter: Adapter,
    workers: Workers,
    free_bytes: int,
) -> tuple[Engine, GpuUse, Started]:
    """There is no PaceWatch, whose causes are all the CPU's."""
    from nybble.backends.split import SplitBackend
    from nybble.loading.gpu import GpuPlanner
    from nybble.loading.split_memory import cpu_share

    with ExitStack() as on_failure:
        started = GpuPlanner(checkpoint, configs, options, adapter).start(workers, free_bytes)
        backend, fit = started.backend, started.fit
        on_failure.callback(backend.close)
        backends, placement = [backend], fit.placement
        for config in configs[1:]:
            backends.append(_start_backend(config, options, workers))
            on_failure.callback(backends[-1].close)
        if len(backends) > 1 or not placement.is_whole:
            warn_of_slow_kernels(choose_isa())
        # The GPU's pages are allocated already, so the prefix cache may have all of them.
        sizes = [Footprint(each).pool_bytes(fit.n_pages * each.page_tokens) for each in backends]
        limits = [CacheLimits(n_bytes, n_bytes) for n_bytes in sizes]
        if backend.state_bytes:
            limits[0] = limits[0]._replace(max_states=placement.n_states)
        drafters = _make_drafters(backends, configs, options, limits)
        use = GpuUse(str(adapter), placement.describe(), placement.facts())
        fetches = None
        if isinstance(backend, SplitBackend):
            fetches = _count_fetches(backend.cpu, started.streaming)
            share = cpu_share(configs[0], placement)
            if mtp := start_mtp(share, options, backend.cpu, workers, backend.rows):
                on_failure.callback(mtp.close)
                drafters.insert(0, mtp)
        engine = Engine(backend, limits[0], None, drafters, fetches)
        on_failure.pop_all()
    return engine, use, started


def _count_fetches(backend: CpuBackend, streaming: StreamingForecast | None) -> FetchCounter | None:
    slope, share = (streaming.token_slope, streaming.resident_share) if streaming else (0, 1)
    return FetchCounter(backend.experts, slope, share) if backend.experts else None


def _make_drafters(
    backends: Sequence[Backend],
    configs: list[ResolvedConfig],
    options: LoadOptions,
    limits: list[CacheLimits],
) -> list[Drafter]:
    if options.draft_model is not None:
        return [ModelDrafter(backends[1], limits[1], configs[1].context)]
    return [LookupDrafter()] if options.drafts_by(LOOKUP) else []


def _start_backend(
    config: ResolvedConfig,
    options: LoadOptions,
    workers: Workers,
    bounds: ExpertBounds | None = None,
) -> CpuBackend:
    backend = CpuBackend(
        config.plan,
        quant=config.quant,
        activations=options.activations,
        workers=workers,
        kv=options.kv,
        cpus=config.threads.cpus,
        storages=config.storages,
        lazy_experts=config.weight_bytes >= LEAST_LAZY_BYTES,
        expert_bounds=bounds,
    )
    for adapter in config.adapters:
        backend.add_adapter(adapter.updates)
    return backend
