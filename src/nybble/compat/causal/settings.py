"""The settings of one `generate` call, with transformers' defaults and order of precedence."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from nybble.engine.checks import number, whole_number
from nybble.errors import InputError, OptionError

Settings = dict[str, Any]

_DEFAULT_NEW_TOKENS = 20
_DEFAULTS: Settings = {
    "do_sample": False,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "min_p": 0.0,
    "typical_p": 1.0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
    "repetition_penalty": 1.0,
    "num_return_sequences": 1,
} | dict.fromkeys(
    [
        *("max_length", "max_new_tokens", "min_length", "min_new_tokens", "max_time"),
        *("bos_token_id", "eos_token_id", "pad_token_id", "forced_eos_token_id", "stop_strings"),
        *("no_repeat_ngram_size", "bad_words_ids", "sequence_bias", "suppress_tokens"),
        *("begin_suppress_tokens", "remove_invalid_values", "renormalize_logits"),
        *("return_dict_in_generate", "output_scores", "output_logits"),
    ]
)
# Besides None, the value with which each of these does nothing.
_UNSUPPORTED: Settings = {
    "num_beams": 1,
    "num_beam_groups": 1,
    "diversity_penalty": 0,
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "token_healing": False,
    "output_attentions": False,
    "output_hidden_states": False,
} | dict.fromkeys(
    [
        *("top_h", "dola_layers", "constraints", "force_words_ids", "watermarking_config"),
        *("forced_bos_token_id", "exponential_decay_length_penalty", "assistant_ensemble_weight"),
        *("inputs_embeds", "negative_prompt_ids", "custom_generate"),
    ]
)
# They tune speed, or matter only to beams and encoders.
_WITHOUT_EFFECT = frozenset(
    [
        *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "low_memory"),
        *("compile_config", "disable_compile", "prefill_chunk_size", "synced_gpus", "lookahead"),
        *("assistant_model", "assistant_tokenizer", "num_assistant_tokens"),
        *("prompt_lookup_num_tokens", "max_matching_ngram_size"),
        *("early_stopping", "length_penalty", "decoder_start_token_id"),
    ]
)
_OFF = {"top_k": 0}


def read_settings(configs: list[Any], given: Mapping[str, Any]) -> Settings:
    """Later GenerationConfigs win over earlier ones, and `given` over all. Raises OptionError."""
    if unknown := sorted(given.keys() - {*_DEFAULTS, *_UNSUPPORTED, *_WITHOUT_EFFECT}):
        raise OptionError(f"generate() has no argument {unknown[0]!r}. Check its spelling.")
    settings = dict(_DEFAULTS)
    for config in filter(None, configs):
        stated = config.to_diff_dict()
        settings |= {key: getattr(config, key) for key in stated if stated[key] is not None}
    for key, value in given.items():
        settings[key] = _OFF.get(key, _DEFAULTS.get(key)) if value is None else value
    for key, neutral in _UNSUPPORTED.items():
        value = settings.get(key)
        if value is not None and (neutral is None or value != neutral):
            raise OptionError(
                f"generate() does not support {key}: it decodes greedily or by sampling. "
                f"Pass {key}={neutral}."
            )
    _check_numbers(settings)
    ends = settings["eos_token_id"]
    settings["eos_token_id"] = [] if ends is None else torch.as_tensor(ends).flatten().tolist()
    if settings["pad_token_id"] is None and settings["eos_token_id"]:
        settings["pad_token_id"] = settings["eos_token_id"][0]
    return settings


def length_limits(settings: Settings, n_prompt: int) -> tuple[int, int]:
    """The fewest new tokens before an end token, and the most in all."""
    n_least, n_most = settings["min_new_tokens"], settings["max_new_tokens"]
    if n_least is None:
        n_least = max(0, (settings["min_length"] or 0) - n_prompt)
    if n_most is None:
        length = settings["max_length"]
        n_most = _DEFAULT_NEW_TOKENS if length is None else length - n_prompt
        if n_most < 1:
            raise InputError(
                f"The prompt has {n_prompt} tokens, but max_length is {length}. Set max_new_tokens."
            )
    return n_least, n_most


def _check_numbers(settings: Settings) -> None:
    for key in ("max_length", "max_new_tokens", "num_return_sequences"):
        if settings[key] is not None:
            whole_number(key, settings[key], 1, None)
    for key in ("min_length", "min_new_tokens"):
        if settings[key] is not None:
            whole_number(key, settings[key], 0, None)
    number("repetition_penalty", settings["repetition_penalty"], 1e-9, 1e9)
    if settings["do_sample"]:
        number("With do_sample=True, temperature", settings["temperature"], 1e-9, 1e9)
        whole_number("top_k", settings["top_k"], 0, None)
        for key in ("top_p", "min_p", "typical_p"):
            number(key, settings[key], 0, 1)
    elif settings["num_return_sequences"] > 1:
        raise OptionError("num_return_sequences above 1 needs do_sample=True.")
