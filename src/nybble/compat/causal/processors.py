"""transformers' own logits processors, for the settings that nybble's sampler lacks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers

from nybble.compat.causal.rows import Past
from nybble.compat.causal.settings import Settings

Processor = Callable[[Any, Any], Any]

_ONLY_HERE = (
    *("no_repeat_ngram_size", "bad_words_ids", "sequence_bias", "suppress_tokens"),
    *("begin_suppress_tokens", "forced_eos_token_id", "remove_invalid_values"),
)


def needs_processors(settings: Settings) -> bool:
    wants_rows = settings["output_scores"] or settings["output_logits"]
    filters = settings["typical_p"] < 1 or settings["epsilon_cutoff"] or settings["eta_cutoff"]
    return bool(
        any(settings[key] for key in _ONLY_HERE)
        or settings["forced_eos_token_id"] == 0
        or (settings["return_dict_in_generate"] and wants_rows)
        or (settings["do_sample"] and filters)
    )


def build_processors(
    settings: Settings,
    prompt: Past,
    limits: tuple[int, int],
    allowed: Callable[..., Any] | None,
    custom: Sequence[Processor],
) -> list[Processor]:
    """In the order in which transformers applies them."""
    library: Any = transformers
    n_prompt, ends, (n_least, n_most) = prompt.get_seq_length(), settings["eos_token_id"], limits
    chain: list[Processor] = []

    def add(kind: str, key: str, *more: Any, off: Any = None) -> None:
        if settings[key] and settings[key] != off:
            chain.append(getattr(library, kind)(settings[key], *more))

    add("SequenceBiasLogitsProcessor", "sequence_bias")
    if settings["repetition_penalty"] != 1:
        chain.append(_repetition_penalty(float(settings["repetition_penalty"]), prompt))
    add("NoRepeatNGramLogitsProcessor", "no_repeat_ngram_size")
    add("NoBadWordsLogitsProcessor", "bad_words_ids", ends or None)
    if n_least and ends:
        chain.append(library.MinLengthLogitsProcessor(n_prompt + n_least, ends))
    if allowed is not None:
        chain.append(library.PrefixConstrainedLogitsProcessor(allowed, 1))
    if (last := settings["forced_eos_token_id"]) is not None:
        chain.append(library.ForcedEOSTokenLogitsProcessor(n_prompt + n_most, last))
    if settings["remove_invalid_values"]:
        chain.append(library.InfNanRemoveLogitsProcessor())
    add("SuppressTokensLogitsProcessor", "suppress_tokens")
    add("SuppressTokensAtBeginLogitsProcessor", "begin_suppress_tokens", n_prompt)
    chain += custom
    if settings["do_sample"]:
        chain.append(library.TemperatureLogitsWarper(float(settings["temperature"])))
        add("TopKLogitsWarper", "top_k")
        if settings["top_p"] < 1:
            chain.append(library.TopPLogitsWarper(settings["top_p"]))
        add("MinPLogitsWarper", "min_p")
        add("TypicalLogitsWarper", "typical_p", off=1)
        add("EpsilonLogitsWarper", "epsilon_cutoff")
        add("EtaLogitsWarper", "eta_cutoff")
    if settings["renormalize_logits"]:
        chain.append(library.LogitNormalization())
    return chain


def _repetition_penalty(penalty: float, prompt: Past) -> Processor:
    """Padding is not penalized: it is replaced by a token that is."""
    penalize: Processor = transformers.RepetitionPenaltyLogitsProcessor(penalty)
    n_prompt = prompt.get_seq_length()
    ids = torch.from_numpy(prompt.ids)
    unpadded = torch.where(torch.from_numpy(prompt.mask), ids, ids[:, -1:])
    return lambda ids, scores: penalize(torch.hstack([unpadded, ids[:, n_prompt:]]), scores)
