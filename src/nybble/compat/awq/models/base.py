"""`BaseAWQForCausalLM`: the model that scripts hold, whatever its architecture."""

from __future__ import annotations

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from nybble.compat.awq.calibration import DEFAULT_DATA, Calibration
from nybble.compat.awq.fused import FusedModel
from nybble.compat.awq.models._config import AwqConfig, read_settings
from nybble.compat.awq.quantizing import quantize
from nybble.compat.awq.saving import save
from nybble.compat.causal import CausalModel
from nybble.compat.causal.configs import save_if_changed
from nybble.engine.checks import whole_number

_MOST_SAMPLES = _MOST_TOKENS = 2**24


class BaseAWQForCausalLM:
    """Made by AutoAWQForCausalLM. `model` stands in for the transformers model."""

    def __init__(
        self, path: Path, load_options: dict[str, Any], is_quantized: bool, is_fused: bool = False
    ) -> None:
        self.model = (FusedModel if is_fused else CausalModel)(path, load_options)
        self.is_quantized = is_quantized
        self.quant_config = read_settings(path) or AwqConfig()
        self.processor = None
        self._source = self._path = path

    @property
    def config(self) -> Any:
        return self.model.config

    @property
    def model_type(self) -> str:
        return str(self.config.model_type)

    @property
    def device(self) -> torch.device:
        return self.model.device

    def to(self, device: Any) -> CausalModel:
        return self.model.to(device)

    def cuda(self, device: Any = None) -> BaseAWQForCausalLM:
        self.model.to("cuda")
        return self

    def cpu(self) -> BaseAWQForCausalLM:
        self.model.to("cpu")
        return self

    def eval(self) -> BaseAWQForCausalLM:
        return self

    def half(self) -> BaseAWQForCausalLM:
        return self

    def parameters(self) -> Iterator[Any]:
        """One empty tensor, from which scripts learn where to put their inputs."""
        self.model.llm  # noqa: B018  (loads the weights, which a warm-up expects)
        yield torch.empty(0, device=self.model.device)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    __call__ = forward

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.generate(*args, **kwargs)

    def quantize(
        self,
        tokenizer: Any = None,
        quant_config: Mapping[str, Any] = {},
        calib_data: str | list[str] | list[list[int]] = DEFAULT_DATA,
        split: str = "train",
        text_column: str = "text",
        duo_scaling: bool = True,
        export_compatible: bool = False,
        apply_clip: bool = True,
        n_parallel_calib_samples: int | None = None,
        max_calib_samples: int = 128,
        max_calib_seq_len: int = 512,
        max_chunk_memory: int = 2**30,
    ) -> None:
        """In place. The result lies in the temporary folder for as long as the model lives."""
        if self.is_quantized:
            raise RuntimeError("This model is already quantized. Start from the float checkpoint.")
        for setting, is_asked in (
            ("duo_scaling=False", not duo_scaling),
            ("export_compatible=True", export_compatible),
            ("apply_clip=False", not apply_clip),
        ):
            if is_asked:
                raise NotImplementedError(f"nybble's AWQ has no {setting}. Leave it out.")
        config = AwqConfig.from_dict(quant_config)
        n_samples = whole_number("max_calib_samples", max_calib_samples, 1, _MOST_SAMPLES)
        n_tokens = whole_number("max_calib_seq_len", max_calib_seq_len, 2, _MOST_TOKENS)
        calibration = Calibration(calib_data, tokenizer, split, text_column, n_samples, n_tokens)
        home = Path(tempfile.mkdtemp(prefix="nybble-awq-"))
        try:
            quantize(self._path, home / "model", config, calibration)
            model = CausalModel(home / "model", {})
        except BaseException:
            shutil.rmtree(home, ignore_errors=True)
            raise
        weakref.finalize(model, shutil.rmtree, home, ignore_errors=True)
        model._device_options = self.model._device_options
        model.generation_config = self.model.generation_config
        self.model, self._path = model, home / "model"
        self.quant_config, self.is_quantized = config, True

    def pack(self) -> None:
        raise NotImplementedError("quantize() has packed the weights already. Leave pack() out.")

    def save_quantized(
        self,
        save_dir: str | os.PathLike[str],
        safetensors: bool = True,
        shard_size: str | int = "5GB",
    ) -> None:
        """Write a Hugging Face folder. Raises FileExistsError rather than replace the source."""
        if not safetensors:
            raise NotImplementedError("nybble writes no pickles. Leave safetensors=False out.")
        if read_settings(self._path) is None:
            raise RuntimeError("This is not an AWQ model. Call quantize() before save_quantized().")
        if not os.fspath(save_dir):
            raise ValueError("save_dir is empty. Name a folder.")
        sources = [path if path.is_dir() else path.parent for path in (self._source, self._path)]
        amend = partial(save_if_changed, self.model.generation_config, self.model._checkpoint)
        save(self._path, Path(save_dir).expanduser(), shard_size, sources, amend)
