"""PowerInfer's ReLU models, whose predictors say which neurons will fire."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from nybble.checkpoints.fields import Fields
from nybble.models import gguf
from nybble.models.families import falcon, opt
from nybble.models.spec import MAX_CONTEXT, Spec

_MAX_THRESHOLD = 3.5e38  # above any finite float32


def with_predictors(spec: Spec, settings: Fields, tensors: gguf.Tensors) -> Spec:
    """Only the file's magic says ReLU. `settings` are the keys under "powerinfer."."""
    threshold = settings.number("sparse_threshold", 0, least=-_MAX_THRESHOLD, most=_MAX_THRESHOLD)
    settings.refuse_unread()
    return replace(
        spec,
        names=replace(spec.names, down="ffn_down_t", down_by_neuron=True, predictor=("fc1", "fc2")),
        activation="relu",
        biases=spec.biases | {"down"} if "blk.0.ffn_down_t.bias" in tensors else spec.biases,
        predictor_threshold=threshold,
    )


def _llama(metadata: Fields, tensors: gguf.Tensors) -> Spec:
    return gguf.read_rotary_spec(metadata, tensors, "llama", adjacent=True)


def _bamboo(metadata: Fields, tensors: gguf.Tensors) -> Spec:
    return replace(_llama(metadata, tensors), architecture="bamboo", rectified_up=True)


def _opt(metadata: Fields, tensors: gguf.Tensors) -> Spec:
    """The converter copies the whole table of positions, and gives its rows as the context."""
    metadata.assume({"attention.layer_norm_epsilon": 1e-5})
    spec = gguf.read_spec(metadata, tensors, "opt", "layer")
    first = opt.NAMES.first_position_row
    context = metadata.integer("context_length", least=first + 1, most=MAX_CONTEXT) - first
    if (table := tensors.get("position_embd.weight")) and table.shape[0] > first:
        context = table.shape[0] - first  # the key is 2050 for every model
    names = replace(spec.names, gate=None, positions="position_embd", first_position_row=first)
    return replace(spec, names=names, context=context, max_context=context)


FROM_GGUF: dict[str, Callable[[Fields, gguf.Tensors], Spec]] = {
    "bamboo": _bamboo,
    "falcon": falcon.from_gguf,
    "llama": _llama,
    "opt": _opt,
}
