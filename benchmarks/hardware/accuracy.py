"""The GPU's logits against the CPU's, for each family and each layout of weights."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks.hardware.families import CONFIGS, N_VOCAB, write_family
from benchmarks.shaped.blocks import TYPES
from benchmarks.shaped.folder import Folder
from benchmarks.shaped.gguf_file import GgufFile
from benchmarks.shaped.packing import PACKINGS
from benchmarks.shaped.shapes import SHAPES
from nybble import LLM
from nybble.checkpoints import open_checkpoint
from nybble.models import describe

CASES = [*CONFIGS, *TYPES, *PACKINGS]
_N_PROMPT, _N_DECODED = 70, 3  # The prompt goes past every window, and into a second KV page.
_TOKENS = np.random.default_rng(0).integers(N_VOCAB, size=_N_PROMPT + _N_DECODED).tolist()
# The limits of docs/gpu.md are in steps of the float16 KV cache.
_KV_STEP = 2.0**-10
# The GPU's rounding of activations may cost this many times what the CPU's does.
_MOST_ROUNDING = 2.0


class Agreement(NamedTuple):
    error: float  # with float activations: the largest difference, over its limit
    rounding: float | None  # with int8 activations: the GPU's error over the CPU's

    @property
    def is_right(self) -> bool:
        return self.error <= 1 and (self.rounding is None or self.rounding <= _MOST_ROUNDING)


def compare(case: str, folder: Path) -> Agreement:
    path, shape = folder / "model", replace(SHAPES["tiny"], n_vocab=N_VOCAB)
    if case in CONFIGS:
        write_family(case, path)
    else:
        (GgufFile if case in TYPES else Folder)(shape, case).write(path, is_hollow=False)
    with open_checkpoint(path) as checkpoint:
        spec = describe(checkpoint)
    outputs = partial(_outputs, path, spec.is_encoder)
    exact = outputs("cpu", "float")
    difference = np.abs(outputs("gpu", "float") - exact).max()
    error = float(difference / (_KV_STEP * spec.n_layers**0.5 * np.abs(exact).max()))
    if case in CONFIGS or case == "float16":  # Float matrices take float activations.
        return Agreement(error, None)
    gpu, cpu = (np.linalg.norm(outputs(on, "int8") - exact) for on in ("gpu", "cpu"))
    return Agreement(error, float(gpu / max(cpu, _KV_STEP * np.linalg.norm(exact))))


def _outputs(path: Path, is_encoder: bool, device: str, activations: str) -> NDArray[np.float32]:
    """A prompt's logits and then those of single tokens, or an encoder's vectors."""
    rows = []

    def follow_tokens(_: object, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        rows.append(logits.copy())
        logits[_TOKENS[_N_PROMPT + len(rows) - 1]] = 1e9
        return logits

    options = {"quant": "none", "context": 128, "threads": 1, "speculate": False}
    with LLM(path, device=device, activations=activations, **options) as llm:
        prompt = _TOKENS[:_N_PROMPT]
        if is_encoder:
            return llm.embed([prompt, prompt[:5]])
        sampling = {"temperature": 0, "ignore_eos": True, "process_logits": follow_tokens}
        llm.generate(prompt, max_tokens=_N_DECODED, **sampling)
        return np.vstack([llm.logits(prompt), *rows])
