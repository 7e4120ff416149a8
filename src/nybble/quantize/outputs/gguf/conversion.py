"""A model's metadata as GGUF, which is read back and compared so that nothing is lost unnoticed."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import NamedTuple

from nybble.checkpoints import Checkpoint, Tensor
from nybble.checkpoints.generation import sampling_metadata
from nybble.checkpoints.tensor import from_floats
from nybble.errors import CheckpointError, UnsupportedError
from nybble.models import describe
from nybble.models.architectures import FROM_GGUF
from nybble.models.ollama import with_usual_keys
from nybble.models.spec import Spec
from nybble.quantize.outputs.gguf import settings, traits
from nybble.quantize.outputs.gguf.loadable import unloadable_trait
from nybble.quantize.outputs.gguf.markers import marking_tensors
from nybble.quantize.outputs.gguf.pooling import pooling_tensors
from nybble.quantize.outputs.gguf.refusals import inexpressible
from nybble.quantize.outputs.gguf.vocabulary import tokenizer_keys
from nybble.quantize.source import Source
from nybble.reporting import say_once

_ABOUT_THE_OLD_FILE = ("split.", "quantize.", "general.alignment")
# Early files have a tensor for each expert, where llama.cpp now wants stacks. The MTP layer's own
# embedding and head repeat the model's.
_NOT_KEPT = re.compile(r".*\.(ffn_[a-z]+\.\d+|nextn\.(embed_tokens|shared_head_head))\.weight")
_MTP_TENSOR = re.compile(r"(model\.)?mtp\.")


class Conversion(NamedTuple):
    checkpoint: Checkpoint  # the file's keys, and the tensors that its reader looks for
    spec: Spec  # as that reader will see it
    copies: dict[str, Tensor]  # These go in as they are, unless the Plan reads them.


def convert(source: Source) -> Conversion:
    """Raises UnsupportedError, naming what GGUF cannot express."""
    checkpoint, is_gguf = source.checkpoint, source.checkpoint.format == "gguf"
    projections = (each for linear in source.plan.linears for each in linear.projections)
    if any(each.role == "up" and each.factors is not None for each in projections):
        raise inexpressible(checkpoint, "scales on the activation function (act.scales)")
    target, spec, copies = _from_file(source) if is_gguf else _from_folder(source)
    sampling = sampling_metadata(checkpoint.sampling_defaults, is_gguf=is_gguf)
    return Conversion(replace(target, config={**target.config, **sampling}), spec, copies)


def _from_file(source: Source) -> Conversion:
    config = with_usual_keys(source.checkpoint.config)
    metadata = {k: value for k, value in config.items() if not k.startswith(_ABOUT_THE_OLD_FILE)}
    tensors = {n: each for n, each in source.checkpoint.tensors.items() if not _NOT_KEPT.match(n)}
    target = replace(source.checkpoint, config=metadata, tensors=tensors)
    return Conversion(target, describe(target), tensors)


def _from_folder(source: Source) -> Conversion:
    checkpoint = source.checkpoint
    architecture = settings.architecture_of(source.spec)
    if architecture not in FROM_GGUF:
        raise UnsupportedError(
            f"{checkpoint.name} cannot be written as GGUF, since llama.cpp lacks the architecture "
            f"{architecture}. Write it in the AWQ or GPTQ format instead."
        )
    if trait := unloadable_trait(source, architecture):
        raise inexpressible(checkpoint, f"{trait} for {architecture}")
    spec, left_out = settings.shorten(source.spec)
    metadata = {
        "general.architecture": architecture,
        "general.type": "model",
        "general.name": checkpoint.name.encode(errors="replace").decode(),
        **settings.model_keys(source, spec),
    }
    copies = {name: from_floats(name, v) for name, v in settings.rope_divisors(spec).items()}
    if spec.pooler:
        copies |= pooling_tensors(spec.pooler, architecture)
    tensors = marking_tensors(source, architecture) | copies
    target = replace(checkpoint, format="gguf", config=metadata, tensors=tensors)
    read_back = _read_back(target)
    if read_back.known_context and not spec.pooler:
        # Readers would take the model for one whose window was left out.
        metadata[f"{architecture}.attention.sliding_window"] = 0
        read_back = _read_back(target)
    if trait := traits.lost_trait(spec, read_back):
        raise inexpressible(checkpoint, f"{trait} for {architecture}")
    metadata |= tokenizer_keys(checkpoint, architecture, spec)
    if left_out:
        say_once(
            f"GGUF has no key for {checkpoint.name}'s {' or '.join(left_out)}, so the file states "
            f"a context of {spec.context:,} tokens, within which nothing changes. For more, write "
            "the AWQ or GPTQ format."
        )
    if spec.pooler and any(spec.pooler.prompts.values()):
        say_once(
            f"GGUF has no key for {checkpoint.name}'s prompts, so give them with each text: "
            f"{ {name: text for name, text in spec.pooler.prompts.items() if text} }."
        )
    if not source.mtp and any(map(_MTP_TENSOR.match, checkpoint.tensors)):
        say_once(f"nybble does not run {checkpoint.name}'s MTP layer, so the file goes without it.")
    return Conversion(target, read_back, copies)


def _read_back(target: Checkpoint) -> Spec:
    try:
        return describe(target)
    except (CheckpointError, UnsupportedError) as error:
        cause = str(error).removeprefix(f"{target.path}: ").partition(". ")[0]
        raise inexpressible(target, f"a model whose {cause}") from error
