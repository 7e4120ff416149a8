"""The layers of Gemma 4's vision tower, whose matrices may clamp their inputs and outputs."""

from __future__ import annotations

from dataclasses import replace
from math import inf

from nybble.errors import CheckpointError
from nybble.models.blocks.normalization import Normalization
from nybble.models.limits import MAX_HEAD_SIZE
from nybble.models.operations import Activation, Buffer, Clamp, EncoderAttend, Gate, Linear
from nybble.vision.files import TowerFiles
from nybble.vision.tower import TowerBuilder

_OPEN = (-inf, inf)
_IN_FOLDER = {
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_out": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ln1": "input_layernorm",
    "attn_post_norm": "post_attention_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
}
_PREFIXES = ("encoder.layers.{}.", "v.blk.{}.")


def layer_stems(n_layers: int) -> list[tuple[str, str]]:
    """Each pair is a stem in a folder and in an mmproj file."""
    return [
        (_PREFIXES[0].format(index) + old + inner, _PREFIXES[1].format(index) + new)
        for index in range(n_layers)
        for new, old in _IN_FOLDER.items()
        for inner in ("", ".linear")
    ]


class Gemma4Layers:
    """Tensors go by GGUF's names here. Their shapes give the sizes, which GGUF does not state."""

    def __init__(
        self, files: TowerFiles, builder: TowerBuilder, epsilon: float, activation: Activation
    ) -> None:
        self._files, self._builder = files, builder
        self._epsilon, self._activation = epsilon, activation
        self._prefix = files.pick(*_PREFIXES)
        first = self._prefix.format(0)
        (size,) = files.shape(f"{first}{self._name('attn_q_norm')}.weight", 1)
        self.angles = Buffer("angles", size)
        self._outs = {
            name: Buffer(name, files.shape(f"{first}{self._matrix(name)}.weight", 2)[0])
            for name in ("attn_q", "attn_k", "attn_v", "ffn_gate", "ffn_up")
        }
        query, key, value, gate, up = (out.width for out in self._outs.values())
        if (
            size % 4
            or size > MAX_HEAD_SIZE
            or key % size
            or query % key
            or (key, gate) != (value, up)
        ):
            raise CheckpointError(
                f"{files.checkpoint.path}: the shapes of the vision tower's tensors do not agree. "
                "Download the model again."
            )

    def add(self, index: int) -> None:
        builder, size = self._builder, self.angles.width
        builder.prefix = self._prefix.format(index)
        residual, normed = builder.residual, builder.normed
        query, key, value, gate, up = self._outs.values()
        attended = Buffer("attended", query.width)

        self._norm("ln1").emit(builder, "norm", residual, normed)
        self._project(normed, {each.name: each for each in (query, key, value)})
        for name, heads in (("attn_q_norm", query), ("attn_k_norm", key), (None, value)):
            self._norm(name).emit(builder, "norm", heads, heads, size=size)
        builder.add(EncoderAttend(query, key, value, attended, size, 1.0, None, self.angles, 2))
        self._project(attended, {"attn_out": normed})
        self._norm("attn_post_norm").emit(builder, "norm", normed, residual, accumulate=True)

        self._norm("ln2").emit(builder, "norm", residual, normed)
        self._project(normed, {each.name: each for each in (gate, up)})
        builder.add(Gate(up, gate, up, self._activation))
        self._project(up, {"ffn_down": normed})
        self._norm("ffn_post_norm").emit(builder, "norm", normed, residual, accumulate=True)
        builder.prefix = ""

    def _project(self, source: Buffer, outs: dict[str, Buffer]) -> None:
        """Matrices with equal bounds on their input share one product."""
        builder, groups = self._builder, dict[tuple[float, float], list[str]]()
        for name in outs:
            groups.setdefault(self._bounds(name, "input"), []).append(name)
        for bounds, names in groups.items():
            clamped = (
                source if len(groups) == 1 or bounds == _OPEN else replace(source, name="clamped")
            )
            if bounds != _OPEN:
                builder.add(Clamp(source, clamped, *bounds))
            parts = (builder.projection(n, self._matrix(n), clamped, outs[n]) for n in names)
            builder.add(Linear(clamped, tuple(parts)))
        for name, out in outs.items():
            if (bounds := self._bounds(name, "output")) != _OPEN:
                builder.add(Clamp(out, out, *bounds))

    def _bounds(self, name: str, side: str) -> tuple[float, float]:
        stem = f"{self._builder.prefix}{self._name(name)}.{side}"
        tensors = (self._files.checkpoint.tensors.get(f"{stem}_{end}") for end in ("min", "max"))
        least, most = (
            float(tensor.to_float32().ravel()[0]) if tensor else bound
            for tensor, bound in zip(tensors, _OPEN, strict=True)
        )
        if not least <= most:
            raise self._builder.weights.damaged(f"{stem}_min", "a bound above the upper one")
        return least, most

    def _norm(self, name: str | None) -> Normalization:
        return Normalization(name and self._name(name), self._epsilon)

    def _name(self, name: str) -> str:
        return self._files.pick(_IN_FOLDER[name], name)

    def _matrix(self, name: str) -> str:
        return self._files.pick(f"{_IN_FOLDER[name]}.linear", name)
