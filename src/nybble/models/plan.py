"""A Plan: a model as a flat list of operations, which is all that a back end knows of it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from nybble.checkpoints.tensor import Tensor

Vector = NDArray[np.float32]
Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]


@dataclass(frozen=True)
class Buffer:
    """Float32 values, [n_rows, width], with one row for each token of a step."""

    name: str
    width: int


@dataclass(frozen=True, eq=False)
class Rope:
    """Rotates the first 2 * len(frequencies) dimensions of each head by position * frequency."""

    frequencies: Vector
    adjacent: bool  # pairs dimension 2i with 2i + 1, not i with i + len(frequencies)
    magnitude: float = 1.0  # multiplies the cosines and sines


@dataclass(frozen=True, eq=False)
class KVSlot:
    """One layer's share of every KV page. Compared by identity."""

    n_kv_heads: int
    head_size: int


@dataclass(frozen=True)
class Embed:
    """out = factor * table[token], or out += table[position]."""

    table: Tensor
    out: Buffer
    index: Literal["token", "position"] = "token"
    factor: float = 1.0


@dataclass(frozen=True)
class Norm:
    """Normalizes each run of len(weight) values: a row, or one head. `out` may be `source`."""

    source: Buffer
    out: Buffer
    kind: Literal["rms", "layer"]
    weight: Vector
    bias: Vector | None
    epsilon: float
    accumulate: bool = False  # adds to `out`
    role: str = ""  # which of its layer's norms it is; back ends do not care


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


@dataclass(frozen=True)
class Gating:
    """An output whose score is below the threshold is zero, and its weights need not be read."""

    scores: Buffer
    threshold: float


@dataclass(frozen=True)
class Linear:
    """Projections of one source, run as one job.

    In a row that follows its sequence's prompt, the `sparsity` share of the inputs count as zero:
    those whose size, times the size of their weights, is least.
    """

    source: Buffer
    projections: tuple[Projection, ...]
    float_input: bool = False  # never round the source to int8
    label: str = "linear"  # for profiles
    keep_floats: bool = False  # never quantize its matrices on load
    sparsity: float = 0.0
    gating: Gating | None = None  # of its only projection, which does not accumulate


@dataclass(frozen=True)
class StoreKV:
    """Writes each row's key (rotated) and value to the cache."""

    key: Buffer
    value: Buffer
    slot: KVSlot
    rope: Rope | None


@dataclass(frozen=True)
class Attend:
    """Causal attention of each row's query (rotated) over its sequence's cache."""

    query: Buffer
    out: Buffer
    slot: KVSlot
    rope: Rope | None
    n_heads: int
    scale: float
    window: int | None = None  # a query sees only this many positions, its own included
    soft_cap: float | None = None  # scaled scores become soft_cap * tanh(score / soft_cap)
    slopes: Vector | None = None  # by head; then adds slope * (key's position - query's)
    log_length: int | None = None  # a query at position p, from 1, past L is scaled by ln p / ln L


@dataclass(frozen=True)
class Expert:
    gate: Tensor
    up: Tensor
    down: Tensor


@dataclass(frozen=True)
class Experts:
    """out += the weighted sum of down(activation(gate(source)) * up(source)) over chosen experts.

    Each row chooses its `n_chosen` highest `scores`. Their weights are a softmax over all the
    scores or, with `renormalize`, over the chosen ones.
    """

    source: Buffer
    scores: Buffer
    out: Buffer
    experts: tuple[Expert, ...]
    n_chosen: int
    renormalize: bool
    activation: Activation


@dataclass(frozen=True)
class KeepWanted:
    """Drops the rows whose logits nobody asked for. Only `buffers` keep their values.

    It follows the last StoreKV, so the rest of the last layer runs on the wanted rows alone.
    """

    buffers: tuple[Buffer, ...]


Operation = Embed | Norm | Linear | StoreKV | Attend | Experts | KeepWanted


@dataclass(frozen=True)
class Plan:
    operations: tuple[Operation, ...]
    logits: Buffer  # written by the last operation, a Linear; its width is the vocabulary's size
    layer_starts: tuple[int, ...] = ()  # each layer's first operation, and then the one after all
    # For a part of a model: the whole's `guess_energies`, so that it is quantized the same way.
    energies: Mapping[Tensor, Vector] | None = field(default=None, compare=False)
