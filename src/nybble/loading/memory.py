"""Sharing memory among the weights and the KV pages of a model and its draft model."""

from __future__ import annotations

from collections.abc import Sequence

from nybble.backends.base import Backend
from nybble.errors import OptionError
from nybble.loading.intent import CACHE_SHARE_OF_FREE_MEMORY, Intent
from nybble.machine import available_memory, format_bytes
from nybble.reporting import say_once

DEFAULT_SAVED_BYTES = 512_000_000


def warn_if_too_large(name: str, intents: Sequence[Intent], budget: int | None) -> None:
    free, weights = available_memory(), sum(intent.weight_bytes for intent in intents)
    cache = sum(intent.cache_bytes for intent in intents)
    if budget is not None:
        cache = min(cache, budget)
    if weights + cache <= free:
        return
    n_fitting = intents[0].fitting_context(free, *intents[1:])
    fix = f"A context of {n_fitting} fits" if n_fitting > 0 else "Use fewer bits or a smaller model"
    say_once(
        f"{name}{' with its draft model' * (len(intents) > 1)} needs {format_bytes(weights)} for "
        f"weights and {format_bytes(cache)} for a full context, but {format_bytes(free)} is free. "
        f"{fix}."
    )


def page_limits(backends: Sequence[Backend], budget: int | None) -> tuple[int, int]:
    """The most pages that each back end may hold, and the most that only hold saved prefixes."""
    page_bytes = sum(backend.page_bytes for backend in backends)
    if budget is None:
        n_pages = int(available_memory() * CACHE_SHARE_OF_FREE_MEMORY) // page_bytes
        return max(n_pages, 1), DEFAULT_SAVED_BYTES // page_bytes
    check_budget(budget, backends[0].page_tokens, page_bytes)
    return budget // page_bytes, budget // page_bytes


def check_budget(budget: int | None, page_tokens: int, page_bytes: int) -> None:
    if budget is not None and budget < page_bytes:
        raise OptionError(
            f"cache_budget is {budget} bytes, but one page of {page_tokens} tokens takes "
            f"{page_bytes} for this model. Raise it or leave it out."
        )
