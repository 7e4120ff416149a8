"""The type of each matrix: what llama-quantize picks when it has an importance matrix."""

from __future__ import annotations

from nybble.checkpoints.tensor import BLOCKS
from nybble.models.blocks.attention import Attention
from nybble.models.blocks.mixture import Mixture
from nybble.models.spec import Spec
from nybble.quantize.source import Part

# Each mix's name, and the type of most of its matrices.
QUANTS = {
    "Q8_0": "Q8_0",
    "Q6_K": "Q6_K",
    "Q5_K_M": "Q5_K",
    "Q4_K_M": "Q4_K",
    "Q4_0": "Q4_0",
    "IQ4_NL": "IQ4_NL",
    "IQ4_XS": "IQ4_XS",
    "Q3_K_M": "Q3_K",
    "IQ3_S": "IQ3_S",
    "IQ3_XXS": "IQ3_XXS",
    "Q2_K": "Q2_K",
    "IQ2_M": "IQ2_S",
}

_SHORT_BLOCKS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
_SHORT_BLOCKS |= dict.fromkeys(("IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_XS"), "IQ4_NL")
_SMALLEST = ("IQ3_XXS", "IQ2_M")
_ATTENTION_OUT = {"Q3_K_M": "Q4_K", "Q2_K": "Q3_K", "IQ3_XXS": "IQ3_S", "IQ2_M": "IQ3_S"}


def choose_type(quant: str, spec: Spec, part: Part, n_in: int, *, is_head: bool) -> str:
    """A fused matrix goes by its last part. A tied embedding is a head."""
    kind = QUANTS[quant]
    if is_head:
        needs_8_bits = kind == "Q8_0" or spec.architecture == "falcon" or n_in % 256
        kind = "Q8_0" if needs_8_bits else "Q5_K" if quant in _SMALLEST else "Q6_K"
    elif part.role == "embedding" and quant in _SMALLEST:
        kind = "IQ3_S"
    elif part.layer is not None:
        kind = _raised(quant, spec, part.role, part.layer) or kind
    fitting = (kind, _SHORT_BLOCKS.get(kind, kind), "F16")
    return next(name for name in fitting if n_in % BLOCKS[name].n_weights == 0)


def _raised(quant: str, spec: Spec, role: str, layer: int) -> str | None:
    if role in ("down", "shared_down"):
        return _down_type(quant, spec, layer)
    if role != "qkv" and not spec.layers[layer].blocks(Attention):
        return None  # A recurrent layer's other matrices have names that no rule mentions.
    n_experts = max((each.n_experts for each in spec.layers[layer].blocks(Mixture)), default=0)
    if role in ("key", "value", "qkv") and n_experts == 8:
        return "Q4_K" if quant == "IQ2_M" else "Q8_0"
    if role in ("value", "qkv"):
        return _value_type(quant, spec, layer, n_experts)
    if role in ("query", "key") and quant == "IQ3_XXS":
        return "IQ2_S"
    if role == "attention_out" and spec.architecture != "falcon":
        if n_experts == 8 and quant not in ("Q8_0", "Q6_K", "Q4_0"):
            return "Q5_K"
        return _ATTENTION_OUT.get(quant)
    return None


def _value_type(quant: str, spec: Spec, layer: int, n_experts: int) -> str | None:
    attentions = (block for each in spec.layers for block in each.blocks(Attention))
    n_sharing = next((each.n_heads // each.n_kv_heads for each in attentions), 1)
    if quant == "IQ2_M":
        return "Q4_K" if max(n_sharing, n_experts) >= 4 else "IQ3_S"
    kind = QUANTS[quant]
    if quant == "Q3_K_M":
        kind = "Q5_K" if layer < 2 else "Q4_K"
    elif quant in ("Q4_K_M", "Q5_K_M"):
        kind = "Q6_K" if _is_favoured(layer, spec.n_layers) else kind
    elif n_sharing >= 4 and quant in ("IQ4_NL", "IQ4_XS"):
        kind = "Q5_K"
    elif n_sharing >= 4 and quant in ("IQ3_S", "IQ3_XXS", "Q2_K"):
        kind = "Q4_K"
    elif quant == "Q2_K":
        kind = "Q3_K"
    is_grouped_llama = spec.architecture in ("llama", "mistral", "mixtral") and n_sharing > 1
    is_70b = spec.n_layers == 80 and (is_grouped_llama or spec.architecture == "qwen2")
    return "Q5_K" if is_70b and kind in ("Q3_K", "Q4_K") else kind


def _down_type(quant: str, spec: Spec, layer: int) -> str | None:
    is_falcon, is_favoured = spec.architecture == "falcon", _is_favoured(layer, spec.n_layers)
    is_earliest = layer < spec.n_layers // 16
    if quant == "Q2_K":
        return "Q3_K"
    if quant == "Q3_K_M":
        return "Q5_K" if is_earliest else "Q4_K" if is_favoured or not is_falcon else None
    if quant == "Q4_K_M" and is_falcon:
        return "Q6_K" if is_earliest else "Q5_K" if is_favoured else None
    if quant in ("Q4_K_M", "Q5_K_M") and is_favoured:
        return "Q6_K"
    return {"Q4_0": "Q4_1", "IQ2_M": "IQ3_S"}.get(quant) if layer < spec.n_layers // 8 else None


def _is_favoured(layer: int, n_layers: int) -> bool:
    """The first and last eighth of the layers, and every third between."""
    first, last = n_layers // 8, 7 * n_layers // 8
    return not first <= layer < last or (layer - first) % 3 == 2
