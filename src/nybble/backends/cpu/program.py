"""Translating a Plan into the core's Program, where everything is named by an index."""

from __future__ import annotations

from typing import TypeVar

import numpy as np

from nybble import _core
from nybble.backends.cpu.cache import head_size, index_size, recurrent_slot
from nybble.backends.cpu.experts import ExpertStore
from nybble.backends.cpu.importance import input_importance
from nybble.backends.cpu.tables import stored_table
from nybble.backends.cpu.weights import PackedWeights
from nybble.errors import UnsupportedError
from nybble.models import operations as ops
from nybble.models.plan import Plan

Key = TypeVar("Key")


def _index(indices: dict[Key, int], key: Key) -> int:
    return indices.setdefault(key, len(indices))


def _listed(vector: ops.Vector | None) -> list[float]:
    return [] if vector is None else vector.tolist()


def _rope(rope: ops.Rope) -> _core.Rope:
    return _core.Rope(rope.frequencies, rope.adjacent, rope.magnitude)


def _sigmoid(routing: ops.SigmoidRouting | None) -> _core.SigmoidRouting | None:
    if routing is None:
        return None
    return _core.SigmoidRouting(_listed(routing.bias), routing.factor, routing.epsilon)


def router_of(op: ops.Experts) -> _core.Router:
    return _core.Router(op.renormalize, _sigmoid(op.sigmoid))


