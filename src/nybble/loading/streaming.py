"""The decoding rate to expect of a model whose experts are streamed from the disk."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from random import Random
from statistics import mean, median
from time import perf_counter
from typing import Any

from nybble.backends.cpu import Workers, start_workers
from nybble.backends.cpu.experts import ExpertBounds, ExpertStore, routed_experts
from nybble.backends.cpu.probes import sample_bandwidth
from nybble.loading.budget import Allotment
from nybble.loading.config import ResolvedConfig
from nybble.machine import format_bytes, run_on
from nybble.models.operations import Experts
from nybble.reporting import say_once

_SAMPLED_EXPERTS, _LEAST_FETCHES = 512, 8
_BANDWIDTH_SECONDS, _BANDWIDTH_BYTES = 0.03, 256 << 20
_SHARE_OF_BANDWIDTH = 0.8  # that decoding reaches
_GUESSED_SHARE = 0.6  # of the misses, which the layer before has guessed
# A missed byte crosses the memory bus from the disk, to the core, and from and to its slot.
_PACKING_PASSES = 4
_NOTICE_SECONDS = 0.15
MEASURING_SECONDS = 0.4


@dataclass(frozen=True)
class StreamingForecast:
    """For one sequence at a short context, if tokens choose their experts evenly."""

    memory_budget: int
    resident_share: float  # of the routed experts
    read_bytes_per_token: float
    disk_bytes_per_second: float  # A few experts are read at a time, and each is then packed.
    tokens_per_second: float
    token_slope: float  # what each further token of a short step adds, as a share of the first


def forecast_streaming(
    config: ResolvedConfig, allotment: Allotment, seconds: float, token_seconds: float | None = None
) -> StreamingForecast:
    """Reads the disk for about `seconds`. `token_seconds` is a token's time in memory, if known."""
    layers = [op for op in config.plan.operations if isinstance(op, Experts)]
    chosen = [
        tensor for op in layers for each in op.experts[: op.n_chosen] for tensor in each.matrices
    ]
    threads, hit_rate = config.threads, allotment.resident_share
    if token_seconds is None:
        n_bytes = min(_BANDWIDTH_BYTES, config.costs.weight_bytes, allotment.weight_bytes)
        rates = run_on(threads.cpus, sample_bandwidth, threads.count, _BANDWIDTH_SECONDS, n_bytes)
        token_seconds = config.costs.weight_bytes / (_SHARE_OF_BANDWIDTH * median(rates))
    n_at_once = max(1, round((1 - hit_rate) * mean(op.n_chosen for op in layers)))
    workers = start_workers(threads.count, threads.cpus)
    assert allotment.expert_bounds is not None
    disk_rate = run_on(
        threads.cpus, _time_fetching, config, allotment.expert_bounds, workers, n_at_once, seconds
    )
    read_bytes = (1 - hit_rate) * sum(tensor.n_bytes for tensor in chosen)
    reading = read_bytes / disk_rate
    share_in_experts = sum(config.storages[t].n_bytes for t in chosen) / config.costs.weight_bytes
    multiplying = share_in_experts * token_seconds
    head = sum(config.storages[t].n_bytes for t in config.plan.operations[-1].matrices())
    between = token_seconds * (1 - head / config.costs.weight_bytes) - multiplying
    # Present experts run during the reads, and guessed ones are read between two layers' experts.
    guessed = min(between, _GUESSED_SHARE * reading)
    hidden = min(reading, hit_rate * multiplying + guessed)
    # An expert that has arrived early must still be packed, by the threads that multiply.
    packing = _PACKING_PASSES * token_seconds * read_bytes / config.costs.weight_bytes
    total = token_seconds + reading - hidden + packing * hidden / reading
    slope = min(1.0, (multiplying + reading) / total)  # A step of several tokens guesses nothing.
    return StreamingForecast(allotment.budget, hit_rate, read_bytes, disk_rate, 1 / total, slope)


def _time_fetching(
    config: ResolvedConfig, bounds: ExpertBounds, workers: Workers, n_at_once: int, seconds: float
) -> float:
    """Bytes a second, from a store so small that every expert misses."""
    experts = routed_experts(config.plan.operations)
    # Experts that lie in order, or that the last run has read, would come from the disk's cache.
    experts = Random().sample(experts, min(len(experts), _SAMPLED_EXPERTS))
    largest = max(sum(config.storages[t].n_bytes for t in each.matrices) for each in experts)
    bounds = bounds._replace(room_bytes=min(bounds.room_bytes, 2 * n_at_once * largest))
    store = ExpertStore(experts, config.storages, {}, workers, bounds)
    rates, started = [], perf_counter()
    for first in range(0, len(experts), n_at_once):
        numbers = range(first, min(first + n_at_once, len(experts)))
        before = perf_counter()
        store.fetch(numbers)
        n_bytes = sum(tensor.n_bytes for n in numbers for tensor in experts[n].matrices)
        rates.append(n_bytes / (perf_counter() - before))
        if perf_counter() > started + seconds and len(rates) >= _LEAST_FETCHES:
            break
    # The first reads also pay for fresh memory, and one stall would outweigh so short a sample.
    return median(rates[len(rates) // 3 :])


def describe_forecast(facts: Mapping[str, Any]) -> list[str]:
    """Lines of text, from a StreamingForecast's fields."""
    budget, read, disk = (
        format_bytes(int(facts[key]))
        for key in ("memory_budget", "read_bytes_per_token", "disk_bytes_per_second")
    )
    return [
        f"{budget} holds {facts['resident_share']:.0%} of the experts, and the rest stay on disk",
        f"a token reads {read} at {disk}/s, if experts are chosen evenly",
        f"about {_rounded(facts['tokens_per_second'])} tokens/s; a trained model is usually faster",
    ]


def _rounded(rate: float) -> str:
    return f"{float(f'{rate:.2g}'):,g}"


def announce_streaming(
    name: str, config: ResolvedConfig, allotment: Allotment
) -> StreamingForecast:
    forecast = forecast_streaming(config, allotment, _NOTICE_SECONDS)
    say_once(
        f"{name} has {format_bytes(config.weight_bytes)} of weights and "
        f"{format_bytes(allotment.budget)} of memory to run in, so "
        f"{1 - forecast.resident_share:.0%} of its experts stay on the disk until a token needs "
        f"them. Expect about {_rounded(forecast.tokens_per_second)} tokens/s. More memory "
        "or fewer bits would be faster."
    )
    return forecast
