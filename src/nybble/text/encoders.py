"""A vocabulary and its merges as an object of the `tokenizers` library."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nybble.text.spelling import SPACE_MARK
from nybble.text.split_rules import SplitRule

if TYPE_CHECKING:
    import tokenizers

Merges = list[tuple[str, str]]


def byte_level_encoder(
    ids: dict[str, int], merges: Merges, rule: SplitRule
) -> tokenizers.Tokenizer:
    import tokenizers
    from tokenizers.pre_tokenizers import ByteLevel, Sequence, Split

    model = tokenizers.models.BPE(ids, merges, ignore_merges=rule.whole_words)
    backend = tokenizers.Tokenizer(model)
    if rule.compose:
        backend.normalizer = tokenizers.normalizers.NFC()
    splits = [Split(tokenizers.Regex(pattern), "isolated") for pattern in rule.patterns]
    backend.pre_tokenizer = Sequence([*splits, ByteLevel(add_prefix_space=False, use_regex=False)])
    return backend


def sentencepiece_encoder(
    ids: dict[str, int], merges: Merges, *, unknown: str | None, add_space: bool
) -> tokenizers.Tokenizer:
    """With `add_space`, a space goes before the text, and again after each added token."""
    import tokenizers
    from tokenizers.normalizers import Prepend, Replace, Sequence

    model = tokenizers.models.BPE(ids, merges, byte_fallback=True, fuse_unk=True)
    if unknown:
        model.unk_token = unknown
    backend = tokenizers.Tokenizer(model)
    prefix = [Prepend(" ")] if add_space else []
    backend.normalizer = Sequence([*prefix, Replace(" ", SPACE_MARK)])
    return backend