class _Translator:
    def __init__(self, plan: Plan, weights: PackedWeights, float_input: bool) -> None:
        self.matrices, self.energies = weights.matrices, weights.column_energies
        self.owned, self.float_input = weights.owner, float_input
        self.buffers: dict[ops.Buffer, int] = {}
        kv_slots = (slot for group in plan.cache_groups for slot in group.slots)
        self.kv_slots = {slot: index for index, slot in enumerate(kv_slots)}
        self.recurrent_slots = {slot: index for index, slot in enumerate(plan.recurrent_slots)}
        self.ropes: dict[ops.Rope, int] = {}

    def buffer(self, buffer: ops.Buffer) -> int:
        return _index(self.buffers, buffer)

    def cache(self, op: ops.StoreKV | ops.Attend) -> tuple[int, int | None]:
        return self.kv_slots[op.slot], None if op.rope is None else _index(self.ropes, op.rope)

    def projection(self, projection: ops.Projection) -> _core.Projection:
        return _core.Projection(
            self.matrices[projection.weight],
            self.buffer(projection.out),
            projection.bias,
            _core.Activation[projection.activation or "none"],
            None if projection.gate is None else self.matrices[projection.gate],
            projection.gate_bias,
            projection.accumulate,
            projection.clip or 0,
            projection.soft_cap or 0,
            projection.factors,
            projection.rectified,
        )

    def linear(self, op: ops.Linear) -> _core.Linear:
        return _core.Linear(
            self.buffer(op.source),
            [self.projection(projection) for projection in op.projections],
            op.float_input or self.float_input,
            int(op.sparsity * op.source.width),
            input_importance(op, self.energies) if op.sparsity else None,
            _core.Gating(self.buffer(op.gating.scores), op.gating.threshold) if op.gating else None,
        )

    def experts(self, op: ops.Experts) -> _core.Experts:
        matrices, out = self.matrices, self.buffer(op.out)
        activation = _core.Activation[op.activation]

        def up(expert: ops.Expert) -> _core.Projection:
            gate = matrices[expert.gate] if expert.gate else None
            projection = _core.Projection(
                matrices[expert.up], out, expert.up_bias, activation, gate, expert.gate_bias
            )
            if op.soft_caps:
                projection.gate_cap, projection.up_cap = op.soft_caps
            return projection

        def down(expert: ops.Expert) -> _core.Projection:
            factors = (
                None if expert.factor == 1 else np.full(op.out.width, expert.factor, np.float32)
            )
            return _core.Projection(matrices[expert.down], out, expert.down_bias, factors=factors)

        shared = None
        if op.shared:
            score = self.buffer(op.shared.score) if op.shared.score else None
            shared = _core.SharedExpert(up(op.shared), down(op.shared), score)
        return _core.Experts(
            self.buffer(op.source),
            self.buffer(op.scores),
            out,
            [up(expert) for expert in op.experts],
            [down(expert) for expert in op.experts],
            op.n_chosen,
            op.renormalize,
            self.float_input,
            shared,
            op.accumulate,
            _sigmoid(op.sigmoid),
            op.is_routed,
        )

    def encoder_attend(self, op: ops.EncoderAttend) -> _core.EncoderAttend:
        query, key, value, out = map(self.buffer, (op.query, op.key, op.value, op.out))
        angles = self.buffer(op.angles) if op.angles else None
        return _core.EncoderAttend(
            query, key, value, out, op.head_size, op.scale, op.radius, angles, op.n_axes
        )

    def convolve(self, op: ops.Convolve) -> _core.Convolve:
        taps = np.zeros((op.slot.shape[0] + 1, op.source.width), np.float32)
        taps[:: op.dilation] = op.taps
        if len(taps) > _core.MAX_TAPS:
            raise UnsupportedError(
                f"The model's convolution has {len(taps)} taps, but the limit is {_core.MAX_TAPS}."
            )
        convolve = _core.Convolve(
            self.buffer(op.source),
            self.buffer(op.out),
            self.recurrent_slots[op.slot],
            taps.ravel(),
            op.bias,
            _core.Activation[op.activation or "none"],
        )
        if op.tap_offsets:
            convolve.tap_offsets = self.buffer(op.tap_offsets)
        return convolve

    def with_token_scores(self, op: ops.Attend, attend: _core.Attend) -> _core.Attend:
        if op.sink_scores:
            attend.sink_scores = self.buffer(op.sink_scores)
        if op.relative:
            mixes, profiles = self.buffer(op.relative.mixes), op.relative.profiles
            attend.relative = _core.RelativeScores(mixes, profiles.shape[1], profiles.ravel())
        return attend

    def delta_rule(self, op: ops.DeltaRule) -> _core.DeltaRule:
        return _core.DeltaRule(
            self.buffer(op.qkv),
            self.buffer(op.alpha),
            self.buffer(op.beta),
            self.buffer(op.out),
            self.recurrent_slots[op.slot],
            op.n_key_heads,
            op.slot.shape[1],
            op.decay.tolist(),
            op.alpha_bias.tolist(),
            op.tiled,
            op.epsilon,
        )

    def selective_scan(self, op: ops.SelectiveScan) -> _core.SelectiveScan:
        return _core.SelectiveScan(
            self.buffer(op.xbc),
            self.buffer(op.steps),
            self.buffer(op.out),
            self.recurrent_slots[op.slot],
            op.n_groups,
            op.decay.tolist(),
            op.step_bias.tolist(),
            op.skip.tolist(),
        )

    def ngrams(self, op: ops.EmbedNgrams) -> _core.EmbedNgrams:
        return _core.EmbedNgrams(
            self.buffer(op.tokens),
            self.buffer(op.out),
            self.recurrent_slots[op.slot],
            stored_table(op, self.owned),
            list(op.hashing.multipliers),
            list(op.hashing.head_starts),
            list(op.hashing.head_sizes),
            op.hashing.end_token,
            op.factor,
        )

    def operation(self, op: ops.Operation) -> _core.Operation:
        buffer = self.buffer
        match op:
            case ops.Embed():
                return _core.Embed(
                    self.matrices[op.table], buffer(op.out), op.index == "position", op.factor
                )
            case ops.Norm():
                centred = op.kind == "layer"
                return _core.Norm(
                    buffer(op.source),
                    buffer(op.out),
                    centred,
                    op.weight,
                    op.bias,
                    op.epsilon,
                    op.accumulate,
                    op.n_groups,
                )
            case ops.Linear():
                return self.linear(op)
            case ops.HeadLinear():
                out = buffer(op.out)
                heads = [_core.Projection(self.matrices[matrix], out) for matrix in op.heads]
                return _core.HeadLinear(buffer(op.source), out, heads, op.first, self.float_input)
            case ops.Gate():
                activation = _core.Activation[op.activation or "none"]
                return _core.Gate(buffer(op.source), buffer(op.gate), buffer(op.out), activation)
            case ops.Scale():
                source, out = buffer(op.source), buffer(op.out)
                return _core.Scale(source, out, op.factor, op.first, op.accumulate)
            case ops.Clamp():
                return _core.Clamp(buffer(op.source), buffer(op.out), op.least, op.most)
            case ops.ScaleByPosition():
                return _core.ScaleByPosition(buffer(op.buffer), op.strength, op.period)
            case ops.Convolve():
                return self.convolve(op)
            case ops.DeltaRule():
                return self.delta_rule(op)
            case ops.SelectiveScan():
                return self.selective_scan(op)
            case ops.StoreKV():
                return _core.StoreKV(buffer(op.key), buffer(op.value), *self.cache(op))
            case ops.Attend():
                attend = _core.Attend(
                    buffer(op.query),
                    buffer(op.out),
                    *self.cache(op),
                    op.n_heads,
                    op.scale,
                    op.window or 0,
                    op.soft_cap or 0,
                    _listed(op.slopes),
                    op.log_length or 0,
                    _listed(op.sinks),
                    blocks=buffer(op.blocks) if op.blocks else None,
                )
                return self.with_token_scores(op, attend)
            case ops.EncoderAttend():
                return self.encoder_attend(op)
            case ops.WriteAngles():
                return _core.WriteAngles(buffer(op.out), _rope(op.rope))
            case ops.AddTokenTypes():
                types = op.table[:2].tolist()
                return _core.AddTokenTypes(buffer(op.out), types[0], types[-1])
            case ops.StoreIndex():
                rope = _index(self.ropes, op.rope)
                return _core.StoreIndex(buffer(op.key), self.kv_slots[op.slot], rope)
            case ops.ChooseBlocks():
                slot, rope = self.kv_slots[op.slot], _index(self.ropes, op.rope)
                return _core.ChooseBlocks(buffer(op.query), buffer(op.out), slot, rope)
            case ops.MixStreams():
                return _core.MixStreams(buffer(op.source), buffer(op.gates), buffer(op.out))
            case ops.WriteStreams():
                gates = buffer(op.gates) if op.gates else None
                return _core.WriteStreams(buffer(op.source), buffer(op.out), gates)
            case ops.GateByKeys():
                return _core.GateByKeys(*map(buffer, (op.queries, op.keys, op.value, op.out)))
            case ops.MixBlocks():
                blocks = [buffer(block) for block in op.blocks]
                return _core.MixBlocks(blocks, buffer(op.out), op.first, op.query, op.epsilon)
            case ops.BlendMessage():
                return _core.BlendMessage(*map(buffer, (op.pair, op.forget, op.gain, op.out)))
            case ops.ClipHeads():
                clipped, scales = buffer(op.buffer), _listed(op.scales)
                return _core.ClipHeads(
                    clipped, op.head_size, scales, op.limit, op.log_strength, op.log_floor
                )
            case ops.EmbedStored():
                return _core.EmbedStored(buffer(op.out), stored_table(op, self.owned), op.factor)
            case ops.ReadTokens():
                return _core.ReadTokens(buffer(op.out))
            case ops.EmbedNgrams():
                return self.ngrams(op)
            case ops.Experts():
                return self.experts(op)
            case ops.SelectOutputRows():
                return _core.SelectOutputRows([buffer(kept) for kept in op.buffers])
            case _:
                raise op.unsupported_by("The CPU back end")


