"""Embeddings from a decoder: the output of its final norm, pooled."""

from __future__ import annotations

from typing import Any

import numpy as np

from nybble.compat.llama_cpp import llama_cpp as constants
from nybble.engine import blocking
from nybble.engine.checks import check_finite
from nybble.engine.options import Options
from nybble.engine.requests import Request
from nybble.errors import InputError
from nybble.llm import LLM


def embed_tokens(headless: LLM, tokens: list[int], pooling: int, normalize: bool) -> list[Any]:
    """One vector or, without pooling, one for each token."""
    if not tokens:
        raise InputError("An empty text has no embedding. Give at least one token.")
    model = headless._open()
    states = np.empty((len(tokens), model.engine.n_vocab), np.float32)
    blocking.score(model.engine, Request(tokens, Options(), context=model.context, scores=states))
    check_finite(states, len(tokens))
    if pooling == constants.LLAMA_POOLING_TYPE_MEAN:
        states = states.mean(axis=0)
    elif pooling != constants.LLAMA_POOLING_TYPE_NONE:
        states = states[0 if pooling == constants.LLAMA_POOLING_TYPE_CLS else -1]
    if normalize:
        lengths = np.linalg.norm(states, axis=-1, keepdims=True)
        states /= np.where(lengths > 0, lengths, 1)
    return list(states.tolist())
