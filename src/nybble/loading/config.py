"""Working out what loading a checkpoint would do, and refusing what it could not."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, cast

from nybble.backends.base import USUAL_STEP_TOKENS, Backend, CacheGroup
from nybble.backends.cpu import CpuBackend
from nybble.backends.cpu.cache import cache_groups, state_bytes
from nybble.backends.cpu.costs import Costs, count_costs
from nybble.backends.cpu.layouts import FLOAT_LAYOUTS, Storages, choose_storage, packed_bytes
from nybble.backends.cpu.steps import step_tokens, working_bytes
from nybble.checkpoints import Checkpoint
from nybble.engine.cache import Footprint
from nybble.errors import OptionError
from nybble.loading.options import MAX_CONTEXT, LoadOptions
from nybble.machine import ThreadChoice, format_bytes, place_threads, total_memory
from nybble.models import build_plan, describe
from nybble.models.blocks.mixture import Mixture
from nybble.models.plan import Plan
from nybble.models.sparsity import with_sparsity
from nybble.models.spec import Spec
from nybble.reporting import say_once
from nybble.text import Tokenizer, tokenizer_from_folder, tokenizer_from_gguf

if TYPE_CHECKING:
    from nybble.loading.lora import LoraConfig
    from nybble.loading.mtp import MtpConfig

CACHE_SHARE_OF_FREE_MEMORY = 0.8
USEFUL_CONTEXT = 2048  # A model fits only if this many tokens fit beside its weights.
_MODEL_SHARE_OF_MEMORY = 0.8  # The rest is left to the system and other programs.
# quant="auto" tries these in turn. int2 is left out, because uncalibrated it writes nonsense.
_AUTO_QUANTS = ("int8", "int6", "int5", "int4", "int3")
_OVERSIZED_QUANT = "int4"  # Weights that are read from disk anyway gain little from fewer bits.


@dataclass(frozen=True)
class ResolvedConfig:
    """What loading a checkpoint would do. Working it out reads no weights."""

    spec: Spec
    plan: Plan
    quant: str
    storages: Storages
    costs: Costs
    context: int
    threads: ThreadChoice
    weight_bytes: int
    cache_bytes: int  # for a full context, within the budget
    footprint: Footprint
    host_bytes: int  # as in LoadOptions
    mtp: MtpConfig | None = None  # `with_mtp` adds it, and counts it in `weight_bytes`.
    adapters: tuple[LoraConfig, ...] = ()  # `with_lora` does the same for these.

    @property
    def fixed_bytes(self) -> int:
        """The weights, and what a long step takes beyond the slack that is left for a usual one."""
        n_tokens = min(step_tokens(self.plan), self.context)
        if n_tokens <= USUAL_STEP_TOKENS:
            return self.weight_bytes
        usual_bytes = working_bytes(self.plan, USUAL_STEP_TOKENS)
        return self.weight_bytes + working_bytes(self.plan, n_tokens) - usual_bytes

    def fitting_context(self, free_bytes: int, *others: ResolvedConfig) -> int:
        """The longest context that fits, when `others` are loaded too and hold the same tokens."""
        room = free_bytes - sum(config.fixed_bytes for config in (self, *others))

        def bytes_for(n_tokens: int) -> int:
            return sum(config.footprint.bytes_for(n_tokens) for config in (self, *others))

        lengths = range(1, MAX_CONTEXT + 1)
        return bisect_right(lengths, room * CACHE_SHARE_OF_FREE_MEMORY, key=bytes_for)


class _CacheSizes(NamedTuple):
    """The part of a Backend that a Footprint measures, which is known before loading."""

    groups: tuple[CacheGroup, ...]
    state_bytes: int
    max_step_tokens: int
    page_tokens: int = CpuBackend.page_tokens
    segment_tokens: int = CpuBackend.segment_tokens


def plan_footprint(plan: Plan, kv: str) -> Footprint:
    sizes = _CacheSizes(cache_groups(plan, kv), state_bytes(plan), step_tokens(plan))
    return Footprint(cast(Backend, sizes))


def model_room() -> float:
    """The bytes that a model may take of this machine's memory."""
    return _MODEL_SHARE_OF_MEMORY * total_memory()


