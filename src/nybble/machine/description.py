"""What the machine is, for reports."""

from __future__ import annotations

import os
import platform
import sys
from pathlib import Path
from typing import Any

from nybble.machine.sysfs import read_table, read_text

_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30}


def describe() -> dict[str, Any]:
    """The whole machine, whatever limits this process has. An unknown cache size is None."""
    import psutil

    return {
        "cpu": cpu_name(),
        "logical_cores": os.cpu_count() or 1,
        "physical_cores": psutil.cpu_count(logical=False) or os.cpu_count() or 1,
        "memory_bytes": int(psutil.virtual_memory().total),
        "cache_bytes": largest_cache_bytes(),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
    }


def cpu_name(root: Path = Path("/")) -> str:
    for line in read_text(root / "proc/cpuinfo").splitlines():
        key, _, value = line.partition(":")
        if key.strip() in ("model name", "Model") and value.strip():
            return " ".join(value.split())
    if sys.platform == "darwin":
        from nybble.machine.macos import sysctl_text

        if name := sysctl_text("machdep.cpu.brand_string"):
            return name
    return os.environ.get("PROCESSOR_IDENTIFIER") or platform.machine()


def largest_cache_bytes(root: Path = Path("/")) -> int | None:
    """All the caches of the largest level together: a big CPU has one for each group of cores."""
    sizes = {}
    for folder in root.glob("sys/devices/system/cpu/cpu[0-9]*/cache/index[2-9]"):
        size = read_text(folder / "size")
        if size[:-1].isdecimal() and size[-1] in _UNITS:
            sharers = read_text(folder / "shared_cpu_list")
            sizes[folder.name, sharers] = int(size[:-1]) * _UNITS[size[-1]]
    if sys.platform == "darwin":
        from nybble.machine.macos import sysctl

        for name in ("hw.l2cachesize", "hw.perflevel0.l2cachesize", "hw.l3cachesize"):
            sizes[name, ""] = sysctl(name) or 0
    levels: dict[str, int] = {}
    for (level, _), n_bytes in sizes.items():
        levels[level] = levels.get(level, 0) + n_bytes
    return max(levels.values(), default=0) or None


def peak_memory() -> int:
    """The most bytes that this process has had resident."""
    # Unlike getrusage, this leaves out the peak of the program that started this one.
    if kilobytes := read_table(Path("/proc/self/status")).get("VmHWM"):
        return 1024 * kilobytes
    if sys.platform == "win32":
        import psutil

        return int(psutil.Process().memory_info().peak_wset)
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