def translate(
    plan: Plan,
    weights: PackedWeights,
    *,
    activations: str,
    kv: str,
    integer_attention: bool,
    max_rows: int,
    store: ExpertStore | None = None,
) -> tuple[_core.Program, dict[ops.Buffer, int]]:
    """The Program, and each buffer's index in it."""
    translator = _Translator(plan, weights, float_input=activations == "float")
    operations = [translator.operation(operation) for operation in plan.operations]
    for translated, operation in zip(operations, plan.operations, strict=True):
        if store and isinstance(operation, ops.Experts) and isinstance(translated, _core.Experts):
            store.serve(translated, operation)
    if store:
        store.look_ahead(plan.operations, weights.matrices, translator.buffers)
    logits = translator.buffer(plan.logits)  # A part of a model may never write them.
    program = _core.Program(
        [buffer.width for buffer in translator.buffers],
        logits,
        operations,
        [
            _core.KVSlot(
                slot.n_kv_heads, head_size(slot), index, slot.value_size == 0, index_size(slot)
            )
            for index, group in enumerate(plan.cache_groups)
            for slot in group.slots
        ],
        [group.window or 0 for group in plan.cache_groups],
        _core.KVType[kv],
        [recurrent_slot(slot) for slot in plan.recurrent_slots],
        [_rope(rope) for rope in translator.ropes],
        max_rows,
        integer_attention,
    )
    return program, translator.buffers
