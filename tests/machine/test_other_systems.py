import ctypes
import os

import psutil

from nybble.machine import macos, portable, windows
from nybble.machine.threads import choose_threads


class GroupAffinity(ctypes.Structure):
    _fields_ = (
        ("Mask", ctypes.c_uint64),
        ("Group", ctypes.c_uint16),
        ("Reserved", ctypes.c_uint16 * 3),
    )


class CoreRecord(ctypes.Structure):
    """SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX holding a PROCESSOR_RELATIONSHIP."""

    _fields_ = (
        ("Relationship", ctypes.c_uint32),
        ("Size", ctypes.c_uint32),
        ("Flags", ctypes.c_uint8),
        ("EfficiencyClass", ctypes.c_uint8),
        ("Reserved", ctypes.c_uint8 * 20),
        ("GroupCount", ctypes.c_uint16),
        ("GroupMask", GroupAffinity),
    )


def core(mask, efficiency=0, group=0):
    record = CoreRecord(Size=ctypes.sizeof(CoreRecord), EfficiencyClass=efficiency, GroupCount=1)
    record.GroupMask = GroupAffinity(mask, group)
    return bytes(record)


def test_windows_hybrid_processor():
    records = core(0b11, 1) + core(0b1100, 1) + b"".join(core(1 << cpu) for cpu in range(4, 8))
    everywhere = choose_threads(windows.parse_processors(records, range(8)))
    assert (everywhere.count, everywhere.reason) == (2, "2 performance cores of 6")
    assert choose_threads(windows.parse_processors(records, {0, 1})).count == 1
    assert choose_threads(windows.parse_processors(records, {5, 6, 7})).count == 3


def test_windows_with_two_processor_groups():
    records = b"".join(core(3 << 2 * i, group=group) for group in (0, 1) for i in range(24))
    assert choose_threads(windows.parse_processors(records, range(48))).count == 48


def test_macos_with_and_without_performance_levels():
    apple = {"hw.logicalcpu": 10, "hw.physicalcpu": 10, "hw.perflevel0.physicalcpu": 8}
    intel = {"hw.logicalcpu": 12, "hw.physicalcpu": 6}
    assert choose_threads(macos.read_processors(apple.get)).count == 8
    assert choose_threads(macos.read_processors(intel.get)).count == 6


def test_portable_readers_on_this_machine():
    assert 1 <= choose_threads(portable.read_processors()).count <= os.cpu_count()
    assert 0 < portable.read_available_memory() <= psutil.virtual_memory().total
