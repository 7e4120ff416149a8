"""A tiny model of each family that the quantizer writes as GGUF, in sizes that llama.cpp takes."""

from functools import partial
from types import SimpleNamespace
from unittest import mock

from nybble.quantize.job import encoder, running
from nybble.quantize.job.config import read_config
from support import inkling, qwen3_5, qwen4
from support.encoders import FAMILIES, save_embedder, save_transformer
from support.families import CONFIGS, build_reference, save
from support.gguf_writing import copy_on_the_grid, plan_gguf
from support.hybrids import save_hybrid
from support.mtp import MtpModel
from support.relatives import FULL, RELATIVES, SLIDING
from support.tiny import GPT2, LLAMA, edit_json

_USUAL_SCALE = {"query_pre_attn_scalar": 32}
SQUARE_HEADS = {"linear_key_head_dim": 16}
_YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 32}
_SHARED_KV = {"layer_types": [SLIDING, SLIDING, SLIDING, FULL, SLIDING, FULL]}


def _by_transformers(config, folder):
    save(build_reference(config), folder, config)
    edit_json(folder / "tokenizer_config.json", bos_token="<|endoftext|>", add_bos_token=True)


def _like(config, **changes):
    if "text_config" in config:
        return partial(_by_transformers, config | {"text_config": config["text_config"] | changes})
    return partial(_by_transformers, config | changes)


def _hybrid(name, **changes):
    return partial(save_hybrid, name, **changes)


# Each function writes its model into a folder.
EARLIER = {
    **{name: _like(CONFIGS[name]) for name in ("llama yarn", "mixtral", "qwen2", "qwen3")},
    **{name: _like(CONFIGS[name]) for name in ("qwen3_moe", "falcon 7b", "falcon 40b", "mpt")},
    **{name: _like(CONFIGS[name], **_USUAL_SCALE) for name in ("gemma2", "gemma3")},
    "llama": _like(LLAMA, attention_bias=True, mlp_bias=True),
    "phi3": _like(CONFIGS["phi3"], sliding_window=None),
    "gpt2": _like(GPT2),
    **{name: partial(copy_on_the_grid, name) for name in ("chatglm3", "qwen1")},
}
RECENT = {
    "qwen3_5": partial(qwen3_5.tiny_qwen3_5, **SQUARE_HEADS),
    "qwen3_5_moe": partial(qwen3_5.tiny_qwen3_5, **qwen3_5.MOE, **SQUARE_HEADS),
    "qwen3_next": partial(qwen3_5.tiny_qwen3_5, **qwen3_5.NEXT, **SQUARE_HEADS),
    "qwen4": partial(qwen4.tiny_qwen4, **SQUARE_HEADS, ple_embed_dim=64),
    "inkling": partial(inkling.tiny_inkling, **inkling.SHORT | {"loop_config": None}),
    "inkling loop": partial(inkling.tiny_inkling, **inkling.SHORT),
    **{name: _like(config) for name, config in RELATIVES.items()},
    "gemma4 e": _like(RELATIVES["gemma4 e"], **_SHARED_KV),
    "gemma4 dense": _like(RELATIVES["gemma4 dense"], head_dim=32, global_head_dim=64),
    "olmo3": _like(RELATIVES["olmo3"], rope_scaling=_YARN),
    **{name: _hybrid(name) for name in ("lfm2_moe", "lfm3", "nemotron_h", "glm")},
    "gpt_oss": _hybrid("gpt_oss", rope_scaling=_YARN),  # llama.cpp always rounds the ramp's ends.
    "nemotron_h experts": _hybrid("nemotron_h experts"),
    "lfm2": _hybrid("lfm2", conv_bias=False),
    "granite hybrid": _hybrid("granite"),
    "granite hybrid experts": _hybrid("granite experts"),
    "granite 4": _hybrid("granite", layer_types=["attention"] * 2),
}
_EMBEDDER_SETTINGS = {
    "bert": {"mode": "cls"},
    "qwen3": {"mode": "lasttoken"},
    "gemma": {"dense": [(96, None), (64, None)]},
}
_RERANKER = {"auto_class": "AutoModelForSequenceClassification", "num_labels": 1}
POOLED = {
    f"{name} embedder": partial(save_embedder, family=name, **_EMBEDDER_SETTINGS.get(name, {}))
    for name in FAMILIES
} | {
    f"{name} reranker": partial(save_transformer, family=name, **_RERANKER)
    for name in ("bert", "xlm-roberta", "modernbert")
}


def with_mtp(family):
    def write(folder):
        changes = SQUARE_HEADS | ({"ple_embed_dim": 64} if family == "qwen4" else {})
        model = MtpModel(family, folder.with_name(f"{folder.name} parts"), **changes)
        model.folder.rename(folder)
        return model.gguf

    return write


def quantize(model, path, quant="Q8_0", method="rtn"):
    """The whole job but for its report, which has tests of its own."""
    config = read_config(str(model), str(path), method=method, quant=quant, threads=1)
    with mock.patch.object(running, "measure"), mock.patch.object(encoder, "WINDOW_TOKENS", 16):
        running.run_job(config)
    return path


def write_floats(model, path):
    """Every matrix is F32, so the file is the very same model."""
    source, output = plan_gguf(model)
    output = output.with_types(dict.fromkeys(output.kinds, "F32"), "floats")
    output.write(path, SimpleNamespace(vector=source.vectors.get), lambda n_bytes: None)
    assert path.stat().st_size == output.n_bytes
    return path
