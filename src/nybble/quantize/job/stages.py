"""Taking the quantizer through the stages that are not on disk yet."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from nybble.models.operations import Vector
from nybble.quantize.coded import Coded
from nybble.quantize.job.config import QuantizeConfig
from nybble.quantize.job.encoder import Windows
from nybble.quantize.job.store import Store, stored_bytes
from nybble.quantize.outputs.base import Output
from nybble.quantize.quantizer import Quantizer
from nybble.quantize.source import Part, Source
from nybble.reporting import progress, say_once


class Stages:
    def __init__(
        self, config: QuantizeConfig, source: Source, output: Output, scratch: Path
    ) -> None:
        self._config, self._source, self._output, self._scratch = config, source, output, scratch
        self._grids = {part: grid for part in source.matrices if (grid := output.grid(part))}

    def disk_bytes(self, n_tokens: int) -> int:
        """The most that the job takes at once, with its output, for windows of `n_tokens`."""
        source, n_windows = self._source, self._config.n_windows
        with self._quantizer(np.zeros((n_windows, n_tokens), np.int32)) as quantizer:
            scratch, state = quantizer.scratch_bytes, quantizer.state_bytes
        results = sum(
            stored_bytes(source.matrices[part].n_weights, grid)
            for part, grid in self._grids.items()
        )
        # The state before a stage stays until the one after it is whole.
        return results + 2 * state + max(scratch, self._output.n_bytes)

    def run(self, windows: Windows, store: Store) -> None:
        first = store.n_finished
        waiting = {
            part: self._source.matrices[part].n_weights
            for part in self._grids
            if (not store.has(part) if part.layer is None else part.layer + 1 >= first)
        }
        with (
            self._quantizer(windows) as quantizer,
            progress("Quantizing", sum(waiting.values()), "weights") as advance,
        ):

            def keep(part: Part, value: Coded | Vector) -> None:
                store.keep(part, value)
                advance(waiting.pop(part, 0))

            if first:
                say_once(f"resuming, with {first} of {quantizer.n_stages} stages done.")
            for stage in range(first, quantizer.n_stages):
                # Even an unbroken run reads its state back, so a resumed one cannot differ.
                store.finish_stage(quantizer.run(stage, store.state(), keep))

    def _quantizer(self, windows: Windows) -> Quantizer:
        config = self._config
        return Quantizer(
            self._source,
            self._output.grid,
            config.method,
            windows if len(windows) else None,
            self._scratch,
            config.threads,
        )
