"""Dividing memory among the weights and the caches of a model and its draft model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from math import inf

from nybble.backends.cpu import CpuBackend
from nybble.backends.cpu.experts import routed_experts
from nybble.backends.cpu.weights import allocating_ahead, bytes_fetched_ahead
from nybble.engine.cache import Account, CacheLimits, Footprint, MemoryBudget
from nybble.engine.cache.budget import WEIGHTS
from nybble.errors import OptionError, ResourceError
from nybble.loading.budget import Allotment, MemoryNeeds, allot_memory, needs_streaming
from nybble.loading.config import CACHE_SHARE_OF_FREE_MEMORY, USEFUL_CONTEXT, ResolvedConfig
from nybble.loading.options import LoadOptions
from nybble.machine import available_memory, format_bytes, total_memory
from nybble.reporting import say_once

_PREFIX_SHARE_OF_MEMORY = 0.25
# Even a virtual machine supplies this much in the time that a token adds to building a tokenizer.
_TOUCHED_BYTES_PER_TOKEN = 3500
_MEASURING_BYTES = 1 << 30


def prepare_memory(config: ResolvedConfig, options: LoadOptions) -> AbstractContextManager[None]:
    """Let an idle core fetch the weights' memory while the tokenizer is built, if that is safe."""
    if options.gpu or config.threads.cpus or config.threads.count == 1:
        return nullcontext()
    later = {t for expert in routed_experts(config.plan.operations) for t in expert.matrices}
    n_bytes = sum(each.n_bytes for tensor, each in config.storages.items() if tensor not in later)
    room = min(available_memory(), options.memory_budget or inf)
    fits_whole = options.memory_budget is None and config.fixed_bytes <= room
    # A model that may stream must leave room for measuring the memory and the disk meanwhile.
    if not fits_whole and 2 * n_bytes + _MEASURING_BYTES > room:
        return nullcontext()
    return allocating_ahead(n_bytes, config.spec.n_vocab * _TOUCHED_BYTES_PER_TOKEN)


def fit_into_memory(
    name: str,
    configs: Sequence[ResolvedConfig],
    options: LoadOptions,
    account: Account | None,
    make_room: Callable[[Account, int], None],
    least_step: int,
) -> Allotment | None:
    """Find a model its memory, alone or in a shared budget. None if it gets no budget."""
    if account is None:
        free_bytes = bytes_fetched_ahead() + available_memory()
        allotment = allot_memory(name, configs, options.memory_budget, free_bytes, least_step)
        if allotment is None:
            warn_if_too_large(name, configs, options.cache_budget)
        return allotment
    limit = account.budget.limit_bytes
    if not needs_streaming(configs, limit):
        claim_weights(name, configs, account, make_room)
        return None
    # Its experts fill whatever its cache leaves, so it has nothing to spare for another model.
    allotment = MemoryNeeds(configs, least_step).allot(name, limit)
    make_room(account, limit)
    account.reserved_bytes = limit
    return allotment


def open_account(allotment: Allotment, shared: Account | None) -> Account:
    """The account leaves free what the KV cache and a vision tower may take between them."""
    account = shared or Account(MemoryBudget(allotment.budget))
    account.record(WEIGHTS, allotment.budget - allotment.cache_bytes)
    return account


def warn_if_too_large(name: str, configs: Sequence[ResolvedConfig], budget: int | None) -> None:
    free, weights = available_memory(), sum(config.weight_bytes for config in configs)
    cache = sum(config.cache_bytes for config in configs)
    if budget is not None:
        cache = min(cache, budget)
    if sum(config.fixed_bytes for config in configs) + cache <= free:
        return
    n_fitting = configs[0].fitting_context(free, *configs[1:])
    fix = f"A context of {n_fitting} fits" if n_fitting > 0 else "Use fewer bits or a smaller model"
    say_once(
        f"{name}{' with its draft model' * (len(configs) > 1)} needs {format_bytes(weights)} for "
        f"weights and {format_bytes(cache)} for a full context, but {format_bytes(free)} is free. "
        f"{fix}."
    )


def claim_weights(
    name: str,
    configs: Sequence[ResolvedConfig],
    account: Account,
    make_room: Callable[[Account, int], None],
) -> None:
    """Take a model's weights out of a shared budget, or raise ResourceError."""
    weights, limit = sum(config.weight_bytes for config in configs), account.budget.limit_bytes
    n_tokens = min(configs[0].context, USEFUL_CONTEXT)
    needed = weights + sum(n_tokens * config.costs.kv_bytes for config in configs)
    if needed > limit:
        raise ResourceError(
            f"{name} needs {format_bytes(needed)}, but the memory budget is {format_bytes(limit)}. "
            "Raise --memory-budget, or use fewer bits or a smaller model."
        )
    make_room(account, needed)
    account.record(WEIGHTS, weights)


def default_prefix_bytes(weight_bytes: int) -> int:
    """What the prefix cache may keep when there is no cache_budget."""
    return int(max(0, total_memory() - weight_bytes) * _PREFIX_SHARE_OF_MEMORY)


def cache_limits(
    backends: Sequence[CpuBackend],
    configs: Sequence[ResolvedConfig],
    budget: int | None,
    account: Account | None,
    allotment: Allotment | None = None,
) -> list[CacheLimits]:
    """Divide the cache between a model and its draft model, so that both hold as many tokens."""
    footprints = [Footprint(backend) for backend in backends]
    least_bytes = sum(footprint.bytes_for(1) for footprint in footprints)
    check_budget(budget, backends[0].page_tokens, least_bytes)
    weights = sum(config.weight_bytes for config in configs)
    # Experts that are yet to be packed have taken none of the free memory so far.
    free_bytes = available_memory() - sum(map(_unpacked_bytes, backends, configs))
    max_evictable = budget or default_prefix_bytes(weights)
    if allotment is not None and allotment.expert_bounds is not None:
        max_bytes = min(budget or allotment.cache_bytes, allotment.cache_bytes)
        max_evictable = budget or allotment.prefix_bytes
    elif allotment is not None or account is None:
        max_bytes = budget or int(free_bytes * CACHE_SHARE_OF_FREE_MEMORY)
        if allotment is not None:
            max_bytes = min(max_bytes, allotment.cache_bytes)
    else:
        room = account.budget.limit_bytes - weights
        max_bytes = min(budget or room, room)
    max_bytes = max(max_bytes, least_bytes)
    n_tokens = min(configs[0].context, max(1, footprints[0].longest(max_bytes)))
    sizes = [footprint.bytes_for(n_tokens) for footprint in footprints]
    total = max(1, sum(sizes))  # An encoder keeps nothing.
    return [CacheLimits(max_bytes * n // total, max_evictable * n // total, account) for n in sizes]


def _unpacked_bytes(backend: CpuBackend, config: ResolvedConfig) -> int:
    return 0 if backend.experts is None else MemoryNeeds([config]).expert_bytes


def check_budget(budget: int | None, page_tokens: int, page_bytes: int) -> None:
    if budget is not None and budget < page_bytes:
        raise OptionError(
            f"cache_budget is {budget} bytes, but one page of {page_tokens} tokens takes "
            f"{page_bytes} for this model. Raise it or leave it out."
        )
