"""A job from start to finish, or from wherever its last run ended."""

from __future__ import annotations

import hashlib
import os
from importlib import metadata
from pathlib import Path

import numpy as np

from nybble.checkpoints import open_checkpoint
from nybble.checkpoints.fingerprint import fingerprint, full_fingerprint
from nybble.errors import InputError, NybbleError, OptionError, UnsupportedError
from nybble.machine.files import flush, give_name
from nybble.models import describe_config
from nybble.quantize.job.encoder import N_HELD_OUT, Encoder, Windows
from nybble.quantize.job.folder import WorkFolder
from nybble.quantize.job.order import Order
from nybble.quantize.job.reading import read_windows
from nybble.quantize.job.report import Report, measure
from nybble.quantize.job.stages import Stages
from nybble.quantize.job.store import Store, reading
from nybble.quantize.job.writing import write_windows
from nybble.quantize.outputs.base import Output
from nybble.quantize.source import Source, read_source
from nybble.reporting import progress, say_once


def run_job(order: Order) -> Report:
    work = WorkFolder(order.output)
    if os.path.lexists(order.output) and not work.receipt.exists():
        raise _taken(order.output)
    if order.calibration and not os.path.exists(order.calibration):  # before any download
        raise InputError(f"There is no file {order.calibration}. Check the path of --calibration.")
    with open_checkpoint(order.model, check_config=describe_config) as checkpoint:
        if checkpoint.is_powerinfer:
            raise UnsupportedError(
                f"{checkpoint.name} is a PowerInfer model, and no output format has a place for "
                "its predictors. Use its Q4_0 file, or make one with PowerInfer's quantize program."
            )
        if checkpoint.is_quantized:
            raise OptionError(
                f"{checkpoint.name} is already quantized, and quantizing it again would lose "
                "quality. Start from the float checkpoint."
            )
        work.check_apart(filter(None, [checkpoint.path, order.calibration]))
        return _run(order, read_source(checkpoint), work)


def run_on_windows(order: Order, source: Source, output: Output, windows: Windows) -> None:
    """Calibrate on all of `windows`, of any length, with neither a report nor a way to resume."""
    work = WorkFolder(order.output)
    with work.held():
        work.is_done = True
        stages, store = Stages(order, source, output, work.scratch), Store(work.stages, source)
        work.check_space(stages.disk_bytes(windows.shape[1]))
        stages.run(windows, store)
        work.empty_scratch()
        _publish(output, store, order.output, work)


def _run(order: Order, source: Source, work: WorkFolder) -> Report:
    output, encoder = order.new_output(source), Encoder(source)
    windows = None
    if order.calibration:
        windows = read_windows(order.calibration, encoder, order.n_windows)
    with work.held():
        stages = Stages(order, source, output, work.scratch)
        is_written = os.path.lexists(order.output)
        if not is_written:
            work.check_space(stages.disk_bytes(encoder.n_tokens))
        elif not _is_ours(order.output, work):
            raise _taken(order.output)
        work.bind(_terms(order, source, windows))
        say_once(f"making {order.output}: {output.description}, method {order.method}.")
        if windows is None:
            windows = _own_windows(order, source, encoder, work)
        if not is_written:
            store = Store(work.stages, source)
            stages.run(windows[:-N_HELD_OUT], store)
            work.empty_scratch()
            _publish(output, store, order.output, work)
        say_once(f"{order.output} is complete. Comparing it with the source.")
        report = measure(order, source, output, windows[-N_HELD_OUT:], work.scratch)
        work.is_done = True
    return report


def _terms(order: Order, source: Source, windows: Windows | None) -> dict[str, object]:
    text = None if windows is None else hashlib.sha256(windows.tobytes()).hexdigest()
    try:
        version = metadata.version("nybble")
    except metadata.PackageNotFoundError:
        version = None
    return {
        "version of nybble": version,
        "model": full_fingerprint(source.checkpoint),
        "calibration text": text,
        **{f"--{name}": value for name, value in order.binding_flags().items()},
    }


def _own_windows(order: Order, source: Source, encoder: Encoder, work: WorkFolder) -> Windows:
    if not work.text.exists():
        written = write_windows(order, source, encoder)
        work.save(work.text, lambda path: np.save(path, written))
    with reading(work.text):
        windows: Windows = np.load(work.text)
    return windows


def _publish(output: Output, store: Store, path: Path, work: WorkFolder) -> None:
    draft = work.scratch / "output" / path.name
    draft.parent.mkdir()
    with progress("Saving", output.n_bytes, "bytes") as advance:
        output.write(draft, store, advance)
    flush(draft)
    work.save(work.receipt, lambda receipt: receipt.write_bytes(_receipt(draft)))
    try:
        give_name(draft, path)
    except FileExistsError:
        raise _taken(path) from None
    work.empty_scratch()


def _receipt(path: Path) -> bytes:
    with open_checkpoint(path) as checkpoint:
        return fingerprint(checkpoint).encode()


def _is_ours(path: Path, work: WorkFolder) -> bool:
    """Whether a run wrote `path`, and ended before its report."""
    try:
        return work.receipt.read_bytes() == _receipt(path)
    except (OSError, NybbleError):
        return False


def _taken(path: Path) -> InputError:
    return InputError(f"{path} exists already. Move it away, or choose another output.")
