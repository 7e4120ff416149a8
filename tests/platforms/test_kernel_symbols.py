"""Code compiled for one instruction set must be reachable only through its KernelSet."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import outside

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads ELF symbols")

BUILD = Path(os.environ.get("NYBBLE_BUILD_DIR") or Path(__file__).resolve().parents[2] / "build")


@pytest.fixture(scope="module")
def symbols():
    """(kernel set, nm's type letter, mangled name) for all that the kernel objects define."""
    found = []
    for folder in BUILD.glob("cp3*/CMakeFiles/kernels_*.dir"):
        for path in folder.rglob("*.o"):
            listing = subprocess.check_output(["nm", "--defined-only", path], text=True)
            isa = folder.stem.removeprefix("kernels_")
            found += [(isa, *line.split()[1:]) for line in listing.splitlines()]
    if not found:
        outside.absent("needs the objects that `make build` leaves in build/")
    return found


def test_kernels_share_no_function_outside_their_namespace(symbols):
    """The linker keeps one copy of an inline function, which might be the AVX-512 one."""
    shared = [
        (isa, name)
        for isa, kind, name in symbols
        if kind in "TW" and f"6nybble{len(isa)}{isa}" not in name
    ]
    assert not shared


def test_kernels_run_nothing_at_import(symbols):
    """A static initializer would run before anyone has looked at the CPU."""
    assert not [(isa, name) for isa, _, name in symbols if name.startswith("_GLOBAL__sub_I")]
