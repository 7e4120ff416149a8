"""A script's wish for a GPU, which must not fail on a machine without one."""

from __future__ import annotations

from typing import Any

from nybble.loading import has_gpu
from nybble.reporting import say_once


def gpu_options(what: str, n_layers: int = -1) -> dict[str, Any]:
    """Options for LLM. `what` is how the script asked, and -1 layers are as many as fit."""
    if n_layers == 0:
        return {}
    if not has_gpu():
        say_once(
            f"{what} asks for a GPU, but there is none that nybble can use, so the model runs on "
            'the CPU. "nybble doctor" says why.'
        )
        return {}
    return {"device": "gpu"} if n_layers < 0 else {"vram_budget": f"{n_layers} layers"}
