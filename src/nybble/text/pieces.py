"""What all vocabularies share: the kinds of token, and limits on their size."""

from __future__ import annotations

from collections.abc import Collection
from enum import IntEnum

MAX_TOKENS = 1 << 21
MAX_TOKEN_CHARACTERS = 1024
MAX_CHARACTERS = 1 << 23  # in all tokens together


class Kind(IntEnum):
    """SentencePiece's types of piece, which are also the values of `tokenizer.ggml.token_type`."""

    UNDEFINED = 0
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def size_problem(tokens: Collection[str]) -> str | None:
    """Which limit a vocabulary breaks, in words that follow its name."""
    if not 0 < len(tokens) <= MAX_TOKENS:
        return f"has {len(tokens):,} entries, not 1 to {MAX_TOKENS:,}"
    if max(map(len, tokens)) > MAX_TOKEN_CHARACTERS:
        return f"has an entry of over {MAX_TOKEN_CHARACTERS:,} characters"
    if sum(map(len, tokens)) > MAX_CHARACTERS:
        return f"has over {MAX_CHARACTERS:,} characters in all"
    return None
