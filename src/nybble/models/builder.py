"""The one builder of Plans."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from nybble.checkpoints import Checkpoint, Tensor
from nybble.models.plan import (
    Attend,
    Buffer,
    Embed,
    KeepWanted,
    KVSlot,
    Linear,
    Norm,
    Operation,
    Plan,
    Projection,
    Rope,
    StoreKV,
    Vector,
)
from nybble.models.spec import Role, Spec
from nybble.models.weights import Weights


def build_plan(spec: Spec, checkpoint: Checkpoint) -> Plan:
    """Vectors are copied; matrices stay views of the checkpoint's files.

    Raises CheckpointError for a tensor that is missing or of the wrong shape, and
    UnsupportedError for one that is left over or of a type that no kernel reads.
    """
    weights = Weights(checkpoint, spec.names)
    builder = _Builder(spec, weights)
    plan = Plan(tuple(builder.operations()), builder.logits)
    weights.refuse_unused()
    return plan


def count_parameters(plan: Plan) -> int:
    """A tied matrix counts once."""
    matrices: set[Tensor | None] = set()
    vectors: list[Vector | None] = []
    for operation in plan.operations:
        if isinstance(operation, Embed):
            matrices.add(operation.table)
        elif isinstance(operation, Norm):
            vectors += [operation.weight, operation.bias]
        elif isinstance(operation, Linear):
            for projection in operation.projections:
                matrices |= {projection.weight, projection.gate}
                vectors += [projection.bias, projection.gate_bias]
    n_in_matrices = sum(matrix.n_weights for matrix in matrices if matrix is not None)
    return n_in_matrices + sum(vector.size for vector in vectors if vector is not None)


class _Builder:
    def __init__(self, spec: Spec, weights: Weights) -> None:
        self.spec, self.names, self.weights = spec, spec.names, weights
        self.residual = Buffer("residual", spec.width)
        self.normed = Buffer("normed", spec.width)
        self.query = Buffer("query", spec.n_heads * spec.head_size)
        self.key = Buffer("key", spec.n_kv_heads * spec.head_size)
        self.value = Buffer("value", spec.n_kv_heads * spec.head_size)
        self.attended = Buffer("attended", spec.n_heads * spec.head_size)
        self.hidden = Buffer("hidden", spec.ffn_width)
        self.logits = Buffer("logits", spec.n_vocab)
        self.rope = None
        if spec.rope:
            self.rope = Rope(np.array(spec.rope.frequencies, np.float32), spec.rope.adjacent)

    def operations(self) -> Iterator[Operation]:
        spec, names, weights = self.spec, self.names, self.weights
        embedding, head = weights.embedding_and_head(spec.n_vocab, spec.width, tied=spec.tied_head)
        yield Embed(embedding, self.residual)
        if names.positions:
            table = weights.matrix(names.positions, spec.context, spec.width)
            yield Embed(table, self.residual, index="position")
        for index in range(spec.n_layers):
            layer = names.layer.format(index)
            yield from self._attention(layer, is_last=index == spec.n_layers - 1)
            yield from self._ffn(layer)
        yield self._norm(names.final_norm)
        yield Linear(self.normed, (Projection(head, self.logits),), spec.float_head_input, "head")

    def _attention(self, layer: str, *, is_last: bool) -> Iterator[Operation]:
        spec = self.spec
        slot = KVSlot(spec.n_kv_heads, spec.head_size)
        store = StoreKV(self.key, self.value, slot, self.rope)
        yield self._norm(layer + self.names.attention_norm)
        query, key, value = self._qkv(layer)
        if is_last:
            yield Linear(self.normed, (key, value), label="Q/K/V")
            yield store
            yield KeepWanted((self.residual, self.normed))
            yield Linear(self.normed, (query,), label="Q/K/V")
        else:
            yield Linear(self.normed, (query, key, value), label="Q/K/V")
            yield store
        scale = spec.head_size**-0.5 if spec.scale_attention else 1.0
        yield Attend(self.query, self.attended, slot, self.rope, spec.n_heads, scale)
        yield self._add_to_residual(
            "attention_out", layer + self.names.attention_out, self.attended
        )

    def _qkv(self, layer: str) -> Iterator[Projection]:
        outs: dict[Role, Buffer] = {"query": self.query, "key": self.key, "value": self.value}
        if not isinstance(self.names.qkv, str):
            for (role, out), name in zip(outs.items(), self.names.qkv, strict=True):
                yield self._project(role, layer + name, self.normed, out)
            return
        all_outs = Buffer("qkv", sum(out.width for out in outs.values()))
        fused = self._project("query", layer + self.names.qkv, self.normed, all_outs)
        stop = 0
        for out in outs.values():
            start, stop = stop, stop + out.width
            bias = None if fused.bias is None else fused.bias[start:stop]
            yield Projection(fused.weight.rows(start, stop), out, bias)

    def _ffn(self, layer: str) -> Iterator[Operation]:
        names = self.names
        yield self._norm(layer + names.ffn_norm)
        up = self._project("up", layer + names.up, self.normed, self.hidden)
        if names.gate:
            gate = self._project("gate", layer + names.gate, self.normed, self.hidden)
            up = replace(up, gate=gate.weight, gate_bias=gate.bias)
        yield Linear(self.normed, (replace(up, activation=self.spec.activation),), label="gate/up")
        yield self._add_to_residual("down", layer + names.down, self.hidden)

    def _norm(self, stem: str) -> Norm:
        spec = self.spec
        weight = self.weights.vector(f"{stem}.weight", spec.width)
        bias = self.weights.vector(f"{stem}.bias", spec.width) if spec.norm_bias else None
        return Norm(self.residual, self.normed, spec.norm, weight, bias, spec.norm_epsilon)

    def _project(self, role: Role, stem: str, source: Buffer, out: Buffer) -> Projection:
        weight = self.weights.matrix(
            stem, out.width, source.width, transposed=self.names.transposed
        )
        bias = self.weights.vector(f"{stem}.bias", out.width) if role in self.spec.biases else None
        return Projection(weight, out, bias)

    def _add_to_residual(self, role: Role, stem: str, source: Buffer) -> Linear:
        projection = self._project(role, stem, source, self.residual)
        return Linear(source, (replace(projection, accumulate=True),), label=role.replace("_", " "))
