"""Whether a checkpoint's own MTP layer drafts, what memory it takes, and starting it."""

from __future__ import annotations

from dataclasses import dataclass, replace

from nybble.backends.cpu import CpuBackend, Workers
from nybble.backends.cpu.layouts import Storages, choose_storage, packed_bytes
from nybble.backends.cpu.mtp import CpuMtpLayer, ModelRows
from nybble.checkpoints import Checkpoint
from nybble.engine.speculation import MtpDrafter, mtp_cache_bytes
from nybble.errors import NybbleError, OptionError
from nybble.loading.budget import resident_room
from nybble.loading.config import USEFUL_CONTEXT, ResolvedConfig, plan_footprint
from nybble.loading.options import LOOKUP, MTP, LoadOptions
from nybble.models.mtp import MtpPlan, build_mtp_plan
from nybble.reporting import say_once


@dataclass(frozen=True)
class MtpConfig:
    plan: MtpPlan
    quant: str
    storages: Storages  # of the matrices that the model itself lacks
    n_bytes: int  # of those, and of the layer's own cache


def with_mtp(
    checkpoint: Checkpoint, config: ResolvedConfig, options: LoadOptions, limit: int | None = None
) -> ResolvedConfig:
    """Add the MTP layer if it is asked for or, by default, if there is one and room for it.

    `limit` is a budget in bytes that the model shares with others.
    """
    if not options.drafts_by(MTP):
        return config
    try:
        mtp = _resolve(checkpoint, config, options)
    except NybbleError as error:
        _go_on_without(error, options)
        return config
    if mtp is None:
        if options.speculate == MTP:
            raise OptionError(
                f"{checkpoint.name} has no MTP layer that nybble can run. Leave speculate out, or "
                f'set it to "{LOOKUP}".',
                field="speculate",
            )
        return config
    weight_bytes = config.weight_bytes + mtp.n_bytes
    needed = weight_bytes + config.footprint.bytes_for(min(config.context, USEFUL_CONTEXT))
    if options.speculate != MTP and needed > (
        limit or resident_room(config, options.memory_budget)
    ):
        return config
    return replace(config, mtp=mtp, weight_bytes=weight_bytes)


def start_mtp(
    config: ResolvedConfig,
    options: LoadOptions,
    model: CpuBackend,
    workers: Workers,
    model_rows: ModelRows,
) -> MtpDrafter | None:
    """`model` is the model's share on the CPU, whose matrices the layer uses too."""
    if (mtp := config.mtp) is None:
        return None
    try:
        backend = CpuBackend(
            mtp.plan.plan,
            quant=mtp.quant,
            activations=options.activations,
            workers=workers,
            kv=options.kv,
            cpus=config.threads.cpus,
            storages=mtp.storages,
            shares_with=model,
        )
    except NybbleError as error:
        _go_on_without(error, options)
        return None
    return MtpDrafter(CpuMtpLayer(mtp.plan, backend, model_rows))


def _resolve(
    checkpoint: Checkpoint, config: ResolvedConfig, options: LoadOptions
) -> MtpConfig | None:
    mtp = build_mtp_plan(config.spec, checkpoint, config.plan, config.context)
    if mtp is None:
        return None
    # Quantizers often leave this layer as floats. Rounding it cannot change a reply.
    quant = "int8" if checkpoint.is_quantized else config.quant
    storages = choose_storage(mtp.plan, quant, options.activations)
    own = {tensor: each for tensor, each in storages.items() if tensor not in config.storages}
    cache_bytes = mtp_cache_bytes(plan_footprint(mtp.plan, options.kv))
    return MtpConfig(mtp, quant, own, packed_bytes(own) + cache_bytes)


def _go_on_without(error: NybbleError, options: LoadOptions) -> None:
    """The model is whole without the layer, so only a caller who asked for it is refused."""
    if options.speculate == MTP:
        raise error
    say_once(f"the model's MTP layer will not draft tokens. {error}")
