"""Checks of the disk that holds a model."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter

from nybble.machine import format_bytes
from nybble.machine.cgroups import unescape
from nybble.machine.sysfs import read_text
from nybble.measure.doctor.host import Finding, Host

_REMOTE = re.compile(
    r"9p|drvfs|nfs\d?|cifs|smb(3|fs)|afpfs|webdav|vboxsf|remote|(mac)?fuse(?!.*overlay).*"
)
_PIECE_BYTES, _N_PIECES, _READ_SECONDS = 1 << 20, 32, 0.4
_SLOW_READ = 50e6  # bytes a second: half of what a spinning disk gives


def weights_file(path: Path) -> Path:
    """The file itself, or a folder's largest, with links followed."""
    files = [file for file in path.iterdir() if file.is_file()] if path.is_dir() else [path]
    return max(files, key=lambda file: file.stat().st_size).resolve()


def measure_read_rate(file: Path) -> float | None:
    """Bytes a second from inside the file, cached or not. None if it is too small."""
    size = file.stat().st_size
    if size < 2 * _N_PIECES * _PIECE_BYTES:
        return None
    rate = _time_reading(file, size // 2)
    # The disk may have been asleep, or busy for a moment.
    return rate if rate >= _SLOW_READ else max(rate, _time_reading(file, size // 4))


def _time_reading(file: Path, offset: int) -> float:
    with open(file, "rb", buffering=0) as stream:
        stream.seek(offset)
        n_bytes, started = 0, perf_counter()
        for _ in range(_N_PIECES):
            n_bytes += len(stream.read(_PIECE_BYTES))
            if perf_counter() - started > _READ_SECONDS:
                break
        return n_bytes / (perf_counter() - started)


def check_storage(host: Host, file: Path, read_rate: float | None) -> Iterator[Finding]:
    mounts = [(Path(top), kind) for top, kind in _mounts(host) if file.is_relative_to(top)]
    # Of two mounts on one folder, the later hides the earlier.
    _, kind = max(reversed(mounts), key=lambda mount: len(mount[0].parts), default=(file, ""))
    if file.drive.startswith("\\\\"):  # resolving a mapped drive gives its network path
        kind = "remote"
    if _REMOTE.fullmatch(kind):
        problem = f"The model is on a network, shared or user-space file system ({kind})"
    elif read_rate is not None and read_rate < _SLOW_READ:
        problem = f"The model's disk reads only {format_bytes(int(read_rate))}/s"
    else:
        return
    yield Finding(
        "slow-disk", f"{problem}, which makes loading slow.", "Copy the model to a fast local disk."
    )


def _mounts(host: Host) -> Iterator[tuple[str, str]]:
    for line in read_text(host.root / "proc/self/mountinfo").splitlines():
        before, _, after = line.partition(" - ")
        if len(place := before.split()) >= 5 and after:
            yield unescape(place[4]), after.split()[0]
    if sys.platform == "darwin":
        import psutil

        yield from ((disk.mountpoint, disk.fstype) for disk in psutil.disk_partitions(all=True))
