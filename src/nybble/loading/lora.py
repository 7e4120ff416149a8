"""Reading the LoRA adapters that a model is loaded with."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, replace

from nybble.backends.cpu.cache import attends_in_integers
from nybble.backends.cpu.lora import PackedUpdate, pack_lora
from nybble.checkpoints import Checkpoint
from nybble.checkpoints.lora import read_lora
from nybble.errors import UnsupportedError
from nybble.loading.config import ResolvedConfig
from nybble.loading.lora_option import LoraSource
from nybble.loading.options import LoadOptions
from nybble.models.lora.fitting import fit_lora


@dataclass(frozen=True)
class LoraConfig:
    source: LoraSource
    updates: tuple[PackedUpdate, ...]

    @property
    def n_bytes(self) -> int:
        factors = {id(f): f for each in self.updates for f in (each.down, each.up)}
        return sum(factor.nbytes for factor in factors.values())

    @property
    def digest(self) -> str:
        """This covers all that the adapter does, and neither its name nor its path."""
        digest = hashlib.sha256()
        for each in self.updates:
            digest.update(repr((each[:3], each.down.shape, each.down.dtype, each.scale)).encode())
            digest.update(each.down.data)
            digest.update(each.up.data)
        return digest.hexdigest()


def with_lora(
    checkpoint: Checkpoint, config: ResolvedConfig, options: LoadOptions
) -> ResolvedConfig:
    """Add the adapters of the options, or the model's own, and count their memory."""
    sources = options.lora
    if checkpoint.adapter is not None:
        if sources:
            raise UnsupportedError(
                f"{checkpoint.name} has an adapter of its own, and two cannot be applied together. "
                "Leave lora out, or load its base model."
            )
        sources = (LoraSource("", checkpoint.adapter, is_default=True),)
    if not sources:
        return config
    if config.plan.is_sparse or any(linear.gating for linear in config.plan.linears):
        raise UnsupportedError("LoRA adapters do not work with sparsity. Set sparsity to 0.")
    as_halves = attends_in_integers(config.storages, options.activations)
    adapters = []
    for source in sources:
        lora = read_lora(source.path)
        scaled = (each._replace(scale=each.scale * source.scale) for each in lora.updates)
        lora = replace(lora, updates=tuple(scaled))
        fitted = fit_lora(lora, checkpoint, config.spec, config.plan)
        adapters.append(LoraConfig(source, pack_lora(fitted, as_halves=as_halves)))
    if options.gpu:
        from nybble.backends.gpu.lora import attach_updates

        config = replace(config, plan=attach_updates(config.plan, [a.updates for a in adapters]))
    n_bytes = sum(each.n_bytes for each in adapters)
    return replace(config, adapters=tuple(adapters), weight_bytes=config.weight_bytes + n_bytes)
