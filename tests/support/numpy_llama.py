"""Tiny Llama files with their logits in float64, for places where torch is absent or too slow."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from support.reference import FLOAT_TOLERANCE, INT8_TOLERANCE, random_tokens
from support.tiny import LLAMA, llama_tensors, tiny_gguf, tiny_llama

TOKENS = random_tokens(40)  # more than a tile of any kernel set
ROPE_BASE = 10_000


class Case(NamedTuple):
    name: str
    path: Path
    options: dict  # for LLM
    expected: np.ndarray  # [len(TOKENS), n_vocab]
    tolerance: float  # on relative_error


def write_cases(folder):
    """One model in float, 8 and 4 bits. The first case is the float one."""
    import gguf

    tensors = llama_tensors(LLAMA, seed=0)
    path, expected = tiny_llama(folder / "float"), numpy_logits(tensors, TOKENS)
    cases = [
        Case("float", path, {"quant": "none"}, expected, FLOAT_TOLERANCE),
        Case("float as int8", path, {"quant": "int8"}, expected, INT8_TOLERANCE),
    ]
    for kind in (gguf.GGMLQuantizationType.Q8_0, gguf.GGMLQuantizationType.Q4_0):
        rounded = {
            name: values if values.ndim == 1 else gguf.dequantize(gguf.quantize(values, kind), kind)
            for name, values in tensors.items()
        }
        path = tiny_gguf(folder / f"{kind.name}.gguf", kind=kind.name)
        expected = numpy_logits(rounded, TOKENS)
        for activations, tolerance in [("int8", INT8_TOLERANCE), ("float", FLOAT_TOLERANCE)]:
            name = f"{kind.name}, {activations} activations"
            cases.append(Case(name, path, {"activations": activations}, expected, tolerance))
    return cases


def numpy_logits(tensors, tokens, edit_input=lambda x, name: x):
    """[len(tokens), n_vocab] for weights of the shape that tiny.LLAMA gives.

    `edit_input` sees what each of the layers' matrices is about to multiply.
    """
    n_tokens, n_heads = len(tokens), LLAMA["num_attention_heads"]
    head_size = LLAMA["hidden_size"] // n_heads
    angles = np.outer(np.arange(n_tokens), ROPE_BASE ** -(np.arange(0, head_size, 2) / head_size))
    is_past = np.tri(n_tokens, dtype=bool)

    def linear(x, name):
        return edit_input(x, name) @ tensors[f"{name}.weight"].T

    def norm(x, name):
        size = np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + LLAMA["rms_norm_eps"])
        return x / size * tensors[f"{name}.weight"]

    def heads(x):  # to [n_heads, n_tokens, head_size], with KV heads repeated
        x = x.reshape(n_tokens, -1, head_size).swapaxes(0, 1)
        return x.repeat(n_heads // len(x), axis=0)

    def rotate(x):
        a, b = np.split(x, 2, axis=-1)
        cos, sin = np.cos(angles), np.sin(angles)
        return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)

    x = tensors["model.embed_tokens.weight"][tokens].astype("float64")
    for layer in range(LLAMA["num_hidden_layers"]):
        stem = f"model.layers.{layer}"
        h = norm(x, f"{stem}.input_layernorm")
        q, k, v = (heads(linear(h, f"{stem}.self_attn.{part}_proj")) for part in "qkv")
        shares = np.exp(rotate(q) @ rotate(k).swapaxes(1, 2) / head_size**0.5) * is_past
        mixed = shares / shares.sum(axis=-1, keepdims=True) @ v
        x += linear(mixed.swapaxes(0, 1).reshape(n_tokens, -1), f"{stem}.self_attn.o_proj")
        h = norm(x, f"{stem}.post_attention_layernorm")
        gate, up = linear(h, f"{stem}.mlp.gate_proj"), linear(h, f"{stem}.mlp.up_proj")
        x += linear(gate / (1 + np.exp(-gate)) * up, f"{stem}.mlp.down_proj")
    return norm(x, "model.norm") @ tensors["lm_head.weight"].T
