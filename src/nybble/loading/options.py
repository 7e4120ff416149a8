"""The load options, and the checks of them that need no model."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from nybble import _core
from nybble.engine.checks import choice, number, show, whole_number
from nybble.errors import OptionError
from nybble.loading.devices import GpuShare, check_device
from nybble.loading.lora_option import LoraSource, check_lora
from nybble.machine import ThreadChoice, default_threads, parse_bytes
from nybble.vision.family import MAX_IMAGE_TOKENS

QUANTS = ("auto", "none", "int8", "int6", "int5", "int4", "int3", "int2", "nf4")
ACTIVATIONS = ("int8", "float")
KV_TYPES = ("float16", "int8")
LOOKUP, MTP, OFF = "lookup", "mtp", "off"
NAMED_DRAFTERS = (LOOKUP, MTP, OFF)  # Any other value of `speculate` names a model.
# These words would otherwise be taken for draft models, and be looked for on the hub.
_SWITCHES = {OFF: OFF, "false": OFF, "none": OFF, "on": None, "true": None, "auto": None}
MAX_CONTEXT = 2**24  # rotary angles take positions as float32, which is exact up to here
MAX_SPARSITY = 0.9
CACHE_DIR_BUDGET = 20 * 10**9


@dataclass(frozen=True)
class LoadOptions:
    """The load options and their defaults, checked as far as they can be without the model."""

    quant: str = "auto"
    activations: str = "int8"
    kv: str = "float16"
    threads: ThreadChoice = field(default_factory=default_threads)
    context: int | None = None
    cache_budget: int | None = None
    memory_budget: int | None = None
    host_bytes: int = 0  # what the program around the model, such as the server, takes of that
    cache_dir: Path | None = None
    cache_dir_budget: int = CACHE_DIR_BUDGET
    chat_template: str | os.PathLike[str] | None = None
    speculate: str | os.PathLike[str] | None = None  # None is whatever the model can draft with
    sparsity: float | None = None
    mmproj: str | os.PathLike[str] | None = None  # None is the one beside the model
    image_tokens: int | None = None
    lora: tuple[LoraSource, ...] = ()
    gpu: GpuShare | None = None  # None is the CPU
    overrides: Mapping[str, object] = field(default_factory=dict)  # of the checkpoint's config

    @property
    def draft_model(self) -> str | os.PathLike[str] | None:
        return None if self.speculate in NAMED_DRAFTERS else self.speculate

    @property
    def asks_for_drafts(self) -> bool:
        return self.speculate not in (None, OFF)

    def drafts_by(self, drafter: str) -> bool:
        """A GPU's rounding depends on a draft's length, so by default it does not speculate."""
        return self.speculate == drafter or (self.speculate is None and not self.gpu)


def check_options(
    *,
    quant: object = LoadOptions.quant,
    activations: object = LoadOptions.activations,
    kv: object = LoadOptions.kv,
    threads: object = None,
    context: object = None,
    cache_budget: int | str | None = None,
    memory_budget: int | str | None = None,
    cache_dir: object = None,
    cache_dir_budget: int | str | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    speculate: object = None,
    sparsity: object = None,
    mmproj: object = None,
    image_tokens: object = None,
    lora: object = None,
    device: object = "auto",
    vram_budget: int | str | None = None,
    cpu_moe: object = False,
) -> LoadOptions:
    """What `LLM` would load with, given any of its options. Raises OptionError."""
    if not isinstance(chat_template, str | os.PathLike | None):
        raise OptionError(
            f"chat_template must be a name, a file or Jinja text, not {show(chat_template)}.",
            field="chat_template",
        )
    if not isinstance(mmproj, str | os.PathLike | None):
        raise OptionError(f"mmproj must be a GGUF file's path, not {show(mmproj)}.", field="mmproj")
    if image_tokens is not None:
        image_tokens = whole_number("image_tokens", image_tokens, 1, MAX_IMAGE_TOKENS)
    options = LoadOptions(
        quant=choice("quant", quant, QUANTS),
        activations=choice("activations", activations, ACTIVATIONS),
        kv=choice("kv", kv, KV_TYPES),
        threads=_choose_threads(threads),
        context=None if context is None else whole_number("context", context, 1, MAX_CONTEXT),
        cache_budget=None if cache_budget is None else parse_bytes(cache_budget, "cache_budget"),
        memory_budget=None
        if memory_budget is None
        else parse_bytes(memory_budget, "memory_budget"),
        cache_dir=_check_cache_dir(cache_dir),
        cache_dir_budget=_check_cache_dir_budget(cache_dir_budget, cache_dir),
        chat_template=chat_template,
        speculate=_check_speculate(speculate),
        sparsity=None if sparsity is None else number("sparsity", sparsity, 0, MAX_SPARSITY),
        mmproj=mmproj,
        image_tokens=image_tokens,
        lora=check_lora(lora),
        gpu=check_device(device, vram_budget, cpu_moe),
    )
    if options.gpu and options.sparsity:
        raise OptionError(
            "A sparsity share works only on the CPU. Leave out sparsity, or else device and "
            "vram_budget.",
            field="sparsity",
        )
    if options.gpu and options.cache_dir:
        raise OptionError(
            "cache_dir works only on the CPU. Leave it out, or else device and vram_budget.",
            field="cache_dir",
        )
    return options


def _check_cache_dir(folder: object) -> Path | None:
    if folder is None:
        return None
    text = os.fspath(folder) if isinstance(folder, os.PathLike) else folder
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise OptionError(f"cache_dir must be a folder, not {show(folder)}.", field="cache_dir")
    return Path(os.path.expanduser(text)).absolute()


def _check_cache_dir_budget(budget: int | str | None, folder: object) -> int:
    if budget is None:
        return CACHE_DIR_BUDGET
    if folder is None:
        raise OptionError(
            "cache_dir_budget limits the folder cache_dir. Name one, or leave it out.",
            field="cache_dir_budget",
        )
    return parse_bytes(budget, "cache_dir_budget")


def _check_speculate(speculate: object) -> str | os.PathLike[str] | None:
    if speculate is False:
        return OFF
    if isinstance(speculate, str) and speculate.lower() in _SWITCHES:
        return _SWITCHES[speculate.lower()]
    if isinstance(speculate, str | os.PathLike | None) and speculate != "":
        return speculate
    raise OptionError(
        f'speculate must be False, "{LOOKUP}", "{MTP}", or the name or path of a smaller model, '
        f"not {show(speculate)}.",
        field="speculate",
    )


def _choose_threads(threads: object) -> ThreadChoice:
    if threads is None:
        return default_threads()
    count = whole_number("threads", threads, 1, _core.MAX_THREADS)
    return ThreadChoice(count, "the threads option", is_asked=True)
