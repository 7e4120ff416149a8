"""Mistral: Llama with a sliding window."""

from __future__ import annotations

from dataclasses import replace

from nybble.checkpoints.fields import Fields
from nybble.models import settings
from nybble.models.families import llama
from nybble.models.spec import Spec

_DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}


def from_config(config: Fields) -> Spec:
    config.assume(_DEFAULTS)
    spec = llama.from_config(config)
    window = settings.read_window(config, spec.n_layers, range(spec.n_layers))
    return replace(spec, architecture="mistral", window=window)
