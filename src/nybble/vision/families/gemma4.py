"""Gemma 4, which scales a picture to a budget of tokens. The unified 12B has no encoder layers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from nybble.backends.base import Bidirectional
from nybble.checkpoints import Tensor
from nybble.errors import UnsupportedError
from nybble.models.blocks.normalization import Normalization
from nybble.models.limits import MAX_HEADS, MAX_LAYERS, MAX_WIDTH
from nybble.models.operations import Buffer, Vector
from nybble.models.rope import read_theta
from nybble.models.settings import read_activation, read_epsilon
from nybble.vision.families.gemma4_layers import Gemma4Layers, layer_stems
from nybble.vision.family import BICUBIC, Colours, ImageFamily, View, read_colours, read_filter
from nybble.vision.files import TowerFiles
from nybble.vision.pictures import Size
from nybble.vision.tower import (
    Tower,
    TowerBuilder,
    TowerSizes,
    axial_angles,
    blocks_of,
    float_matrix,
    renamed,
)

_START, _END = "<|image>", "<image|>"
_DEFAULT_TOKENS, _MOST_TOKENS = 280, 1120
_TORCH_EPSILON = 1e-5
# Each pair is a name in a folder and in an mmproj file.
_PROJECTION = ("embedding_projection", "mm.input_projection")
_KERNEL = ("patch_embedder.input_proj.weight", "v.patch_embd.weight")
_POSITIONS = ("patch_embedder.position_embedding_table", "v.position_embd.weight")
_BIAS, _SCALE = ("std_bias", "v.std_bias"), ("std_scale", "v.std_scale")
_UNIFIED_POSITIONS = ("pos_embedding", _POSITIONS[1])
_UNIFIED_DENSE = ("patch_dense", "v.patch_embd")
_UNIFIED_NORMS = (
    ("patch_ln1", "v.patch_norm.1"),
    ("patch_ln2", "v.patch_norm.2"),
    ("pos_norm", "v.patch_norm.3"),
)


class _Gemma4(ImageFamily):
    placeholder = "<|image|>"
    control_tokens = (_START, _END)
    filler = "<pad>"  # Per-layer embeddings are looked up with it.
    low_detail_tokens = 70
    is_bidirectional_by_default = False

    def __init__(self, files: TowerFiles, most_tokens: int | None) -> None:
        settings, processor = files.sizes(), files.processor()
        stated = processor.integer("max_soft_tokens", _DEFAULT_TOKENS, most=_MOST_TOKENS)
        super().__init__(files, min(most_tokens or stated, _MOST_TOKENS))
        self._patch_size = settings.integer("patch_size", 16, most=256)
        key = files.pick("pooling_kernel_size", "projector.scale_factor")
        self._pool_side = settings.integer(key, 3, most=8)
        key = files.pick("rms_norm_eps", "attention.layer_norm_epsilon")
        self._epsilon = read_epsilon(settings, key, 1e-6)
        self.colours = self._stated_colours = read_colours(processor, is_normalized=False)
        self.resample = read_filter(processor, BICUBIC)
        text = files.text.values
        if "block_count" in text:  # GGUF does not say, but only the E sizes are causal.
            is_bidirectional = not text.get("embedding_length_per_layer_input")
        else:
            default = {"use_bidirectional_attention": "vision" * self.is_bidirectional_by_default}
            files.text.assume(default)
            is_bidirectional = text.get("use_bidirectional_attention") == "vision"
        self.bidirectional = Bidirectional.WINDOWED if is_bidirectional else Bidirectional.NOWHERE

    def lay_out(self, size: Size, most_tokens: int) -> list[str | View]:
        unit, (width, height) = self._patch_size * self._pool_side, size
        factor = math.sqrt(most_tokens * unit**2 / (width * height))
        n_columns, n_rows = (math.floor(factor * side / unit) for side in size)
        if not n_rows:
            n_columns, n_rows = min(max(1, width // height), most_tokens), 1
        elif not n_columns:
            n_columns, n_rows = 1, min(height // width, most_tokens)
        return [_START, View(((n_columns * unit, n_rows * unit),), (n_columns, n_rows)), _END]

    def _mmproj_keys(self, sizes: TowerSizes) -> dict[str, Any]:
        return {
            **sizes.mmproj_keys(),
            **self._stated_colours.mmproj_keys(),
            "image_size": 224,  # llama.cpp asks for one, and does not use it.
            "patch_size": self._patch_size,
            "attention.layer_norm_epsilon": self._epsilon,
            "projector.scale_factor": self._pool_side,
        }

    def _add_projector(self, builder: TowerBuilder, merged: Buffer) -> None:
        Normalization(None, self._epsilon).emit(builder, "norm", merged, merged)
        stem = self.files.pick(*_PROJECTION)
        builder.add_exact(merged, builder.projection("projector", stem, merged, builder.out))


def _by_colour(tensor: Tensor) -> Vector:
    """A folder's last axis goes pixel by pixel, and an mmproj file's one colour after another."""
    values = tensor.to_float32().reshape(*tensor.shape[:-1], -1, 3)
    return values.swapaxes(-1, -2).reshape(tensor.shape)


def _add_axes(table: Vector, n_rows: int, n_columns: int) -> Vector:
    """The table is [x or y, position, width]."""
    if max(n_rows, n_columns) > table.shape[1]:
        raise UnsupportedError(
            f"An image is longer than the {table.shape[1]} patches that this model has positions "
            "for. Crop it, or lower image_tokens."
        )
    sums: Vector = table[0, None, :n_columns] + table[1, :n_rows, None]
    return sums.reshape(n_rows * n_columns, -1)


class Gemma4(_Gemma4):
    def __init__(self, files: TowerFiles, most_tokens: int | None) -> None:
        super().__init__(files, most_tokens)
        # The tower maps 0..1 to -1..1 before all else.
        mean, deviation = np.array(self.colours.mean), np.array(self.colours.deviation)
        self.colours = Colours(tuple(mean + deviation / 2), tuple(deviation / 2))

    def build_tower(self) -> Tower:
        files, sizes, patch, side = self.files, self._sizes(), self._patch_size, self._pool_side
        settings, width = files.sizes(), sizes.width
        builder = TowerBuilder(files, width)
        residual, array = builder.residual, builder.weights.array
        name = files.pick(*_KERNEL)
        shape: tuple[int, ...] = (
            (width, 3, patch, patch) if files.is_gguf else (width, 3 * patch**2)
        )
        patches = builder.embed_patches(array(name, shape), None)
        name = files.pick(*_POSITIONS)
        table = array(name, (2, files.shape(name, 3)[1], width))[
            :, : self.most_tokens * side
        ].copy()

        layers = Gemma4Layers(files, builder, self._epsilon, sizes.activation)
        for index in range(sizes.n_layers):
            layers.add(index)
        angles = layers.angles
        theta = read_theta(settings.section("rope_parameters"), "rope_theta", 100)

        bias, scale = np.zeros(width, np.float32), np.ones(width, np.float32)
        if builder.weights.has(name := files.pick(*_BIAS)):
            bias = builder.vector(name, width)
            scale = builder.vector(files.pick(*_SCALE), width)
        projector_start, merged = len(builder.operations), Buffer("merged", width)
        self._add_projector(builder, merged)

        def positions(n_rows: int, n_columns: int) -> dict[Buffer, Vector]:
            y, x = axial_angles(theta, angles.width, n_rows, n_columns)
            turns = np.hstack([np.cos(x), np.sin(x), np.cos(y), np.sin(y)])
            return {residual: _add_axes(table, n_rows, n_columns), angles: turns}

        return Tower(
            plan=builder.finish(self.most_tokens * side**2),
            projector_start=projector_start,
            patch_size=patch,
            patches=patches,
            channels_last=not files.is_gguf,
            positions=positions,
            encoded=residual,
            merge=lambda grid: (blocks_of(grid, side).mean(axis=1) * width**0.5 - bias) * scale,
            merged=merged,
            out=builder.out,
        )

    def mmproj_keys(self) -> dict[str, Any]:
        return self._mmproj_keys(self._sizes())

    def mmproj_tensors(self) -> dict[str, Tensor]:
        layers = layer_stems(self._sizes().n_layers)
        tensors = renamed(self.files, (_KERNEL, _POSITIONS, *layers, _BIAS, _SCALE, _PROJECTION))
        kernel = _by_colour(tensors[_KERNEL[1]]).reshape(-1, 3, self._patch_size, self._patch_size)
        return tensors | {_KERNEL[1]: float_matrix(kernel)}

    def _sizes(self) -> TowerSizes:
        pick, settings = self.files.pick, self.files.sizes()
        width = settings.integer(pick("hidden_size", "embedding_length"), 768, most=MAX_WIDTH)
        n_heads = settings.integer("num_attention_heads", 12, most=MAX_HEADS)
        return TowerSizes(
            width,
            settings.integer("intermediate_size", 3072, most=MAX_WIDTH),
            settings.integer(pick("num_hidden_layers", "block_count"), 16, most=MAX_LAYERS),
            n_heads,
            width // n_heads,
            read_activation(settings, "hidden_activation", "gelu_pytorch_tanh"),
        )


class Gemma4Unified(_Gemma4):
    is_bidirectional_by_default = True

    def build_tower(self) -> Tower:
        files, patch = self.files, self._patch_size * self._pool_side
        name = files.pick(*_UNIFIED_POSITIONS)
        shape = files.shape(name, 3)
        builder = TowerBuilder(files, shape[2])
        residual, normed = builder.residual, builder.normed
        table = builder.weights.array(name, files.pick((shape[0], 2, shape[2]), (2, *shape[1:])))
        table = table if files.is_gguf else table.swapaxes(0, 1)
        norms = [files.pick(*pair) for pair in _UNIFIED_NORMS]
        patches, stem = Buffer("patches", 3 * patch**2), files.pick(*_UNIFIED_DENSE)
        builder.layer_norm(norms[0], _TORCH_EPSILON, patches, patches)
        builder.add_exact(
            patches, builder.projection("dense", stem, patches, normed, has_bias=True)
        )
        norm = Normalization(norms[1], _TORCH_EPSILON, "layer", has_bias=True)
        norm.emit(builder, "norm", normed, residual, accumulate=True)
        projector_start = len(builder.operations)
        builder.layer_norm(norms[2], _TORCH_EPSILON, normed, normed)
        self._add_projector(builder, normed)
        return Tower(
            plan=builder.finish(self.most_tokens),
            projector_start=projector_start,
            patch_size=patch,
            patches=patches,
            channels_last=not files.is_gguf,
            positions=lambda n_rows, n_columns: {residual: _add_axes(table, n_rows, n_columns)},
            encoded=residual,
            merge=lambda grid: grid.reshape(-1, residual.width),
            merged=normed,
            out=builder.out,
        )

    def mmproj_keys(self) -> dict[str, Any]:
        width = self.files.shape(_UNIFIED_POSITIONS[0], 3)[2]
        return self._mmproj_keys(TowerSizes(width, 0, 0, 0, 0, "gelu_tanh"))

    def mmproj_tensors(self) -> dict[str, Tensor]:
        stems = (_UNIFIED_POSITIONS, _UNIFIED_DENSE, *_UNIFIED_NORMS, _PROJECTION)
        tensors, table = renamed(self.files, stems), _UNIFIED_POSITIONS[1]
        norm = _UNIFIED_NORMS[0][1]
        for name in (f"{_UNIFIED_DENSE[1]}.weight", f"{norm}.weight", f"{norm}.bias"):
            tensors[name] = float_matrix(_by_colour(tensors[name]))
        return tensors | {table: float_matrix(tensors[table].to_float32().swapaxes(0, 1))}
