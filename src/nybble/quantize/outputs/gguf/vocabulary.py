"""A folder's tokenizer as GGUF's keys."""

from __future__ import annotations

import json
import re
from typing import Any

import numpy as np

from nybble.checkpoints import Checkpoint
from nybble.quantize.outputs.gguf import probes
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


def tokenizer_keys(checkpoint: Checkpoint, architecture: str, n_vocab: int) -> dict[str, Any]:
    """Raises UnsupportedError unless the keys give the folder's token ids."""
    tokenizer = tokenizer_from_folder(checkpoint.path)
    backend = tokenizer.backend
    state = json.loads(backend.to_str())
    model = state["model"]
    if model["type"] != "BPE":
        raise inexpressible(checkpoint, f"a tokenizer of the type {model['type']}")
    texts = {token: text for text, token in model["vocab"].items()} | tokenizer.added_tokens
    tokens = [texts.get(token, f"[PAD{token}]") for token in range(n_vocab)]
    kinds = np.full(n_vocab, Kind.UNUSED, np.int32)
    kinds[[token for token in texts if token < n_vocab]] = Kind.NORMAL
    for token in tokenizer.added_tokens.keys() & range(n_vocab):
        kinds[token] = Kind.CONTROL if token in tokenizer.control_tokens else Kind.USER_DEFINED
    keys: dict[str, Any] = {"tokens": tokens, "token_type": kinds}
    sample = probes.sample_text(tokenizer, n_vocab)
    merges = [" ".join(pair) for pair in model["merges"]]
    space = model["vocab"].get(SPACE_MARK)
    if space is not None and tokenizer.token_bytes(space) == b" ":
        keys |= _sentencepiece_keys(tokenizer, state, tokens, kinds)
        if architecture == "gemma4":
            keys |= {"model": "gemma4", "pre": "gemma4", "merges": merges}
            kinds[[t for t, text in texts.items() if text in _GEMMA4_MARKUP]] = Kind.USER_DEFINED
    elif rule := probes.find_split_rule(backend, sample, architecture):
        if not merges:
            raise inexpressible(checkpoint, "a byte-level tokenizer without merges")
        keys |= {"model": "gpt2", "pre": rule, "merges": merges, "clean_spaces": False}
        keys["add_space_prefix"] = False
    else:
        raise inexpressible(checkpoint, "the rule by which this tokenizer splits text into words")

    metadata = {_PREFIX + key: value for key, value in keys.items()}
    ids = _special_ids(checkpoint, tokenizer, GgufVocabulary(metadata))
    metadata |= {f"{_PREFIX}{name}_token_id": token for name, token in ids.items()}
    metadata[f"{_PREFIX}add_bos_token"] = len(tokenizer.start_tokens) == 1
    metadata |= _template_keys(checkpoint, tokenizer)
    probes.compare(checkpoint, tokenizer, metadata | {"general.architecture": architecture}, sample)
    return metadata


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
