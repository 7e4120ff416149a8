"""SigLIP, the encoder of SmolVLM and Gemma 3. It reads squares of one size."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nybble.checkpoints import Tensor
from nybble.models.operations import Buffer, Vector
from nybble.models.settings import read_epsilon
from nybble.vision.family import MAX_SIDE
from nybble.vision.files import TowerFiles
from nybble.vision.tower import GGUF_LAYER, LayerNames, Tower, TowerBuilder, read_sizes, renamed

_LAYER = LayerNames(
    "encoder.layers.{}.",
    ("layer_norm1", "layer_norm2"),
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "self_attn.out_proj",
    "mlp.fc1",
    "mlp.fc2",
)
# Each pair is a stem in a folder and in an mmproj file.
_PATCHES = ("embeddings.patch_embedding", "v.patch_embd")
_POSITIONS = ("embeddings.position_embedding", "v.position_embd")
_LAST_NORM = ("post_layernorm", "v.post_ln")


class Siglip:
    def __init__(self, files: TowerFiles) -> None:
        self._files, settings = files, files.sizes()
        self.sizes = read_sizes(files)
        self.image_size = settings.integer("image_size", 224, most=MAX_SIDE)
        self.patch_size = settings.integer("patch_size", 16, most=self.image_size)
        self.side = self.image_size // self.patch_size  # in patches
        key = files.pick("layer_norm_eps", "attention.layer_norm_epsilon")
        self.epsilon = read_epsilon(settings, key, 1e-6)

    def build(
        self,
        merged: Buffer,
        merge: Callable[[Vector], Vector],
        add_projector: Callable[[TowerBuilder], None],
    ) -> Tower:
        files, width, patch = self._files, self.sizes.width, self.patch_size
        builder = TowerBuilder(files, width)
        stem = files.pick(*_PATCHES)
        kernel = builder.weights.array(f"{stem}.weight", (width, 3, patch, patch))
        patches = builder.embed_patches(kernel, builder.vector(f"{stem}.bias", width))
        stem = files.pick(*_POSITIONS)
        positions = {
            builder.residual: builder.weights.array(f"{stem}.weight", (self.side**2, width))
        }
        builder.add_layers(self.sizes, self._layer_names(), self.epsilon)
        last_norm = files.pick(*_LAST_NORM)
        builder.layer_norm(last_norm, self.epsilon, builder.residual, builder.normed)
        projector_start = len(builder.operations)
        add_projector(builder)
        return Tower(
            plan=builder.finish(self.side**2),
            projector_start=projector_start,
            patch_size=patch,
            patches=patches,
            positions=lambda n_rows, n_columns: positions,
            encoded=builder.normed,
            merge=merge,
            merged=merged,
            out=builder.out,
        )

    def mmproj_keys(self) -> dict[str, Any]:
        return self.sizes.mmproj_keys() | {
            "image_size": self.image_size,
            "patch_size": self.patch_size,
            "attention.layer_norm_epsilon": self.epsilon,
        }

    def mmproj_tensors(self, *projector: tuple[str, str]) -> dict[str, Tensor]:
        layers = (names.stems(self.sizes.n_layers) for names in (_LAYER, GGUF_LAYER))
        stems = (_PATCHES, _POSITIONS, *zip(*layers, strict=True), _LAST_NORM, *projector)
        return renamed(self._files, stems)

    def _layer_names(self) -> LayerNames:
        if not self._files.is_gguf:
            return _LAYER
        # llama.cpp's converter once gave the FFN's two matrices each other's names.
        is_swapped = self._files.shape("v.blk.0.ffn_up.weight", 2)[1] != self.sizes.width
        return replace(GGUF_LAYER, up="ffn_down", down="ffn_up") if is_swapped else GGUF_LAYER
