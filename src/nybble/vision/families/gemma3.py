"""Gemma 3, which squeezes every picture into one square."""

from __future__ import annotations

from math import isqrt
from typing import Any

from nybble.backends.base import Bidirectional
from nybble.checkpoints import Tensor
from nybble.models.blocks.normalization import Normalization
from nybble.models.operations import Buffer, Projection
from nybble.vision.families.siglip import Siglip
from nybble.vision.family import BILINEAR, ImageFamily, View, read_colours, read_filter
from nybble.vision.files import TowerFiles
from nybble.vision.pictures import Size
from nybble.vision.tower import Tower, TowerBuilder, blocks_of, float_matrix

_START, _END = "<start_of_image>", "<end_of_image>"
_MOST_TOKENS = 1024  # An image must fit one step.
_NORM = ("mm_soft_emb_norm", "mm.soft_emb_norm")
_PROJECTION = ("mm_input_projection_weight", "mm.input_projection.weight")


class Gemma3(ImageFamily):
    placeholder = _START
    control_tokens = (_START, _END)
    filler = "<pad>"
    bidirectional = Bidirectional.EVERYWHERE

    def __init__(self, files: TowerFiles, most_tokens: int | None) -> None:
        super().__init__(files, most_tokens)
        self._siglip = siglip = Siglip(files)
        config, processor = files.config(), files.processor()
        key = files.pick("mm_tokens_per_image", "projector.scale_factor")
        stated = config.integer(key, files.pick(256, 4), most=siglip.side**2)
        self._pool_side = stated if files.is_gguf else siglip.side // isqrt(stated)
        self._grid = (siglip.side // self._pool_side,) * 2
        self.most_tokens = self.low_detail_tokens = self._grid[0] ** 2
        if siglip.side % self._pool_side or self.most_tokens > _MOST_TOKENS:
            raise config.unsupported(key)
        processor.expect({"do_pan_and_scan": False})
        self.colours, self.resample = read_colours(processor), read_filter(processor, BILINEAR)

    def lay_out(self, size: Size, most_tokens: int) -> list[str | View]:
        side = self._siglip.image_size
        return [f"\n\n{_START}", View(((side, side),), self._grid), f"{_END}\n\n"]

    def build_tower(self) -> Tower:
        files, siglip, side = self.files, self._siglip, self._pool_side
        merged = Buffer("merged", siglip.sizes.width)
        norm = Normalization(files.pick(*_NORM), siglip.epsilon, offset=files.pick(1, 0))
        matrix = files.pick(*_PROJECTION)

        def add_projector(builder: TowerBuilder) -> None:
            norm.emit(builder, "norm", merged, merged)
            weight = builder.weights.array(matrix, (merged.width, files.width))
            builder.add_exact(merged, Projection(float_matrix(weight.T), builder.out))

        return siglip.build(merged, lambda grid: blocks_of(grid, side).mean(axis=1), add_projector)

    def mmproj_keys(self) -> dict[str, Any]:
        own = {"projector.scale_factor": self._pool_side}
        return self._siglip.mmproj_keys() | self.colours.mmproj_keys() | own

    def mmproj_tensors(self) -> dict[str, Tensor]:
        tensors, norm = self._siglip.mmproj_tensors(_NORM, _PROJECTION), f"{_NORM[1]}.weight"
        return tensors | {norm: float_matrix(tensors[norm].to_float32() + 1)}
