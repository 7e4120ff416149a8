"""From the models and flags of `nybble serve` to the directory that it serves."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace

from nybble.cli import terminal
from nybble.errors import OptionError
from nybble.grammars import from_gbnf
from nybble.loading import LoadOptions, Registry
from nybble.loading.catalog import describe_named, with_local_draft
from nybble.loading.registry import RegistryEntry
from nybble.protocol import ApiError
from nybble.protocol.directory import Directory

_SERVER_BYTES = 45_000_000  # for its libraries
_FOUND_KEEP_ALIVE_S = 300.0  # as in Ollama


@contextmanager
def open_directory(
    models: Sequence[str],
    aliases: Sequence[str],
    options: LoadOptions,
    budget_bytes: int | None,
    keep_alive_s: float | None,
) -> Iterator[Directory]:
    """Download the named models, and load those that fit together. With none, search the stores."""
    if keep_alive_s is None:
        keep_alive_s = math.inf if models else _FOUND_KEEP_ALIVE_S
    if options.lora and len(set(models)) != 1:
        raise OptionError("An adapter belongs to one model. With --lora, name exactly one.")
    options = with_local_draft(options)
    infos = {model: describe_named(model, options) for model in models}
    is_shared = len(infos) != 1
    if not is_shared:
        options = replace(options, memory_budget=budget_bytes, host_bytes=_SERVER_BYTES)
    with closing(Registry(options, budget_bytes, keep_alive_s, is_shared=is_shared)) as registry:
        directory = Directory(registry, searches_stores=not models)
        named = {model: directory.add(info) for model, info in infos.items()}
        directory.names()  # The first search is the slow one, so no request should make it.
        for alias in aliases:
            _add_alias(alias, directory, named)
        _load_first(registry, list(dict.fromkeys(named.values())))
        yield directory


def _add_alias(text: str, directory: Directory, named: dict[str, RegistryEntry]) -> None:
    """llama-server also takes several names with commas between them."""
    aliases, _, model = text.partition("=")
    if not model and len(directory.registry.entries) != 1:
        raise OptionError(f"Say which model the alias is for, as in --alias {aliases}=MODEL.")
    try:
        entry = named.get(model) or directory.find(model, takes_placeholder=not model)
    except ApiError as error:
        raise OptionError(f"--alias {text} names no model. {error}") from None
    for alias in map(str.strip, aliases.split(",")):
        if not alias:
            raise OptionError(f"--alias takes NAME or NAME=MODEL, not {text!r}.")
        directory.add_alias(alias, entry)


def _load_first(registry: Registry, entries: list[RegistryEntry]) -> None:
    budget = registry.budget
    limit_bytes = math.inf if budget is None else budget.limit_bytes
    # A model that can never fit goes first, so that it is refused before any is read.
    for entry in sorted(entries, key=lambda entry: entry.info.weight_bytes <= limit_bytes):
        is_crowded = budget is not None and entry.info.weight_bytes > budget.free_bytes
        if registry.loaded() and (is_crowded or registry.options.gpu):
            continue
        model = registry.load(entry)
        if model.purpose != "generation":
            continue
        if not model.settings.has_chat_template:
            terminal.note(
                f"nybble: {model.name} has no chat template, so it can only continue a text. "
                "To chat, give one with --chat-template, such as vicuna, llama-2 or chatml."
            )
        # A model's first grammar indexes its vocabulary while holding the GIL, which would stall
        # every client for up to a second.
        model.vocabulary.start(from_gbnf('root ::= "a"'))
