"""Flags that commands share, spelled as llama.cpp spells them.

Each stores under the library's name for it. None has a default: a flag that was not given is not
passed on, so the command line and the library cannot disagree.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import click
from click import Option

from nybble.cli.prompt import repair_text

_MOST_BARE_GIB = 512  # more was surely meant as megabytes or bytes


def _unset_if(*automatic: int) -> Callable[[click.Context, click.Parameter, Any], Any]:
    """For the numbers by which llama.cpp says "choose for me"."""
    return lambda context, parameter, value: None if value in automatic else value


def _read_budget(context: click.Context, parameter: click.Parameter, text: str | None) -> Any:
    """A bare number is GiB, as in PowerInfer."""
    if text is None or not re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*", text, re.ASCII):
        return text
    if float(text) > _MOST_BARE_GIB:
        raise click.BadParameter("a bare number is GiB. Add a unit, as in 3500MB.")
    return f"{text.strip()}GiB"


def _read_layers(context: click.Context, parameter: click.Parameter, text: str | None) -> Any:
    if text is not None and not re.fullmatch(r"all|-1|\d{1,12}", text, re.ASCII):
        raise click.BadParameter(f"{text!r} is not a number of layers, -1 or all.")
    return text and f"{text} layers"


def _read_adapters(context: click.Context, parameter: click.Parameter, texts: Sequence[str]) -> Any:
    """One adapter without a name applies to everything. Several are chosen by their names."""
    if not texts:
        return None
    from nybble.loading.lora_option import own_name

    adapters = {}
    for text in texts:
        name, is_named, path = text.partition("=")
        if not is_named or os.path.lexists(text):
            if len(texts) == 1:
                return text
            name, path = own_name(text), text
        if name in adapters:
            raise click.BadParameter(f"two adapters are called {name!r}. Use NAME=ADAPTER.")
        adapters[name] = path
    return adapters


def _option(spellings: str, name: str, kind: Any, metavar: str, text: str, **more: Any) -> Option:
    return Option([*spellings.split(), name], type=kind, metavar=metavar, help=text, **more)


QUANT = _option(
    "--quant", "quant", str, "Q", "For float weights: auto, none, int8, int6 to int2, nf4."
)
DEVICE = (
    _option("--device", "device", str, "D", "cpu, gpu, or auto: the CPU unless given a budget."),
    _option(
        "--vram-budget",
        "vram_budget",
        str,
        "SIZE",
        "The most GPU memory to use, as in 3.5GB; a bare number is GiB.",
        callback=_read_budget,
    ),
    _option(
        "-ngl --gpu-layers --n-gpu-layers",
        "gpu_layers",
        str,
        "N",
        "Layers on the GPU, in place of a budget; 0 is none, -1 is all.",
        callback=_read_layers,
    ),
    Option(
        ["-cmoe", "--cpu-moe"],
        is_flag=True,
        default=None,
        help="With a GPU, keep all routed experts on the CPU.",
    ),
    _option(
        "-ncmoe --n-cpu-moe",
        "n_cpu_moe",
        click.IntRange(min=0),
        "N",
        "The same for the first N layers only.",
    ),
)
LOAD = (
    QUANT,
    _option("--activations", "activations", str, "A", "int8, or float for exact arithmetic."),
    _option("--kv", "kv", str, "TYPE", "The KV cache's type: float16 or int8."),
    _option("-t --threads", "threads", int, "N", "Threads; -1 chooses.", callback=_unset_if(-1)),
    _option(
        "-c --ctx-size",
        "context",
        int,
        "N",
        "Context in tokens; 0 is the model's own.",
        callback=_unset_if(0),
    ),
    _option("--cache-budget", "cache_budget", str, "SIZE", "Memory for the KV cache, as in 2GB."),
    _option(
        "--memory-budget",
        "memory_budget",
        str,
        "SIZE",
        "All memory; experts beyond it stay on disk.",
    ),
    _option("--chat-template", "chat_template", str, "T", "A template's name, file or Jinja text."),
    _option(
        "--speculate",
        "speculate",
        str,
        "DRAFT",
        "What drafts: lookup, mtp, a smaller model, or off.",
    ),
    _option(
        "--sparsity", "sparsity", float, "S", "Skip this share of inputs in decoding, up to 0.9."
    ),
    _option("-mm --mmproj", "mmproj", str, "FILE", "A vision tower other than the one beside it."),
    _option(
        "--image-tokens --image-max-tokens", "image_tokens", int, "N", "The most for one image."
    ),
    *DEVICE,
)
LORA = _option(
    "--lora",
    "lora",
    str,
    "[NAME=]ADAPTER",
    "A LoRA adapter: a PEFT folder, hub name or GGUF file.",
    multiple=True,
    callback=_read_adapters,
)
CACHE_DIR = _option("--cache-dir", "cache_dir", str, "DIR", "Keep the prefix cache in this folder.")
DISK_CACHE = (
    CACHE_DIR,
    _option("--cache-dir-budget", "cache_dir_budget", str, "SIZE", "Its limit; 20GB by default."),
)
GENERATION = (
    _option(
        "-n --n-predict --predict",
        "max_tokens",
        int,
        "N",
        "The most tokens in a reply; -1 is until the context is full.",
        callback=lambda context, parameter, value: -1 if value == -2 else value,
    ),
    _option("--temp --temperature", "temperature", float, "T", "Temperature; 0 is greedy."),
    _option("--top-k", "top_k", int, "N", "Keep the N likeliest tokens; 0 is off."),
    _option("--top-p", "top_p", float, "P", "Keep tokens up to probability P in all; 1 is off."),
    _option("--min-p", "min_p", float, "P", "Drop tokens under P times the likeliest; 0 is off."),
    _option("--typical --typical-p", "typical_p", float, "P", "Typical sampling; 1 is off."),
    _option("--top-nsigma --top-n-sigma", "top_n_sigma", float, "N", "Top-n-sigma; 0 is off."),
    _option("--xtc-probability", "xtc_probability", float, "P", "How often XTC applies; 0 is off."),
    _option("--xtc-threshold", "xtc_threshold", float, "P", "XTC drops tokens over P but one."),
    _option("--dry-multiplier", "dry_multiplier", float, "X", "The DRY penalty; 0 is off."),
    _option("--dry-base", "dry_base", float, "X", "Its growth with each repeated token (1.75)."),
    _option("--dry-allowed-length", "dry_allowed_length", int, "N", "Repeats it allows (2)."),
    _option("--dry-penalty-last-n", "dry_penalty_last_n", int, "N", "Its window (64); -1 is all."),
    _option("--repeat-penalty", "repeat_penalty", float, "X", "Scale down repeats; 1 is off."),
    _option("--presence-penalty", "presence_penalty", float, "X", "Subtract X from reply tokens."),
    _option("--frequency-penalty", "frequency_penalty", float, "X", "Subtract X for each use."),
    _option("-s --seed", "seed", int, "N", "Fixes the text; -1 is random."),
    _option("--stop", "stop", repair_text, "TEXT", "Stop before TEXT. Repeatable.", multiple=True),
    Option(["--ignore-eos"], is_flag=True, default=None, help="Ban the end tokens."),
)


def given(options: Iterable[Option], values: Mapping[str, Any]) -> dict[str, Any]:
    """The library's keyword arguments for those of `options` that the user gave."""
    names = {option.name for option in options}
    found = {
        key: value for key, value in values.items() if key in names and value not in (None, ())
    }
    if "gpu_layers" in found:
        if "vram_budget" in found:
            raise click.UsageError("-ngl and --vram-budget both size the GPU's share. Drop one.")
        found["vram_budget"] = found.pop("gpu_layers")
    if "n_cpu_moe" in found:
        found.setdefault("cpu_moe", found.pop("n_cpu_moe"))
    return found
