"""Reads the kernel's small text files. Any of them may be missing or hidden in a sandbox."""

from __future__ import annotations

import os
from pathlib import Path


def read_text(path: Path) -> str:
    """Empty if the file cannot be read."""
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""


def read_number(path: Path) -> int | None:
    """None for anything but a number from 0 up, such as the "max" or -1 that mean no limit."""
    text = read_text(path)
    return int(text) if text.isdecimal() else None


def read_table(path: Path) -> dict[str, int]:
    """Lines of "name 123" or "Name: 123 kB". The unit is the caller's to know."""
    rows = (line.split() for line in read_text(path).splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if row[1:] and row[1].isdecimal()}


def read_cpu_list(path: Path) -> frozenset[int]:
    return parse_list(read_text(path))


def parse_list(text: str) -> frozenset[int]:
    """A list such as "0-3,8"."""
    cpus: set[int] = set()
    for part in text.split(","):
        ends = part.split("-")
        if all(end.isdecimal() for end in ends):
            cpus.update(range(int(ends[0]), int(ends[-1]) + 1))
    return frozenset(cpus)
