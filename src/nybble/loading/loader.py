"""From a model's name to a LoadedModel."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from time import perf_counter

from nybble.backends.cpu import Workers, choose_isa, start_workers
from nybble.backends.cpu.isa import warn_of_slow_kernels
from nybble.checkpoints import open_checkpoint
from nybble.checkpoints.generation import default_options
from nybble.engine.cache import Account, MemoryBudget
from nybble.engine.checks import show
from nybble.engine.lora import LoadedLora
from nybble.errors import OptionError
from nybble.loading.budget import LEAST_LAZY_BYTES
from nybble.loading.config import ResolvedConfig, announce_quant, read_tokenizer, resolve_config
from nybble.loading.draft import open_draft, resolve_draft_config
from nybble.loading.engines import start_on_cpu, start_on_gpu
from nybble.loading.lora import with_lora
from nybble.loading.memory import fit_into_memory, open_account, prepare_memory
from nybble.loading.model import LoadedModel, LoadReport
from nybble.loading.mtp import with_mtp
from nybble.loading.options import OFF, LoadOptions
from nybble.loading.streaming import announce_streaming
from nybble.loading.vision import (
    image_family,
    least_step_tokens,
    start_vision,
    with_room_for_images,
)
from nybble.machine import ThreadChoice, available_memory, default_threads, usable_cpus
from nybble.machine.threads import find_pinning_variable
from nybble.models import describe_config
from nybble.reporting import say_once
from nybble.text import choose_template

_LEAST_CHILD_VOCABULARY = 8192  # A smaller one is built within the time of a step.


@dataclass(frozen=True)
class SharedResources:
    """What the models of a registry have in common."""

    threads: ThreadChoice
    workers: Workers
    budget: MemoryBudget
    # This unloads other models until the account has claimed so many bytes for its weights.
    make_room: Callable[[Account, int], None] = lambda account, n_bytes: None
    is_serving: bool = False  # Other models may be writing replies while this one loads.


def load(
    model: str | os.PathLike[str], options: LoadOptions, shared: SharedResources | None = None
) -> LoadedModel:
    """Everything that can be refused is checked before the weights are read."""
    started = perf_counter()
    if not isinstance(model, str | os.PathLike):
        raise OptionError(f"model must be a hub name or a path, not {show(model)}.")
    if shared is not None:
        options = replace(options, threads=shared.threads)
    isa = choose_isa()
    _warn_about_threads(options.threads, usable_cpus())
    if options.gpu:
        from nybble.backends.gpu.adapters import choose_adapter

        adapter = choose_adapter()  # This comes before any download.

    with ExitStack() as files:
        checkpoint = files.enter_context(open_checkpoint(model, check_config=describe_config))
        if options.overrides:
            checkpoint.override(options.overrides)
        config = with_lora(checkpoint, resolve_config(checkpoint, options), options)
        if shared is not None:
            config = replace(config, threads=shared.threads)
        if config.spec.pooler:  # These only speed up replies.
            options = replace(options, speculate=OFF, sparsity=None, cache_dir=None)
        if shared is None and config.weight_bytes >= LEAST_LAZY_BYTES:
            files.enter_context(prepare_memory(config, options))
        is_large = config.spec.n_vocab >= _LEAST_CHILD_VOCABULARY
        tokenizer = read_tokenizer(
            checkpoint, in_child=is_large and bool(shared and shared.is_serving)
        )
        template = choose_template(options.chat_template, tokenizer)
        config = with_mtp(
            checkpoint, config, options, shared.budget.limit_bytes if shared else None
        )
        family, vision = image_family(checkpoint, tokenizer, config.spec.width, options), None
        config = with_room_for_images(config, family)
        configs, draft_name = [config], None
        store = None
        if options.cache_dir is not None:
            from nybble.loading.disk_cache import open_store

            tower = () if isinstance(family, str) else family.files.checkpoint.files
            store = open_store([*checkpoint.files, *tower], config, options, isa)
        if options.draft_model is not None:
            draft = files.enter_context(open_draft(options.draft_model))
            configs.append(resolve_draft_config(draft, options, config, tokenizer))
            draft_name = draft.name
        announce_quant(checkpoint, options, config)
        if options.asks_for_drafts and options.sparsity:
            say_once(
                "sparsity and speculate gain little together, because each drafted token needs "
                "other weights. Time each alone and keep the faster."
            )
        allotment = streaming = None
        with ExitStack() as on_failure:
            account = None
            if not options.gpu:
                if shared is not None:
                    account = Account(shared.budget)
                    on_failure.callback(account.close)
                step = least_step_tokens(family)
                make_room = shared.make_room if shared else SharedResources.make_room
                allotment = fit_into_memory(
                    checkpoint.name, configs, options, account, make_room, step
                )
                if allotment is not None:
                    account = open_account(allotment, account)
                if allotment is not None and allotment.is_streaming:
                    streaming = announce_streaming(checkpoint.name, config, allotment)
                warn_of_slow_kernels(isa)
            workers = _workers(config, shared)
            if config.spec.is_encoder and config.quant != "none":
                from nybble.loading.encoders import calibrated

                configs = [calibrated(config, tokenizer, options.activations, workers)]
            if options.gpu:
                free_bytes = available_memory()
                if shared is not None:
                    free_bytes = min(free_bytes, shared.budget.limit_bytes)
                engine, gpu, on_gpu = start_on_gpu(
                    checkpoint, configs, options, adapter, workers, free_bytes
                )
                context, streaming = on_gpu.fit.context, on_gpu.streaming
                account = open_account(on_gpu.allotment, None) if on_gpu.allotment else None
            else:
                engine = start_on_cpu(
                    configs, options, workers, account, store, allotment, streaming
                )
                context, gpu = config.context, None
            if not isinstance(family, str):
                give_way = getattr(engine.backend, "give_way", lambda n_bytes: None)
                vision = start_vision(
                    family, tokenizer, config, options, workers, account, give_way
                )
            on_failure.pop_all()
    settings = LoadReport(
        quant=config.quant,
        activations=options.activations,
        kv=options.kv,
        isa=isa,
        threads=config.threads.count,
        threads_reason=config.threads.reason,
        context=context,
        has_chat_template=template is not None,
        load_seconds=perf_counter() - started,
        n_vocab=engine.n_vocab,
        weight_bytes=allotment.weight_bytes
        if allotment
        else sum(each.weight_bytes for each in configs),
        kv_bytes=sum(each.costs.kv_bytes for each in configs),
        state_bytes=sum(each.costs.state_bytes for each in configs),
        costs=config.costs,
        speculate=draft_name or " and ".join(engine.drafter_names) or None,
        sparsity=options.sparsity,
        gpu=gpu,
        streaming=streaming,
    )
    adapters = {each.source: LoadedLora(n, each.digest) for n, each in enumerate(config.adapters)}
    return LoadedModel(
        name=checkpoint.name,
        engine=engine,
        tokenizer=tokenizer,
        template=template,
        context=context,
        end_tokens=tokenizer.ends_with(checkpoint.end_tokens),
        sampling_defaults=default_options(
            checkpoint.sampling_defaults, is_gguf=checkpoint.format == "gguf"
        ),
        default_messages=checkpoint.default_messages,
        vision=vision,
        why_no_vision=family if isinstance(family, str) else "",
        settings=settings,
        adapters={source.name: lora for source, lora in adapters.items() if source.name},
        lora=next((lora for source, lora in adapters.items() if source.is_default), None),
        architecture=config.spec.architecture,
        pooler=config.spec.pooler,
        is_encoder=config.spec.is_encoder,
    )


def _workers(config: ResolvedConfig, shared: SharedResources | None) -> Workers:
    return shared.workers if shared else start_workers(config.threads.count, config.threads.cpus)


def _warn_about_threads(threads: ThreadChoice, n_cpus: int) -> None:
    if threads.count > n_cpus:
        say_once(
            f"{threads.count} threads were asked for, but this process can use only {n_cpus} "
            f"CPU{'s' * (n_cpus != 1)}. Fewer threads will be faster."
        )
    variable = find_pinning_variable(os.environ)
    if variable and n_cpus < (os.cpu_count() or 1) and default_threads().count == 1:
        say_once(
            f"this thread may use only one core, probably because {variable} made a library such "
            f"as torch pin it. Unset {variable}, or restore the CPU mask after that import."
        )
