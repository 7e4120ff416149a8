"""Checks that only macOS or Windows needs."""

from __future__ import annotations

import ctypes
import re
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Iterator
from typing import Any

from nybble.machine import macos
from nybble.measure.doctor.host import Finding

_EMULATED = Finding(
    "emulated",
    "This Python is an x86 program, which an Arm CPU has to emulate.",
    "Install an arm64 Python, and then nybble again.",
)
_THIS_PROCESS = ctypes.c_void_p(-1)
_LOW_PRIORITY_CLASSES = (0x40, 0x4000)  # idle, and below normal
_PROCESS_POWER_THROTTLING, _EXECUTION_SPEED = 4, 1
_MACHINE_ARM64 = 0xAA64


def check_system() -> list[Finding]:
    findings: list[Finding] = []
    if sys.platform == "darwin":
        findings += check_macos(macos.sysctl, _read_power_settings())
    elif sys.platform == "win32":
        findings += check_windows(ctypes.WinDLL("kernel32"), sysconfig.get_platform())
    return findings


def check_macos(sysctl: Callable[[str], int | None], power_settings: str) -> Iterator[Finding]:
    if sysctl("sysctl.proc_translated") == 1:
        yield _EMULATED
    if re.search(r"^\s*(low)?powermode\s+1\b", power_settings, re.MULTILINE):
        yield Finding("clock", "Low Power Mode is on.", "Turn it off in the battery settings.")


def check_windows(kernel32: Any, python_platform: str) -> Iterator[Finding]:
    """A call that fails, or that an old release lacks, leaves its zeros, which mean no fault."""

    def call(name: str, *arguments: object) -> object:
        return getattr(kernel32, name, lambda *_: 0)(*arguments)

    throttling = (ctypes.c_uint32 * 3)(1)  # version, what is controlled, what is on
    call("GetProcessInformation", _THIS_PROCESS, _PROCESS_POWER_THROTTLING, throttling, 12)
    is_throttled = throttling[1] & throttling[2] & _EXECUTION_SPEED
    if is_throttled or call("GetPriorityClass", _THIS_PROCESS) in _LOW_PRIORITY_CLASSES:
        yield Finding(
            "efficiency-mode",
            "This process runs in efficiency mode or at a low priority.",
            "In Task Manager, turn efficiency mode off for it and for the program that starts it.",
        )
    power = (ctypes.c_uint8 * 12)()  # SYSTEM_POWER_STATUS, whose fourth byte is battery saver
    call("GetSystemPowerStatus", power)
    if power[3] == 1:
        yield Finding("clock", "Battery saver is on.", "Plug in the charger, or turn it off.")
    own, native = (ctypes.c_uint16 * 1)(), (ctypes.c_uint16 * 1)()
    call("IsWow64Process2", _THIS_PROCESS, own, native)
    if native[0] == _MACHINE_ARM64 and "arm64" not in python_platform:
        yield _EMULATED
    highest_node = (ctypes.c_uint32 * 1)()
    call("GetNumaHighestNodeNumber", highest_node)
    if highest_node[0]:
        yield Finding(
            "numa",
            f"Threads may read memory across {highest_node[0] + 1} NUMA nodes.",
            "Start nybble with `start /node 0`, and with as many threads as a node has cores.",
        )


def _read_power_settings() -> str:
    try:
        done = subprocess.run(["/usr/bin/pmset", "-g"], capture_output=True, timeout=1)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.decode(errors="replace")
