"""Check this machine's GPU against its CPU, time both, and write one report."""

from __future__ import annotations

import argparse
import signal
import tempfile
from collections.abc import Iterator
from pathlib import Path
from time import monotonic

from benchmarks.hardware import sections
from benchmarks.hardware.accuracy import CASES
from benchmarks.hardware.isolation import isolated
from benchmarks.hardware.speed import card_bandwidth, write_model
from nybble.backends.gpu.adapters import choose_adapter
from nybble.errors import NybbleError
from nybble.machine import default_threads, describe, format_bytes
from nybble.measure.bench.case import Workload

# The parts divide the time evenly, and each leaves the next what it has not used.
_PARTS = ["accuracy", "dense", "mixture"]
_GPU_SHARE_OF_PART = 0.55
_GPU_WORK, _CPU_WORK, _SMALL_WORK = Workload(512, 64), Workload(256, 16), Workload(16, 3)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="report", description=__doc__)
    add = parser.add_argument
    add("-o", "--output", type=Path, default="nybble-report.md", help="default: %(default)s")
    add("--minutes", type=float, default=9, help="the most to take; default: %(default)s")
    add("--parts", nargs="+", choices=_PARTS, default=_PARTS, help="default: all")
    add("--cases", nargs="+", choices=CASES, default=CASES, metavar="CASE", help="for accuracy")
    add("--scratch", type=Path, default=".", help="a folder for up to 20 GB; default: this one")
    add("--small", action="store_true", help="shrink the models, to try the report out")
    arguments = parser.parse_args()
    if not 0 < arguments.minutes <= 1440:
        parser.error("--minutes must be above 0 and at most 1440.")
    if arguments.output.exists():
        parser.error(f"{arguments.output} exists. Move it, or give another name with -o.")
    for folder in arguments.output.parent, arguments.scratch:
        if not folder.is_dir():
            parser.error(f"{folder} is no folder. Create it first.")
    return arguments


def report(arguments: argparse.Namespace, folder: Path) -> Iterator[str]:
    started, parts = monotonic(), [part for part in _PARTS if part in arguments.parts]
    seconds = 60 * arguments.minutes / len(parts)
    ends = {part: started + n * seconds for n, part in enumerate(parts, 1)}
    n_cores = default_threads().count
    yield from ["# nybble's hardware report", ""]
    yield from (f"- {key.replace('_', ' ')}: {value}" for key, value in describe().items())
    bandwidth, is_software = None, False
    try:
        adapter = choose_adapter()
    except NybbleError as error:
        adapter = None
        yield f"- GPU: {error}"
    else:
        is_software = adapter.kind == "software"
        yield from [f"- GPU: {adapter}", f"- its capabilities: {adapter.capabilities}"]
        bandwidth = isolated(ends[parts[0]], card_bandwidth)
        is_known = not isinstance(bandwidth, str)
        yield f"- its bandwidth: {f'{format_bytes(int(bandwidth))}/s' if is_known else bandwidth}"
        bandwidth = bandwidth if is_known else float("nan")
    if is_small := arguments.small or is_software:
        yield from ["", "**This run only tries the report out. Its speeds mean nothing.**"]
    if adapter and "accuracy" in parts:
        yield from sections.accuracy(arguments.cases, folder, n_cores, ends["accuracy"])
    for kind in (part for part in parts if part != "accuracy"):
        model = isolated(ends[kind], write_model, kind, folder, is_small)
        if isinstance(model, str):
            yield from ["", f"## The {kind} model", "", model]
            continue
        yield from ["", f"## {model.title}, {format_bytes(model.n_bytes)}", ""]
        yield "Rates are in tokens a second: the median of up to five rounds, and their range."
        if adapter:
            end = monotonic() + _GPU_SHARE_OF_PART * (ends[kind] - monotonic())
            work = _SMALL_WORK if is_small else _GPU_WORK
            yield from sections.gpu_speed(model, work, bandwidth, end)
        # The mixture's run on the CPU is what its runs on the GPU are compared with.
        counts = sections.thread_counts(n_cores) if kind == "dense" else [n_cores]
        work = _SMALL_WORK if is_small else _CPU_WORK if kind == "dense" else _GPU_WORK
        yield from sections.cpu_speed(model, work, counts, ends[kind])
        model.path.unlink()
    yield from ["", f"The report took {monotonic() - started:.0f} s."]


def main() -> None:
    """Each line is written when it is known, so that a machine that hangs leaves the others."""
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # This too must delete the models.
    try:
        with (
            tempfile.TemporaryDirectory(prefix="nybble-", dir=arguments.scratch) as folder,
            arguments.output.open("x", encoding="utf-8", buffering=1) as file,
        ):
            for line in report(arguments, Path(folder)):
                print(line, file=file)
                print(line, flush=True)
    except OSError as error:
        raise SystemExit(f"Cannot write the report or its models: {error}.") from None
    except KeyboardInterrupt:
        raise SystemExit(f"Stopped. {arguments.output} has what was measured.") from None
    print(f"\nWrote {arguments.output}")


if __name__ == "__main__":
    main()
