"""From a model's name and the load options to a running engine."""

from __future__ import annotations

import os
from dataclasses import dataclass
from time import perf_counter

from nybble.backends.base import Backend
from nybble.backends.cpu import CpuBackend, choose_isa, kv_bytes_per_token, packed_bytes
from nybble.backends.cpu.costs import Costs, count_costs
from nybble.checkpoints import Checkpoint, open_checkpoint
from nybble.engine.checks import choice, show, whole_number
from nybble.engine.engine import Engine
from nybble.engine.model import Model
from nybble.errors import OptionError
from nybble.machine import (
    ThreadChoice,
    available_memory,
    default_threads,
    format_bytes,
    parse_bytes,
    usable_cpus,
)
from nybble.models import build_plan, count_parameters, describe, describe_config
from nybble.models.plan import Plan
from nybble.models.spec import Spec
from nybble.reporting import say_once
from nybble.text import Tokenizer, choose_template, tokenizer_from_folder, tokenizer_from_gguf

QUANTS = ("auto", "none", "int8", "int4")
ACTIVATIONS = ("int8", "float")
KV_TYPES = ("float16", "int8")
MAX_THREADS = 1024
MAX_CONTEXT = 2**24  # rotary angles take positions as float32, which is exact up to here
_INT4_FROM_PARAMETERS = 1_000_000_000
_CACHE_SHARE_OF_FREE_MEMORY = 0.8
_DEFAULT_SAVED_BYTES = 512_000_000


@dataclass(frozen=True)
class Settings:
    """What loading chose."""

    quant: str  # applied to float matrices; "none" for a quantized checkpoint
    activations: str
    kv: str
    isa: str
    threads: int
    threads_reason: str
    context: int
    has_chat_template: bool
    load_seconds: float
    n_vocab: int
    weight_bytes: int  # in memory
    costs: Costs


def load(
    model: str | os.PathLike[str],
    *,
    quant: object,
    activations: object,
    kv: object,
    threads: object,
    context: object,
    cache_budget: int | str | None,
    chat_template: str | os.PathLike[str] | None,
) -> tuple[Model, Settings]:
    """Everything that can be refused is checked before the weights are read."""
    started = perf_counter()
    if not isinstance(model, str | os.PathLike):
        raise OptionError(f"model must be a hub name or a path, not {show(model)}.")
    quant = choice("quant", quant, QUANTS)
    activations = choice("activations", activations, ACTIVATIONS)
    kv = choice("kv", kv, KV_TYPES)
    thread_choice = _choose_threads(threads)
    asked_context = None if context is None else whole_number("context", context, 1, MAX_CONTEXT)
    budget = None if cache_budget is None else parse_bytes(cache_budget, "cache_budget")
    if not isinstance(chat_template, str | os.PathLike | None):
        raise OptionError(
            f"chat_template must be a name, a file or Jinja text, not {show(chat_template)}."
        )
    choose_isa()

    with open_checkpoint(model, check_config=describe_config) as checkpoint:
        spec = describe(checkpoint)
        plan = build_plan(spec, checkpoint)
        chosen_quant = resolve_quant(quant, checkpoint, count_parameters(plan), activations)
        context = _choose_context(asked_context, spec, checkpoint.name)
        tokenizer = read_tokenizer(checkpoint)
        template = choose_template(chat_template, tokenizer)
        if quant == "auto" and chosen_quant != "none":
            say_once(
                f"quantizing {checkpoint.name} to {chosen_quant}. "
                'Set quant to "none" to keep its weights as they are.'
            )
        _warn_if_too_large(checkpoint.name, plan, chosen_quant, kv, context, budget)
        costs = count_costs(plan, chosen_quant, kv)
        backend = CpuBackend(
            plan, quant=chosen_quant, activations=activations, threads=thread_choice.count, kv=kv
        )
        try:
            engine = Engine(backend, *_page_limits(backend, budget))
        except BaseException:
            backend.close()
            raise
        loaded = Model(
            name=checkpoint.name,
            engine=engine,
            tokenizer=tokenizer,
            template=template,
            context=context,
            end_tokens=checkpoint.end_tokens | tokenizer.end_tokens,
            sampling_defaults=dict(checkpoint.sampling_defaults),
        )
    return loaded, Settings(
        quant=chosen_quant,
        activations=activations,
        kv=kv,
        isa=backend.isa,
        threads=backend.threads,
        threads_reason=thread_choice.reason,
        context=context,
        has_chat_template=template is not None,
        load_seconds=perf_counter() - started,
        n_vocab=backend.n_vocab,
        weight_bytes=backend.weight_bytes,
        costs=costs,
    )


