"""`generate`: reads a batch's tokens in step, and shows them to streamers and stopping criteria."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from nybble.compat.causal.drawing import Processed, Streams
from nybble.compat.causal.processors import Processor, build_processors, needs_processors
from nybble.compat.causal.rows import Past, read_batch
from nybble.compat.causal.settings import Settings, length_limits
from nybble.errors import ContextOverflowError, InputError, OptionError
from nybble.llm import LLM
from nybble.reporting import say_once


def read_prompt(input_ids: Any, attention_mask: Any, settings: Settings) -> Past:
    """With a row for each sequence to return."""
    if input_ids is None and settings["bos_token_id"] is not None:
        input_ids = torch.tensor([[settings["bos_token_id"]]])
    batch = read_batch(input_ids, attention_mask)
    ids, mask, pad = batch.ids, batch.mask, settings["pad_token_id"]
    if attention_mask is None and pad is not None and pad not in settings["eos_token_id"]:
        mask = ids != pad
    if not mask[:, -1].all():
        raise InputError(
            'A prompt ends in padding. Set tokenizer.padding_side = "left", and pass the '
            "attention_mask."
        )
    n_copies = settings["num_return_sequences"]
    return Past(ids.repeat(n_copies, axis=0), mask.repeat(n_copies, axis=0))


def build_criteria(settings: Settings, custom: Any, tokenizer: Any) -> list[Any]:
    criteria = list(custom or ())
    if settings["max_time"] is not None:
        criteria.append(transformers.MaxTimeCriteria(settings["max_time"]))
    if settings["stop_strings"]:
        if tokenizer is None:
            raise OptionError("stop_strings needs the tokenizer. Pass tokenizer= to generate().")
        criteria.append(transformers.StopStringCriteria(tokenizer, settings["stop_strings"]))
    return criteria


def generate(
    llm: LLM,
    prompt: Past,
    settings: Settings,
    *,
    processors: Sequence[Processor],
    allowed: Callable[..., Any] | None,
    criteria: list[Any],
    streamer: Any,
) -> Any:
    n_least, n_asked = length_limits(settings, prompt.get_seq_length())
    limits = n_least, min(n_asked, _room(llm, prompt))
    source: Processed | Streams
    wants_scores = settings["output_scores"] and criteria
    if processors or allowed or wants_scores or needs_processors(settings):
        chain = build_processors(settings, prompt, limits, allowed, processors)
        source = Processed(llm, prompt, settings, chain)
    else:
        source = Streams(llm, prompt, settings, limits)
    try:
        ids = _read(source, prompt, settings, limits[1], criteria, streamer)
    finally:
        for row in range(len(prompt.ids)):
            source.close(row)
    n_new = ids.shape[1] - prompt.get_seq_length()
    if n_new == limits[1] < n_asked:
        say_once("generate() stopped early, because the model's context is full.")
    if not settings["return_dict_in_generate"]:
        return torch.from_numpy(ids)
    mask = np.pad(prompt.mask, ((0, 0), (0, n_new - 1)), constant_values=True)
    output: Any = transformers.generation.GenerateDecoderOnlyOutput
    return output(
        sequences=torch.from_numpy(ids),
        scores=tuple(getattr(source, "scores", ())) or None,
        logits=tuple(getattr(source, "logits", ())) or None,
        past_key_values=Past(ids[:, :-1].copy(), mask),
    )


def _room(llm: LLM, prompt: Past) -> int:
    model, n_longest = llm._open(), int(prompt.mask.sum(axis=1).max())
    context = min(model.context, model.engine.capacity)
    if n_longest >= context:
        raise ContextOverflowError(
            f"The prompt has {n_longest} tokens, but the context holds {context}, reply included. "
            "Shorten it."
        )
    return context - n_longest


def _read(
    source: Processed | Streams,
    prompt: Past,
    settings: Settings,
    n_most: int,
    criteria: list[Any],
    streamer: Any,
) -> NDArray[np.int64]:
    """The prompt and its replies. A row that has ended is padded while the others go on."""
    ids, ends = prompt.ids, frozenset(settings["eos_token_id"])
    running = list(range(len(ids)))
    if streamer is not None:
        streamer.put(torch.from_numpy(ids.copy()))
    for _ in range(n_most):
        column = [settings["pad_token_id"] or 0] * len(ids)
        for row, token in zip(running, source.draw(ids, running), strict=True):
            column[row] = token
        ids = np.column_stack([ids, column])
        if streamer is not None:
            streamer.put(torch.tensor(column))
        ended = {row for row in running if column[row] in ends}
        for criterion in criteria:
            scores = tuple(getattr(source, "scores", ())) or None
            verdict = np.broadcast_to(
                np.asarray(criterion(torch.from_numpy(ids), scores)), len(ids)
            )
            ended.update(np.flatnonzero(verdict).tolist())
        for row in ended.intersection(running):
            source.close(row)
            running.remove(row)
        if not running:
            break
    if streamer is not None:
        streamer.end()
    return ids
