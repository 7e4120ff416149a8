"""Telling tokenizers apart by what they do with a hard text."""

from __future__ import annotations

import random
import unicodedata
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from nybble.checkpoints import Checkpoint
from nybble.errors import CheckpointError
from nybble.models.pooling.pooler import Pooler
from nybble.quantize.outputs.gguf.refusals import inexpressible
from nybble.reporting import say_once
from nybble.text import Tokenizer, tokenizer_from_gguf
from nybble.text.encoders import byte_level_encoder
from nybble.text.spelling import SPACE_MARK
from nybble.text.split_rules import SPLIT_RULES

if TYPE_CHECKING:
    import tokenizers

_FRAGMENTS = (
    *(" ", " ", " ", "  ", "     ", "\n", "\n\n", "\r\n", "\t", "\u00a0"),
    *("the", "The", "camelCase", "HTTP", "é", "Straße", "мир", "漢字", "かな", "한글", "नमस्ते", "ﬁ"),
    *("'s", "'S", "'ll", "'RE", "1", "23", "456", "7890", "1234567", "½", "٣", "🙂"),
    *(".", ",", "...", "/", "(", ");", "_", "-", "$", "+=", "`", '"', "，", "—"),
)
_N_DRAWS = 3000


def sample_text(tokenizer: Tokenizer, n_vocab: int) -> str:
    """Every kind of character next to every other, and then the vocabulary's own words."""
    rng = random.Random(0)
    tokens = rng.choices(range(min(n_vocab, tokenizer.n_tokens)), k=_N_DRAWS)
    words = [
        tokenizer.token_bytes(token) for token in tokens if token not in tokenizer.added_tokens
    ]
    text = "".join(rng.choices(_FRAGMENTS, k=_N_DRAWS)) + b"".join(words).decode(errors="ignore")
    return unicodedata.normalize("NFC", "A" + text)


def find_split_rule(backend: tokenizers.Tokenizer, sample: str, architecture: str) -> str | None:
    """The name of a rule that gives the same words or, failing that, the same tokens."""
    if backend.pre_tokenizer is None:
        return None

    def split(splitter: Any) -> list[str]:
        return [word for word, _ in splitter.pre_tokenize_str(sample)]

    def encode(words: list[str]) -> list[int]:
        return [token.id for word in words for token in backend.model.tokenize(word)]

    names = {SPLIT_RULES[architecture]: architecture} if architecture in SPLIT_RULES else {}
    for name, rule in SPLIT_RULES.items():
        if name != "default":
            names.setdefault(rule, name)
    whole_words = getattr(backend.model, "ignore_merges", False)
    wanted, splits = split(backend.pre_tokenizer), {}
    for rule in sorted(names, key=lambda rule: rule.whole_words != whole_words):
        splits[names[rule]] = split(byte_level_encoder({}, [], rule).pre_tokenizer)
        if splits[names[rule]] == wanted:
            return names[rule]
    tokens = encode(wanted)
    return next((name for name, words in splits.items() if encode(words) == tokens), None)


def compare(
    checkpoint: Checkpoint,
    tokenizer: Tokenizer,
    metadata: Mapping[str, Any],
    sample: str,
    start: list[int],
) -> Tokenizer:
    """Refuse metadata that encodes plain text differently, and tell of corners that differ.

    Prompts must begin with `start`. Returns the metadata's tokenizer.
    """
    if metadata["general.architecture"].startswith("gemma") and not start:
        raise inexpressible(checkpoint, "a Gemma whose tokenizer adds no BOS (add_bos_token)")
    try:
        copy = tokenizer_from_gguf(metadata)
    except CheckpointError as error:
        raise inexpressible(checkpoint, "this tokenizer's vocabulary and merges") from error
    if copy.start_tokens != start:
        raise inexpressible(checkpoint, f"prompts that start with {start}")
    if copy.encode_bare(sample) != tokenizer.encode_bare(sample):
        raise inexpressible(checkpoint, "how this tokenizer normalizes text or merges its pieces")
    added = [
        text
        for token, text in tokenizer.added_tokens.items()
        if token < copy.n_tokens and text.strip(SPACE_MARK)  # Gemma's runs of marks mean spaces
    ]
    corners = {
        "a space at the start": " a",
        "text beside an added token": "".join(f"a {text} a{text}a{text}\n" for text in added),
        "combining accents": "e\u0301",
    }
    if differing := [
        name
        for name, text in corners.items()
        if copy.encode_bare(text) != tokenizer.encode_bare(text)
    ]:
        say_once(
            f"GGUF has no key for how {checkpoint.name}'s tokenizer treats "
            f"{' or '.join(differing)}, so such text gets other tokens, as in any GGUF file of "
            "it. The AWQ and GPTQ formats keep the tokenizer as it is."
        )
    return copy


def compare_pooled(
    checkpoint: Checkpoint, tokenizer: Tokenizer, copy: Tokenizer, pooler: Pooler
) -> None:
    """Refuse a copy with which an embedder or a reranker would see other tokens."""
    ours, theirs = tokenizer.frame, copy.frame
    if ours != theirs if pooler.purpose == "reranking" else ours.end != theirs.end:
        raise inexpressible(checkpoint, "the tokens that this model puts around its texts")
    if pooler.lowercases and copy.encode_bare("A") != copy.encode_bare("a"):
        raise inexpressible(checkpoint, "do_lower_case")
