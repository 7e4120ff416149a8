"""What a family of models says about images: how one enters a prompt, and which tower reads it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from nybble.backends.base import Bidirectional
from nybble.checkpoints import Tensor
from nybble.checkpoints.fields import Fields
from nybble.vision.files import TowerFiles
from nybble.vision.pictures import Size
from nybble.vision.tower import Tower

MAX_SIDE = 4096  # in pixels, of a size that a model's files state
MAX_IMAGE_TOKENS = 16_384
LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # Pillow's numbers for its filters


@dataclass(frozen=True)
class View:
    """A part of a picture that the tower reads in one go, and that becomes a grid of tokens."""

    sizes: tuple[Size, ...]  # The picture is scaled to each of these in turn.
    grid: Size
    box: tuple[int, int, int, int] | None = None  # Then this is cut out of it.

    @property
    def n_tokens(self) -> int:
        return self.grid[0] * self.grid[1]


@dataclass(frozen=True)
class Colours:
    """A byte becomes (byte / 255 - mean) / deviation."""

    mean: tuple[float, ...] = (0.5,) * 3
    deviation: tuple[float, ...] = (0.5,) * 3

    def normalize(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        values = pixels.astype(np.float32)
        values /= 255
        values -= np.array(self.mean, np.float32)
        values /= np.array(self.deviation, np.float32)
        return values

    def mmproj_keys(self) -> dict[str, Any]:
        mean, deviation = np.array([self.mean, self.deviation], np.float32)
        return {"image_mean": mean, "image_std": deviation}


def read_colours(processor: Fields, *, is_normalized: bool = True) -> Colours:
    processor.expect({"do_resize": True, "do_rescale": True, "rescale_factor": 1 / 255})
    if not processor.flag("do_normalize", is_normalized):
        return Colours((0,) * 3, (1,) * 3)
    processor.assume({"image_mean": [0.5] * 3, "image_std": [0.5] * 3})
    return Colours(
        tuple(processor.numbers("image_mean", 3, least=-1e3, most=1e3)),
        tuple(processor.numbers("image_std", 3, least=1e-6, most=1e3)),
    )


def read_filter(processor: Fields, default: int) -> int:
    return processor.integer("resample", default, least=0, most=5)


class ImageFamily(ABC):
    """Making one reads and checks the settings, but no weights. Raises CheckpointError."""

    # A template writes opener + placeholder + closer for an image. A layout replaces the middle.
    placeholder: ClassVar[str]
    opener: ClassVar[str] = ""
    closer: ClassVar[str] = ""
    control_tokens: ClassVar[tuple[str, ...]]  # The vocabulary must have these.
    filler: ClassVar[str]  # the token at an image's positions; the first token if there is none

    colours: Colours
    resample: int
    low_detail_tokens: int
    rope_sections: tuple[int, int] | None = None  # the pairs for rows and for columns
    bidirectional = Bidirectional.NOWHERE

    def __init__(self, files: TowerFiles, most_tokens: int | None) -> None:
        self.files = files
        self.most_tokens = most_tokens or MAX_IMAGE_TOKENS  # of one picture

    @abstractmethod
    def lay_out(self, size: Size, most_tokens: int) -> list[str | View]:
        """The text and the views that stand for a picture of this size."""

    @abstractmethod
    def build_tower(self) -> Tower:
        """Check the tensors, and read the small ones."""

    @abstractmethod
    def mmproj_keys(self) -> dict[str, Any]:
        """A folder's settings under the names that follow "clip.vision." in an mmproj file."""

    @abstractmethod
    def mmproj_tensors(self) -> dict[str, Tensor]:
        """A folder's tower as an mmproj file names it and lays it out."""
