"""The forward call of AutoAWQ's fused models, which keep their own place in each sequence."""

from __future__ import annotations

from typing import Any

import numpy as np

from nybble.compat.causal import CausalModel, Past


class FusedModel(CausalModel):
    """One token a row continues the last call, or `generate`. More tokens start afresh."""

    _past: Past | None = None

    def forward(
        self,
        input_ids: Any = None,
        attention_mask: Any = None,
        position_ids: Any = None,
        past_key_values: Any = None,
        **options: Any,
    ) -> Any:
        is_step = getattr(input_ids, "shape", ())[1:] == (1,)
        if is_step and past_key_values is None and self._past is not None:
            past_key_values = self._past
            if input_ids.shape[0] != (n_rows := self._past.count_rows()):
                raise RuntimeError(
                    f"A one-token call continues the last call, which had {n_rows} sequences, "
                    f"not {len(input_ids)}. Start new ones with two tokens or more."
                )
            if attention_mask is not None and attention_mask.shape == input_ids.shape:
                attention_mask = np.hstack([self._past.mask, attention_mask.numpy(force=True)])
        return super().forward(input_ids, attention_mask, position_ids, past_key_values, **options)

    def _logits(self, batch: Past, n_last: int) -> Any:
        logits = super()._logits(batch, n_last)
        self._past = batch
        return logits

    def generate(self, *args: Any, **options: Any) -> Any:
        output = super().generate(*args, **options)
        # The last token was never an input.
        ids = getattr(output, "sequences", output)[:, :-1].numpy().copy()
        mask = np.ones(ids.shape, bool)
        if (given := options.get("attention_mask")) is not None:
            given = given.numpy(force=True)
            mask[:, : given.shape[1]] = given.repeat(len(ids) // len(given), axis=0)
        self._past = Past(ids, mask)
        return output
