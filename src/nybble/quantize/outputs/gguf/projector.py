"""The mmproj file, which holds a model's vision tower beside its GGUF file."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from nybble.checkpoints import Checkpoint, Tensor
from nybble.checkpoints.vision import projectors_beside
from nybble.errors import NybbleError, UnsupportedError
from nybble.loading import read_tokenizer
from nybble.models.operations import Gate
from nybble.quantize.outputs.gguf import container
from nybble.quantize.outputs.gguf.container import Entry
from nybble.quantize.outputs.gguf.provenance import licence_keys
from nybble.quantize.outputs.gguf.refusals import to_halves
from nybble.quantize.source import Source
from nybble.reporting import say_once
from nybble.vision.family import ImageFamily
from nybble.vision.finding import find_family, projector_type

_MOSTLY_F16 = 1  # as a value of general.file_type


class Projector:
    """A folder's tower gets F16 matrices. An mmproj file is copied."""

    def __init__(self, tower: Checkpoint, origin: Path | None = None) -> None:
        self._tower = tower
        self.origin = origin  # the mmproj file, if the tower is from one
        self.n_bytes = container.file_bytes(container.key_bytes(tower.config), self._entries())

    def write(self, path: Path, advance: Callable[[int], None]) -> None:
        container.write_file(path, self._tower.config, self._entries(), advance)

    def _entries(self) -> dict[str, Entry]:
        tensors = self._tower.tensors.items()
        return {n: container.copy_of(t) if self.origin else self._entry(n, t) for n, t in tensors}

    def _entry(self, name: str, tensor: Tensor) -> Entry:
        is_half = len(tensor.shape) == 2 and "_embd" not in name

        def chunks() -> Iterator[NDArray[Any]]:
            values = tensor.to_float32()
            tensor.drop_pages()
            yield to_halves(values, name, self._tower) if is_half else values

        return Entry("F16" if is_half else "F32", tensor.shape or (1,), chunks())


def find_projector(source: Source) -> Projector | None:
    """None for a model without a tower. A notice tells of one that cannot be written."""
    model = source.checkpoint
    is_gguf = model.format == "gguf"
    if not (model.projector or projectors_beside(model.path) if is_gguf else _has_tower(model)):
        return None
    try:
        family = find_family(model, read_tokenizer(model), source.spec.width, None, None)
        tower = family.files.checkpoint
        if is_gguf:
            keys = {key: value for key, value in tower.config.items() if "alignment" not in key}
            return Projector(replace(tower, config=keys), tower.path)
        return Projector(_convert(family, licence_keys(model)))
    except NybbleError as error:
        if not is_gguf:  # The mmproj files beside a GGUF file may be other models'.
            say_once(f"the output will read no images. {error}")
        return None


def _has_tower(model: Checkpoint) -> bool:
    return bool(model.config.get("vision_config"))


def _convert(family: ImageFamily, licence: dict[str, str]) -> Checkpoint:
    """The result is read back and compared, so that nothing is lost unnoticed."""
    files, traits = family.files, _traits(family)
    metadata = {
        "general.architecture": "clip",
        "general.type": "mmproj",
        "general.name": files.checkpoint.name.encode(errors="replace").decode(),
        **licence,
        "general.file_type": _MOSTLY_F16,
        "clip.has_vision_encoder": True,
        "clip.projector_type": projector_type(family),
        "clip.use_gelu": True,
        "clip.vision.projection_dim": files.width,
        **{f"clip.vision.{key}": value for key, value in family.mmproj_keys().items()},
    }
    tensors = {name: replace(each, name=name) for name, each in family.mmproj_tensors().items()}
    tower = replace(files.checkpoint, format="gguf", config=metadata, tensors=tensors)
    read_back = _traits(type(family)(replace(files, checkpoint=tower), None))
    for name, value in traits.items():
        if read_back[name] != value:
            raise UnsupportedError(f"An mmproj file has no key for {tower.name}'s {name}.")
    return tower


def _traits(family: ImageFamily) -> dict[str, object]:
    """What a folder can set otherwise than the readers of an mmproj file assume."""
    tower = family.build_tower()
    plain = [each.activation for op in tower.plan.linears for each in op.projections]
    gates = [op.activation for op in tower.plan.operations if isinstance(op, Gate)]
    return {
        "activation for images": (plain, gates),
        "RoPE for images": [each.tobytes() for each in tower.positions(2, 2).values()],
        "filter for scaling images": family.resample,
        "way of splitting images": family.lay_out((1500, 1000), 1024),
    }
