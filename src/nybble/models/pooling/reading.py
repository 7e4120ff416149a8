"""Finding out whether a checkpoint embeds or reranks, and reading its Pooler."""

from __future__ import annotations

from dataclasses import replace

from nybble.checkpoints import Checkpoint
from nybble.checkpoints.fields import Fields
from nybble.errors import UnsupportedError
from nybble.models import settings
from nybble.models.limits import MAX_WIDTH
from nybble.models.pooling.modules import pooler_from_modules, too_many_scores, with_text_settings
from nybble.models.pooling.pooler import ACTIVATIONS, Dense, LayerNorm, Pooler, Transform
from nybble.models.spec import Spec
from nybble.models.weights import Weights
from nybble.reporting import say_once

GGUF_MODES = {1: "mean", 2: "cls", 3: "lasttoken"}  # by pooling_type
GGUF_RANK = 4
_LONGEST_DEFAULT = 32_768  # An encoder's buffers must hold a whole text.


def with_folder_pooler(spec: Spec, checkpoint: Checkpoint, config: Fields) -> Spec:
    """An encoder that says nothing is pooled by its mean, as in sentence-transformers."""
    pooler = pooler_from_modules(checkpoint, spec)
    if pooler is None and "ForSequenceClassification" in str(config.values.get("architectures")):
        pooler = _read_classifier(spec, checkpoint, config)
    if pooler is None and spec.is_encoder:
        _say_mean(checkpoint)
        pooler = Pooler(purpose="embedding", modes=("mean",), size=spec.width)
    if pooler is None:
        return spec
    return _with_pooler(spec, with_text_settings(pooler, checkpoint.path), checkpoint, "score.")


def with_gguf_pooler(spec: Spec, checkpoint: Checkpoint, metadata: Fields) -> Spec:
    kind = metadata.integer("pooling_type", 0, least=0, most=GGUF_RANK)
    if not (kind or spec.is_encoder):
        return spec
    weights = Weights(checkpoint, spec.names)
    if kind == GGUF_RANK or weights.has("cls.weight") or weights.has("cls.output.weight"):
        pooler = _read_gguf_classifier(spec, checkpoint, metadata)
    else:
        if not kind:
            _say_mean(checkpoint)
        layers, size = [], spec.width
        for stem in ("dense_2", "dense_3", "dense.0", "dense.1"):  # llama.cpp's, then Ollama's
            if weights.has(f"{stem}.weight"):
                n_out = min(checkpoint.tensors[f"{stem}.weight"].shape[0], MAX_WIDTH)
                layers.append(Dense.read(weights, stem, n_out, size))
                size = n_out
        pooler = Pooler(
            purpose="embedding",
            modes=(GGUF_MODES.get(kind, "mean"),),
            layers=tuple(layers),
            size=size,
            # Only Ollama writes this key. llama.cpp's programs normalize every model.
            normalizes=metadata.flag("normalize_embeddings", True),
        )
    metadata.ignore("classifier.", "dense_2_feat_", "dense_3_feat_", "normalize_embeddings")
    return _with_pooler(spec, pooler, checkpoint, "cls.", "dense_2.", "dense_3.", "dense.")


def _say_mean(checkpoint: Checkpoint) -> None:
    say_once(f"{checkpoint.name}'s files state no pooling, so a text gets the mean of its tokens.")


def _with_pooler(spec: Spec, pooler: Pooler, checkpoint: Checkpoint, *skipped: str) -> Spec:
    """`skipped` are the starts of the pooler's own tensors."""
    spec = replace(spec, names=replace(spec.names, skipped=(*spec.names.skipped, *skipped)))
    if not (pooler.answers or Weights(checkpoint, spec.names).has(f"{spec.head.name}.weight")):
        spec = replace(spec, head=replace(spec.head, tied=True))  # Nothing will read this head.
    limits = [spec.known_context, pooler.max_tokens, _LONGEST_DEFAULT * spec.is_encoder]
    return replace(spec, pooler=pooler, known_context=min(filter(None, limits), default=None))


def _read_classifier(spec: Spec, checkpoint: Checkpoint, config: Fields) -> Pooler:
    weights, width = Weights(checkpoint, spec.names), spec.width
    layers: list[Transform]
    if not spec.is_encoder:
        mode, layers, last = "lasttoken", [], "score"
    elif spec.architecture == "modernbert":
        mode, last = config.choice("classifier_pooling", ("cls", "mean"), "cls"), "classifier"
        activation = config.choice("classifier_activation", ACTIVATIONS, "gelu")
        epsilon = settings.read_epsilon(config, "norm_eps", 1e-5)
        layers = [
            Dense.read(weights, "head.dense", width, width, activation),
            LayerNorm.read(weights, "head.norm", width, epsilon),
        ]
    else:
        is_roberta = weights.has("classifier.dense.weight")
        first = "classifier.dense" if is_roberta else "pooler.dense"
        mode, last = "cls", "classifier.out_proj" if is_roberta else "classifier"
        layers = [Dense.read(weights, first, width, width, "tanh")]
    layers.append(_read_score(checkpoint, weights, last, width))
    return Pooler(purpose="reranking", modes=(mode,), layers=tuple(layers))


def _read_gguf_classifier(spec: Spec, checkpoint: Checkpoint, metadata: Fields) -> Pooler:
    weights, width = Weights(checkpoint, spec.names), spec.width
    if not spec.is_encoder:
        if metadata.values.get("classifier.output_labels", ["yes", "no"]) != ["yes", "no"]:
            raise metadata.unsupported("classifier.output_labels")
        yes, no = Dense.read(weights, "cls.output", 2, width).weight
        return Pooler(purpose="reranking", layers=(Dense((yes - no)[None]),))
    if not (weights.has("cls.weight") and weights.has("cls.output.weight")):
        raise UnsupportedError(
            f"{checkpoint.path} has only a part of its classifier, because llama.cpp's converter "
            "drops BERT's pooler. Its scores would be wrong, so use the model's own folder."
        )
    is_modern = spec.architecture == "modernbert"
    kind = metadata.integer("classifier.pooling_type", 1 if is_modern else 2, most=len(GGUF_MODES))
    usual = "gelu" if is_modern else "tanh"
    activation = metadata.choice("classifier.activation", ACTIVATIONS, usual)
    layers: list[Transform] = [Dense.read(weights, "cls", width, width, activation)]
    if weights.has("cls.norm.weight"):
        epsilon = settings.read_epsilon(metadata, "attention.layer_norm_epsilon")
        layers.append(LayerNorm.read(weights, "cls.norm", width, epsilon))
    layers.append(_read_score(checkpoint, weights, "cls.output", width))
    return Pooler(purpose="reranking", modes=(GGUF_MODES[kind],), layers=tuple(layers))


def _read_score(checkpoint: Checkpoint, weights: Weights, stem: str, width: int) -> Dense:
    tensor = checkpoint.tensors.get(f"{stem}.weight")
    if tensor and tensor.n_weights > width:
        raise too_many_scores(checkpoint.path, tensor.shape[0])
    return Dense.read(weights, stem, 1, width)
