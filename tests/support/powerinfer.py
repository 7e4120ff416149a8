"""Tiny PowerInfer files, and their arithmetic in float64, as PowerInfer's graphs define it."""

from typing import NamedTuple

import gguf
import numpy as np

from support.tiny import N_TOKENS, gguf_metadata, write_gguf

ARCHITECTURES = ["llama", "bamboo", "falcon", "falcon-40b", "opt"]
WIDTH, FFN_WIDTH, N_HEADS, HEAD_SIZE, CONTEXT, RANKS = 64, 160, 4, 16, 96, (32, 64)
EPSILON = 1e-5


def tiny_powerinfer(path, architecture="llama", kind="F16", threshold=None, edit=None, keys=None):
    """Returns its tensors in float64, as `gguf` reads them back."""
    family, tensors = architecture.removesuffix("-40b"), _draw_tensors(architecture)
    if edit:
        edit(tensors)
    entries = _metadata(family) | {"powerinfer.sparse_threshold": threshold} | (keys or {})
    write_gguf(path, entries, tensors, kind=kind)
    stored = {
        tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type).astype("float64")
        for tensor in gguf.GGUFReader(path).tensors
    }
    with path.open("r+b") as file:
        file.write(b"PWRI")
    return stored


def _metadata(family):
    config = dict.fromkeys(["num_hidden_layers", "num_key_value_heads"], 2) | {
        "hidden_size": WIDTH,
        "intermediate_size": FFN_WIDTH,
        "num_attention_heads": N_HEADS,
        "max_position_embeddings": CONTEXT,
        "rms_norm_eps": EPSILON,
        "vocab_size": N_TOKENS,
        "bos_token_id": 256,
        "eos_token_id": 256,
    }
    entries = {k.replace("llama.", f"{family}."): v for k, v in gguf_metadata(config).items()}
    entries["general.architecture"] = family
    if family in ("falcon", "opt"):
        del entries["tokenizer.ggml.pre"], entries["tokenizer.ggml.add_bos_token"]
        del entries[f"{family}.attention.layer_norm_rms_epsilon"]
    if family == "falcon":
        entries["falcon.attention.layer_norm_epsilon"] = EPSILON
        entries["falcon.tensor_data_layout"] = "jploski"
    if family == "opt":
        entries = {k: v for k, v in entries.items() if ".rope." not in k and "_kv" not in k}
        entries["opt.context_length"] = 2050
    return entries


def _draw_tensors(architecture):
    rng, tensors = np.random.default_rng(0), {}
    is_opt, is_falcon = architecture == "opt", architecture.startswith("falcon")

    def matrix(stem, *shape, deviation=WIDTH**-0.5, n_bias=0):
        tensors[f"{stem}.weight"] = rng.normal(0, deviation, shape).astype("float32")
        if is_opt and n_bias:
            tensors[f"{stem}.bias"] = rng.normal(0, 0.3, n_bias).astype("float32")

    def norm(stem):
        tensors[f"{stem}.weight"] = rng.uniform(0.5, 1.5, WIDTH).astype("float32")
        if is_opt or is_falcon:
            tensors[f"{stem}.bias"] = rng.normal(0, 0.3, WIDTH).astype("float32")

    matrix("token_embd", N_TOKENS, WIDTH, deviation=1)
    norm("output_norm")
    if is_opt:
        matrix("position_embd", CONTEXT + 2, WIDTH, deviation=1)
    else:
        matrix("output", N_TOKENS, WIDTH)
    kv_width = WIDTH if is_opt else 2 * HEAD_SIZE
    for layer, rank in enumerate(RANKS):
        at = f"blk.{layer}."
        norm(at + "attn_norm")
        if is_falcon:
            matrix(at + "attn_qkv", WIDTH + 2 * kv_width, WIDTH)
        else:
            for name, size in (("q", WIDTH), ("k", kv_width), ("v", kv_width)):
                matrix(f"{at}attn_{name}", size, WIDTH, n_bias=size)
        if architecture != "falcon":
            norm(at + ("attn_norm_2" if is_falcon else "ffn_norm"))
        matrix(at + "attn_output", WIDTH, WIDTH, n_bias=WIDTH)
        if not (is_opt or is_falcon):
            matrix(at + "ffn_gate", FFN_WIDTH, WIDTH)
        matrix(at + "ffn_up", FFN_WIDTH, WIDTH, n_bias=FFN_WIDTH)
        matrix(at + "ffn_down_t", FFN_WIDTH, WIDTH, n_bias=WIDTH)
        matrix(at + "fc1", rank, WIDTH)
        matrix(at + "fc2", FFN_WIDTH, rank)
    return tensors


