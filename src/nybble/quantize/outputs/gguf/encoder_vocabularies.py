"""The keys that are peculiar to WordPiece and Unigram, the vocabularies of BERT and XLM-RoBERTa."""

from __future__ import annotations

import base64
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nybble.text.pieces import Kind
from nybble.text.spelling import SPACE_MARK


def wordpiece_keys(
    state: dict[str, Any], tokens: list[str], kinds: NDArray[np.int32]
) -> dict[str, Any]:
    """GGUF marks the pieces that start a word, and WordPiece those that go on with one."""
    respelled = [
        text if kind != Kind.NORMAL else text[2:] if text[:2] == "##" else SPACE_MARK + text
        for text, kind in zip(tokens, kinds.tolist(), strict=True)
    ]
    normalizer = _normalizer(state, "BertNormalizer")
    lowercase, strips = normalizer.get("lowercase", False), normalizer.get("strip_accents")
    return {
        "model": "bert",
        "pre": "default",
        "tokens": respelled,
        "normalizer.lowercase": lowercase,
        "normalizer.strip_accents": lowercase if strips is None else strips,
        "unknown_token_id": tokens.index(state["model"]["unk_token"]),
    }


def unigram_keys(state: dict[str, Any], kinds: NDArray[np.int32]) -> dict[str, Any]:
    """Also settles the kind of the unknown token."""
    model = state["model"]
    stated = [score for _, score in model["vocab"][: len(kinds)]]
    table = base64.b64decode(_normalizer(state, "Precompiled").get("precompiled_charsmap") or "")
    kinds[unknown := model["unk_id"] or 0] = Kind.UNKNOWN
    return {
        "model": "t5",
        "pre": "default",
        "scores": np.array(stated + [min(stated)] * (len(kinds) - len(stated)), np.float32),
        **({"precompiled_charsmap": np.frombuffer(table, np.uint8)} if table else {}),
        "add_space_prefix": True,
        "remove_extra_whitespaces": True,
        "unknown_token_id": unknown,
    }


def _normalizer(state: dict[str, Any], kind: str) -> dict[str, Any]:
    whole = state["normalizer"] or {}
    return next((x for x in whole.get("normalizers", [whole]) if x.get("type") == kind), {})