def resolve_config(checkpoint: Checkpoint, options: LoadOptions) -> ResolvedConfig:
    spec = describe(checkpoint)
    if spec.pooler:
        options = replace(options, sparsity=None)  # Only the tokens of a reply skip weights.
    if options.sparsity:
        _check_sparse_model(spec, checkpoint.name)
    context = _choose_context(options.context, spec, checkpoint.name)
    plan = build_plan(spec, checkpoint, context, predictors=options.sparsity != 0)
    if options.sparsity:
        plan = with_sparsity(plan, options.sparsity)
    quant = _choose_quant(checkpoint, plan, options)
    storages = choose_storage(plan, quant, options.activations)
    if options.sparsity and options.activations == "float":
        _check_float_weights(plan, storages, checkpoint)
    weight_bytes, costs = packed_bytes(storages), count_costs(plan, storages, options.kv)
    footprint = plan_footprint(plan, options.kv)
    cache_bytes = footprint.bytes_for(context)
    if options.cache_budget is not None:
        cache_bytes = min(cache_bytes, options.cache_budget)
    threads = place_threads(options.threads, weight_bytes)
    return ResolvedConfig(
        spec,
        plan,
        quant,
        storages,
        costs,
        context,
        threads,
        weight_bytes,
        cache_bytes,
        footprint,
        options.host_bytes,
    )


def _choose_quant(checkpoint: Checkpoint, plan: Plan, options: LoadOptions) -> str:
    """What happens to the float matrices: any of QUANTS but "auto"."""
    quant = options.quant
    if checkpoint.is_quantized:
        if quant not in ("auto", "none"):
            raise OptionError(
                f"{checkpoint.name} is already quantized, and quantizing it again to {quant} "
                "would lose quality. Leave quant out, or load the float checkpoint.",
                field="quant",
            )
        return "none"
    if quant != "auto":
        return quant
    if options.activations == "float" and checkpoint.format == "gguf":
        return "none"  # Exact activations on any GGUF file give that file's exact logits.
    # Free memory plays no part, so one machine always gives a model the same weights.
    room = model_room()
    cache_bytes = plan_footprint(plan, LoadOptions.kv).bytes_for(USEFUL_CONTEXT)
    for quant in _AUTO_QUANTS:
        storages = choose_storage(plan, quant, options.activations)
        if packed_bytes(storages) + cache_bytes <= room:
            return quant
    return _OVERSIZED_QUANT


def announce_quant(checkpoint: Checkpoint, options: LoadOptions, config: ResolvedConfig) -> None:
    if options.quant != "auto" or config.quant == "none":
        return
    if config.quant == _AUTO_QUANTS[0]:
        rest = '. Set quant to "none" to keep its weights as they are.'
    else:
        rest = (
            f", because {_AUTO_QUANTS[0]} would not fit in this machine's "
            f"{format_bytes(total_memory())}. That costs quality. A copy made by "
            "`nybble quantize` loses less."
        )
    say_once(f"quantizing {checkpoint.name} to {config.quant}{rest}")


def read_tokenizer(checkpoint: Checkpoint, *, in_child: bool = False) -> Tokenizer:
    """`in_child` gives it a process of its own, so that building it holds up no other thread."""
    build = partial(tokenizer_from_folder, checkpoint.path)
    if checkpoint.format == "gguf":
        build = partial(tokenizer_from_gguf, checkpoint.config)
    if not in_child:
        return build()
    from nybble.text.process import build_in_child

    return build_in_child(build)


def _choose_context(asked: int | None, spec: Spec, name: str) -> int:
    trained = spec.longest_context
    if asked is None:
        return min(spec.default_context, MAX_CONTEXT)
    if spec.is_encoder:  # A server's one setting is also its language models', so it may be huge.
        return min(asked, trained)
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


def _check_sparse_model(spec: Spec, name: str) -> None:
    if spec.blocks(Mixture):
        raise OptionError(
            f"sparsity does not work on {name}, whose experts already leave most weights unread. "
            "Leave sparsity out."
        )
    if spec.has_predictors:
        raise OptionError(
            f"{name} has predictors, which choose the weights to skip. Leave sparsity out to use "
            "them, or set it to 0 to switch them off."
        )


def _check_float_weights(plan: Plan, storages: Storages, checkpoint: Checkpoint) -> None:
    sparse = (linear for linear in plan.linears if linear.sparsity)
    tensors = (t for op in sparse for each in op.projections for t in (each.weight, each.gate) if t)
    if any(storages[tensor].layout not in FLOAT_LAYOUTS for tensor in tensors):
        other_fix = "" if checkpoint.is_quantized else ', or set quant to "none"'
        raise OptionError(
            'With activations="float", quantized weights are all read whatever the sparsity. '
            f"Leave out one of the two{other_fix}."
        )
