"""What every operation declares: what it reads, what it writes and its weights."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nybble.checkpoints.tensor import Tensor
from nybble.errors import UnsupportedError
from nybble.models.state import Slot

Vector = NDArray[np.float32]
# relu2 is the square of relu. clamped_swiglu needs a gate: with the gate g cut off at 7 and the
# other factor u at +-7, the product is g * sigmoid(1.702 g) * (u + 1).
Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2", "clamped_swiglu"]
RARE_ACTIVATIONS = ("relu2", "clamped_swiglu")


@dataclass(frozen=True)
class Buffer:
    """Float32 values, [n_rows, width], with one row for each token of a step."""

    name: str
    width: int


Operand = Buffer | Slot


class Weight(NamedTuple):
    """A learned matrix, which is a Tensor, or a small learned array of floats."""

    role: str  # such as "query", "query.bias" or "ffn_norm.weight"
    values: Tensor | Vector
    source: Buffer | None = None  # the buffer that an [n_out, n_in] matrix multiplies, if any
    expert: int | None = None


class Operation(ABC):
    """Counting, packing, splitting and quantizing know an operation by its declarations."""

    label = "other"  # a name for profiles, which the same operation of every layer shares

    @abstractmethod
    def reads(self) -> tuple[Operand, ...]:
        """Everything whose earlier contents matter, so also a buffer that is added to."""

    @abstractmethod
    def writes(self) -> tuple[Operand, ...]:
        """Everything that changes. A buffer that is written but not read is replaced whole."""

    @abstractmethod
    def weights(self) -> tuple[Weight, ...]:
        """The learned parameters. Constants that follow from the config are not among them."""

    def matrices(self) -> tuple[Tensor, ...]:
        return tuple(each.values for each in self.weights() if isinstance(each.values, Tensor))

    def matrices_multiplied(self) -> tuple[Tensor, ...]:
        """As many matrices as one token reads whole, for counting its cost."""
        return self.matrices()

    def buffers_read(self) -> tuple[Buffer, ...]:
        return tuple(each for each in self.reads() if isinstance(each, Buffer))

    def buffers_written(self) -> tuple[Buffer, ...]:
        return tuple(each for each in self.writes() if isinstance(each, Buffer))

    def slots_read(self) -> tuple[Slot, ...]:
        return tuple(each for each in self.reads() if not isinstance(each, Buffer))

    def slots_written(self) -> tuple[Slot, ...]:
        return tuple(each for each in self.writes() if not isinstance(each, Buffer))

    def rare_trait(self) -> str | None:
        """Words for a trait that the quantizer lacks, so that it can refuse it by name."""
        return None

    def unsupported_by(self, subject: str, fix: str = "") -> UnsupportedError:
        """The error for a translator, such as "The GPU back end", that lacks this operation."""
        name, trait = type(self).__name__, self.rare_trait()
        ending = f" with {trait}" if trait else ""
        problem = f"{subject} does not support this model's {name} operation{ending}."
        return UnsupportedError(f"{problem} {fix}".rstrip())


def present_weights(*weights: tuple[str, Tensor | Vector | None]) -> tuple[Weight, ...]:
    """A Weight for each pair of a role and its values, unless those are None."""
    return tuple(Weight(role, values) for role, values in weights if values is not None)
