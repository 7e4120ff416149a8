"""From padded tensors to the token lists that an LLM takes."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from nybble.errors import InputError


class Past:
    """Stands for `past_key_values`. It holds tokens: their K and V are in the prefix cache."""

    def __init__(self, ids: NDArray[np.int64], mask: NDArray[np.bool_]) -> None:
        self.ids = ids  # [n_rows, n_positions]
        self.mask = mask  # the same shape; False for padding

    def count_rows(self) -> int:
        return len(self.ids)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return int(self.ids.shape[1])

    def rows(self) -> list[list[int]]:
        return [ids[mask].tolist() for ids, mask in zip(self.ids, self.mask, strict=True)]


class Unpadded(Past):
    """One row as a list. After a step has emptied the CPU's caches, each numpy call is slow."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens = tokens

    @cached_property
    def ids(self) -> NDArray[np.int64]:  # type: ignore[override]
        return np.array([self.tokens], np.int64)

    @cached_property
    def mask(self) -> NDArray[np.bool_]:  # type: ignore[override]
        return np.ones(self.ids.shape, bool)

    def count_rows(self) -> int:
        return 1


def read_batch(input_ids: Any, attention_mask: Any, past: Past | None = None) -> Past:
    """All the positions so far. A mask covers the past as well, as in transformers."""
    if not isinstance(input_ids, torch.Tensor):
        raise InputError(
            f"input_ids must be a tensor, not {type(input_ids).__name__}. Tokenize with "
            'return_tensors="pt", and pass a dict of inputs as **inputs.'
        )
    if attention_mask is None and input_ids.dtype is torch.int64 and input_ids.ndim == 2:
        rows = input_ids.tolist()
        if len(rows) == 1 and rows[0] and (past is None or isinstance(past, Unpadded)):
            return Unpadded(rows[0] if past is None else past.tokens + rows[0])
    ids = input_ids.numpy(force=True)
    if ids.ndim != 2 or not ids.size or ids.dtype.kind not in "iu":
        raise InputError(
            "input_ids must be integers of shape [batch, length], with at least one token, "
            f"not {ids.dtype} of shape {list(ids.shape)}."
        )
    ids, mask = ids.astype(np.int64), np.ones(ids.shape, bool)
    if past is not None:
        if past.count_rows() != len(ids):
            raise InputError(
                f"input_ids has {len(ids)} rows, but past_key_values has {len(past.ids)}. "
                "Keep the batch the same, or start again without past_key_values."
            )
        ids, mask = np.hstack([past.ids, ids]), np.hstack([past.mask, mask])
    if attention_mask is not None:
        mask = torch.as_tensor(attention_mask).numpy(force=True) != 0
        if mask.shape != ids.shape:
            raise InputError(
                f"attention_mask must have the shape {list(ids.shape)}, an entry for each token "
                f"so far, not {list(mask.shape)}."
            )
    return Past(ids, mask)


def read_past(value: Any) -> Past | None:
    if value is None or isinstance(value, Past):
        return value
    if hasattr(value, "get_seq_length") and not value.get_seq_length():
        return None
    raise InputError(
        f"past_key_values must be what this model returned, not a {type(value).__name__}."
    )


def check_positions(position_ids: Any, batch: Past, n_new: int) -> None:
    if position_ids is None:
        return
    given = torch.as_tensor(position_ids).numpy(force=True)
    counted = batch.mask.cumsum(axis=1)[:, -n_new:] - 1
    is_shaped = given.shape in (counted.shape, (1, n_new), (n_new,))
    if not is_shaped or (given != counted)[batch.mask[:, -n_new:]].any():
        raise InputError("position_ids must count each row's tokens from 0. Leave it out.")
