from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

class Sampler:
    """Logit bias, penalties, top-k, top-p, min-p, temperature, draw. Not thread-safe."""

    def __init__(
        self,
        *,
        temperature: float,  # 0 is greedy
        top_k: int,  # 0 is off
        top_p: float,  # 1 is off
        min_p: float,  # 0 is off
        repeat_penalty: float,
        presence_penalty: float,
        frequency_penalty: float,
        logit_bias: Sequence[tuple[int, float]],  # -inf bans a token
        seed: int,  # 0 to 2**64 - 1
    ) -> None: ...
    def sample(self, logits: NDArray[np.float32], recent: Sequence[int], position: int) -> int:
        """Pick from one row, leaving it unchanged. Penalties count the tokens in `recent`.

        The draw depends only on the seed and `position`. Returns -1 if the row holds a NaN or
        +inf, or if every token is banned.
        """

def log_probabilities(
    logits: NDArray[np.float32], token: int, n_top: int
) -> tuple[float, list[tuple[int, float]]]:
    """Log-softmax of one row: the value for `token`, and the `n_top` best, likeliest first."""
