"""Finds a model's vision tower: among its own tensors, or in an mmproj file beside it."""

from __future__ import annotations

import os
from difflib import SequenceMatcher
from pathlib import Path

from nybble.checkpoints import Checkpoint
from nybble.checkpoints.fields import Fields
from nybble.checkpoints.vision import projector_path, projector_rank, projectors_beside
from nybble.errors import NybbleError, OptionError, UnsupportedError
from nybble.text import Tokenizer
from nybble.vision.families.gemma3 import Gemma3
from nybble.vision.families.gemma4 import Gemma4, Gemma4Unified
from nybble.vision.families.qwen import Qwen
from nybble.vision.families.smolvlm import SmolVlm
from nybble.vision.family import ImageFamily
from nybble.vision.files import TowerFiles, open_projector, tower_in_folder, with_lists

_QWEN = ("qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_exp", "qwen4_moe")
# Each family has its projector type in GGUF, its model types, and its GGUF architectures.
_FAMILIES: dict[type[ImageFamily], tuple[str, tuple[str, ...], tuple[str, ...]]] = {
    SmolVlm: ("idefics3", ("idefics3", "smolvlm"), ("llama",)),
    Qwen: ("qwen3vl_merger", _QWEN, ("qwen35", "qwen35moe", "qwen4exp")),
    Gemma3: ("gemma3", ("gemma3",), ("gemma3",)),
    Gemma4: ("gemma4v", ("gemma4",), ("gemma4",)),
    Gemma4Unified: ("gemma4uv", ("gemma4_unified",), ("gemma4",)),
}
_SUPPORTED = "SmolVLM, Qwen3.5, Qwen4, Gemma 3 or Gemma 4"


def find_family(
    model: Checkpoint,
    tokenizer: Tokenizer,
    width: int,
    mmproj: str | os.PathLike[str] | None,
    most_tokens: int | None,
) -> ImageFamily:
    """This reads no weights. Raises a NybbleError that says why the model cannot read images."""
    is_gguf = model.format == "gguf"
    kind = model.config.get("general.architecture" if is_gguf else "model_type")
    tokens = set(tokenizer.added_tokens.values())
    families = {
        projector: family
        for family, (projector, types, architectures) in _FAMILIES.items()
        if kind in (architectures if is_gguf else types) and tokens >= set(family.control_tokens)
    }
    if not families:
        raise UnsupportedError(f"{model.name} takes only text here. Use {_SUPPORTED}.")
    if is_gguf:
        text = Fields(with_lists(model.config), str(model.path), f"{kind}.")
    else:
        text = Fields(model.config, str(model.path)).section("text_config")

    def from_file(path: Path) -> ImageFamily:
        tower = open_projector(path)
        clip = Fields(tower.config, str(path), "clip.")
        key = "vision.projector_type" if "vision.projector_type" in clip else "projector_type"
        stated = str(clip.values.get(key)), clip.values.get("vision.projection_dim", width)
        if stated[0] not in families or not isinstance(stated[1], int) or stated[1] != width:
            raise OptionError(
                f"{path} is not the mmproj file of {model.name}: it has the type {stated[0]} and "
                f"the width {stated[1]}, not {' or '.join(families)} and {width}. Use the file "
                "that was published with the model.",
                field="mmproj",
            )
        return families[stated[0]](TowerFiles(tower, text, width), most_tokens)

    if mmproj is not None:
        return from_file(Path(os.path.expanduser(mmproj)))
    if not is_gguf:
        if not (tower := tower_in_folder(model)).tensors:
            raise UnsupportedError(
                f"{model.name} was saved without its vision tower. Use the original."
            )
        return next(iter(families.values()))(TowerFiles(tower, text, width), most_tokens)
    problems = []
    for path in [model.projector] if model.projector else _likeliest_first(model.path):
        try:
            return from_file(path)
        except NybbleError as error:
            problems.append(str(error))
    raise UnsupportedError(
        problems[0]
        if problems
        else f"{model.name} has no mmproj file beside it. Download that file from the model's "
        "repository into the same folder, or name it with the mmproj option."
    )


def projector_type(family: ImageFamily) -> str:
    return _FAMILIES[type(family)][0]


def _likeliest_first(model: Path) -> list[Path]:
    """In a folder of several models, the mmproj file that shares most of the name comes first."""

    def rank(path: Path) -> tuple[bool, int, int]:
        names = SequenceMatcher(None, _stem(model), _stem(path), autojunk=False)
        n_shared = names.find_longest_match().size
        is_other = path.name != projector_path(model).name
        return is_other, -n_shared * (n_shared > 3), projector_rank(path.name)

    return sorted(projectors_beside(model), key=rank)


def _stem(path: Path) -> str:
    """A file's name without its last word, which tells the type of its weights."""
    return path.stem.lower().replace("mmproj", "").rpartition("-")[0]
