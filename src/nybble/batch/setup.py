"""The model and options of a job, and how to tell that they are still the same."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nybble.checkpoints import open_checkpoint
from nybble.checkpoints.fingerprint import fingerprint
from nybble.engine.options import read_options
from nybble.llm import LLM
from nybble.loading import LoadOptions, check_options
from nybble.models import describe_config
from nybble.text import NAMED_TEMPLATES

# They change no text, but for a GPU's rounding. A job that lost its GPU must be able to go on.
_FREE_OPTIONS = ("threads", "cache_budget", "speculate", "device", "vram_budget")


@dataclass(frozen=True)
class Setup:
    model: str
    load_options: dict[str, Any]
    defaults: dict[str, Any]  # generation options, for what a request leaves out

    def check(self) -> None:
        """Refuse a bad value now, not after a download or on a worker. None names a token id."""
        read_options(self.defaults, {}, n_vocab=1, where="batch")
        self._checked()

    @property
    def uses_gpu(self) -> bool:
        return self._checked().gpu is not None

    def binding_options(self) -> dict[str, Any]:
        """Those that shape the replies, as they read back from JSON."""
        given = self.load_options | self.defaults
        kept = {name: value for name, value in given.items() if name not in _FREE_OPTIONS}
        return dict(json.loads(json.dumps(kept)))

    def for_worker(self, threads: int) -> Setup:
        """The same for a process with another working folder."""
        options = self.load_options | {"threads": threads}
        if template := self._template_file():
            options["chat_template"] = str(template.absolute())
        if options.get("speculate") not in (None, "lookup"):
            options["speculate"] = _absolute(self.load_options["speculate"])
        return replace(self, model=_absolute(self.model), load_options=options)

    def fingerprint(self) -> str:
        template = self._template_file()
        with open_checkpoint(self.model, check_config=describe_config) as checkpoint:
            return fingerprint(checkpoint, [template] if template else [])

    def _checked(self) -> LoadOptions:
        return check_options(**(LLM.__init__.__kwdefaults__ or {}) | self.load_options)

    def _template_file(self) -> Path | None:
        template = self.load_options.get("chat_template")
        if template is None or template in NAMED_TEMPLATES:
            return None
        path = os.path.expanduser(template)
        return Path(path) if os.path.isfile(path) else None


def _absolute(model: str) -> str:
    path = os.path.expanduser(model)
    return os.path.abspath(path) if os.path.lexists(path) else model
