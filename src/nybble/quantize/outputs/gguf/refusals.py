"""The errors for a model that GGUF cannot hold."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from nybble.checkpoints import Checkpoint
from nybble.errors import UnsupportedError


def inexpressible(checkpoint: Checkpoint, what: str) -> UnsupportedError:
    return UnsupportedError(
        f"{checkpoint.name} cannot be written as GGUF, which has no way to express {what}. "
        "Try the AWQ or GPTQ format, or quantize it as it loads, with --quant."
    )


def to_halves(values: NDArray[np.float32], name: str, origin: Checkpoint) -> NDArray[np.float16]:
    if np.abs(values).max() > np.finfo(np.float16).max:
        raise inexpressible(origin, f"{name}, which must be F16 and is too large for that")
    return values.astype("<f2")
