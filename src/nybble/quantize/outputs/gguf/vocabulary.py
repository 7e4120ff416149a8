"""A folder's tokenizer as GGUF's keys."""

from __future__ import annotations

import json
import re
from typing import Any

import numpy as np

from nybble.checkpoints import Checkpoint
from nybble.models.blocks.encoder import TypedEmbedding
from nybble.models.spec import Spec
from nybble.quantize.outputs.gguf import probes
from nybble.quantize.outputs.gguf.encoder_vocabularies import unigram_keys, wordpiece_keys
from nybble.quantize.outputs.gguf.refusals import inexpressible
from nybble.text import NAMED_TEMPLATES, Tokenizer, tokenizer_from_folder
from nybble.text.gguf_vocabulary import GgufVocabulary
from nybble.text.model_files import read_json
from nybble.text.pieces import Kind
from nybble.text.spelling import SPACE_MARK

_PREFIX = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"
_NAMES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_BYTE_PIECE = re.compile("<0x[0-9A-F]{2}>")
# llama.cpp's parser of chats sees these only if they are no control tokens.
_GEMMA4_MARKUP = (
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"),
    *("<|tool_response>", "<tool_response|>", '<|"|>'),
)


def tokenizer_keys(checkpoint: Checkpoint, architecture: str, spec: Spec) -> dict[str, Any]:
    """Raises UnsupportedError unless the keys give the folder's token ids."""
    tokenizer, n_vocab = tokenizer_from_folder(checkpoint.path), spec.n_vocab
    state = json.loads(tokenizer.backend.to_str())
    texts = {token: text for text, token in tokenizer.backend.get_vocab(False).items()}
    texts |= tokenizer.added_tokens
    tokens = [texts.get(token, f"[PAD{token}]") for token in range(n_vocab)]
    kinds = np.full(n_vocab, Kind.UNUSED, np.int32)
    kinds[[token for token in texts if token < n_vocab]] = Kind.NORMAL
    for token in tokenizer.added_tokens.keys() & range(n_vocab):
        kinds[token] = Kind.CONTROL if token in tokenizer.control_tokens else Kind.USER_DEFINED
    keys: dict[str, Any] = {"tokens": tokens, "token_type": kinds}
    sample, kind = probes.sample_text(tokenizer, n_vocab), state["model"]["type"]
    if kind == "WordPiece" and spec.pooler:
        keys |= wordpiece_keys(state, tokens, kinds)
    elif kind == "Unigram" and spec.pooler:
        keys |= unigram_keys(state, kinds)
    elif kind != "BPE":
        raise inexpressible(checkpoint, f"a tokenizer of the type {kind}")
    elif _marks_spaces(tokenizer):
        keys |= _sentencepiece_keys(tokenizer, state, tokens, kinds)
        if architecture == "gemma4":
            keys |= {"model": "gemma4", "pre": "gemma4", "merges": _merges(state)}
            kinds[[t for t, text in enumerate(tokens) if text in _GEMMA4_MARKUP]] = (
                Kind.USER_DEFINED
            )
    elif rule := probes.find_split_rule(tokenizer.backend, sample, architecture):
        if not (merges := _merges(state)):
            raise inexpressible(checkpoint, "a byte-level tokenizer without merges")
        keys |= {"model": "gpt2", "pre": rule, "merges": merges, "clean_spaces": False}
        keys["add_space_prefix"] = False
    else:
        raise inexpressible(checkpoint, "the rule by which this tokenizer splits text into words")

    metadata = {_PREFIX + key: value for key, value in keys.items()}
    ids = _special_ids(checkpoint, tokenizer, GgufVocabulary(metadata))
    start = tokenizer.start_tokens
    if architecture == "gemma4" and not start and "bos" in ids:
        start = [ids["bos"]]  # Its template alone writes one, but readers of GGUF always add it.
    metadata |= {f"{_PREFIX}{name}_token_id": token for name, token in ids.items()}
    metadata[f"{_PREFIX}add_bos_token"] = len(start) == 1
    if spec.pooler:
        metadata |= {_PREFIX + key: value for key, value in _frame_keys(tokenizer, spec).items()}
    metadata |= _template_keys(checkpoint, tokenizer)
    copy = probes.compare(
        checkpoint, tokenizer, metadata | {"general.architecture": architecture}, sample, start
    )
    if spec.pooler:
        probes.compare_pooled(checkpoint, tokenizer, copy, spec.pooler)
    return metadata


def _marks_spaces(tokenizer: Tokenizer) -> bool:
    space = tokenizer.backend.model.token_to_id(SPACE_MARK)
    return space is not None and tokenizer.token_bytes(space) == b" "


