"""What the checks look at, and what they return."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from nybble.machine import linux, portable, read_processors
from nybble.machine.threads import Processors


@dataclass(frozen=True)
class Finding:
    cause: str  # a fixed name, listed in docs/doctor.md
    problem: str
    fix: str


@dataclass(frozen=True)
class Host:
    root: Path  # holds proc/ and sys/, whose files read as empty on other systems
    allowed: frozenset[int]
    processors: Processors
    environment: Mapping[str, str]


def this_host() -> Host:
    allowed = linux.read_affinity() or portable.read_affinity()
    return Host(Path("/"), allowed, read_processors(), os.environ)
