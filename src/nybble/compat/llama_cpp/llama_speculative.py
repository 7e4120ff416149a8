"""Draft models. Drafts change only the speed, so `Llama` puts nybble's lookup in their place."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray


class LlamaDraftModel(ABC):
    @abstractmethod
    def __call__(self, input_ids: NDArray[np.intc], /, **kwargs: Any) -> NDArray[np.intc]:
        """The tokens that are likely to come next."""


class LlamaPromptLookupDecoding(LlamaDraftModel):
    def __init__(self, max_ngram_size: int = 2, num_pred_tokens: int = 10) -> None:
        self.max_ngram_size = max_ngram_size
        self.num_pred_tokens = num_pred_tokens

    @staticmethod
    def find_candidate_pred_tokens(
        input_ids: NDArray[np.intc], max_ngram_size: int, num_pred_tokens: int
    ) -> NDArray[np.intc]:
        """What followed the first occurrence of the longest ending that has occurred before."""
        tokens = input_ids.tolist()
        for size in range(max_ngram_size, 0, -1):
            for end in range(size, len(tokens)):
                if tokens[end - size : end] == tokens[-size:]:
                    return input_ids[end : end + num_pred_tokens]
        return input_ids[:0]

    def __call__(self, input_ids: NDArray[np.intc], /, **kwargs: Any) -> NDArray[np.intc]:
        return self.find_candidate_pred_tokens(input_ids, self.max_ngram_size, self.num_pred_tokens)