def _merges(state: dict[str, Any]) -> list[str]:
    return [" ".join(pair) for pair in state["model"]["merges"]]


def _frame_keys(tokenizer: Tokenizer, spec: Spec) -> dict[str, Any]:
    """The token that ends each of an embedder's texts, and the number of their types."""
    keys: dict[str, Any] = {"add_eos_token": bool(tokenizer.frame.end)}
    for token in tokenizer.frame.end:
        keys["eos_token_id"] = token
        if spec.is_encoder:  # GGUF has this spelling.
            keys |= {"seperator_token_id": token, "add_sep_token": len(tokenizer.frame.middle) > 1}
    if isinstance(spec.embedding, TypedEmbedding):
        keys["token_type_count"] = spec.embedding.n_types
    return keys


def _sentencepiece_keys(
    tokenizer: Tokenizer, state: dict[str, Any], tokens: list[str], kinds: np.ndarray[Any, Any]
) -> dict[str, Any]:
    """Also settles the `tokens` and `kinds` that are peculiar to SentencePiece."""
    model = state["model"]
    made = dict.fromkeys(left + right for left, right in model["merges"])
    ranks = {text: rank for rank, text in enumerate(made)}
    scores = np.array([-ranks.get(text, len(ranks)) for text in tokens], np.float32)
    normalized = {entry["id"] for entry in state["added_tokens"] if entry["normalized"]}
    for token, text in enumerate(tokens):
        if _BYTE_PIECE.fullmatch(text):
            kinds[token] = Kind.BYTE
        elif text == model["unk_token"]:
            kinds[token] = Kind.UNKNOWN
        elif kinds[token] == Kind.USER_DEFINED and SPACE_MARK in text:
            # GGUF matches and prints an added token as it is spelled.
            if token in normalized:
                tokens[token] = text.replace(SPACE_MARK, " ")
            elif text in made:
                kinds[token] = Kind.NORMAL
    adds_space = tokenizer.token_bytes(tokenizer.encode_bare("a")[0]).startswith(b" ")
    return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": adds_space}


def _special_ids(
    checkpoint: Checkpoint, tokenizer: Tokenizer, vocabulary: GgufVocabulary
) -> dict[str, int]:
    ids = {
        _NAMES[name]: vocabulary.ids[text]
        for name, text in tokenizer.named_tokens.items()
        if name in _NAMES and text in vocabulary.ids
    }
    known = range(len(vocabulary.tokens))
    configured = checkpoint.config.get("bos_token_id", -1)
    if len(tokenizer.start_tokens) == 1:
        ids["bos"] = tokenizer.start_tokens[0]
    elif configured in known and "bos_token" not in (tokenizer.chat_template or ""):
        ids.setdefault("bos", int(configured))
    # Readers know many end tokens by their text, so the others have first call on the keys.
    by_text = vocabulary.end_tokens()
    ends = tokenizer.ends_with(checkpoint.end_tokens).intersection(known) - {ids.get("eos")}
    free_keys = [key for key in ("eos", "eot", "eom") if key not in ids]
    ranked = sorted(ends, key=lambda token: (token in by_text, token))
    if len(ends - by_text) > len(free_keys):
        raise inexpressible(checkpoint, f"so many end tokens (eos_token_id has {sorted(ends)})")
    return ids | dict(zip(free_keys, ranked, strict=False))


def _template_keys(checkpoint: Checkpoint, tokenizer: Tokenizer) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    default = tokenizer.chat_template
    if default == NAMED_TEMPLATES["chatglm3"]:  # Other programs need the published one.
        published = read_json(checkpoint.path / "tokenizer_config.json").get("chat_template")
        if published and isinstance(published, str):
            keys[_TEMPLATE] = published
    elif default:
        keys[_TEMPLATE] = _self_contained(default, tokenizer)
    for name, template in tokenizer.additional_templates.items():
        keys[f"{_TEMPLATE}.{name}"] = _self_contained(template, tokenizer)
    if tokenizer.additional_templates:
        keys["tokenizer.chat_templates"] = list(tokenizer.additional_templates)
    return keys


def _self_contained(template: str, tokenizer: Tokenizer) -> str:
    """The template, after definitions of the named tokens that it uses and GGUF has no key for."""
    without_key = [
        f"{{%- set {name} = {json.dumps(text, ensure_ascii=False)} %}}"
        for name, text in tokenizer.named_tokens.items()
        if name not in _NAMES and name.isidentifier() and re.search(rf"\b{name}\b", template)
    ]
    return "".join([*without_key, template])
