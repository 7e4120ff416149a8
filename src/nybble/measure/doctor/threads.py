"""Checks of the CPUs that the process may use, and of the thread count against them."""

from __future__ import annotations

from collections.abc import Iterator

from nybble.machine import ThreadChoice, linux
from nybble.machine.numa import has_memory_policy, read_nodes
from nybble.machine.sysfs import read_cpu_list
from nybble.machine.threads import choose_threads, counted, find_pinning_variable
from nybble.measure.doctor.host import Finding, Host


def check_threads(host: Host, threads: ThreadChoice) -> Iterator[Finding]:
    yield from _check_allowance(host, threads)
    yield from _check_count(host, threads)
    yield from _check_nodes(host, threads)


def _check_allowance(host: Host, threads: ThreadChoice) -> Iterator[Finding]:
    n_cpus, n_allowed, _, n_fast_cores, quota = host.processors
    best = choose_threads(host.processors).count
    if quota is not None and quota < max(n_fast_cores, min(threads.count, n_allowed)):
        use = f"Use {counted(best, 'thread')}, or raise" if threads.count > best else "Raise"
        yield Finding(
            "cpu-quota",
            f"A cgroup quota gives this process the time of only {counted(quota, 'CPU')}.",
            f"{use} the quota (docker --cpus, or the pod's CPU limit).",
        )
    elif n_allowed < n_cpus and _mask_costs_cores(host):
        yield Finding(
            "affinity",
            f"The affinity mask allows only {n_allowed} of {n_cpus} CPUs.",
            f"Use at most {counted(best, 'thread')}, or widen the mask (taskset, "
            "docker --cpuset-cpus, or the batch job's request).",
        )
    if variable := find_pinning_variable(host.environment):
        yield Finding(
            "openmp-pinning",
            f"{variable}={host.environment[variable]} is set, so importing an OpenMP library such "
            "as torch can pin a script, and nybble in it, to one core.",
            f"Unset {variable}, or restore the CPU mask after that import.",
        )


def _mask_costs_cores(host: Host) -> bool:
    """Not if it leaves out only second hardware threads, efficiency cores or other nodes."""
    online = read_cpu_list(host.root / "sys/devices/system/cpu/online")
    if not online:
        return True
    nodes = read_nodes(host.root)
    whole = next((node.cpus for node in nodes if host.allowed <= node.cpus), online)
    unmasked = choose_threads(linux.read_processors(host.root, whole))
    return choose_threads(host.processors).count < unmasked.count


def _check_count(host: Host, threads: ThreadChoice) -> Iterator[Finding]:
    if not threads.is_asked:
        return
    _, n_allowed, n_cores, n_fast_cores, _ = host.processors
    best = choose_threads(host.processors).count
    if threads.cpus is not None:
        best = choose_threads(linux.read_processors(host.root, threads.cpus)).count
    asked, fix = counted(threads.count, "thread"), f"Use {counted(best, 'thread')}"
    if threads.count > n_allowed:
        yield Finding(
            "too-many-threads", f"{asked} take turns on {counted(n_allowed, 'CPU')}.", f"{fix}."
        )
    elif threads.count > n_cores:
        yield Finding(
            "shared-cores",
            f"{asked} share {counted(n_cores, 'physical core')}.",
            f"{fix}: at most one for each core.",
        )
    elif threads.count > n_fast_cores:
        yield Finding(
            "efficiency-cores",
            f"With {asked}, some run on efficiency cores and keep the others waiting.",
            f"{fix}: at most one for each performance core.",
        )
    elif threads.count < best:
        yield Finding(
            "too-few-threads",
            f"The threads option limits nybble to {asked}, but it could use {best} cores.",
            "Leave the option out.",
        )


def _check_nodes(host: Host, threads: ThreadChoice) -> Iterator[Finding]:
    nodes = [node for node in read_nodes(host.root) if node.cpus & host.allowed]
    if len(nodes) < 2 or threads.cpus is not None or has_memory_policy(host.root):
        return
    n_cores = max(linux.read_processors(host.root, n.cpus & host.allowed).n_cores for n in nodes)
    if threads.is_asked and threads.count > n_cores:
        why = f"one has only {counted(n_cores, 'core')}"
        fix = f"Use at most {counted(n_cores, 'thread')}"
    else:
        why, fix = "the weights do not fit in one", "Use fewer bits or a smaller model"
    yield Finding(
        "numa",
        f"Threads will read memory across {len(nodes)} NUMA nodes, because {why}.",
        f"{fix}, or run under `numactl --interleave=all` to share the load evenly.",
    )
