"""What the finished model costs: its size, and its distance from the source."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nybble.llm import LLM
from nybble.measure.evaluation import Evaluation, evaluate
from nybble.models import count_parameters
from nybble.quantize.calibrating import reference_logits
from nybble.quantize.job.config import QuantizeConfig
from nybble.quantize.job.encoder import Windows
from nybble.quantize.job.pooled import Drift
from nybble.quantize.outputs.base import Output
from nybble.quantize.outputs.gguf import GgufOutput
from nybble.quantize.sizing.choosing import describe_types
from nybble.quantize.source import Source


@dataclass(frozen=True)
class Report:
    description: str
    method: str
    types: str  # These lines list what --size chose.
    n_bytes: int  # This is the sum over all of the output's files.
    bits_per_weight: float
    evaluation: Evaluation | Drift


def measure(
    config: QuantizeConfig, source: Source, output: Output, windows: Windows, scratch: Path
) -> Report:
    """The output is loaded from its files, as a user would load it."""
    logits = reference_logits(source, windows, scratch, config.threads)
    with closing(logits):  # The generator holds threads.
        reference = _Reference(logits)
        with LLM(config.output, threads=config.threads, context=windows.shape[1]) as llm:
            evaluation = evaluate(llm, windows.tolist(), reference)
    return summarize(config, source, output, evaluation)


def summarize(
    config: QuantizeConfig, source: Source, output: Output, evaluation: Evaluation | Drift
) -> Report:
    files = config.output.iterdir() if config.output.is_dir() else [config.output]
    n_bytes = sum(file.stat().st_size for file in files)
    bits_per_weight = 8 * n_bytes / count_parameters(source.plan)
    types = describe_types(output.kinds) if config.size and isinstance(output, GgufOutput) else ""
    return Report(output.description, config.method, types, n_bytes, bits_per_weight, evaluation)


class _Reference:
    """The source's logits, for the windows in their order."""

    def __init__(self, logits: Iterator[NDArray[np.float32]]) -> None:
        # The first takes all the layers, whose memory is then free for the quantized model.
        self._logits = chain([next(logits)], logits)

    def logits(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        return next(self._logits)
