"""Logits from transformers in float32, and the ways to compare ours with them."""

from pathlib import Path

import numpy as np

# Limits on `relative_error` for tiny models. A float16 KV cache rounds by 2^-11, and a correct
# simulation of it is up to 1.1e-3 away; int8 activations are up to 0.044 away. A wrong trait or
# layout is 0.2 or more away.
FLOAT_TOLERANCE = 2e-3
INT8_TOLERANCE = 0.08


def relative_error(logits, expected):
    """The root mean square of the difference, over the deviation of the expected logits."""
    assert logits.shape == expected.shape
    return float(np.sqrt(np.mean((logits.astype("float64") - expected) ** 2)) / expected.std())


def mean_kl(logits, expected):
    """KL(expected || logits) in nats, averaged over the positions."""
    assert logits.shape == expected.shape
    total = 0.0
    for row, expected_row in zip(logits, expected, strict=True):
        log_p, log_q = _log_softmax(expected_row), _log_softmax(row)
        total += np.sum(np.exp(log_p) * (log_p - log_q))
    return float(total / len(logits))


def random_tokens(n_tokens, n_vocab=256, seed=0):
    return np.random.default_rng(seed).integers(0, n_vocab, n_tokens).tolist()


def reference_logits(folder, tokens):
    """[len(tokens), n_vocab] for a model folder, every weight of which must be in its files."""
    import torch
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"]
    return run_model(model, tokens)


def gguf_reference_logits(path, tokens, **config):
    """As reference_logits, on the weights that the gguf package dequantizes from a Llama file.

    `config` adds what transformers' config needs beyond the sizes, such as RoPE scaling.
    """
    import gguf
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    reader = gguf.GGUFReader(Path(path))
    stored = {tensor.name: tensor for tensor in reader.tensors}

    def field(key):
        return reader.fields[f"llama.{key}"].contents()

    head_size = field("rope.dimension_count")
    settings = LlamaConfig(
        vocab_size=int(stored["token_embd.weight"].shape[1]),
        hidden_size=field("embedding_length"),
        intermediate_size=field("feed_forward_length"),
        num_hidden_layers=field("block_count"),
        num_attention_heads=field("attention.head_count"),
        num_key_value_heads=field("attention.head_count_kv"),
        head_dim=head_size,
        max_position_embeddings=field("context_length"),
        rms_norm_eps=field("attention.layer_norm_rms_epsilon"),
        rope_theta=field("rope.freq_base"),
        attn_implementation="eager",
        **config,
    )
    model = LlamaForCausalLM(settings)
    stored.setdefault("output.weight", stored["token_embd.weight"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, settings.num_hidden_layers)
    for name, parameter in model.named_parameters():
        tensor = stored[names.get_name(name, try_suffixes=(".weight", ".bias"))]
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        if "q_proj" in name or "k_proj" in name:  # adjacent rotary pairs go back to halves
            values = values.reshape(-1, head_size // 2, 2, *values.shape[1:]).swapaxes(1, 2)
        parameter.data = torch.tensor(values.reshape(parameter.shape))
    return run_model(model, tokens)


def run_model(model, tokens):
    import torch

    with torch.inference_mode():
        return model.eval()(torch.tensor([list(tokens)])).logits[0].numpy()


def _log_softmax(logits):
    shifted = logits.astype("float64") - logits.max()
    return shifted - np.log(np.exp(shifted).sum())
