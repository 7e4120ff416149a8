"""Products with matrices: projections, and a mixture of experts."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from nybble.checkpoints.tensor import Tensor
from nybble.models.operations.base import (
    RARE_ACTIVATIONS,
    Activation,
    Buffer,
    Operand,
    Operation,
    Vector,
    Weight,
    present_weights,
)


@dataclass(frozen=True)
class Projection:
    """out = source @ weight.T + bias, optionally times activation(source @ gate.T + gate_bias).

    Without a gate, `activation` applies to the result. Then, in this order, the result is clamped
    to +-`clip`, bent to soft_cap * tanh(x / soft_cap), multiplied by `factors`, and stored or, with
    `accumulate`, added to `out`.
    """

    weight: Tensor
    out: Buffer
    bias: Vector | None = None
    activation: Activation | None = None
    gate: Tensor | None = None
    gate_bias: Vector | None = None
    accumulate: bool = False
    clip: float | None = None
    soft_cap: float | None = None
    factors: Vector | None = None  # one for each output
    role: str = ""  # which of its layer's matrices `weight` is; back ends do not care
    rectified: bool = False  # with a gate: ReLU applies to the weight's result first
    transposed: bool = False  # `weight` is [n_in, n_out], and the source is never rounded

    def weights(self, source: Buffer) -> tuple[Weight, ...]:
        return (
            *([Weight("gate", self.gate, source)] if self.gate else []),
            Weight(self.role, self.weight, None if self.transposed else source),
            *present_weights(("gate.bias", self.gate_bias), (f"{self.role}.bias", self.bias)),
        )


@dataclass(frozen=True)
class Gating:
    """An output whose score is below the threshold is zero, and its weights need not be read."""

    scores: Buffer
    threshold: float


@dataclass(frozen=True)
class Linear(Operation):
    """Projections of one source, run as one job.

    In a row that follows its sequence's prompt, the `sparsity` share of the inputs count as zero:
    those whose size, times the size of their weights, is least.
    """

    source: Buffer
    projections: tuple[Projection, ...]
    float_input: bool = False  # never round the source to int8
    label: str = "linear"
    keep_floats: bool = False  # never quantize its matrices on load
    sparsity: float = 0.0
    gating: Gating | None = None  # of its only projection, which does not accumulate

    def reads(self) -> tuple[Operand, ...]:
        sums = (each.out for each in self.projections if each.accumulate)
        return (self.source, *sums, *([self.gating.scores] if self.gating else []))

    def writes(self) -> tuple[Operand, ...]:
        return tuple(each.out for each in self.projections)

    def weights(self) -> tuple[Weight, ...]:
        return tuple(weight for each in self.projections for weight in each.weights(self.source))

    def rare_trait(self) -> str | None:
        activations = (each.activation for each in self.projections)
        return next((each for each in activations if each in RARE_ACTIVATIONS), None)


@dataclass(frozen=True)
class HeadLinear(Operation):
    """Multiplies each head by a matrix of its own, which reads the head's values from `first` on.

    A matrix has a multiple of 32 inputs. If a head of `out` is longer than the product, the
    product fills its end, and its start is a copy of the last values of the source's head.
    """

    label = "latent heads"

    source: Buffer
    out: Buffer
    heads: tuple[Tensor, ...]
    first: int = 0
    role: str = ""

    def reads(self) -> tuple[Operand, ...]:
        return (self.source,)

    def writes(self) -> tuple[Operand, ...]:
        return (self.out,)

    def weights(self) -> tuple[Weight, ...]:
        return tuple(Weight(self.role, matrix) for matrix in self.heads)


@dataclass(frozen=True)
class Expert:
    gate: Tensor | None  # Without a gate, the activation applies to up's result.
    up: Tensor
    down: Tensor
    factor: float = field(default=1.0, kw_only=True)  # multiplies its result
    gate_bias: Vector | None = field(default=None, kw_only=True)
    up_bias: Vector | None = field(default=None, kw_only=True)
    down_bias: Vector | None = field(default=None, kw_only=True)

    @property
    def matrices(self) -> list[Tensor]:
        return [self.gate, self.up, self.down] if self.gate else [self.up, self.down]


@dataclass(frozen=True)
class SharedExpert(Expert):
    """An expert that every row uses. Its weight is sigmoid(score), or 1 without a score."""

    score: Buffer | None = None  # one value wide


@dataclass(frozen=True)
class SigmoidRouting:
    """A row chooses the highest sigmoid(score) + bias, and weights them by factor * sigmoid(score).

    Renormalizing divides those sigmoids by their sum plus `epsilon`.
    """

    bias: Vector | None
    factor: float
    epsilon: float


@dataclass(frozen=True)
class Experts(Operation):
    """out += the weighted sum of down(activation(gate(source)) * up(source)) over chosen experts.

    Each row chooses its `n_chosen` highest `scores`. Their weights are a softmax over all the
    scores or, with `renormalize`, over the chosen ones. A `shared` expert's result is added last.
    """

    label = "experts"

    source: Buffer
    scores: Buffer
    out: Buffer
    experts: tuple[Expert, ...]
    n_chosen: int
    renormalize: bool
    activation: Activation
    shared: SharedExpert | None = None
    accumulate: bool = True  # Without it, the sum replaces `out`.
    sigmoid: SigmoidRouting | None = None  # replaces the softmax
    # With SiLU and caps (a, b), the product is a tanh(g / a) * sigmoid(g) * b tanh(u / b).
    soft_caps: tuple[float, float] | None = None
    # The choices are made already: a row of `scores` has `n_chosen` different places in `experts`,
    # or -1 for nobody, and then their weights. There may then be fewer experts than that, or none.
    is_routed: bool = False

    def reads(self) -> tuple[Operand, ...]:
        score = self.shared.score if self.shared else None
        out = self.out if self.accumulate else None
        scores = self.scores if self.experts else None
        return tuple(filter(None, (self.source, scores, score, out)))

    def writes(self) -> tuple[Operand, ...]:
        return (self.out,)

    def weights(self) -> tuple[Weight, ...]:
        def of(expert: Expert, prefix: str, number: int | None) -> tuple[Weight, ...]:
            parts = (
                ("gate", expert.gate, self.source),
                ("up", expert.up, self.source),
                ("down", expert.down, None),
                ("gate.bias", expert.gate_bias, None),
                ("up.bias", expert.up_bias, None),
                ("down.bias", expert.down_bias, None),
            )
            return tuple(
                Weight(prefix + role, values, source, number)
                for role, values, source in parts
                if values is not None
            )

        routed = (each for n, expert in enumerate(self.experts) for each in of(expert, "", n))
        bias = present_weights(("choice.bias", self.sigmoid.bias if self.sigmoid else None))
        return (*routed, *(of(self.shared, "shared_", None) if self.shared else ()), *bias)

    def rare_trait(self) -> str | None:
        expert = self.experts[0]
        if self.sigmoid:
            return "sigmoid routing"
        if self.soft_caps:
            return "soft caps"
        if expert.gate is None or expert.up_bias is not None:
            return "biases" if expert.gate else "no gate"
        return self.activation if self.activation in RARE_ACTIVATIONS else None

    def matrices(self) -> tuple[Tensor, ...]:
        """This spares making a Weight for each of a large model's 30,000."""
        experts = (*self.experts, self.shared) if self.shared else self.experts
        return tuple(matrix for expert in experts for matrix in expert.matrices)

    def matrices_multiplied(self) -> tuple[Tensor, ...]:
        return replace(self, experts=self.experts[: self.n_chosen]).matrices()