def resolve_quant(
    quant: str, checkpoint: Checkpoint, n_parameters: int, activations: str = "int8"
) -> str:
    """What happens to the float matrices: "none", "int8" or "int4". Says nothing."""
    quant = choice("quant", quant, QUANTS)
    if checkpoint.is_quantized:
        if quant not in ("auto", "none"):
            raise OptionError(
                f"{checkpoint.name} is already quantized, and quantizing it again to {quant} "
                "would lose quality. Leave quant out, or load the float checkpoint."
            )
        return "none"
    if quant == "auto" and activations == "float" and checkpoint.format == "gguf":
        return "none"  # exact activations on any GGUF file give that file's exact logits
    if quant == "auto":
        return "int8" if n_parameters < _INT4_FROM_PARAMETERS else "int4"
    return quant


def _choose_threads(threads: object) -> ThreadChoice:
    if threads is None:
        return default_threads()
    count = whole_number("threads", threads, 1, MAX_THREADS)
    if count > (n_cpus := usable_cpus()):
        say_once(
            f"{count} threads were asked for, but this process can use only {n_cpus} "
            f"CPU{'s' * (n_cpus != 1)}. Fewer threads will be faster."
        )
    return ThreadChoice(count, "the threads option")


def _choose_context(asked: int | None, spec: Spec, name: str) -> int:
    trained = spec.context
    if asked is None:
        return min(trained, MAX_CONTEXT)
    if asked > trained:
        if spec.max_context is not None:
            raise OptionError(
                f"context is {asked}, but {name} has learned only {trained} positions. "
                f"Use {trained} or less."
            )
        say_once(
            f"context is {asked}, but {name} was trained on {trained} tokens. "
            "Expect poor text beyond that."
        )
    return asked


def read_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    if checkpoint.format == "gguf":
        return tokenizer_from_gguf(checkpoint.config)
    return tokenizer_from_folder(checkpoint.path)


def _warn_if_too_large(
    name: str, plan: Plan, quant: str, kv: str, context: int, budget: int | None
) -> None:
    free, weights = available_memory(), packed_bytes(plan, quant)
    token_bytes = kv_bytes_per_token(plan, kv)
    cache = context * token_bytes if budget is None else min(context * token_bytes, budget)
    if weights + cache <= free:
        return
    n_fitting = int((free - weights) * _CACHE_SHARE_OF_FREE_MEMORY) // token_bytes
    fix = f"A context of {n_fitting} fits" if n_fitting > 0 else "Use fewer bits or a smaller model"
    say_once(
        f"{name} needs {format_bytes(weights)} for weights and {format_bytes(cache)} for a full "
        f"context, but {format_bytes(free)} is free. {fix}."
    )


def _page_limits(backend: Backend, budget: int | None) -> tuple[int, int]:
    """The most pages in all, and the most that only hold saved prefixes."""
    if budget is None:
        n_pages = int(available_memory() * _CACHE_SHARE_OF_FREE_MEMORY) // backend.page_bytes
        return max(n_pages, 1), _DEFAULT_SAVED_BYTES // backend.page_bytes
    if budget < backend.page_bytes:
        raise OptionError(
            f"cache_budget is {budget} bytes, but one page of {backend.page_tokens} tokens takes "
            f"{backend.page_bytes} for this model. Raise it or leave it out."
        )
    return budget // backend.page_bytes, budget // backend.page_bytes
