"""The default thread count, from what any operating system can tell about its processors."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple


class Processors(NamedTuple):
    n_cpus: int  # logical CPUs in the machine
    n_allowed: int  # those in this process's affinity mask
    n_cores: int  # physical cores with an allowed CPU
    n_fast_cores: int  # those that are not efficiency cores
    quota: float | None = None  # CPUs' worth of time that the process may use


@dataclass(frozen=True)
class ThreadChoice:
    count: int
    reason: str  # the limit that set the count, as a noun phrase
    is_asked: bool = False  # the user gave the count
    cpus: frozenset[int] | None = None  # where the threads are kept, if anywhere


def choose_threads(processors: Processors) -> ThreadChoice:
    """Threads meet at a barrier many times a token, so one that waits for a CPU stalls them all.

    That is why a quota is rounded down, and why a core's second hardware thread and the
    efficiency cores are left out.
    """
    n_cpus, n_allowed, n_cores, n_fast_cores, quota = processors
    if quota is not None and quota < n_fast_cores:
        return ThreadChoice(max(1, int(quota)), f"a cgroup quota of {counted(quota, 'CPU')}")
    limits = []
    if n_fast_cores < n_cores:
        limits.append(f"{counted(n_fast_cores, 'performance core')} of {n_cores}")
    elif n_cores < n_allowed or n_allowed >= n_cpus:
        limits.append(counted(n_cores, "physical core"))
    if n_allowed < n_cpus:
        limits.append(f"an affinity mask of {counted(n_allowed, 'CPU')}")
    return ThreadChoice(n_fast_cores, " in ".join(limits))


def find_pinning_variable(environment: Mapping[str, str]) -> str | None:
    """A variable that makes an OpenMP library pin the thread that imports it to one core."""
    for name in ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"):
        words = set(environment.get(name, "").lower().replace(",", " ").split())
        if name == "OMP_PROC_BIND" and "false" in words:
            return None
        if words - {"verbose"} and not words & {"none", "disabled"}:
            return name
    return None


def count_fast(is_fast: Collection[bool]) -> int:
    """A process confined to efficiency cores uses them all."""
    return sum(is_fast) or len(is_fast)


def counted(amount: float, noun: str) -> str:
    return f"{round(amount, 2):g} {noun}{'' if amount == 1 else 's'}"
