"""A vision tower as operations, and the parts that several towers share."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from nybble.checkpoints import Tensor
from nybble.checkpoints.tensor import from_floats
from nybble.models import frequencies
from nybble.models.blocks.feed_forward import FFN_ROLES, FeedForward, FeedForwardNames
from nybble.models.blocks.normalization import Normalization
from nybble.models.builder import PlanBuilder
from nybble.models.limits import MAX_HEADS, MAX_LAYERS, MAX_WIDTH
from nybble.models.operations import (
    Activation,
    Buffer,
    EncoderAttend,
    Linear,
    Projection,
    Vector,
)
from nybble.models.plan import Plan
from nybble.models.settings import divide_width, read_activation
from nybble.models.weights import TensorNames, Weights
from nybble.vision.files import TowerFiles

CLAMP_ENDINGS = (".input_min", ".input_max", ".output_min", ".output_max")
_NAMES = TensorNames(layer="", skipped=("a.", "mm.a.", "head."), ignored=CLAMP_ENDINGS)


@dataclass(frozen=True, kw_only=True)
class Tower:
    """An encoder over patches, a merging of neighbouring patches, and a projector over tokens."""

    plan: Plan
    projector_start: int  # the index of the projector's first operation
    patch_size: int
    patches: Buffer  # A row has a patch's colours one after another, unless `channels_last`.
    channels_last: bool = False
    # For so many rows and columns of patches, this gives the encoder's other inputs.
    positions: Callable[[int, int], dict[Buffer, Vector]]
    encoded: Buffer
    merge: Callable[[Vector], Vector]  # from [rows, columns, width] to [n_tokens, merged.width]
    merged: Buffer
    out: Buffer


@dataclass(frozen=True)
class TowerSizes:
    width: int
    ffn_width: int
    n_layers: int
    n_heads: int
    head_size: int
    activation: Activation

    def mmproj_keys(self) -> dict[str, int]:
        return {
            "embedding_length": self.width,
            "feed_forward_length": self.ffn_width,
            "block_count": self.n_layers,
            "attention.head_count": self.n_heads,
        }


def read_sizes(
    files: TowerFiles, layers_key: str = "num_hidden_layers", heads_key: str = "num_attention_heads"
) -> TowerSizes:
    """The defaults are those of SmolVLM, whose configs leave out the sizes that equal them."""
    sizes = files.sizes()
    width = sizes.integer(files.pick("hidden_size", "embedding_length"), 1152, most=MAX_WIDTH)
    heads_key = files.pick(heads_key, "attention.head_count")
    n_heads = sizes.integer(heads_key, 16, most=MAX_HEADS)
    activation = read_activation(sizes, "hidden_act", "gelu_pytorch_tanh")
    return TowerSizes(
        width,
        sizes.integer(files.pick("intermediate_size", "feed_forward_length"), 3072, most=MAX_WIDTH),
        sizes.integer(files.pick(layers_key, "block_count"), 12, most=MAX_LAYERS),
        n_heads,
        divide_width(sizes, heads_key, width, n_heads),
        activation,
    )


@dataclass(frozen=True)
class LayerNames:
    prefix: str  # "{}" stands for the layer's number.
    norms: tuple[str, str]
    qkv: tuple[str, str, str] | str
    attention_out: str
    up: str
    down: str

    def stems(self, n_layers: int) -> list[str]:
        qkv = [self.qkv] if isinstance(self.qkv, str) else self.qkv
        own = (*self.norms, *qkv, self.attention_out, self.up, self.down)
        return [self.prefix.format(index) + stem for index in range(n_layers) for stem in own]


GGUF_LAYER = LayerNames(
    "v.blk.{}.", ("ln1", "ln2"), ("attn_q", "attn_k", "attn_v"), "attn_out", "ffn_up", "ffn_down"
)


class TowerBuilder(PlanBuilder):
    def __init__(self, files: TowerFiles, width: int) -> None:
        super().__init__(Weights(files.checkpoint, _NAMES), width, 0, predictors=False)
        self.normed = Buffer("normed", width)
        self.out = Buffer("image_embeddings", files.width)

    def embed_patches(self, kernel: Vector, bias: Vector | None) -> Buffer:
        """Add a convolution's result to the residual stream, which starts as the positions."""
        weight = float_matrix(kernel.reshape(len(kernel), -1))
        patches = Buffer("patches", weight.shape[1])
        self.add_exact(patches, Projection(weight, self.residual, bias, accumulate=True))
        return patches

    def add_exact(self, source: Buffer, projection: Projection) -> None:
        """A tower's first and last matrices take little time, so they are never quantized."""
        self.add(Linear(source, (projection,), label="projector", keep_floats=True))

    def layer_norm(self, name: str, epsilon: float, source: Buffer, out: Buffer) -> None:
        Normalization(name, epsilon, "layer", has_bias=True).emit(self, "norm", source, out)

    def add_layers(
        self, sizes: TowerSizes, names: LayerNames, epsilon: float, angles: Buffer | None = None
    ) -> None:
        """The layers of a plain vision transformer."""
        residual, normed = self.residual, self.normed
        outs = {role: Buffer(role, sizes.width) for role in ("query", "key", "value")}
        query, key, value = outs.values()
        attended, scale = Buffer("attended", sizes.width), sizes.head_size**-0.5
        ffn = FeedForward(
            names=FeedForwardNames(up=names.up, down=names.down),
            width=sizes.ffn_width,
            activation=sizes.activation,
            biases=FFN_ROLES,
        )
        for index in range(sizes.n_layers):
            self.prefix = names.prefix.format(index)
            self.layer_norm(names.norms[0], epsilon, residual, normed)
            if isinstance(names.qkv, str):
                parts = self.fused_projections(names.qkv, normed, outs, has_bias=True)
            else:
                parts = [
                    self.projection(role, stem, normed, outs[role], has_bias=True)
                    for role, stem in zip(outs, names.qkv, strict=True)
                ]
            self.add(
                Linear(normed, tuple(parts), label="Q/K/V"),
                EncoderAttend(query, key, value, attended, sizes.head_size, scale, angles=angles),
            )
            last = self.projection(
                "attention_out", names.attention_out, attended, residual, has_bias=True
            )
            self.add_output(attended, last, accumulate=True)
            self.layer_norm(names.norms[1], epsilon, residual, normed)
            ffn.emit(self, normed, residual, accumulate=True)
        self.prefix = ""

    def finish(self, max_patches: int) -> Plan:
        self.weights.refuse_unused()
        return Plan(tuple(self.operations), Buffer("logits", 1), max_rows=max_patches)


def float_matrix(values: Vector) -> Tensor:
    """A tensor that has been rearranged in memory."""
    return from_floats("rearranged", values)


def renamed(files: TowerFiles, stems: Iterable[tuple[str, str]]) -> dict[str, Tensor]:
    """The tensors that have the first stem of a pair, under the second."""
    tensors = files.checkpoint.tensors
    return {
        new + ending: tensors[old + ending]
        for old, new in stems
        for ending in ("", ".weight", ".bias", *CLAMP_ENDINGS)
        if old + ending in tensors
    }


def blocks_of(grid: Vector, side: int) -> Vector:
    """From [rows, columns, width] to [squares of that side in reading order, side**2, width]."""
    n_rows, n_columns, width = grid.shape
    squares = grid.reshape(n_rows // side, side, n_columns // side, side, width).swapaxes(1, 2)
    return squares.reshape(-1, side * side, width)


def axial_angles(theta: float, head_size: int, n_rows: int, n_columns: int) -> list[Vector]:
    """Each patch's angles for its row, and those for its column: [n_patches, head_size / 4]."""
    places = np.indices((n_rows, n_columns), np.float32).reshape(2, -1, 1)
    return list(places * frequencies.plain(theta, head_size // 2))
