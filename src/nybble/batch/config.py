"""The model and options of a job, and the settings that they come to."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypedDict

from nybble.checkpoints import Checkpoint, open_checkpoint
from nybble.checkpoints.fingerprint import fingerprint
from nybble.checkpoints.generation import default_options
from nybble.checkpoints.lora import locate_lora
from nybble.engine.options import read_options
from nybble.loading import check_options
from nybble.loading.config import announce_quant, resolve_config
from nybble.loading.lora import with_lora
from nybble.loading.lora_option import check_lora
from nybble.loading.options import NAMED_DRAFTERS
from nybble.models import describe_config
from nybble.text import NAMED_TEMPLATES

# These options change no text, but for a GPU's rounding. A job that lost its GPU must go on.
_FREE_OPTIONS = (
    *("threads", "cache_budget", "memory_budget", "speculate"),
    *("device", "vram_budget", "cpu_moe"),
)
_SAMPLING = (
    *("temperature", "top_k", "top_p", "min_p"),
    *("repeat_penalty", "repeat_last_n", "presence_penalty", "frequency_penalty"),
)


class JobSettings(TypedDict):
    """What decides a job's replies beside its flags, with nothing left to nybble's defaults."""

    load: dict[str, Any]  # These are load options.
    sampling: dict[str, Any]  # These take the place of the model's own sampling settings.


@dataclass(frozen=True)
class BatchConfig:
    """A job's flags, and once they are pinned, its settings."""

    model: str
    load_options: dict[str, Any]
    defaults: dict[str, Any]  # These generation options apply where a request leaves one out.
    sampling: dict[str, Any] | None = None  # See JobSettings.

    def check(self) -> None:
        """Refuse a bad value now, not after a download or on a worker."""
        read_options(self.defaults, {}, n_vocab=1, where="batch")  # No flag names a token id.
        check_options(**self.load_options)

    @property
    def uses_gpu(self) -> bool:
        return check_options(**self.load_options).gpu is not None

    def binding_options(self) -> dict[str, Any]:
        """The flags that shape the replies, as they read back from JSON."""
        given = self.load_options | self.defaults
        kept = {name: value for name, value in given.items() if name not in _FREE_OPTIONS}
        return dict(json.loads(json.dumps(kept)))

    def open_checkpoint(self) -> Checkpoint:
        return open_checkpoint(self.model, check_config=describe_config)

    def fingerprint(self, checkpoint: Checkpoint) -> str:
        template = self._template_file()
        sources = check_lora(self.load_options.get("lora"))
        files = [file for source in sources for file in locate_lora(source.path)]
        return fingerprint(checkpoint, filter(None, [template, checkpoint.adapter, *files]))

    def resolve(self, checkpoint: Checkpoint) -> JobSettings:
        """The settings for a job that begins now, on this machine."""
        options = check_options(**self.load_options)
        resolved = resolve_config(checkpoint, options)
        with_lora(checkpoint, resolved, options)  # This refuses an adapter that does not fit.
        announce_quant(checkpoint, options, resolved)
        load = {name: getattr(options, name) for name in ("activations", "kv", "sparsity")}
        # A GPU's budget may shorten a context that was not asked for.
        context = options.context if options.gpu else resolved.context
        stated = default_options(checkpoint.sampling_defaults, is_gguf=checkpoint.format == "gguf")
        sampling = read_options({}, stated, resolved.spec.n_vocab, "batch")
        return JobSettings(
            load=load | {"quant": resolved.quant, "context": context},
            sampling=stated | {name: getattr(sampling, name) for name in _SAMPLING},
        )

    def pinned(self, settings: JobSettings) -> BatchConfig:
        """The same job, with `settings` in place of all defaults."""
        load = dict(settings["load"])
        if self.uses_gpu:
            del load["context"]  # The GPU's budget decides it, unless a flag does.
        return replace(self, load_options=self.load_options | load, sampling=settings["sampling"])

    def for_worker(self, threads: int) -> BatchConfig:
        """The same job, for a process with another working folder."""
        options = self.load_options | {"threads": threads}
        if template := self._template_file():
            options["chat_template"] = str(template.absolute())
        if options.get("mmproj"):
            options["mmproj"] = _absolute(self.load_options["mmproj"])
        if options.get("speculate") not in (None, False, *NAMED_DRAFTERS):
            options["speculate"] = _absolute(self.load_options["speculate"])
        if isinstance(lora := self.load_options.get("lora"), dict):
            options["lora"] = {name: _absolute(path) for name, path in lora.items()}
        elif lora is not None:
            options["lora"] = _absolute(lora)
        return replace(self, model=_absolute(self.model), load_options=options)

    def _template_file(self) -> Path | None:
        template = self.load_options.get("chat_template")
        if template is None or template in NAMED_TEMPLATES:
            return None
        path = os.path.expanduser(template)
        return Path(path) if os.path.isfile(path) else None


def _absolute(model: str) -> str:
    path = os.path.expanduser(model)
    return os.path.abspath(path) if os.path.lexists(path) else model
