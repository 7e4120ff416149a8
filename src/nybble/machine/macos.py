"""Processors on macOS, which has no affinity masks or quotas."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable

from nybble.machine.threads import Processors


def _sysctl_bytes(name: str) -> bytes:
    value = ctypes.create_string_buffer(256)
    size = ctypes.c_size_t(ctypes.sizeof(value))
    failed = ctypes.CDLL(None).sysctlbyname(
        name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0)
    )
    return b"" if failed else value.raw[: size.value]


def sysctl(name: str) -> int | None:
    data = _sysctl_bytes(name)
    return int.from_bytes(data, "little") if data else None


def sysctl_text(name: str) -> str:
    return _sysctl_bytes(name).rstrip(b"\0").decode(errors="replace")


def read_processors(sysctl: Callable[[str], int | None] = sysctl) -> Processors:
    n_cpus = sysctl("hw.logicalcpu") or os.cpu_count() or 1
    n_cores = sysctl("hw.physicalcpu") or n_cpus
    # Level 0 is the fastest. Releases before macOS 12 have no levels.
    n_fast_cores = sysctl("hw.perflevel0.physicalcpu") or n_cores
    return Processors(n_cpus, n_cpus, n_cores, n_fast_cores)
