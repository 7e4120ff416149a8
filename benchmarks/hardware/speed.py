"""Prefill and decoding on models of real shapes."""

from __future__ import annotations

import shutil
from dataclasses import replace
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

from benchmarks.shaped.gguf_file import GgufFile
from benchmarks.shaped.qwen4_file import Qwen4File
from benchmarks.shaped.shapes import SHAPES
from nybble import LLM
from nybble.backends.gpu.adapters import choose_adapter
from nybble.backends.gpu.timing import ShaderTime, measure_read_bandwidth
from nybble.machine import available_memory
from nybble.measure.bench.case import Case, Workload
from nybble.measure.bench.results import Speed, summarize
from nybble.measure.bench.trials import Trials
from nybble.measure.limits import Limits, measure_limits

_MOST_ROUNDS, _ROUNDS_SECONDS = 5, 4.0  # No round starts after this long.
_SHARE_OF_FREE = 0.7  # of the memory and of the disk, that a model may take
_MODELS = {
    "dense": ("mistral-7b", "Q4_0", GgufFile),
    "mixture": ("qwen4-35b-a3b", "Q4_K", Qwen4File),
}
# Qwen4's table of n-grams stays on the disk, and its size does not change the speed.
_SHORT_TABLE = {"ngram_vocab_size_base": 10_000}
_SMALL = {"n_layers": 4, "ffn_width": 256, "n_heads": 8, "n_vocab": 2048}
_SMALL_WIDTHS = {"dense": 256, "mixture": 512}  # Each of 16 heads of n-grams needs a block of 32.


class Model(NamedTuple):
    path: Path
    title: str
    n_bytes: int


class Measurement(NamedTuple):
    prefill: Speed
    decode: Speed
    limits: Limits | None  # the CPU's
    placement: str | None
    shaders: dict[str, dict[tuple[str, str], ShaderTime]]  # by phase


def write_model(kind: str, folder: Path, is_small: bool) -> Model:
    """Layers are left out until the model fits this machine."""
    name, type_name, file_of = _MODELS[kind]
    shape = replace(SHAPES[name], width=_SMALL_WIDTHS[kind], **_SMALL) if is_small else SHAPES[name]
    shape = replace(shape, settings={**shape.settings, **_SHORT_TABLE})
    room = _SHARE_OF_FREE * min(available_memory(), shutil.disk_usage(folder).free)
    for n_layers in range(shape.n_layers, 0, -4):
        file = file_of(replace(shape, n_layers=n_layers), type_name)
        if (n_bytes := sum(entry.bytes_on_disk(False) for entry in file.entries)) <= room:
            file.write(path := folder / f"{kind}.gguf", is_hollow=False)
            size = "shrunk" if is_small else f"{n_layers} of {shape.n_layers} layers"
            return Model(path, f"{name} at {type_name}, {size}", n_bytes)
    raise OSError(f"Not even four layers of {name} fit in the free memory and in {folder}.")


def card_bandwidth() -> float:
    return measure_read_bandwidth(choose_adapter())


def measure(path: Path, work: Workload, options: dict[str, Any]) -> Measurement:
    on_gpu = "threads" not in options
    limits = None if on_gpu else measure_limits(options["threads"])
    # A GPU compiles each shader when it is first needed, so it gets a whole trial to warm up.
    case = Case(str(path), work, _MOST_ROUNDS, options, warm_ups=1 if on_gpu else None)
    with LLM(path, context=2048, **case.llm_options) as llm:
        llm.loaded.finish_loading()
        trials, settings = Trials(llm, case), llm.loaded.settings
        trials.warm_up()
        rounds, started = [], monotonic()
        while len(rounds) < _MOST_ROUNDS and monotonic() < started + _ROUNDS_SECONDS:
            rounds.append(trials.run())
        shaders = _time_shaders(llm, work) if on_gpu else {}
    facts = {"work": work, "costs": settings.costs, "limits": limits, "contests": ()}
    prefill, decode = (
        summarize(phase, [each[phase] for each in rounds], profile=True, **facts)
        for phase in work.n_tokens
    )
    return Measurement(prefill, decode, limits, settings.gpu and settings.gpu.placement, shaders)


def _time_shaders(llm: LLM, work: Workload) -> dict[str, dict[tuple[str, str], ShaderTime]]:
    """For a prompt, and for one token after it."""
    backend = llm.loaded.engine.backend
    prompt = list(range(1, work.n_in + 1))
    with backend.timing_shaders() as prefill:
        prompt += llm.generate(prompt, max_tokens=1, ignore_eos=True).tokens
    with backend.timing_shaders() as decode:
        llm.generate(prompt, max_tokens=1)
    return {"prefill": prefill, "decode": decode}
