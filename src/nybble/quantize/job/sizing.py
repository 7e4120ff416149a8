"""The step of a job with --size that chooses the types, or reads those chosen before."""

from __future__ import annotations

import json

from nybble.quantize.job.config import QuantizeConfig
from nybble.quantize.job.encoder import Windows
from nybble.quantize.job.folder import WorkFolder
from nybble.quantize.job.store import reading
from nybble.quantize.outputs.gguf import GgufOutput
from nybble.quantize.sizing.choosing import Chooser
from nybble.quantize.sizing.measuring import measure_losses
from nybble.quantize.source import Source
from nybble.reporting import say_once


def sized_output(
    config: QuantizeConfig, source: Source, chooser: Chooser, windows: Windows, work: WorkFolder
) -> GgufOutput:
    if not work.mix.exists():
        losses = {}
        if chooser.all_fit:
            say_once("every matrix fits as Q8_0, the most accurate type, so the file is smaller.")
        else:
            losses = measure_losses(
                source, chooser.candidates, config.method, windows, work.scratch, config.threads
            )
        work.save(work.mix, lambda path: path.write_text(json.dumps(chooser.choose(losses))))
    with reading(work.mix):
        return chooser.output(json.loads(work.mix.read_bytes()))
