"""A job from start to finish, or from wherever its last run ended."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np

from nybble.checkpoints import hub, open_checkpoint
from nybble.checkpoints.fingerprint import fingerprint
from nybble.checkpoints.lora import read_lora
from nybble.errors import InputError, NybbleError, OptionError, UnsupportedError
from nybble.machine.files import flush, give_name
from nybble.models import describe_config
from nybble.quantize.job.config import QuantizeConfig
from nybble.quantize.job.encoder import N_HELD_OUT, Encoder, Windows
from nybble.quantize.job.folder import WorkFolder
from nybble.quantize.job.images import ProjectorFile
from nybble.quantize.job.pooled import measure_drift, without_calibration
from nybble.quantize.job.reading import read_windows
from nybble.quantize.job.report import Report, measure, summarize
from nybble.quantize.job.sizing import sized_output
from nybble.quantize.job.stages import Stages
from nybble.quantize.job.store import Store, reading
from nybble.quantize.job.terms import job_terms, migrate
from nybble.quantize.job.writing import write_windows
from nybble.quantize.merging import merge_lora
from nybble.quantize.outputs.base import Output
from nybble.quantize.sizing.choosing import Chooser
from nybble.quantize.source import Source, read_source
from nybble.reporting import progress, say_once


def run_job(config: QuantizeConfig) -> Report:
    work = WorkFolder(config.output)
    if os.path.lexists(config.output) and not work.receipt.exists():
        raise _taken(config.output)
    # The path is checked before any download.
    if config.calibration and not os.path.exists(config.calibration):
        raise InputError(f"There is no file {config.calibration}. Check the path of --calibration.")
    with open_checkpoint(config.model, check_config=describe_config) as checkpoint:
        if checkpoint.is_powerinfer:
            raise UnsupportedError(
                f"{checkpoint.name} is a PowerInfer model, and no output format has a place for "
                "its predictors. Use its Q4_0 file, or make one with PowerInfer's quantize program."
            )
        if any(tensor.hadamard for tensor in checkpoint.tensors.values()):
            raise UnsupportedError(
                f"{checkpoint.name} has a Hadamard transform folded into its weights, which the "
                "quantizer cannot follow. Quantize it as it loads instead, with --quant."
            )
        if checkpoint.is_quantized:
            raise OptionError(
                f"{checkpoint.name} is already quantized, and quantizing it again would lose "
                "quality. Start from the float checkpoint."
            )
        if config.lora and checkpoint.adapter:
            raise OptionError(f"{checkpoint.name} has an adapter of its own. Leave --lora out.")
        source, adapter = read_source(checkpoint), config.lora or checkpoint.adapter
        lora = read_lora(adapter) if adapter else None
        work.check_apart(filter(None, [checkpoint.path, config.calibration]))
        if lora is not None:
            work.check_apart([lora.path])
            source = merge_lora(source, lora, config.output.parent)
        if config.format == "gguf":
            hub.fetch_licence(checkpoint.name, checkpoint.path)
        return _run_pooled(config, source) if source.spec.pooler else _run(config, source, work)


def run_on_windows(
    config: QuantizeConfig, source: Source, output: Output, windows: Windows
) -> None:
    """Calibrate on all of `windows`, of any length, with neither a report nor a way to resume."""
    work = WorkFolder(config.output)
    with work.held():
        work.is_done = True
        stages, store = Stages(config, source, output, work.scratch), Store(work.stages, source)
        work.check_space(stages.disk_bytes(windows.shape[1]))
        stages.run(windows, store)
        work.empty_scratch()
        _publish(output, store, config.output, work)


def _first_output(config: QuantizeConfig, source: Source) -> tuple[Output, Chooser | None]:
    if config.size is None:
        return config.new_output(source), None
    chooser = Chooser(source, config.method, config.size)
    # Until the losses are measured, typical ones give a mix of the right size.
    return chooser.output(chooser.choose({})), chooser


def _run_pooled(config: QuantizeConfig, source: Source) -> Report:
    config = without_calibration(config, source)
    output, _ = _first_output(config, source)
    run_on_windows(config, source, output, np.empty((0, 1), np.int32))
    return summarize(config, source, output, measure_drift(config, source))


def _run(config: QuantizeConfig, source: Source, work: WorkFolder) -> Report:
    output, chooser = _first_output(config, source)
    encoder, windows = Encoder(source), None
    if config.calibration:
        windows = read_windows(config.calibration, encoder, config.n_windows)
    with work.held():
        is_written = os.path.lexists(config.output)
        projector = ProjectorFile(config, source, work.scratch)
        if not is_written:
            stages = Stages(config, source, output, work.scratch)
            work.check_space(stages.disk_bytes(encoder.n_tokens) + projector.n_bytes)
        elif not _is_ours(config.output, work):
            raise _taken(config.output)
        terms = job_terms(config, source, output, encoder.n_tokens, windows)
        work.bind(terms, migrate(work.saved_terms() or terms, terms, config))
        say_once(f"making {config.output}: {output.description}, method {config.method}.")
        if windows is None:
            windows = _own_windows(config, source, encoder, work)
        if chooser:
            output = sized_output(config, source, chooser, windows[:-N_HELD_OUT], work)
        if not is_written:
            store = Store(work.stages, source)
            Stages(config, source, output, work.scratch).run(windows[:-N_HELD_OUT], store)
            work.empty_scratch()
            _publish(output, store, config.output, work)
        projector.publish()
        say_once(f"{config.output} is complete. Comparing it with the source.")
        report = measure(config, source, output, windows[-N_HELD_OUT:], work.scratch)
        work.is_done = True
    return report


def _own_windows(
    config: QuantizeConfig, source: Source, encoder: Encoder, work: WorkFolder
) -> Windows:
    if not work.text.exists():
        written = write_windows(config, source, encoder)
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
