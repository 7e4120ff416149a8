"""Choosing the kernel set."""

import os

from nybble import _core
from nybble.errors import UnsupportedError
from nybble.reporting import say_once

BUILD_TYPE = _core.BUILD_TYPE


def available_isas() -> list[str]:
    """The kernel sets of this build that this CPU can run, fastest first."""
    return _core.available_isas()


def choose_isa() -> str:
    """The fastest kernel set, or the one that NYBBLE_ISA forces."""
    available = available_isas()
    forced = os.environ.get("NYBBLE_ISA", "").strip().lower()
    if forced and forced not in available:
        raise UnsupportedError(
            f"NYBBLE_ISA asks for the kernel set {forced!r}, which this CPU or build lacks. "
            f"Unset it, or choose from: {', '.join(available)}."
        )
    return forced or available[0]


def warn_of_slow_kernels(isa: str) -> None:
    best = available_isas()[0]
    if isa != best:
        say_once(f"NYBBLE_ISA forces the {isa} kernels; unset it for the faster {best} ones.")
    elif isa == "portable":
        say_once(
            "This CPU shows neither AVX2 nor Arm's dot product, so the slow portable kernels run. "
            "In a virtual machine, set the CPU type to 'host'."
        )
    if BUILD_TYPE == "Debug":
        say_once("The core is a debug build, which is many times slower. Install a release build.")
