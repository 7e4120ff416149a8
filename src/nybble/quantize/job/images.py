"""Putting a GGUF model's mmproj file beside it."""

from __future__ import annotations

import filecmp
import os
from pathlib import Path

from nybble.checkpoints.vision import projector_path
from nybble.errors import InputError
from nybble.machine import format_bytes
from nybble.machine.files import flush, give_name
from nybble.quantize.job.config import QuantizeConfig
from nybble.quantize.outputs.gguf.projector import find_projector
from nybble.quantize.source import Source
from nybble.reporting import progress, say_once


class ProjectorFile:
    """Making one raises InputError if its name is taken, unless by the very same tower."""

    def __init__(self, config: QuantizeConfig, source: Source, scratch: Path) -> None:
        self._path, self._draft = projector_path(config.output), scratch / "mmproj.gguf"
        self._projector = find_projector(source) if config.format == "gguf" else None
        if self._projector and os.path.lexists(self._path):
            if not self._is_written():
                raise self._taken()
            self._projector = None
        self.n_bytes = self._projector.n_bytes if self._projector else 0  # still to write

    def publish(self) -> None:
        if self._projector is None:
            return
        with progress("Saving the vision tower", self.n_bytes, "bytes") as advance:
            self._projector.write(self._draft, advance)
        flush(self._draft)
        try:
            give_name(self._draft, self._path)
        except FileExistsError:
            raise self._taken() from None
        say_once(
            f"the vision tower is in {self._path} ({format_bytes(self.n_bytes)}). Keep it beside "
            "the model, which needs it only for images."
        )

    def _is_written(self) -> bool:
        assert self._projector is not None
        if not self._path.is_file():
            return False
        if self._projector.origin and self._path.samefile(self._projector.origin):
            return True
        self._projector.write(self._draft, lambda n_bytes: None)
        return filecmp.cmp(self._draft, self._path, shallow=False)

    def _taken(self) -> InputError:
        return InputError(
            f"{self._path} exists already, and is not this model's vision tower. Move it away, or "
            "choose another output."
        )
