"""An embedder's or a reranker's Pooler as GGUF's keys and tensors."""

from __future__ import annotations

from typing import Any

import numpy as np

from nybble.checkpoints import Tensor
from nybble.checkpoints.tensor import from_floats
from nybble.models.pooling.pooler import Dense, LayerNorm, Pooler
from nybble.models.pooling.reading import GGUF_MODES, GGUF_RANK

_MODE_NUMBERS: dict[tuple[str, ...], int] = {(mode,): number for number, mode in GGUF_MODES.items()}
# The layers that may follow the pooling, in the architectures for which llama.cpp has any.
_STEMS = {
    ("reranking", "bert"): ("cls", "cls.output"),
    ("reranking", "modern-bert"): ("cls", "cls.norm", "cls.output"),
    ("embedding", "gemma-embedding"): ("dense_2", "dense_3"),
}


def unwritable_pooling(pooler: Pooler, architecture: str) -> str | None:
    stems = _STEMS.get((pooler.purpose, architecture))
    is_reranker, fits = pooler.purpose == "reranking", stems and len(stems) == len(pooler.layers)
    if is_reranker and not fits:
        return "this kind of reranker"
    if pooler.modes not in _MODE_NUMBERS:
        return f"the pooling {' and '.join(pooler.modes)}"
    if pooler.chat_variables is not None:
        return "texts that pass through the chat template"
    if not pooler.pools_prompt:
        return "include_prompt of false"
    are_plain = all(
        isinstance(each, Dense) and each.bias is None and each.activation == "identity"
        for each in pooler.layers
    )
    if not is_reranker and pooler.layers and not (fits and are_plain):
        return "these modules after the pooling"
    return None


def pooling_keys(pooler: Pooler, architecture: str) -> dict[str, Any]:
    mode, dense = _MODE_NUMBERS[pooler.modes], [x for x in pooler.layers if isinstance(x, Dense)]
    if pooler.purpose == "reranking":
        return {
            "pooling_type": GGUF_RANK,
            "classifier.pooling_type": mode,
            "classifier.activation": dense[0].activation,
        }
    keys = {"pooling_type": mode, "normalize_embeddings": None if pooler.normalizes else False}
    for stem, layer in zip(_STEMS.get(("embedding", architecture), ()), dense, strict=False):
        keys[f"{stem}_feat_out"], keys[f"{stem}_feat_in"] = layer.weight.shape
    return keys


def pooling_tensors(pooler: Pooler, architecture: str) -> dict[str, Tensor]:
    stems = _STEMS.get((pooler.purpose, architecture), ())
    return {
        f"{stem}.{kind}": from_floats(f"{stem}.{kind}", values)
        for stem, layer in zip(stems, pooler.layers, strict=False)
        if isinstance(layer, Dense | LayerNorm)
        for kind, values in (("weight", layer.weight), ("bias", layer.bias))
        if values is not None
    }


def pools_alike(ours: Pooler, theirs: Pooler, width: int) -> bool:
    rows = np.random.default_rng(0).standard_normal((3, width), np.float32)
    first, second = (each.project(each.pool(rows)) for each in (ours, theirs))
    return first.shape == second.shape and np.allclose(first, second, atol=1e-5)
