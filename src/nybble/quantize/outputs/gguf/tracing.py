"""Finding where a file must keep each weight, by running its reader on made-up tensors.

The reader names, cuts and rescales a file's tensors to give a Plan's weights. Here it gets matrices
that remember how they were cut, and vectors whose values tell where they came from. So the names
and layouts are stated only once, in the families' readers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, is_dataclass, replace
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nybble.checkpoints import Checkpoint, Tensor
from nybble.models.operations import Buffer, Operation, Vector
from nybble.models.weights import TensorNames, Weights

Rows = range | NDArray[np.intp]
Doubles = NDArray[np.float64]


class MismatchError(Exception):
    """The reader's Plan is not the model's. The argument names the field that differs."""


@dataclass(frozen=True, eq=False)
class Placeholder(Tensor):
    """A matrix without data, which knows its rows among those of the whole tensor."""

    first: int = field(default=0, kw_only=True)

    @classmethod
    def of(cls, name: str, shape: tuple[int, ...] = (1,)) -> Placeholder:
        # Readers cut a float matrix by strides, and any other by the methods below.
        return cls(name, "Q8_0", shape, np.empty((0, 0, 0), np.uint8), lambda: None)

    @property
    def places(self) -> Rows:
        run = range(self.first, self.first + self.shape[0])
        return run if self.row_numbers is None else self.first + self.row_numbers

    def rows(self, start: int, stop: int) -> Tensor:
        if self.row_numbers is not None:
            return super().rows(start, stop)
        return replace(self, shape=(stop - start, self.shape[1]), first=self.first + start)


class Origin(NamedTuple):
    """A weight is factor * stored[places] + offset, where `stored` holds all vectors end to end."""

    places: NDArray[np.intp]
    factor: Doubles
    offset: Doubles

    def store(self, weight: Vector | float, stored: Vector) -> None:
        stored[self.places] = (weight - self.offset) / self.factor


class Trace(NamedTuple):
    shapes: dict[str, tuple[int, ...]]  # of every tensor that the reader takes
    starts: dict[str, int]  # of those that it reads as vectors, when they lie end to end
    matrices: list[tuple[Tensor, str, Rows]]  # each of ours, with its tensor and its rows there
    vectors: list[tuple[Vector | float, Origin]]
    constants: list[Vector]  # those of our arrays that no tensor affects


class _Probe(Weights):
    """Whatever tensor is asked for exists. `fill` gives vectors their values, from their places."""

    def __init__(
        self, checkpoint: Checkpoint, names: TensorNames, fill: Callable[[Doubles], Doubles]
    ) -> None:
        super().__init__(checkpoint, names)
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.starts: dict[str, int] = {}
        self._fill, self._n_values = fill, 0

    def flattened(self, name: str, n_rows: int, n_columns: int) -> Vector:
        values = super().flattened(name, n_rows, n_columns)
        if n_rows > 1 and n_columns > 1:
            self.shapes[name] = (n_rows, n_columns)
        return values

    def taps(self, stem: str, n_taps: int, width: int) -> Vector:
        values = super().taps(stem, n_taps, width)
        self.shapes[f"{stem}.weight"] = (width, n_taps)
        return values

    def refuse_unused(self) -> None:
        pass

    def _take(self, name: str, shape: tuple[int, ...]) -> Tensor:
        self.shapes.setdefault(name, shape)
        return self.once(("placeholder", name), lambda: Placeholder.of(name, shape))

    def _read(self, name: str, tensor: Tensor) -> Any:
        if name not in self.starts:
            self.starts[name] = self._n_values
            self._n_values += tensor.n_weights
        places = self.starts[name] + np.arange(prod(tensor.shape), dtype=np.float64)
        return self._fill(places).reshape(tensor.shape)


def trace(
    ours: Sequence[Operation],
    read: Callable[[Weights], Sequence[Operation]],
    checkpoint: Checkpoint,
    names: TensorNames,
) -> Trace:
    """`read` builds the same operations as `ours`, from a file with the checkpoint's tensors.

    Those need only be the ones that the reader looks for. Raises MismatchError.
    """
    # Readers only move, scale and shift vectors, so three sets of values reveal what they do.
    # None is positive, since a decay must not be.
    fills = (np.zeros_like, lambda places: -np.ones_like(places), np.negative)
    probes = [_Probe(checkpoint, names, fill) for fill in fills]
    found = Trace(probes[0].shapes, probes[0].starts, [], [], [])
    plans = (tuple(read(probe)) for probe in probes)
    for name, weight, (zeros, ones, numbered) in _weights("operations", tuple(ours), *plans):
        if name == "table" and isinstance(weight, tuple):  # Its shards become one tensor.
            stops = np.cumsum([shard.shape[0] for shard in weight]).tolist()
            for shard, stop in zip(weight, stops, strict=True):
                found.matrices.append((shard, zeros[0].name, range(stop - shard.shape[0], stop)))
        elif isinstance(weight, Tensor):
            found.matrices.append((weight, zeros.name, zeros.places))
        elif np.any(factor := np.subtract(zeros, ones)):
            places = np.rint((zeros - numbered) / factor).astype(np.intp)
            found.vectors.append((weight, Origin(places, _compact(factor), _compact(zeros))))
        elif isinstance(weight, np.ndarray):
            found.constants.append(weight)
        elif not np.isclose(weight, zeros):
            raise MismatchError(name)
    return found


def _weights(name: str, ours: Any, *theirs: Any) -> Iterator[tuple[str, Any, Any]]:
    """Each field that may come from a tensor, at any depth, with its match in each Plan."""
    if name == "table" and isinstance(ours, tuple):
        yield name, ours, theirs
    elif isinstance(ours, Tensor | np.ndarray):
        if getattr(theirs[0], "shape", None) != ours.shape:
            raise MismatchError(name)
        yield name, ours, theirs
    elif name == "factor":
        if len({ours, *theirs}) > 1:
            yield name, ours, theirs
    elif isinstance(ours, tuple):
        if len(ours) != len(theirs[0]):
            raise MismatchError(name)
        for items in zip(ours, *theirs, strict=True):
            yield from _weights(name, *items)
    elif isinstance(theirs[0], Tensor | np.ndarray) or name == "operations":
        if type(ours) is not type(theirs[0]):
            raise MismatchError(name)
        yield from _fields(ours, theirs)
    elif is_dataclass(ours) and type(ours) is type(theirs[0]) and not isinstance(ours, Buffer):
        yield from _fields(ours, theirs)


def _fields(ours: Any, theirs: Sequence[Any]) -> Iterator[tuple[str, Any, Any]]:
    for key in ours.__dataclass_fields__:
        yield from _weights(key, getattr(ours, key), *(getattr(each, key) for each in theirs))


def _compact(values: Any) -> Doubles:
    """One number stands for many that are equal."""
    return np.asarray(values if np.ptp(values) else np.ravel(values)[0], np.float64)
