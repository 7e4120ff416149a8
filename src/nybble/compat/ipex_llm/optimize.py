"""`optimize_model`, which in ipex-llm converts a torch model in place."""

from __future__ import annotations

from typing import Any, NoReturn

from nybble.compat.ipex_llm.errors import ArgumentError


def optimize_model(model: Any, low_bit: str | None = "sym_int4", *_: Any, **__: Any) -> NoReturn:
    """Always refuses: the torch model may differ from its files, and nybble reads only files."""
    name = getattr(model, "name_or_path", None) or "the model's folder"
    raise ArgumentError(
        "nybble cannot convert a torch model in memory. Save it if you changed it, and call "
        f"ipex_llm.transformers.AutoModelForCausalLM.from_pretrained({name!r}, "
        f"load_in_low_bit={low_bit!r})."
    )
