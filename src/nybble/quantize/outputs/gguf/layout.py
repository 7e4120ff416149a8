"""Which parts of a model make up each tensor of a GGUF file."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np

from nybble.checkpoints import Tensor
from nybble.models import build_plan
from nybble.models.blocks.attention import Attention
from nybble.models.blocks.mamba2 import Mamba2
from nybble.models.mtp import build_mtp_plan
from nybble.models.operations import Linear, Operation, Vector
from nybble.models.spec import Spec
from nybble.models.weights import Weights
from nybble.quantize.outputs.gguf.conversion import Conversion
from nybble.quantize.outputs.gguf.refusals import inexpressible
from nybble.quantize.outputs.gguf.tracing import MismatchError, Origin, Rows, trace
from nybble.quantize.source import Part, Source


class Piece(NamedTuple):
    part: Part
    rows: Rows  # where its rows lie in the tensor, counting straight through a stack


@dataclass(frozen=True)
class GgufTensor:
    """A matrix or a stack of them. Rows that no piece covers are zeros."""

    name: str
    shape: tuple[int, ...]
    pieces: tuple[Piece, ...]  # in the order of their first rows
    keeps_floats: bool

    @property
    def parts(self) -> tuple[Part, ...]:
        return tuple(piece.part for piece in self.pieces)


class Layout:
    """Raises UnsupportedError for a weight that the file would have no place for."""

    def __init__(self, source: Source, conversion: Conversion) -> None:
        checkpoint, self._target = conversion.checkpoint, conversion.spec
        self._pairs_rows = _pairs_rows(source, self._target)

        def read(weights: Weights) -> Sequence[Operation]:
            spec, context = self._target, self._target.default_context
            plan = build_plan(spec, checkpoint, weights=weights)
            mtp = build_mtp_plan(spec, checkpoint, plan, context, weights) if source.mtp else None
            return (*plan.operations, *(mtp.plan.operations if mtp else ()))

        operations = (*source.plan.operations, *source.mtp)
        parts = {id(values): part for part, values in source.vectors.items()}
        try:
            found = trace(operations, read, checkpoint, self._target.names)
            if lost := [parts[id(each)] for each in found.constants if id(each) in parts]:
                raise MismatchError(lost[0].role)
        except MismatchError as error:
            architecture = checkpoint.config["general.architecture"]
            what = f"this model's {error} for {architecture}"
            raise inexpressible(source.checkpoint, what) from None
        self._starts = found.starts
        self._origins: list[tuple[Part | Vector | float, Origin]] = [
            (parts.get(id(weight), weight), origin) for weight, origin in found.vectors
        ]
        shapes = {name: self._shape(name, shape) for name, shape in found.shapes.items()}
        self.vector_shapes = {name: shapes[name] for name in found.starts}
        pieces: dict[str, dict[Part, Piece]] = {}
        for matrix, name, rows in found.matrices:
            part = source.part_of(matrix)
            pieces.setdefault(name, {})[part] = Piece(part, self._paired(part, rows))
        floats = _float_parts(source, operations)
        self.tensors = [
            GgufTensor(
                name,
                shapes[name],
                tuple(sorted(pieces[name].values(), key=lambda piece: np.min(piece.rows[:1]))),
                floats.issuperset(pieces[name]),
            )
            for name in sorted(pieces, key=place_of)
        ]

    def vectors(self, read: Callable[[Part], Vector]) -> dict[str, Vector]:
        """The values that make a reader's Plan apply those that `read` gives."""
        stored = np.zeros(sum(map(prod, self.vector_shapes.values())), np.float32)
        for weight, origin in self._origins:
            if isinstance(weight, Part):
                places = self._paired(weight, origin.places)
                origin._replace(places=np.asarray(places)).store(read(weight), stored)
            else:
                origin.store(weight, stored)
        shapes = self.vector_shapes
        return {name: stored[at : at + prod(shapes[name])] for name, at in self._starts.items()}

    def _shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        """nybble reads several shapes of some tensors, and llama.cpp's files have one."""
        if name.endswith((".ssm_a", ".ssm_d")) and self._target.blocks(Mamba2):
            return prod(shape), 1
        return (prod(shape),) if name.endswith(".hnorm.weight") else shape

    def _paired(self, part: Part, rows: Rows) -> Rows:
        is_turned = part.role.partition(".")[0] in ("query", "key")
        if not (self._pairs_rows and is_turned) or part.layer is None:
            return rows
        n_pairs = self._target.layers[part.layer].blocks(Attention)[0].head_size // 2
        return np.reshape(rows, (-1, n_pairs, 2)).swapaxes(1, 2).ravel()


def place_of(name: str) -> tuple[int, str]:
    """A key that sorts tensors as llama-quantize does."""
    layer = re.match(r"blk\.(\d+)\.", name)
    return int(layer[1]) if layer else -1, name


def _pairs_rows(source: Source, target: Spec) -> bool:
    """Many architectures rotate adjacent rows of Q and K, where a folder pairs two halves.

    Layers without RoPE are reordered too, because adapters for llama.cpp's files count on that.
    """
    if source.checkpoint.format == "gguf":
        return False
    both = zip(source.spec.blocks(Attention), target.blocks(Attention), strict=True)
    differ = (a.rope.adjacent != b.rope.adjacent for a, b in both if a.rope and b.rope)
    return any(differ) or target.architecture.startswith("granite")


def _float_parts(source: Source, operations: Sequence[Operation]) -> set[Part]:
    """The matrices that the engine would not round either, and learned positions."""
    kept: list[Tensor] = [
        matrix
        for operation in operations
        if isinstance(operation, Linear) and operation.keep_floats
        for matrix in operation.matrices()
    ]
    return {Part(None, "positions"), *map(source.part_of, kept)}
