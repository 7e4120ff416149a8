"""What `nybble inspect` reports, under the keys of its JSON."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from nybble.backends.cpu import CpuBackend, available_isas, choose_isa
from nybble.checkpoints import Checkpoint, open_checkpoint
from nybble.checkpoints.tensor import Tensor
from nybble.errors import NybbleError, OptionError
from nybble.loading import (
    LoadOptions,
    ResolvedConfig,
    check_budget,
    check_options,
    read_tokenizer,
    resolve_config,
)
from nybble.loading.budget import Allotment, allot_memory
from nybble.loading.mtp import with_mtp
from nybble.loading.streaming import MEASURING_SECONDS, forecast_streaming
from nybble.loading.vision import image_family, with_room_for_images
from nybble.machine import available_memory
from nybble.measure.activations.counting import check_countable, count_firing
from nybble.measure.activations.split import summarize
from nybble.models import Spec, count_parameters, describe_config
from nybble.models.blocks.feed_forward import FeedForward
from nybble.models.firing import find_firing
from nybble.models.plan import Plan
from nybble.models.pooling.pooler import Pooler
from nybble.models.summary import summarize_layers
from nybble.text import Tokenizer


def gather_facts(
    model: str, quant: str, text: str | None = None, *, needs_firing: bool = False, **given: Any
) -> dict[str, Any]:
    """Reads headers, norms and the tokenizer, and refuses what loading would refuse in them.

    Only with the file `text`, over which it counts the neurons that fire, are the weights loaded.
    """
    options = check_options(quant=quant, **given)
    with open_checkpoint(model, check_config=describe_config) as checkpoint:
        config, tokenizer = resolve_config(checkpoint, options), read_tokenizer(checkpoint)
        config = with_mtp(checkpoint, config, options)
        spec, threads = config.spec, config.threads
        page_tokens = CpuBackend.page_tokens
        check_budget(options.cache_budget, page_tokens, config.footprint.bytes_for(1))
        if text is not None or needs_firing:
            check_countable(checkpoint.name, spec)
        counted = None if text is None else count_firing(checkpoint, spec, text, options)
        stored = find_firing(checkpoint, spec)
        firing = counted or stored
        if needs_firing and firing is None:
            raise OptionError(
                f"{checkpoint.name} has no counts to plot. Add --activations with a text file."
            )
        if options.gpu:
            gpu, allotment = _describe_gpu(checkpoint, config, options, tokenizer)
        else:
            budget, gpu = options.memory_budget, None
            allotment = allot_memory(checkpoint.name, [config], budget, available_memory())
        return {
            "name": checkpoint.name,
            "path": str(checkpoint.path),
            "format": checkpoint.format,
            "architecture": spec.architecture,
            "purpose": spec.purpose,
            "pooling": spec.pooler and _describe_pooler(spec.pooler),
            "parameters": count_parameters(config.plan),
            "layers": spec.n_layers,
            "width": spec.width,
            **summarize_layers(spec),
            "context": config.context,
            "longest_context": spec.longest_context,
            "predictors": _describe_predictors(config.plan, spec),
            "stored_counts": stored and stored.source,
            "firing": firing and summarize(firing),
            "vocabulary": spec.n_vocab,
            "tied_head": spec.head.tied,
            "tokenizer_tokens": tokenizer.n_tokens,
            "end_tokens": sorted(tokenizer.ends_with(checkpoint.end_tokens)),
            "chat_template": tokenizer.chat_template,
            "sampling": checkpoint.sampling_defaults,
            "tensor_types": _tally(checkpoint.tensors.values()),
            "quant": config.quant,
            "weight_bytes": config.weight_bytes,
            "mtp_bytes": config.mtp.n_bytes if config.mtp else 0,
            "table_bytes": sum(table.n_bytes for table in config.plan.tables_on_disk),
            "kv_bytes_per_token": config.costs.kv_bytes,
            "state_bytes": config.costs.state_bytes,
            "kv_bytes": config.cache_bytes,
            "available_bytes": available_memory(),
            "streaming": _forecast(config, allotment),
            "isa": choose_isa(),
            "available_isas": available_isas(),
            "threads": threads.count,
            "threads_reason": threads.reason,
            "gpu": gpu,
        }


def _forecast(config: ResolvedConfig, allotment: Allotment | None) -> dict[str, Any] | None:
    if allotment is None or not allotment.is_streaming:
        return None
    return asdict(forecast_streaming(config, allotment, MEASURING_SECONDS))


def _describe_gpu(
    checkpoint: Checkpoint, config: ResolvedConfig, options: LoadOptions, tokenizer: Tokenizer
) -> tuple[dict[str, Any], Allotment | None]:
    from nybble.backends.gpu.adapters import choose_adapter
    from nybble.loading.gpu import GpuPlanner

    adapter = problem = None
    try:
        adapter = choose_adapter()
    except NybbleError as error:
        problem = str(error)
    family = image_family(checkpoint, tokenizer, config.spec.width, options)
    planner = GpuPlanner(checkpoint, [with_room_for_images(config, family)], options, adapter)
    fit = planner.fit()
    facts = {
        "adapter": adapter and str(adapter),
        "problem": problem,
        "budget_bytes": fit.budget,
        "context": fit.context,
        "pool_tokens": fit.n_pages * CpuBackend.page_tokens,
        "summary": fit.placement.describe(),
        "placement": fit.placement.facts(),
    }
    return facts, planner.allot(fit, available_memory())


def _describe_pooler(pooler: Pooler) -> dict[str, Any]:
    return {
        "modes": list(pooler.modes),
        "size": pooler.size,
        "normalized": pooler.normalizes,
        "prompts": dict(pooler.prompts),
    }


def _describe_predictors(plan: Plan, spec: Spec) -> dict[str, Any] | None:
    ffn = next(iter(spec.blocks(FeedForward)), None)
    if ffn is None or ffn.predictor is None:
        return None
    projections = (linear.projections[0] for linear in plan.linears)
    ranks = [each.out.width for each in projections if each.role == "predictor_in"]
    return {
        "ranks": ranks,
        "parameters": sum(ranks) * (spec.width + ffn.width),
        "threshold": ffn.predictor.threshold,
    }


def _tally(tensors: Iterable[Tensor]) -> dict[str, dict[str, int]]:
    """By encoding, the one with the most bytes first."""
    shares: dict[str, dict[str, int]] = {}
    for tensor in tensors:
        share = shares.setdefault(tensor.encoding, {"tensors": 0, "bytes": 0})
        share["tensors"] += 1
        share["bytes"] += tensor.n_bytes
    return dict(sorted(shares.items(), key=lambda item: -item[1]["bytes"]))
