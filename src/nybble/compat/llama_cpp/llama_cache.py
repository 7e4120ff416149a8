"""Saved states, and stores of them. `Llama` fills no store, since its engine saves prefixes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nybble.reporting import say_once


@dataclass(eq=False)
class LlamaState:
    """Holds no keys or values: those that the engine has not kept are computed again."""

    input_ids: NDArray[np.intc]
    scores: NDArray[np.single]
    n_tokens: int
    llama_state: bytes
    llama_state_size: int
    seed: int


def longest_token_prefix(a: Sequence[int], b: Sequence[int]) -> int:
    differences = (index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, min(len(a), len(b)))


class BaseLlamaCache(ABC):
    def __init__(self, capacity_bytes: int = 2 << 30) -> None:
        self.capacity_bytes = capacity_bytes

    @property
    @abstractmethod
    def cache_size(self) -> int: ...

    @abstractmethod
    def __getitem__(self, key: Sequence[int]) -> LlamaState: ...

    @abstractmethod
    def __contains__(self, key: Sequence[int]) -> bool: ...

    @abstractmethod
    def __setitem__(self, key: Sequence[int], value: LlamaState) -> None: ...


class LlamaRAMCache(BaseLlamaCache):
    """Finds the state whose key shares most of its start with the one given."""

    def __init__(self, capacity_bytes: int = 2 << 30) -> None:
        super().__init__(capacity_bytes)
        self.cache_state: dict[tuple[int, ...], LlamaState] = {}  # the last used is last

    @property
    def cache_size(self) -> int:
        return sum(state.llama_state_size for state in self.cache_state.values())

    def __getitem__(self, key: Sequence[int]) -> LlamaState:
        if key not in self:
            raise KeyError("No saved state starts with these tokens.")
        best = max(self.cache_state, key=lambda saved: longest_token_prefix(saved, key))
        state = self.cache_state[best] = self.cache_state.pop(best)
        return state

    def __contains__(self, key: Sequence[int]) -> bool:
        return any(longest_token_prefix(saved, key) for saved in self.cache_state)

    def __setitem__(self, key: Sequence[int], value: LlamaState) -> None:
        self.cache_state.pop(tuple(key), None)
        self.cache_state[tuple(key)] = value
        while self.cache_state and self.cache_size > self.capacity_bytes:
            del self.cache_state[next(iter(self.cache_state))]


class LlamaDiskCache(LlamaRAMCache):
    def __init__(
        self, cache_dir: str = ".cache/llama_cache", capacity_bytes: int = 2 << 30
    ) -> None:
        super().__init__(capacity_bytes)
        say_once(f"prompts are cached in memory only, so nothing is written to {cache_dir}.")


LlamaCache = LlamaRAMCache
