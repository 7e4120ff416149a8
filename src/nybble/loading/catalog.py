"""The models that a server may load: where they lie, and what their headers say.

A model's files are found here, once. Loading it later therefore never starts a download.
"""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from nybble.checkpoints import Checkpoint, open_checkpoint
from nybble.checkpoints.locate import Location, locate
from nybble.checkpoints.stores import ollama
from nybble.checkpoints.stores.search import Found
from nybble.loading.config import resolve_config
from nybble.loading.draft import open_draft
from nybble.loading.lora import with_lora
from nybble.loading.model import LoadedModel
from nybble.loading.mtp import with_mtp
from nybble.loading.options import LoadOptions
from nybble.models import count_parameters, describe_config
from nybble.models.pooling.pooler import Purpose
from nybble.reporting import silence


@dataclass(frozen=True)
class ModelInfo:
    """What is known of a model before its weights are read."""

    name: str
    source: str | Path | None  # This opens the model with no network. None cannot be opened again.
    context: int
    weight_bytes: int  # in memory
    modified: float = 0.0  # This is a Unix time.
    file_format: str = ""
    file_bytes: int = 0
    weight_type: str = ""  # such as Q4_K_M or int8
    architecture: str = ""
    n_parameters: int = 0
    n_layers: int = 0
    width: int = 0
    purpose: Purpose = "generation"
    adapters: tuple[str, ...] = ()  # the names of its LoRA adapters
    applies_adapter: bool = False  # A request that names none gets one, and not the base model.


def describe_named(model: str, options: LoadOptions) -> ModelInfo:
    """A model that the user has named, which is downloaded if need be."""
    location = locate(model, describe_config)
    return _describe(_local_source(model, location), options, location.name)


def describe_found(found: Found, options: LoadOptions) -> ModelInfo:
    """A model in a store. One of Ollama's has the name by which Ollama's clients know it."""
    if found.source == "ollama":
        return _describe(found.model, options, found.model.removeprefix(ollama.PREFIX))
    name = None if os.path.isabs(found.model) else found.model
    return _describe(Path(found.local), options, name)


def describe_loaded(name: str, model: LoadedModel) -> ModelInfo:
    info = ModelInfo(name, None, model.context, model.settings.weight_bytes)
    return replace(
        info,
        purpose=model.purpose,
        adapters=tuple(model.adapters),
        applies_adapter=model.lora is not None,
    )


def with_local_draft(options: LoadOptions) -> LoadOptions:
    """Download the draft model if need be, and name it by its files."""
    if options.draft_model is None:
        return options
    with open_draft(options.draft_model) as draft:
        return replace(options, speculate=_local_source(options.draft_model, draft))


def _local_source(model: str | os.PathLike[str], found: Location | Checkpoint) -> str | Path:
    path = Path(os.path.expanduser(model))
    if os.path.lexists(path):
        return path.absolute()
    return found.name if found.name.startswith(ollama.PREFIX) else found.path


def _describe(source: str | Path, options: LoadOptions, name: str | None) -> ModelInfo:
    with silence(), open_checkpoint(source) as checkpoint:
        config = with_lora(checkpoint, resolve_config(checkpoint, options), options)
        config = with_mtp(checkpoint, config, options)
        return ModelInfo(
            name=name or checkpoint.name,
            source=source,
            context=config.context,
            weight_bytes=config.weight_bytes,
            modified=checkpoint.path.stat().st_mtime,
            file_format=checkpoint.format,
            file_bytes=sum(tensor.n_bytes for tensor in checkpoint.tensors.values()),
            weight_type=_main_encoding(checkpoint) if config.quant == "none" else config.quant,
            architecture=config.spec.architecture,
            n_parameters=count_parameters(config.plan),
            n_layers=config.spec.n_layers,
            width=config.spec.width,
            purpose=config.spec.purpose,
            adapters=tuple(source.name for source in options.lora),
            applies_adapter=any(source.is_default for source in options.lora),
        )


def _main_encoding(checkpoint: Checkpoint) -> str:
    """A GGUF file's own name for its mix of types, such as Q4_K_M, or else the commonest type."""
    if isinstance(number := checkpoint.config.get("general.file_type"), int):
        from gguf import LlamaFileType

        for each in LlamaFileType:
            if each == number and each.name.startswith("MOSTLY_"):
                return each.name.removeprefix("MOSTLY_")
    n_weights: Counter[str] = Counter()
    for tensor in checkpoint.tensors.values():
        n_weights[tensor.encoding] += tensor.n_weights
    return n_weights.most_common(1)[0][0]
