"""The report's sections, as lines of Markdown."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event
from time import monotonic

from benchmarks.hardware.accuracy import Agreement, compare
from benchmarks.hardware.isolation import OUT_OF_TIME, isolated
from benchmarks.hardware.speed import Measurement, Model, measure
from nybble.machine import format_bytes
from nybble.measure.bench.case import Workload
from nybble.measure.bench.results import Speed

_BUDGETS = 2, 4, 8  # in GB
_THREADS = 1, 2, 4, 8
_LEAST_CASE_SECONDS, _CASE_SHARE_OF_TIME = 60, 0.3  # A case that hangs may take the longer.
_MOST_PROCESSES = 6


def _row(*cells: object) -> str:
    """A driver's message may have several lines."""
    return f"| {' | '.join(' '.join(str(cell).replace('|', '/').split()) for cell in cells)} |"


def _header(*cells: str) -> list[str]:
    return ["", _row(*cells), "|---" * len(cells) + "|"]


def _rate(speed: Speed) -> str:
    rates = speed.tokens_per_second
    return f"{rates.median:,.1f} ({rates.min:,.1f} to {rates.max:,.1f})"


def accuracy(cases: Sequence[str], folder: Path, n_cores: int, deadline: float) -> Iterator[str]:
    seconds = max(_LEAST_CASE_SECONDS, _CASE_SHARE_OF_TIME * (deadline - monotonic()))
    stop = Event()

    def run(case: str) -> Agreement | str:
        with tempfile.TemporaryDirectory(dir=folder) as own:
            end = min(deadline, monotonic() + seconds)
            return isolated(end, compare, case, Path(own), stop=stop)

    yield from ["", "## The GPU's logits against the CPU's", ""]
    yield "With float activations, the error is the largest difference over its limit, so up to 1 "
    yield "is right. With int8 activations it is the GPU's error over the CPU's, and up to 2 is."
    yield from _header("Family or layout", "Verdict", "Float", "Int8")
    n_right = n_late = 0
    pool = ThreadPoolExecutor(min(n_cores, _MOST_PROCESSES))
    try:
        for case, result in zip(cases, pool.map(run, cases), strict=True):
            if isinstance(result, str):
                n_late += result == OUT_OF_TIME
                yield _row(case, result, "", "")
                continue
            n_right += result.is_right
            rounding = "" if result.rounding is None else f"{result.rounding:.2f}"
            verdict = "right" if result.is_right else "**WRONG**"
            yield _row(case, verdict, f"{result.error:.3f}", rounding)
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)
    n_failed = len(cases) - n_right - n_late
    yield from ["", f"{n_right} are right, {n_failed} failed, and {n_late} ran out of time."]


def gpu_speed(model: Model, work: Workload, bandwidth: float, deadline: float) -> Iterator[str]:
    runs = {"all layers": "all layers"}
    runs |= {f"{n} GB": n * 10**9 for n in _BUDGETS if n * 10**9 < model.n_bytes}
    if len(runs) == 1:  # A shrunk model fits every budget.
        runs["2 layers"] = "2 layers"
    yield from ["", f"### The GPU, with {work.n_in} tokens in and {work.n_out} out"]
    yield from _header("Budget", "Prefill", "Decode", "Share of the bandwidth", "On the card")
    measured = {}
    for label, budget in runs.items():
        result = isolated(deadline, measure, model.path, work, {"vram_budget": budget})
        if isinstance(result, str):
            yield _row(label, result, "", "", "")
            continue
        measured[label] = result
        share = f"{result.decode.read_bytes_per_second / bandwidth:.0%}"
        yield _row(label, _rate(result.prefill), _rate(result.decode), share, result.placement)
    for label, result in measured.items():
        yield from ["", f"#### Where the time goes, with {label}"]
        yield from _profile(result)
        for phase, times in result.shaders.items():
            yield from _header(f"Operation in {phase}", "Shader", "Dispatches", "ms")
            for names, time in sorted(times.items(), key=lambda item: -item[1].seconds):
                yield _row(*names, time.n_dispatches, f"{1000 * time.seconds:.3f}")


def _profile(result: Measurement) -> Iterator[str]:
    prefill, decode = result.prefill.seconds_per_token, result.decode.seconds_per_token
    yield from _header("The host's ms for a token", "Prefill", "Decode")
    for kind in decode:
        yield _row(kind, *(f"{1000 * each.get(kind, 0):.3f}" for each in (prefill, decode)))


def thread_counts(n_cores: int) -> list[int]:
    """The most come first, in case time runs out."""
    return [n_cores, *(n for n in reversed(_THREADS) if n < n_cores)]


def cpu_speed(
    model: Model, work: Workload, counts: Sequence[int], deadline: float
) -> Iterator[str]:
    yield from ["", f"### The CPU, with {work.n_in} tokens in and {work.n_out} out"]
    yield from _header(
        "Threads", "Prefill", "Share of the integer peak", "Decode", "Share of the bandwidth"
    )
    for threads in counts:
        result = isolated(deadline, measure, model.path, work, {"threads": threads})
        if isinstance(result, str):
            yield _row(threads, result, "", "", "")
            continue
        prefill, decode, limits = result[:3]
        peak = f"{prefill.share_of_limit:.0%} of {limits.integer_peak / 1e9:,.0f} GOP/s"
        bandwidth = f"{decode.share_of_limit:.0%} of {format_bytes(int(limits.bandwidth))}/s"
        yield _row(threads, _rate(prefill), peak, _rate(decode), bandwidth)
