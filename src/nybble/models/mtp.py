"""A checkpoint's multi-token prediction (MTP) layer, which guesses the token after the next.

It joins a token's embedding to the model's hidden state at the position before, and runs one
more layer like the model's last with attention, and then the model's own head.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from nybble.checkpoints import Checkpoint
from nybble.models.blocks.attention import Attention
from nybble.models.blocks.base import Branch, Layer, StreamConnection
from nybble.models.blocks.hyper_connection import HyperConnection, streams
from nybble.models.blocks.mixture import Mixture
from nybble.models.blocks.normalization import Normalization
from nybble.models.blocks.residual import PreNorm
from nybble.models.builder import PlanBuilder
from nybble.models.operations import Buffer, Embed, HeadLinear, Norm, Scale
from nybble.models.output_rows import with_row_selection
from nybble.models.plan import Plan
from nybble.models.spec import Spec
from nybble.models.weights import Weights


@dataclass(frozen=True)
class _Names:
    """Whole names without ".weight", in which "{}" stands for the number of the model's layers."""

    layer: str
    # One matrix reads the embedding and then the hidden state, or one matrix reads each.
    projections: tuple[str, ...]
    embedding_norm: str
    hidden_norm: str
    head: tuple[str, ...]  # the last norm and, with hyper-connections, their down and up
    # Where the model's layers have one block each, the mixture has a start and a norm of its own.
    mixture: tuple[str, str] | None = None


_GGUF = _Names(
    "blk.{}.",
    ("blk.{}.nextn.eh_proj",),
    "blk.{}.nextn.enorm",
    "blk.{}.nextn.hnorm",
    ("blk.{}.nextn.shared_head_norm",),
)
_GGUF_QWEN4 = replace(
    _GGUF, head=tuple(f"blk.{{}}.nextn.hc_head_{part}" for part in ("norm", "down", "up"))
)
_QWEN = _Names(
    "model.mtp.layers.0.",
    ("model.mtp.fc",),
    "model.mtp.pre_fc_norm_embedding",
    "model.mtp.pre_fc_norm_hidden",
    ("model.mtp.norm",),
)
_QWEN4 = replace(
    _QWEN,
    projections=("model.mtp.fc_embedding", "model.mtp.fc_hidden"),
    head=tuple(
        f"model.mtp.hyper_connection_mixer.{part}"
        for part in ("hc_norm", "input_mix_weight_down", "input_mix_weight_up")
    ),
)
_GLM = _Names(
    "model.layers.{}.",
    ("model.layers.{}.eh_proj",),
    "model.layers.{}.enorm",
    "model.layers.{}.hnorm",
    ("model.layers.{}.shared_head.norm",),
)
_NEMOTRON = _Names(
    "mtp.layers.0.",
    ("mtp.layers.0.eh_proj",),
    "mtp.layers.0.enorm",
    "mtp.layers.0.hnorm",
    ("mtp.layers.1.final_layernorm",),
    ("mtp.layers.1.", "norm"),
)
_GGUF_NEMOTRON = replace(_GGUF, mixture=("blk.{}.", "post_attention_norm"))
# The names in a folder and in a GGUF file, by architecture.
_NAMES = {
    "qwen3_5": (_QWEN, _GGUF),
    "qwen3_5_moe": (_QWEN, _GGUF),
    "qwen3_next": (_QWEN, _GGUF),
    "qwen4": (_QWEN4, _GGUF_QWEN4),
    "glm4_moe_lite": (_GLM, _GGUF),
    "nemotron_h": (_NEMOTRON, _GGUF_NEMOTRON),
}


@dataclass(frozen=True)
class MtpPlan:
    """The first operation fills `embedded`. The caller then fills `joined`, and runs the rest."""

    plan: Plan  # Its embedding and head are the model's own tensors.
    embedded: Buffer
    joined: Buffer  # for each stream, the embedding and then the stream's hidden state
    # A step of the model leaves its hidden states here, and so does a step of this layer.
    hidden: Buffer


