"""A float model's logits, in the memory of one layer."""

from __future__ import annotations

from collections.abc import Generator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nybble.models.operations import Linear
from nybble.quantize.calibrating.executor import ParallelExecutor
from nybble.quantize.calibrating.forward import Forward, read_floats
from nybble.quantize.calibrating.lowering import lower
from nybble.quantize.grids.kinds import Floats
from nybble.quantize.source import Source

_HEAD_ROWS = 2048


def reference_logits(
    source: Source, windows: NDArray[np.int32], scratch: Path, threads: int
) -> Generator[Floats, None, None]:
    """[n_tokens, n_vocab] for each window."""
    head = source.plan.linears[-1]
    with ParallelExecutor(scratch, threads) as executor:
        forward = Forward(executor, windows)
        for stage in lower(source):
            forward.run(*stage)
        for inputs in np.split(forward.buffers[head.source], len(windows)):
            yield apply_head(head, inputs, executor)


def apply_head(head: Linear, inputs: Floats, executor: ParallelExecutor) -> Floats:
    """A head is too large to pack whole."""
    (op,) = head.projections
    logits = np.empty((len(inputs), op.out.width), np.float32)

    def fill(rows: slice) -> None:
        y = inputs @ read_floats(op.weight, rows).T
        if op.bias is not None:
            y += op.bias[rows]
        if op.soft_cap:
            y = op.soft_cap * np.tanh(y / op.soft_cap)
        logits[:, rows] = y if op.factors is None else y * op.factors[rows]

    executor.run(fill, op.out.width, _HEAD_ROWS)
    return logits