class Reference(NamedTuple):
    logits: np.ndarray
    hidden: np.ndarray  # [n_layers, n_tokens, FFN_WIDTH]
    scores: np.ndarray  # likewise


def reference(tensors, architecture, tokens, threshold=-np.inf):
    is_opt, is_falcon = architecture == "opt", architecture.startswith("falcon")

    def linear(stem, x):
        return x @ tensors[f"{stem}.weight"].T + tensors.get(f"{stem}.bias", 0)

    def norm(stem, x):
        x = x - x.mean(-1, keepdims=True) if is_opt or is_falcon else x
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + EPSILON)
        return x * tensors[f"{stem}.weight"] + tensors.get(f"{stem}.bias", 0)

    x, all_hidden, all_scores = tensors["token_embd.weight"][tokens], [], []
    if is_opt:
        x = x + tensors["position_embd.weight"][2 : 2 + len(tokens)]
    for at in (f"blk.{layer}." for layer in range(len(RANKS))):
        normed = norm(at + ("attn_norm_2" if architecture == "falcon-40b" else "attn_norm"), x)
        if is_falcon:
            qkv = np.split(linear(at + "attn_qkv", normed), [WIDTH, WIDTH + 2 * HEAD_SIZE], axis=1)
        else:
            qkv = [linear(f"{at}attn_{name}", normed) for name in "qkv"]
        q, k, v = (part.reshape(len(tokens), -1, HEAD_SIZE) for part in qkv)
        if not is_opt:
            q, k = (_rotate(part, adjacent=not is_falcon) for part in (q, k))
        after_attention = x + linear(at + "attn_output", _attend(q, k, v))
        stream = x if is_falcon else after_attention
        scores = linear(at + "fc2", linear(at + "fc1", stream).clip(0))
        normed = norm(at + ("attn_norm" if is_falcon else "ffn_norm"), stream)
        hidden = linear(at + "ffn_up", normed)
        if architecture != "llama":
            hidden = hidden.clip(0)
        if architecture in ("llama", "bamboo"):
            hidden = hidden * linear(at + "ffn_gate", normed).clip(0)
        hidden = np.where(scores < threshold, 0, hidden)
        down = hidden @ tensors[at + "ffn_down_t.weight"] + tensors.get(at + "ffn_down_t.bias", 0)
        x = after_attention + down
        all_hidden.append(hidden)
        all_scores.append(scores)
    logits = linear("token_embd" if is_opt else "output", norm("output_norm", x))
    return Reference(logits, np.array(all_hidden), np.array(all_scores))


def _rotate(heads, adjacent):
    half = HEAD_SIZE // 2
    angles = np.arange(len(heads))[:, None, None] * 1e4 ** (-np.arange(half) / half)
    first, second = (np.s_[::2], np.s_[1::2]) if adjacent else (np.s_[:half], np.s_[half:])
    turned = (heads[..., first] + 1j * heads[..., second]) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag], axis=-1)


def _attend(q, k, v):
    k, v = (np.repeat(part, N_HEADS // part.shape[1], axis=1) for part in (k, v))
    weights = np.tril(np.exp(np.einsum("qhd,khd->hqk", q, k) / np.sqrt(HEAD_SIZE)))
    weights /= weights.sum(-1, keepdims=True)
    return np.einsum("hqk,khd->qhd", weights, v).reshape(len(q), WIDTH)
