"""`AutoAWQForCausalLM`: the two ways to load a model."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch

from nybble.checkpoints import open_checkpoint
from nybble.checkpoints.locate import locate
from nybble.compat.awq.models._config import read_settings
from nybble.compat.awq.models.base import BaseAWQForCausalLM
from nybble.errors import CheckpointError, UnsupportedError
from nybble.models import describe, describe_config
from nybble.models.spec import Spec

_SPEED_ONLY = ("low_cpu_mem_usage", "use_cache", "attn_implementation", "offload_state_dict")
_HUB_OPTIONS = ("revision", "cache_dir", "token", "local_files_only", "force_download")
_FLOATS = (None, "auto", "float16", "bfloat16", "float32")


class AutoAWQForCausalLM:
    def __init__(self) -> None:
        raise OSError(
            "Use AutoAWQForCausalLM.from_quantized or AutoAWQForCausalLM.from_pretrained."
        )

    @classmethod
    def from_pretrained(
        cls,
        model_path: str | os.PathLike[str],
        torch_dtype: Any = "auto",
        trust_remote_code: bool = True,
        safetensors: bool = True,
        device_map: Any = None,
        download_kwargs: dict[str, Any] | None = None,
        low_cpu_mem_usage: bool = True,
        use_cache: bool = False,
        **model_init_kwargs: Any,
    ) -> BaseAWQForCausalLM:
        """A float model, to run or to quantize. Its weights are read on first use."""
        options = {"torch_dtype": torch_dtype, **model_init_kwargs}
        path, _, is_quantized = _find(model_path, "", download_kwargs, options)
        return _placed(BaseAWQForCausalLM(path, {"quant": "none"}, is_quantized), device_map)

    @classmethod
    def from_quantized(
        cls,
        quant_path: str | os.PathLike[str],
        quant_filename: str = "",
        max_seq_len: int | None = 2048,
        trust_remote_code: bool = True,
        fuse_layers: bool = True,
        use_exllama: bool = False,
        use_exllama_v2: bool = False,
        use_ipex: bool = False,
        batch_size: int = 1,
        safetensors: bool = True,
        device_map: Any = "balanced",
        max_memory: dict[Any, Any] | None = None,
        offload_folder: str | None = None,
        download_kwargs: dict[str, Any] | None = None,
        **config_kwargs: Any,
    ) -> BaseAWQForCausalLM:
        """An AWQ model. With `fuse_layers`, a one-token forward call continues the last call."""
        max_seq_len = config_kwargs.pop("max_new_tokens", None) or max_seq_len or 0
        path, spec, is_quantized = _find(quant_path, quant_filename, download_kwargs, config_kwargs)
        if not is_quantized or read_settings(path) is None:
            raise ValueError(f"{quant_path} is not an AWQ model. Load it with from_pretrained.")
        context = max_seq_len if spec.max_context is None else min(max_seq_len, spec.max_context)
        options = {"context": context} if context > spec.default_context else {}
        model = _placed(BaseAWQForCausalLM(path, options, True, fuse_layers), device_map)
        model.model.llm  # noqa: B018  (loads it now, since scripts time their first call)
        return model


def _find(
    name: str | os.PathLike[str],
    filename: str,
    download_options: dict[str, Any] | None,
    options: dict[str, Any],
) -> tuple[Path, Spec, bool]:
    """The model on disk, what it is, and whether it is quantized."""
    for key, value in options.items():
        if key in ("torch_dtype", "dtype"):
            if value is not None and str(value).removeprefix("torch.") not in _FLOATS:
                raise ValueError(f'{key} must be "auto" or a float type, not {value!r}.')
        elif key not in (*_SPEED_ONLY, *_HUB_OPTIONS, "max_memory", "offload_folder"):
            raise TypeError(
                f"nybble cannot apply {key}={value!r}. Leave it out, or set it in config.json."
            )
    hub_options = {key: options[key] for key in _HUB_OPTIONS if key in options}
    hub_options |= download_options or {}
    if hub_options and not os.path.exists(name):
        from huggingface_hub import snapshot_download

        name = snapshot_download(os.fspath(name), **hub_options)
    try:
        path = locate(name, describe_config).path / filename
        with open_checkpoint(path) as checkpoint:
            if checkpoint.format == "gguf":
                raise OSError(
                    f"{path} is a GGUF file. Give a Hugging Face folder, or use nybble.LLM."
                )
            return path.absolute(), describe(checkpoint), checkpoint.is_quantized
    except UnsupportedError as error:
        raise TypeError(str(error)) from error
    except CheckpointError as error:
        raise OSError(str(error)) from error


def _placed(model: BaseAWQForCausalLM, device_map: Any) -> BaseAWQForCausalLM:
    """A map that names any GPU puts the whole model on the GPU."""
    for place in device_map.values() if isinstance(device_map, dict) else [device_map]:
        if place in ("auto", "balanced", "balanced_low_0", "sequential"):
            place = "cuda" if torch.cuda.is_available() else None
        if place not in (None, "cpu", "disk"):
            model.to(f"cuda:{place}" if isinstance(place, int) else place)
            break
    return model
