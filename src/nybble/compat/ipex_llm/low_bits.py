"""What each of ipex-llm's types is in memory, and in a saved file."""

from __future__ import annotations

from nybble.compat.ipex_llm.errors import ArgumentError
from nybble.reporting import say_once

_QUANTS = {
    "sym_int4": "int4",
    "woq_int4": "int4",
    "asym_int4": "int5",
    "sym_int5": "int5",
    "sym_int8": "int8",
    "nf4": "nf4",
    "fp16": "none",
    "bf16": "none",
}
GGUF_TYPES = {"int4": "Q4_0", "int5": "Q5_K_M", "int8": "Q8_0", "nf4": "IQ4_NL"}


def choose_quant(low_bit: object, *, is_quantized: bool) -> str:
    """LLM's `quant` for a `load_in_low_bit`, which may be None."""
    if low_bit is None:
        return "none"
    if not isinstance(low_bit, str) or low_bit not in _QUANTS:
        raise ArgumentError(
            f"load_in_low_bit must be one of {', '.join(_QUANTS)}, not {low_bit!r}. For a k-quant, "
            'make a GGUF file with "nybble quantize" and load that.'
        )
    if is_quantized:
        say_once(f"The checkpoint is already quantized, so it stays as it is and is not {low_bit}.")
        return "none"
    if low_bit == "asym_int4":
        say_once("asym_int4 loads as symmetric 5-bit weights: more exact, and about 10% larger.")
    return _QUANTS[low_bit]
