"""An architecture as data: sizes, traits and a table of tensor names."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from nybble.models.plan import Activation

MAX_LAYERS = 1024
MAX_WIDTH = 1 << 18
MAX_HEADS = 1024
MAX_HEAD_SIZE = 512
MAX_VOCAB = 1 << 22
MAX_CONTEXT = 1 << 30

Role = Literal["query", "key", "value", "attention_out", "gate", "up", "down"]
ATTENTION_ROLES: frozenset[Role] = frozenset({"query", "key", "value", "attention_out"})
FFN_ROLES: frozenset[Role] = frozenset({"gate", "up", "down"})


@dataclass(frozen=True, kw_only=True)
class TensorNames:
    """Names without ".weight" or ".bias". Those from `attention_norm` on follow `layer`."""

    embedding: str
    positions: str | None = None  # a learned table, added to the embedding
    final_norm: str
    head: str
    layer: str  # "{}" stands for the layer's number
    attention_norm: str
    qkv: tuple[str, str, str] | str  # or one matrix: all of Q, then K, then V
    attention_out: str
    ffn_norm: str
    gate: str | None = None  # without one, the activation applies to `up`
    up: str
    down: str
    optional_prefix: str = ""  # files differ in whether names start with it
    transposed: bool = False  # a layer's matrices are stored [n_in, n_out]
    ignored: tuple[str, ...] = ()  # endings of tensors that hold nothing the config does not


@dataclass(frozen=True)
class RopeSpec:
    kind: str  # the scaling, for display
    theta: float
    frequencies: tuple[float, ...]  # float32 values, one for each rotated pair
    adjacent: bool


@dataclass(frozen=True, kw_only=True)
class Spec:
    """A pre-norm decoder. The defaults are Llama's."""

    architecture: str
    names: TensorNames
    n_layers: int
    width: int
    ffn_width: int
    n_heads: int
    n_kv_heads: int
    head_size: int
    n_vocab: int
    context: int  # the length it was trained for
    max_context: int | None = None  # a length it cannot run past, as with learned positions
    norm: Literal["rms", "layer"] = "rms"
    norm_epsilon: float
    norm_bias: bool = False
    activation: Activation = "silu"
    biases: frozenset[Role] = frozenset()
    rope: RopeSpec | None
    scale_attention: bool = True  # by 1 / sqrt(head_size)
    tied_head: bool = False
    float_head_input: bool = False  # rounding the head's input to int8 costs too much accuracy
