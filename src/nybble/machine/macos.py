"""Processors on macOS, which has no affinity masks or quotas."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable

from nybble.machine.threads import Processors


def _sysctl(name: str) -> int | None:
    value = ctypes.c_int32()
    size = ctypes.c_size_t(ctypes.sizeof(value))
    failed = ctypes.CDLL(None).sysctlbyname(
        name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0)
    )
    return None if failed else value.value


def read_processors(sysctl: Callable[[str], int | None] = _sysctl) -> Processors:
    n_cpus = sysctl("hw.logicalcpu") or os.cpu_count() or 1
    n_cores = sysctl("hw.physicalcpu") or n_cpus
    # Level 0 is the fastest. Releases before macOS 12 have no levels.
    n_fast_cores = sysctl("hw.perflevel0.physicalcpu") or n_cores
    return Processors(n_cpus, n_cpus, n_cores, n_fast_cores)
