"""Gives a model its vision tower, which is not loaded before the first image."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from nybble.backends.base import USUAL_STEP_TOKENS
from nybble.backends.cpu import CpuBackend, Workers
from nybble.backends.cpu.layouts import choose_storage, packed_bytes
from nybble.backends.cpu.steps import step_tokens, working_bytes
from nybble.checkpoints import Checkpoint
from nybble.engine.batching import MAX_OUTPUTS
from nybble.engine.cache import Account
from nybble.engine.cache.budget import WEIGHTS
from nybble.errors import NybbleError, ResourceError
from nybble.loading.config import ResolvedConfig
from nybble.loading.options import LoadOptions
from nybble.machine import format_bytes
from nybble.models.plan import Plan
from nybble.text import Tokenizer
from nybble.vision.family import ImageFamily
from nybble.vision.finding import find_family
from nybble.vision.reader import Vision


def image_family(
    checkpoint: Checkpoint, tokenizer: Tokenizer, width: int, options: LoadOptions
) -> ImageFamily | str:
    """How the model reads images, or why it cannot. Text needs neither, so that is no error."""
    try:
        family = find_family(checkpoint, tokenizer, width, options.mmproj, options.image_tokens)
    except NybbleError as error:
        if options.mmproj is not None:
            raise
        return str(error)
    return family


def least_step_tokens(family: ImageFamily | str) -> int:
    """An image whose tokens see one another must fit in a step beside other callers' tokens."""
    if isinstance(family, str) or not family.bidirectional:
        return 0
    return family.most_tokens + MAX_OUTPUTS


def with_room_for_images(config: ResolvedConfig, family: ImageFamily | str) -> ResolvedConfig:
    """A back end sizes its buffers by the Plan, and they cannot grow for a longer step."""
    if (n_tokens := least_step_tokens(family)) <= USUAL_STEP_TOKENS:
        return config
    return replace(config, plan=replace(config.plan, max_rows=n_tokens))


def start_vision(
    family: ImageFamily,
    tokenizer: Tokenizer,
    config: ResolvedConfig,
    options: LoadOptions,
    workers: Workers,
    account: Account | None,
    give_way: Callable[[int], None],
) -> Vision:
    is_exact = options.quant == "none" or (config.quant, options.activations) == ("none", "float")
    start = partial(
        _start_tower,
        quant="none" if is_exact else "int8",
        activations=options.activations,
        workers=workers,
        cpus=config.threads.cpus,
        account=account,
        give_way=give_way,
    )
    ids = {text: token for token, text in tokenizer.added_tokens.items()}
    return Vision(family, ids.get(family.filler, 0), start)


def _start_tower(
    plan: Plan,
    *,
    quant: str,
    activations: str,
    workers: Workers,
    cpus: frozenset[int] | None,
    account: Account | None,
    give_way: Callable[[int], None],
) -> CpuBackend:
    storages = choose_storage(plan, quant, activations)
    n_bytes = packed_bytes(storages) + working_bytes(plan, step_tokens(plan))
    if account is not None and not account.claim(WEIGHTS, account.weight_bytes + n_bytes):
        raise ResourceError(
            f"The vision tower needs {format_bytes(n_bytes)}, which the memory budget cannot spare "
            "now. Raise memory_budget, or lower image_tokens."
        )
    give_way(n_bytes)
    return CpuBackend(
        plan, quant=quant, activations=activations, workers=workers, cpus=cpus, storages=storages
    )
