"""Processors on Windows."""

from __future__ import annotations

import ctypes
import struct
import sys
from collections.abc import Collection

from nybble.machine import portable
from nybble.machine.threads import Processors, count_fast

_RELATION_PROCESSOR_CORE = 0
# The start of a 64-bit SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX for one core: the record's size,
# the efficiency class (higher is faster), and the mask of its CPUs within their group of 64.
_CORE_RECORD = struct.Struct("<4xIxB22xQH")


def read_processors() -> Processors:
    records = _read_core_records()
    if not records:
        return portable.read_processors()
    return parse_processors(records, portable.read_affinity())


def parse_processors(records: bytes, allowed: Collection[int]) -> Processors:
    cores = []
    offset = 0
    while offset < len(records):
        size, efficiency, mask, group = _CORE_RECORD.unpack_from(records, offset)
        cores.append(({64 * group + bit for bit in range(64) if mask >> bit & 1}, efficiency))
        offset += size
    everything = {cpu for cpus, _ in cores for cpu in cpus}
    # An affinity mask describes one group only, so it says nothing on a machine with several.
    usable = everything if max(everything) >= 64 else everything.intersection(allowed)
    slowest = min(efficiency for _, efficiency in cores)
    is_fast = [efficiency > slowest for cpus, efficiency in cores if cpus & usable]
    return Processors(len(everything), len(usable), len(is_fast), count_fast(is_fast))


def _read_core_records() -> bytes:
    records = b""
    if sys.platform == "win32" and sys.maxsize > 2**32:
        query = ctypes.WinDLL("kernel32").GetLogicalProcessorInformationEx
        size = ctypes.c_uint32()
        query(_RELATION_PROCESSOR_CORE, None, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        if query(_RELATION_PROCESSOR_CORE, buffer, ctypes.byref(size)):
            records = buffer.raw[: size.value]
    return records
