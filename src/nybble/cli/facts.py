"""What `nybble inspect` reports, under the keys of its JSON."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from nybble.backends.cpu import available_isas, choose_isa, kv_bytes_per_token, packed_bytes
from nybble.checkpoints import open_checkpoint
from nybble.checkpoints.tensor import Tensor
from nybble.loading import read_tokenizer, resolve_quant
from nybble.machine import available_memory, default_threads, place_threads
from nybble.models import build_plan, count_parameters, describe, describe_config


def gather_facts(model: str, quant: str) -> dict[str, Any]:
    """Reads headers, norms and the tokenizer, and refuses what loading would refuse in them."""
    with open_checkpoint(model, check_config=describe_config) as checkpoint:
        spec = describe(checkpoint)
        plan = build_plan(spec, checkpoint)
        n_parameters = count_parameters(plan)
        quant = resolve_quant(quant, checkpoint, n_parameters)
        tokenizer = read_tokenizer(checkpoint)
        weight_bytes = packed_bytes(plan, quant)
        threads = place_threads(default_threads(), weight_bytes)
        window, mixture = spec.window, spec.mixture
        return {
            "name": checkpoint.name,
            "path": str(checkpoint.path),
            "format": checkpoint.format,
            "architecture": spec.architecture,
            "parameters": n_parameters,
            "layers": spec.n_layers,
            "width": spec.width,
            "ffn_width": spec.ffn_width,
            "heads": spec.n_heads,
            "kv_heads": spec.n_kv_heads,
            "head_size": spec.head_size,
            "context": spec.default_context,
            "longest_context": spec.longest_context,
            "positions": "rope" if spec.rope else "alibi" if spec.alibi else "learned",
            "rope": spec.rope and {"kind": spec.rope.kind, "theta": spec.rope.theta},
            "window": window and {"tokens": window.length, "layers": len(window.layers)},
            "experts": mixture
            and {"count": mixture.n_experts, "chosen": mixture.n_chosen, "width": mixture.width},
            "vocabulary": spec.n_vocab,
            "tied_head": spec.tied_head,
            "tokenizer_tokens": tokenizer.n_tokens,
            "end_tokens": sorted(checkpoint.end_tokens | tokenizer.end_tokens),
            "chat_template": tokenizer.chat_template,
            "sampling": checkpoint.sampling_defaults,
            "tensor_types": _tally(checkpoint.tensors.values()),
            "quant": quant,
            "weight_bytes": weight_bytes,
            "kv_bytes_per_token": kv_bytes_per_token(plan),
            "kv_bytes": kv_bytes_per_token(plan) * spec.default_context,
            "available_bytes": available_memory(),
            "isa": choose_isa(),
            "available_isas": available_isas(),
            "threads": threads.count,
            "threads_reason": threads.reason,
        }


def _tally(tensors: Iterable[Tensor]) -> dict[str, dict[str, int]]:
    """By encoding, the one with the most bytes first."""
    shares: dict[str, dict[str, int]] = {}
    for tensor in tensors:
        share = shares.setdefault(tensor.encoding, {"tensors": 0, "bytes": 0})
        share["tensors"] += 1
        share["bytes"] += tensor.n_bytes
    return dict(sorted(shares.items(), key=lambda item: -item[1]["bytes"]))
