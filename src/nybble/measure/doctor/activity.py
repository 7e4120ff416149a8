"""Checks of what else the machine is doing, and of how it bears a load."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass

from nybble.machine import ThreadChoice, cgroups, format_bytes
from nybble.machine.activity import CpuTime, read_cpu_times
from nybble.machine.sysfs import read_number, read_table
from nybble.machine.threads import counted
from nybble.measure.doctor.host import Finding, Host

_IDLE_SECONDS = 0.2
_STOLEN_SHARE = 0.2
_SWAPPED_PAGES = 2560  # 10 MB while the doctor measures
# The top clock is a boost for one core, and a healthy laptop under load may hold only half of it.
_LOW_CLOCK_SHARE = 0.4
_LOW_CAP_SHARE = 0.7


@dataclass(frozen=True)
class Counters:
    times: dict[int, CpuTime]
    periods: tuple[int, int]  # of the quota: throttled, and all
    n_overheatings: int
    n_swapped_pages: int


def read_counters(host: Host) -> Counters:
    heat = [_read_cpu(host, cpu, "thermal_throttle/core_throttle_count") for cpu in host.allowed]
    return Counters(
        read_cpu_times(host.root),
        cgroups.throttled_periods(host.root),
        sum(heat),
        read_table(host.root / "proc/vmstat").get("pswpin", 0),
    )


def measure_free_cpus(host: Host, threads: ThreadChoice) -> float | None:
    """CPUs' worth of time that other programs leave unused. Sleeps for a moment."""
    started, own = time.perf_counter(), time.process_time()
    before = read_cpu_times(host.root)
    time.sleep(_IDLE_SECONDS)
    spent = _spent(before, read_cpu_times(host.root), threads.cpus or host.allowed)
    if not spent:
        return None
    # numpy's BLAS threads spin for a while after they start.
    own_cpus = (time.process_time() - own) / (time.perf_counter() - started)
    return min(len(spent), own_cpus + sum((cpu.idle + cpu.stolen) / cpu.total for cpu in spent))


def check_free_cpus(host: Host, threads: ThreadChoice, free: float | None) -> Iterator[Finding]:
    needed = min(threads.count, len(host.allowed))
    if free is None:
        return
    # An idle second hardware thread is no free core.
    n_measured, processors = len(threads.cpus or host.allowed), host.processors
    n_cores = n_measured * processors.n_cores / processors.n_allowed
    free = max(0.0, free - max(0.0, n_measured - max(n_cores, needed)))
    if free < needed - max(0.5, 0.15 * needed):
        n_threads = max(1, round(free))
        lower = f", or use {counted(n_threads, 'thread')}" if n_threads < threads.count else ""
        yield Finding(
            "busy",
            f"Other programs are busy: only {free:.1f} CPUs are free for "
            f"{counted(threads.count, 'thread')}.",
            f"Stop the other work{lower}.",
        )


def check_load(host: Host, before: Counters, after: Counters) -> Iterator[Finding]:
    """The counters were read around some work, which has only just ended."""
    yield from _check_clock(host, after.n_overheatings > before.n_overheatings)
    spent = _spent(before.times, after.times, host.allowed)
    stolen, wanted = sum(cpu.stolen for cpu in spent), sum(cpu.total - cpu.idle for cpu in spent)
    if wanted > 0 and stolen > _STOLEN_SHARE * wanted:
        yield Finding(
            "stolen-time",
            f"This virtual machine's host took away {stolen / wanted:.0%} of its CPU time.",
            "Use an instance with dedicated cores, or one that has CPU credits left.",
        )
    n_throttled, n_periods = (a - b for a, b in zip(after.periods, before.periods, strict=True))
    if n_throttled > 1 and 2 * n_throttled > n_periods:
        yield Finding(
            "throttled",
            f"The cgroup ran out of CPU time in {n_throttled} of {n_periods} periods.",
            "Raise its quota, use fewer threads, or stop the other programs that share it.",
        )
    if after.n_swapped_pages - before.n_swapped_pages > _SWAPPED_PAGES:
        yield Finding(
            "swapping", "The machine is reading memory back from swap.", "Close other programs."
        )


def check_bandwidth(threads: ThreadChoice, bandwidth: float) -> Iterator[Finding]:
    """One channel of old memory gives 10 GB/s, and one thread can draw half of that."""
    if bandwidth < 4e9 * min(threads.count, 2):
        yield Finding(
            "low-bandwidth",
            f"Memory gives only {format_bytes(int(bandwidth))}/s, which limits decoding.",
            "Use fewer bits or a smaller model, fill all memory channels, or use a larger machine.",
        )


def _check_clock(host: Host, is_hot: bool) -> Iterator[Finding]:
    now, cap, top = (
        max(_read_cpu(host, cpu, f"cpufreq/{name}_freq") for cpu in host.allowed)
        for name in ("scaling_cur", "scaling_max", "cpuinfo_max")
    )
    if 0 < now < _LOW_CLOCK_SHARE * top:
        problem = f"Under load the CPU runs at {now / top:.0%} of its {top / 1e6:.1f} GHz."
    elif 0 < cap < _LOW_CAP_SHARE * top:
        problem = f"The CPU is capped at {cap / top:.0%} of its {top / 1e6:.1f} GHz."
    elif is_hot:
        problem = "The CPU slowed down under load because it was too hot."
    else:
        return
    yield Finding("clock", problem, "Check the power mode, the charger and the cooling.")


def _read_cpu(host: Host, cpu: int, name: str) -> int:
    return read_number(host.root / f"sys/devices/system/cpu/cpu{cpu}/{name}") or 0


def _spent(
    before: dict[int, CpuTime], after: dict[int, CpuTime], cpus: frozenset[int]
) -> list[CpuTime]:
    """Empty in a sandbox whose counters stand still."""
    pairs = [(after[cpu], before[cpu]) for cpu in cpus if cpu in before and cpu in after]
    spent = [CpuTime(a.total - b.total, a.idle - b.idle, a.stolen - b.stolen) for a, b in pairs]
    return [cpu for cpu in spent if cpu.total > 0]
