"""Mixtral: Mistral with experts."""

from __future__ import annotations

from dataclasses import replace

from nybble.checkpoints.fields import Fields
from nybble.models.families import llama, mistral
from nybble.models.spec import MAX_EXPERTS, Mixture, Spec

_EXPERT = "block_sparse_moe.experts.{}."
NAMES = replace(
    llama.NAMES,
    router="block_sparse_moe.gate",
    experts=(_EXPERT + "w1", _EXPERT + "w3", _EXPERT + "w2"),
)
_DEFAULTS = {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": 0}


def from_config(config: Fields) -> Spec:
    config.assume(_DEFAULTS)
    spec = mistral.from_config(config)
    n_experts = config.integer("num_local_experts", 8, most=MAX_EXPERTS)
    mixture = Mixture(
        n_experts=n_experts,
        n_chosen=config.integer("num_experts_per_tok", 2, most=n_experts),
        width=spec.ffn_width,
        renormalize=True,
        layers=frozenset(range(spec.n_layers)),
    )
    return replace(spec, architecture="mixtral", names=NAMES, mixture=mixture)
