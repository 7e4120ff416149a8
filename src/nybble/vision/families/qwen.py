"""Qwen3.5 and Qwen4, which read a picture at about its own size, with multimodal RoPE."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from nybble.checkpoints import Tensor
from nybble.checkpoints.fields import Fields
from nybble.models.limits import MAX_HEAD_SIZE
from nybble.models.operations import Buffer, Vector
from nybble.models.rope import read_theta
from nybble.vision.family import BICUBIC, ImageFamily, View, read_colours, read_filter
from nybble.vision.files import TowerFiles
from nybble.vision.pictures import Size
from nybble.vision.tower import (
    GGUF_LAYER,
    LayerNames,
    Tower,
    TowerBuilder,
    axial_angles,
    blocks_of,
    float_matrix,
    read_sizes,
    renamed,
)

# The models allow 16,384 tokens, for which a CPU would take many minutes. This many hold every
# pixel of a 1920 by 1080 screen.
_DEFAULT_TOKENS = 2048
_LEAST_PIXELS, _MOST_PIXELS = 256**2, 4096**2
_EPSILON = 1e-6
_LAYER = LayerNames(
    "blocks.{}.", ("norm1", "norm2"), "attn.qkv", "attn.proj", "mlp.linear_fc1", "mlp.linear_fc2"
)
_GGUF_LAYER = replace(GGUF_LAYER, qkv="attn_qkv")
# Each pair is a name in a folder and in an mmproj file.
_PATCHES = ("patch_embed.proj", "v.patch_embd")
_POSITIONS = ("pos_embed.weight", "v.position_embd.weight")
_LAST_NORM = ("merger.norm", "v.post_ln")
_UP, _DOWN = ("merger.linear_fc1", "mm.0"), ("merger.linear_fc2", "mm.2")


class Qwen(ImageFamily):
    opener, placeholder, closer = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"
    control_tokens = (opener, placeholder, closer)
    filler = placeholder
    low_detail_tokens = 256

    def __init__(self, files: TowerFiles, most_tokens: int | None) -> None:
        super().__init__(files, most_tokens or _DEFAULT_TOKENS)
        settings, processor = files.sizes(), files.processor()
        self._sizes = read_sizes(files, "depth", "num_heads")
        if self._sizes.head_size % 4:
            raise settings.invalid("num_heads", "such that a head's size is a multiple of 4")
        self._patch_size = settings.integer("patch_size", 16, most=256)
        self._merge_side = settings.integer("spatial_merge_size", 2, most=8)
        self._n_frames = settings.integer("temporal_patch_size", 2, most=8)
        self._theta = read_theta(settings.section("rope_parameters"), "rope_theta")
        size = processor.section("size")
        self._least_pixels, self._most_pixels = (
            processor.integer(key, size.integer(edge, default, most=2**40), most=2**40)
            for key, edge, default in (
                (files.pick("min_pixels", "image_min_pixels"), "shortest_edge", _LEAST_PIXELS),
                (files.pick("max_pixels", "image_max_pixels"), "longest_edge", _MOST_PIXELS),
            )
        )
        self.colours, self.resample = read_colours(processor), read_filter(processor, BICUBIC)
        _, for_rows, for_columns, *_ = read_sections(files.text)
        self.rope_sections = for_rows, for_columns

    def lay_out(self, size: Size, most_tokens: int) -> list[str | View]:
        unit, n_pixels = self._patch_size * self._merge_side, size[0] * size[1]
        most = min(self._most_pixels, most_tokens * unit**2)
        least = min(self._least_pixels, most)
        n_columns, n_rows = (round(side / unit) for side in size)
        if n_columns * n_rows * unit**2 > most:
            shrinking = math.sqrt(n_pixels / most)
            n_columns, n_rows = (max(1, math.floor(side / shrinking / unit)) for side in size)
        elif n_columns * n_rows * unit**2 < least:
            growth = math.sqrt(least / n_pixels)
            n_columns, n_rows = (math.ceil(side * growth / unit) for side in size)
        n_rows = min(n_rows, most_tokens)  # A thin strip would otherwise pass the limit.
        n_columns = min(n_columns, most_tokens // n_rows)
        return [View(((n_columns * unit, n_rows * unit),), (n_columns, n_rows))]

    def build_tower(self) -> Tower:
        files, sizes, side, theta = self.files, self._sizes, self._merge_side, self._theta
        builder = TowerBuilder(files, sizes.width)
        residual, angles = builder.residual, Buffer("angles", sizes.head_size)
        patches = self._embed_patches(builder)
        name = files.pick(*_POSITIONS)
        table_side = math.isqrt(files.shape(name, 2)[0])
        table = builder.weights.array(name, (table_side**2, sizes.width))
        table = table.reshape(table_side, table_side, sizes.width)
        names = files.pick(_LAYER, _GGUF_LAYER)
        builder.add_layers(sizes, names, _EPSILON, angles)
        builder.layer_norm(files.pick(*_LAST_NORM), _EPSILON, residual, builder.normed)

        projector_start = len(builder.operations)
        merged, inner = (Buffer(name, sizes.width * side**2) for name in ("merged", "inner"))
        up, down = files.pick(*_UP), files.pick(*_DOWN)
        first = builder.projection("up", up, merged, inner, has_bias=True)
        builder.add_exact(merged, replace(first, activation="gelu"))
        builder.add_exact(
            inner, builder.projection("down", down, inner, builder.out, has_bias=True)
        )

        def positions(n_rows: int, n_columns: int) -> dict[Buffer, Vector]:
            turns = np.hstack(axial_angles(theta, sizes.head_size, n_rows, n_columns))
            stretched = _stretch(_stretch(table, n_rows, 0), n_columns, 1)
            return {
                residual: stretched.reshape(-1, sizes.width),
                angles: np.hstack([np.cos(turns), np.sin(turns)]),
            }

        return Tower(
            plan=builder.finish(self.most_tokens * side**2),
            projector_start=projector_start,
            patch_size=self._patch_size,
            patches=patches,
            positions=positions,
            encoded=builder.normed,
            merge=lambda grid: blocks_of(grid, side).reshape(-1, merged.width),
            merged=merged,
            out=builder.out,
        )

    def mmproj_keys(self) -> dict[str, Any]:
        table_side = math.isqrt(self.files.shape(_POSITIONS[0], 2)[0])
        return {
            **self._sizes.mmproj_keys(),
            **self.colours.mmproj_keys(),
            "image_size": table_side * self._patch_size,
            "patch_size": self._patch_size,
            "attention.layer_norm_epsilon": _EPSILON,
            "spatial_merge_size": self._merge_side,
            # llama.cpp reads these as 32-bit signed numbers.
            "image_min_pixels": min(self._least_pixels, 2**31 - 1),
            "image_max_pixels": min(self._most_pixels, 2**31 - 1),
        }

    def mmproj_tensors(self) -> dict[str, Tensor]:
        layers = (names.stems(self._sizes.n_layers) for names in (_LAYER, _GGUF_LAYER))
        stems = (_PATCHES, _POSITIONS, *zip(*layers, strict=True), _LAST_NORM, _UP, _DOWN)
        tensors, name = renamed(self.files, stems), f"{_PATCHES[1]}.weight"
        kernels = tensors[name].to_float32()  # The file has one for each of two frames.
        first, others = kernels[:, :, 0], kernels[:, :, 1:].sum(axis=2)
        return tensors | {name: float_matrix(first), f"{name}.1": float_matrix(others)}

    def _embed_patches(self, builder: TowerBuilder) -> Buffer:
        """A picture is a video of equal frames, so the frames' kernels add up."""
        width, square = self._sizes.width, (self._patch_size,) * 2
        stem, array = self.files.pick(*_PATCHES), builder.weights.array
        if self.files.is_gguf:
            first, second = (
                array(f"{stem}.weight{end}", (width, 3, *square)) for end in ("", ".1")
            )
            kernel = first + second
        else:
            kernel = array(f"{stem}.weight", (width, 3, self._n_frames, *square)).sum(axis=2)
        return builder.embed_patches(kernel, builder.vector(f"{stem}.bias", width))


def read_sections(text: Fields) -> list[int]:
    """How many of RoPE's pairs turn with time, with rows and with columns."""
    key = "rope.dimension_sections"
    if key not in text:
        text = text.section("rope_scaling" if "rope_scaling" in text else "rope_parameters")
        key = "mrope_section"
    sections = text.integers(key, least=0, most=MAX_HEAD_SIZE) or [11, 11, 10]
    if len(sections) < 3:
        raise text.invalid(key, "three numbers")
    return sections


def _stretch(table: Vector, length: int, axis: int) -> Vector:
    """Linear interpolation along an axis, whose first and last entries stay where they are."""
    last = table.shape[axis] - 1
    places = np.arange(length, dtype=np.float32) * last / np.float32(max(1, length - 1))
    below = places.astype(np.intp)
    shares = (places - np.floor(places)).reshape(-1, *[1] * (table.ndim - axis - 1))
    stretched: Vector = table.take(below, axis) * (1 - shares)
    stretched += table.take(np.minimum(below + 1, last), axis) * shares
    return stretched