def build_mtp_plan(
    spec: Spec, checkpoint: Checkpoint, model: Plan, context: int, weights: Weights | None = None
) -> MtpPlan | None:
    """None if the checkpoint has no such layer. It raises what `build_plan` does."""
    if spec.architecture not in _NAMES:
        return None
    names = _NAMES[spec.architecture][checkpoint.format == "gguf"]
    weights = weights or Weights(checkpoint, spec.names)
    stems = [stem.format(spec.n_layers) for stem in names.projections]
    if not weights.has(f"{stems[0]}.weight") or not (layers := _layers(spec, names)):
        return None
    builder, width = PlanBuilder(weights, spec.width, context, predictors=False), spec.width
    connection = spec.head.connection
    assert isinstance(connection, PreNorm | HyperConnection)
    assert connection.norm is not None
    has_streams = isinstance(connection, HyperConnection)
    n_streams = connection.n_streams if isinstance(connection, HyperConnection) else 1
    stream = streams(builder, n_streams) if has_streams else builder.residual
    embedded, joined = Buffer("embedded", width), Buffer("joined", 2 * stream.width)

    table = next(op.table for op in model.operations if isinstance(op, Embed))
    builder.add(Embed(table, embedded))
    norm_names = [name.format(spec.n_layers) for name in (names.embedding_norm, names.hidden_norm)]
    _emit_norms(builder, connection.norm, norm_names, joined)
    _emit_projections(builder, stems, joined, stream)
    start = len(builder.operations)
    for prefix, layer in layers:
        builder.layer, builder.prefix = 0, prefix.format(spec.n_layers)
        layer.emit(builder)
    starts = start, len(builder.operations)
    builder.layer, builder.prefix = None, ""
    head_names = [name.format(spec.n_layers) for name in names.head]
    head = replace(spec.head, connection=_renamed(connection, head_names, weights))
    hidden, logits = head.emit(builder, model.linears[-1].projections[0].weight)
    plan = with_row_selection(Plan(tuple(builder.operations), logits, starts, hidden))
    return MtpPlan(plan, embedded, joined, stream if has_streams else hidden)


def _layers(spec: Spec, names: _Names) -> list[tuple[str, Layer]]:
    """The start of each part's names, and its branches. It is empty if the model has none alike."""
    attending, mixing = (
        [layer for layer in spec.layers if layer.blocks(kind)] for kind in (Attention, Mixture)
    )
    if not attending or (names.mixture and not mixing):
        return []
    layers = [(names.layer, Layer(attending[-1].branches[-2:]))]  # This omits Qwen4's n-grams.
    if names.mixture:
        (prefix, norm_name), (branch,) = names.mixture, mixing[-1].branches
        (norm,) = mixing[-1].norms().values()
        connection = PreNorm(replace(norm, name=norm_name))
        layers.append((prefix, Layer((Branch(connection, branch.block),))))
    return layers


def _emit_norms(
    builder: PlanBuilder, like: Normalization, names: list[str], joined: Buffer
) -> None:
    """All streams share the embedding's norm, and each has its own for the hidden state."""
    width, weights = builder.residual.width, builder.weights
    n_streams = joined.width // (2 * width)
    embedding = weights.vector(f"{names[0]}.weight", width)
    hidden = weights.flattened(f"{names[1]}.weight", n_streams, width).reshape(-1, width)
    stored = np.stack(np.broadcast_arrays(embedding, hidden), axis=1)
    weight = stored.ravel() + np.float32(like.offset)
    builder.add(Norm(joined, joined, "rms", weight, None, like.epsilon, n_groups=2 * n_streams))


def _emit_projections(builder: PlanBuilder, stems: list[str], joined: Buffer, out: Buffer) -> None:
    """Every stream goes through the same matrices."""
    width = builder.residual.width
    n_in, n_streams = 2 * width // len(stems), out.width // width
    first, *others = (builder.weights.matrix(stem, width, n_in) for stem in stems)
    builder.add(HeadLinear(joined, out, (first,) * n_streams))
    for second in others:
        part = Buffer("projected", out.width)
        builder.add(
            HeadLinear(joined, part, (second,) * n_streams, first=n_in),
            Scale(part, out, accumulate=True),
        )


def _renamed(
    connection: PreNorm | HyperConnection, names: list[str], weights: Weights
) -> StreamConnection:
    """The head's connection with the layer's own tensors. A last norm may be the model's."""
    assert connection.norm is not None
    norm = replace(connection.norm, name=names[0])
    if isinstance(connection, HyperConnection):
        return replace(connection, norm=norm, down=names[1], up=names[2])
    return replace(connection, norm=norm) if weights.has(f"{names[0]}.weight") else connection
