"""The most that this machine can read and multiply."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from nybble.backends.cpu.probes import sample_bandwidth, sample_integer_peak
from nybble.machine import ThreadChoice, available_memory, place_threads, run_on
from nybble.machine.description import largest_cache_bytes

_LEAST_BYTES, _MOST_BYTES = 256 << 20, 2 << 30
_SHARE_FOR_BANDWIDTH = 0.7
# Other programs only ever lower a sample. The very best are flattered by the caches.
_QUANTILE = 0.9


@dataclass(frozen=True)
class Limits:
    bandwidth: float  # bytes a second
    integer_peak: float  # operations a second


def measure_limits(threads: int, seconds: float = 0.4) -> Limits:
    """What `threads` threads reach at their best, sampled for `seconds` in all."""
    n_bytes = bytes_beyond_caches()
    cpus = place_threads(ThreadChoice(threads, "", is_asked=True), n_bytes).cpus  # as a model's
    reading = run_on(cpus, sample_bandwidth, threads, seconds * _SHARE_FOR_BANDWIDTH, n_bytes)
    multiplying = run_on(cpus, sample_integer_peak, threads, seconds * (1 - _SHARE_FOR_BANDWIDTH))
    return Limits(_near_best(reading), _near_best(multiplying))


def bytes_beyond_caches() -> int:
    """Enough memory that going round it finds next to nothing cached, if that much is free."""
    wanted = min(max(_LEAST_BYTES, 4 * (largest_cache_bytes() or 0)), _MOST_BYTES)
    return max(1 << 20, min(wanted, available_memory() // 2))


def _near_best(rates: Sequence[float]) -> float:
    return sorted(rates)[int(_QUANTILE * len(rates))]
