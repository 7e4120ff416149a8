"""Operations that treat each row by itself, and multiply no matrix."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from nybble.checkpoints.tensor import Tensor
from nybble.models.operations.base import (
    Activation,
    Buffer,
    Operand,
    Operation,
    Vector,
    Weight,
    present_weights,
)


@dataclass(frozen=True)
class Embed(Operation):
    """out = factor * table[token], or out += table[position]."""

    label = "embedding"

    table: Tensor
    out: Buffer
    index: Literal["token", "position"] = "token"
    factor: float = 1.0

    def reads(self) -> tuple[Operand, ...]:
        return (self.out,) if self.index == "position" else ()

    def writes(self) -> tuple[Operand, ...]:
        return (self.out,)

    def weights(self) -> tuple[Weight, ...]:
        return (Weight("embedding" if self.index == "token" else "positions", self.table),)

    def matrices_multiplied(self) -> tuple[Tensor, ...]:
        return ()  # A token reads only its own row.


@dataclass(frozen=True)
class Norm(Operation):
    """Normalizes each run of len(weight) values: a row, or one head. `out` may be `source`.

    With `n_groups`, the weight spans the row, and each of that many parts is normalized by itself.
    """

    label = "norm"

    source: Buffer
    out: Buffer
    kind: Literal["rms", "layer"]
    weight: Vector
    bias: Vector | None
    epsilon: float
    accumulate: bool = False  # adds to `out`
    role: str = ""  # which of its layer's norms it is; back ends do not care
    is_learned: bool = True  # Otherwise `weight` is a constant that the checkpoint lacks.
    n_groups: int = 1

    def reads(self) -> tuple[Operand, ...]:
        return (self.source, self.out) if self.accumulate else (self.source,)

    def writes(self) -> tuple[Operand, ...]:
        return (self.out,)

    def weights(self) -> tuple[Weight, ...]:
        weight = self.weight if self.is_learned else None
        return present_weights((f"{self.role}.weight", weight), (f"{self.role}.bias", self.bias))

    def rare_trait(self) -> str | None:
        return "groups" if self.n_groups > 1 else None


@dataclass(frozen=True)
class Gate(Operation):
    """out = source * activation(gate), value by value. `out` may be `source`.

    The buffers have one width, except that a sigmoid's gate may have one value for each head.
    sigmoid(x) = 1 / (1 + exp(-x)), and silu(x) = x sigmoid(x).
    """

    label = "gate"

    source: Buffer
    gate: Buffer
    out: Buffer
    activation: Activation | Literal["sigmoid"] | None

    def reads(self) -> tuple[Operand, ...]:
        return self.source, self.gate

    def writes(self) -> tuple[Operand, ...]:
        return (self.out,)

    def weights(self) -> tuple[Weight, ...]:
        return ()


@dataclass(frozen=True)
class SelectOutputRows(Operation):
    """Drops the rows whose output nobody asked for. Only `buffers` keep their values.

    It follows the last write to any slot, so all that comes later runs on the wanted rows alone.
    """

    buffers: tuple[Buffer, ...]

    def reads(self) -> tuple[Operand, ...]:
        return self.buffers

    def writes(self) -> tuple[Operand, ...]:
        return self.buffers

    def weights(self) -> tuple[Weight, ...]:
        return ()
