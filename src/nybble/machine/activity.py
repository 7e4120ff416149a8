"""Counters of what the machine has been doing. Only differences between two readings mean much."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import NamedTuple

from nybble.machine.sysfs import read_text


class CpuTime(NamedTuple):
    """In any one unit."""

    total: float
    idle: float
    stolen: float  # by a virtual machine's host


def read_cpu_times(root: Path = Path("/")) -> dict[int, CpuTime]:
    times = {}
    for name, *fields in filter(None, map(str.split, read_text(root / "proc/stat").splitlines())):
        if name.startswith("cpu") and name[3:].isdecimal() and len(fields) >= 8:
            # user nice system idle iowait irq softirq steal
            ticks = [int(field) for field in fields[:8]]
            times[int(name[3:])] = CpuTime(sum(ticks), ticks[3] + ticks[4], ticks[7])
    if times or sys.platform == "linux":
        return times
    import psutil

    return {
        cpu: CpuTime(each.user + each.system + each.idle, each.idle, 0)
        for cpu, each in enumerate(psutil.cpu_times(percpu=True))
    }


def count_major_faults() -> int:
    """The times that this process has waited for a page to come from disk; 0 where unknown."""
    if sys.platform == "linux" or sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_majflt
    return 0
