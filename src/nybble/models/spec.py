"""An architecture as data, and the Plan that it gives with a checkpoint's tensors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from nybble.checkpoints import Checkpoint
from nybble.models.blocks.attention import Attention
from nybble.models.blocks.base import Layer, ModelBlock
from nybble.models.blocks.embedding import Embedding
from nybble.models.blocks.encoder import EncoderAttention
from nybble.models.blocks.feed_forward import FeedForward
from nybble.models.blocks.head import Head
from nybble.models.builder import PlanBuilder
from nybble.models.operations import Buffer
from nybble.models.output_rows import with_row_selection
from nybble.models.plan import ENCODER_STEP_TOKENS, Plan
from nybble.models.pooling.pooler import Pooler, Purpose
from nybble.models.rope import RopeSpec
from nybble.models.weights import TensorNames, Weights

_Block = TypeVar("_Block", bound=ModelBlock)


@dataclass(frozen=True, kw_only=True)
class Spec:
    """A model. The sizes of heads and FFNs belong to the blocks in its layers."""

    architecture: str
    names: TensorNames
    width: int
    n_vocab: int
    n_spare_rows: int = 0  # The embedding and the head end with this many, which are dropped.
    context: int  # the length that it was trained for
    # A file may leave out a trait that acts past some length. The model then opens with no more.
    known_context: int | None = None
    embedding: Embedding
    layers: tuple[Layer, ...]  # in the order in which they run
    head: Head
    pooler: Pooler | None = None  # Only an embedder or a reranker has one.

    @property
    def is_encoder(self) -> bool:
        return bool(self.blocks(EncoderAttention))

    @property
    def purpose(self) -> Purpose:
        return self.pooler.purpose if self.pooler else "generation"

    @property
    def n_layers(self) -> int:
        return len(self.layers)

    def blocks(self, kind: type[_Block]) -> list[_Block]:
        """The blocks of one kind, in the order of the layers."""
        return [block for layer in self.layers for block in layer.blocks(kind)]

    def map_blocks(self, kind: type[_Block], change: Callable[[_Block], ModelBlock]) -> Spec:
        return replace(self, layers=tuple(layer.map_blocks(kind, change) for layer in self.layers))

    @property
    def has_predictors(self) -> bool:
        return any(ffn.predictor for ffn in self.blocks(FeedForward))

    @property
    def max_context(self) -> int | None:
        """A length that the model cannot run past, because its positions are learned."""
        return self.embedding.positions.count if self.embedding.positions else None

    @property
    def default_context(self) -> int:
        """A scaling that depends on the length stays off unless a longer context is asked for."""
        unscaled = [rope.dynamic.unscaled_length for rope in self._ropes() if rope.dynamic]
        return min([self.context, self.known_context or self.context, *unscaled])

    @property
    def longest_context(self) -> int:
        """The most that the model is meant for."""
        return max([self.context, *(rope.reach for rope in self._ropes())])

    def _ropes(self) -> list[RopeSpec]:
        return [attention.rope for attention in self.blocks(Attention) if attention.rope]


def build_plan(
    spec: Spec,
    checkpoint: Checkpoint,
    context: int | None = None,
    *,
    predictors: bool = True,
    weights: Weights | None = None,
) -> Plan:
    """Vectors are copied, and matrices stay views of the checkpoint's files.

    `context` settles a RoPE scaling that depends on the length; the default needs no scaling.
    Without `predictors`, any that the model has are left out, and every neuron is computed.
    `weights` hands out the tensors in the checkpoint's place.
    Raises CheckpointError for a tensor that is missing or of the wrong shape, and
    UnsupportedError for one that is left over or of a type that no kernel reads.
    """
    weights = weights or Weights(checkpoint, spec.names)
    context = context or spec.default_context
    builder = PlanBuilder(weights, spec.width, context, predictors=predictors)
    table, head = weights.embedding_and_head(
        spec.embedding.name,
        spec.head.name,
        (spec.n_vocab + spec.n_spare_rows, spec.embedding.width or spec.width),
        tied=spec.head.tied,
    )
    if spec.n_spare_rows:
        cut = {matrix: matrix.rows(0, spec.n_vocab) for matrix in (table, head)}
        table, head = cut[table], cut[head]
    spec.embedding.emit(builder, table)
    starts = []
    for index, layer in enumerate(spec.layers):
        starts.append(len(builder.operations))
        builder.layer = index
        builder.prefix = spec.names.layer.format(index if layer.number is None else layer.number)
        layer.emit(builder)
    starts.append(len(builder.operations))
    builder.layer, builder.prefix = None, ""
    if spec.is_encoder:
        hidden, logits = spec.head.read(builder), Buffer("logits", spec.n_vocab)
        weights.refuse_unused()
        max_rows = context + ENCODER_STEP_TOKENS
        return Plan(tuple(builder.operations), logits, tuple(starts), hidden, max_rows=max_rows)
    hidden, logits = spec.head.emit(builder, head)
    weights.refuse_unused()
    return with_row_selection(Plan(tuple(builder.operations), logits, tuple(starts), hidden))
