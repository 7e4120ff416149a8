"""Checks of the kernels, the build, the environment and the kernel's settings."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from nybble.machine.sysfs import read_text
from nybble.measure.doctor.host import Finding, Host

_TUNING = re.compile(r"(G?OMP|KMP|MKL|SYCL|NYBBLE)_.*|LD_PRELOAD|DYLD_INSERT_LIBRARIES")
_SECRET = re.compile(r"KEY|TOKEN|SECRET|PASSWORD")
_SPINNING = "keeps the threads of OpenMP libraries spinning on the cores that nybble needs"
_LOADING = "loads a library that can replace the allocator or the threads"
# By name: the values that can slow nybble, and how.
_HARMFUL = {
    "LD_PRELOAD": (r".+", _LOADING),
    "DYLD_INSERT_LIBRARIES": (r".+", _LOADING),
    "OMP_WAIT_POLICY": (r"active", _SPINNING),
    "KMP_BLOCKTIME": (r"infinite|\d{4,}", _SPINNING),
    "GOMP_SPINCOUNT": (r"infinit[ey]", _SPINNING),
}


def tuning_variables(host: Host) -> dict[str, str]:
    return {
        name: "(hidden)" if _SECRET.search(name) else value
        for name, value in sorted(host.environment.items())
        if _TUNING.fullmatch(name)
    }


def check_software(
    host: Host, isa: str, available: Sequence[str], build_type: str
) -> Iterator[Finding]:
    yield from _check_kernels(host, isa, available[0])
    is_sanitized = re.search(r"/lib(clang_rt\.)?[at]san", read_text(host.root / "proc/self/maps"))
    if is_sanitized or build_type not in ("Release", "RelWithDebInfo"):
        problem = "A sanitizer is loaded" if is_sanitized else f"The build type is {build_type!r}"
        yield Finding(
            "debug-build",
            f"{problem}, which can make the core many times slower.",
            "Install a release build.",
        )
    for name, (pattern, effect) in _HARMFUL.items():
        if re.fullmatch(pattern, value := host.environment.get(name, "").strip(), re.IGNORECASE):
            yield Finding("variable", f"{name}={value} {effect}.", f"Try again without {name}.")
    setting = "sys/kernel/mm/transparent_hugepage/enabled"
    if "[never]" in read_text(host.root / setting):
        yield Finding(
            "huge-pages",
            "Transparent huge pages are off, which can cost a fifth of the memory bandwidth.",
            f"As root, write madvise to /{setting}.",
        )


def _check_kernels(host: Host, isa: str, best: str) -> Iterator[Finding]:
    if isa != best:
        yield Finding(
            "forced-kernels",
            f"NYBBLE_ISA forces the {isa} kernels, though this CPU can run the {best} ones.",
            "Unset NYBBLE_ISA.",
        )
    elif isa == "portable":
        words = set(read_text(host.root / "proc/cpuinfo").split())
        if words & {"hypervisor", "QEMU", "KVM"} and "avx2" not in words:
            yield Finding(
                "hidden-avx",
                "This virtual machine shows no AVX2, so the slow portable kernels run.",
                "Set the virtual machine's CPU type to `host`.",
            )
        else:
            yield Finding(
                "portable-kernels",
                "This CPU or build has neither AVX2 nor Arm's dot product, so the slow portable "
                "kernels run.",
                "Use a small model, or a newer CPU.",
            )
