"""SmolVLM and Idefics 3, which read a picture as a grid of tiles and then once as a whole."""

from __future__ import annotations

from typing import Any

from nybble.checkpoints import Tensor
from nybble.models.operations import Buffer
from nybble.vision.families.siglip import Siglip
from nybble.vision.family import LANCZOS, MAX_SIDE, ImageFamily, View, read_colours, read_filter
from nybble.vision.files import TowerFiles
from nybble.vision.pictures import Size
from nybble.vision.tower import Tower, TowerBuilder, blocks_of

_BORDER = "<fake_token_around_image>"
_PROJECTION = ("modality_projection.proj", "mm.model.fc")


class SmolVlm(ImageFamily):
    placeholder = filler = "<image>"
    control_tokens = (placeholder, _BORDER)

    def __init__(self, files: TowerFiles, most_tokens: int | None) -> None:
        super().__init__(files, most_tokens)
        self._siglip = siglip = Siglip(files)
        config, processor, tile = files.config(), files.processor(), siglip.image_size
        key = files.pick("scale_factor", "projector.scale_factor")
        self._merge_side = config.integer(key, 2, most=siglip.side)
        if siglip.side % self._merge_side:
            raise config.invalid(key, f"a divisor of the {siglip.side} patches in a tile's side")
        self._grid = (siglip.side // self._merge_side,) * 2
        if files.is_gguf:
            self._longest = processor.integer("preproc_image_size", 4 * tile, most=MAX_SIDE)
        else:
            self._longest = processor.section("size").integer(
                "longest_edge", 4 * tile, most=MAX_SIDE
            )
            processor.section("max_image_size").expect({"longest_edge": tile})
        self._is_split = processor.flag("do_image_splitting", True)
        self.colours, self.resample = read_colours(processor), read_filter(processor, LANCZOS)
        self.low_detail_tokens = self._grid[0] ** 2

    def lay_out(self, size: Size, most_tokens: int) -> list[str | View]:
        tile = self._siglip.image_size
        for longest in range(self._longest, 0, -tile):
            scaled = _with_longest_side(size, longest)
            tiled = _in_whole_tiles(scaled, tile) if self._is_split else (tile, tile)
            n_columns, n_rows = tiled[0] // tile, tiled[1] // tile
            if (
                tiled == (tile, tile)
                or (n_rows * n_columns + 1) * self._grid[0] ** 2 <= most_tokens
            ):
                break
        layout: list[str | View] = []
        for row in range(n_rows if tiled != (tile, tile) else 0):
            for column in range(n_columns):
                box = (column * tile, row * tile, (column + 1) * tile, (row + 1) * tile)
                layout.append(f"{_BORDER}<row_{row + 1}_col_{column + 1}>")
                layout.append(View((scaled, tiled), self._grid, box))
            layout.append("\n" if row + 1 < n_rows else "\n\n")
        whole = View((scaled, tiled, (tile, tile)), self._grid)
        return [*layout, f"{_BORDER}<global-img>", whole, _BORDER]

    def build_tower(self) -> Tower:
        side = self._merge_side
        merged = Buffer("merged", self._siglip.sizes.width * side**2)
        stem = self.files.pick(*_PROJECTION)

        def add_projector(builder: TowerBuilder) -> None:
            builder.add_exact(merged, builder.projection("projector", stem, merged, builder.out))

        return self._siglip.build(
            merged, lambda grid: blocks_of(grid, side).reshape(-1, merged.width), add_projector
        )

    def mmproj_keys(self) -> dict[str, Any]:
        own = {"projector.scale_factor": self._merge_side, "preproc_image_size": self._longest}
        return self._siglip.mmproj_keys() | self.colours.mmproj_keys() | own

    def mmproj_tensors(self) -> dict[str, Tensor]:
        return self._siglip.mmproj_tensors(_PROJECTION)


def _with_longest_side(size: Size, longest: int) -> Size:
    """The shorter side is even. Both roundings here follow transformers to the last bit."""
    ratio = size[0] / size[1]
    shorter = int(longest / ratio if ratio >= 1 else longest * ratio)
    shorter = max(1, shorter + shorter % 2)
    return (longest, shorter) if ratio >= 1 else (shorter, longest)


def _in_whole_tiles(size: Size, tile: int) -> Size:
    ratio, longer = size[0] / size[1], max(size) + -max(size) % tile
    shorter = max(1, int(longer / ratio if ratio >= 1 else longer * ratio))
    shorter += -shorter % tile
    return (longer, shorter) if ratio >= 1 else (shorter, longer)
