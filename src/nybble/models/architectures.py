"""The table of architectures, and the checks that apply to all of them."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from nybble.checkpoints import Checkpoint, Tensor
from nybble.checkpoints.fields import Fields
from nybble.checkpoints.folder import CONFIG
from nybble.models import gpt2, llama
from nybble.models.settings import NEUTRAL_VALUES
from nybble.models.spec import Spec
from nybble.reporting import say_once

FROM_CONFIG: dict[str, Callable[[Fields], Spec]] = {  # by model_type
    "gpt2": gpt2.from_config,
    "llama": llama.from_config,
}
FROM_GGUF: dict[str, Callable[[Fields, Mapping[str, Tensor]], Spec]] = {  # by general.architecture
    "llama": llama.from_gguf,
}

_GGUF_NEUTRAL_VALUES = {"expert_count": 0, "expert_used_count": 0, "attention.causal": True}
_GGUF_HARMLESS_KEYS = (
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "tensor_data_layout",
)


def describe(checkpoint: Checkpoint) -> Spec:
    """The model's sizes and traits. Its tensors are checked later, by `build_plan`.

    Raises UnsupportedError for a setting that is not implemented, and CheckpointError for one
    that makes no sense.
    """
    if checkpoint.format == "gguf":
        return _describe_gguf(checkpoint)
    config = Fields(checkpoint.config, str(checkpoint.path / CONFIG))
    spec = describe_config(config)
    if "AutoModelForCausalLM" in config.section("auto_map"):
        say_once(
            f"{checkpoint.name} comes with Python code of its own, which is never run. "
            f"It is read as a standard {spec.architecture} model."
        )
    return spec


def describe_config(config: Fields) -> Spec:
    """As `describe`, from config.json alone."""
    spec = FROM_CONFIG[config.choice("model_type", FROM_CONFIG)](config)
    config.expect(NEUTRAL_VALUES)
    config.expect_each("layer_types", "full_attention")
    return spec


def _describe_gguf(checkpoint: Checkpoint) -> Spec:
    origin = str(checkpoint.path)
    general = Fields(checkpoint.config, origin, "general.")
    general.choice("type", ("model",), "model")
    architecture = general.choice("architecture", FROM_GGUF)
    metadata = Fields(checkpoint.config, origin, f"{architecture}.")
    metadata.expect(_GGUF_NEUTRAL_VALUES)
    spec = FROM_GGUF[architecture](metadata, checkpoint.tensors)
    # Unlike in config.json, every key under the architecture's name describes the arithmetic.
    metadata.refuse_unread(_GGUF_HARMLESS_KEYS)
    Fields(checkpoint.config, origin, "prism.").refuse_unread()  # weights in a rotated basis
    return spec
