"""The options of one generation call: checked once, with the model's defaults filled in."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import TYPE_CHECKING, Any, Protocol, cast, runtime_checkable

from nybble import _core
from nybble.engine.checks import flag, number, refuse_unknown, show, whole_number
from nybble.engine.structure import STRUCTURE_OPTIONS, read_grammar
from nybble.errors import OptionError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from nybble.grammars import Grammar

    # From the tokens so far and a copy of their logits to new logits, or to None to end the reply.
    LogitsProcessor = Callable[[list[int], NDArray[np.float32]], NDArray[np.float32] | None]

PENALTY_WINDOW = 64  # tokens of prompt and reply, as in llama.cpp
_FILTERS = ("top_k", "top_p", "min_p")
# The sampler works in float32. Within these limits its products and quotients stay finite.
_LARGEST, _SMALLEST, _LARGEST_BIAS = 1e9, 1e-9, 1e20


@runtime_checkable
class Event(Protocol):
    def is_set(self) -> bool: ...


@dataclass(frozen=True)
class Options:
    max_tokens: int | None = None
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repeat_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    seed: int | None = None
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    cancel: Event | None = None
    speculate: bool | None = None  # None: if the model has a drafter
    grammar: Grammar | None = None
    # These four are private options, given with a leading underscore.
    prompt_logprobs: int | None = None
    process_logits: LogitsProcessor | None = None  # runs on whichever thread runs the step
    end_tokens: frozenset[int] | None = None  # in place of the model's
    penalty_window: int = PENALTY_WINDOW  # -1 is all the tokens
    turn: Mapping[str, Any] = field(default_factory=dict)  # the CHAT_OPTIONS given, unchecked

    @property
    def has_penalty(self) -> bool:
        return (self.repeat_penalty, self.presence_penalty, self.frequency_penalty) != (1, 0, 0)

    def penalized(self, tokens: list[int]) -> list[int]:
        """Those of the tokens that the penalties count."""
        window = self.penalty_window
        return tokens if window < 0 else tokens[max(0, len(tokens) - window) :]

    def new_sampler(self) -> _core.Sampler:
        return _core.Sampler(
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            repeat_penalty=self.repeat_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=self.logit_bias,
            seed=int.from_bytes(os.urandom(8), "little") if self.seed is None else self.seed,
        )


_PRIVATE = ("_prompt_logprobs", "_process_logits", "_end_tokens", "_penalty_window")
_DERIVED = ("grammar", "turn", *(name[1:] for name in _PRIVATE))
OPTION_NAMES = (
    *(each.name for each in fields(Options) if each.name not in _DERIVED),
    *STRUCTURE_OPTIONS,
)
CHAT_OPTIONS = ("tools", "tool_choice", "parallel_tool_calls", "thinking")


def read_options(
    given: Mapping[str, object],
    defaults: Mapping[str, object],
    n_vocab: int,
    where: str,
    *,
    is_chat: bool = False,
) -> Options:
    """Raises OptionError. An option set to None is as if left out."""
    public = (name for name in given if name not in _PRIVATE and name not in CHAT_OPTIONS)
    refuse_unknown(public, OPTION_NAMES + CHAT_OPTIONS * is_chat, where)
    given = {name: value for name, value in given.items() if value is not None}
    turn = {name: given[name] for name in CHAT_OPTIONS if name in given}
    if turn and not is_chat:
        raise OptionError(
            f"{where} has no option {next(iter(turn))!r}, which needs a chat template. Use chat()."
        )
    values = {**defaults, **given}
    filtered = any(name in given for name in _FILTERS)
    if filtered and "temperature" not in given and not values.get("temperature"):
        values["temperature"] = 1.0  # greedy decoding would ignore the filter

    def real(name: str, off: float, low: float, high: float) -> float:
        return number(name, values.get(name, off), low, high)

    def optional(name: str, high: int | None = None) -> int | None:
        return whole_number(name, values[name], 0, high) if name in values else None

    temperature = real("temperature", 0, 0, _LARGEST)
    return Options(
        max_tokens=optional("max_tokens"),
        temperature=temperature if temperature >= _SMALLEST else 0.0,
        top_k=min(optional("top_k") or 0, n_vocab),
        top_p=real("top_p", 1, 0, 1),
        min_p=real("min_p", 0, 0, 1),
        repeat_penalty=real("repeat_penalty", 1, _SMALLEST, _LARGEST),
        presence_penalty=real("presence_penalty", 0, -_LARGEST, _LARGEST),
        frequency_penalty=real("frequency_penalty", 0, -_LARGEST, _LARGEST),
        logit_bias=_logit_bias(values.get("logit_bias", {}), n_vocab),
        seed=optional("seed", 2**64 - 1),
        stop=_stop_strings(values.get("stop", ())),
        ignore_eos=flag("ignore_eos", values.get("ignore_eos", False)),
        logprobs=_logprobs(values.get("logprobs", False), n_vocab),
        cancel=_event(values.get("cancel")),
        speculate=flag("speculate", given["speculate"]) if "speculate" in given else None,
        grammar=read_grammar(given),
        prompt_logprobs=optional("_prompt_logprobs", n_vocab),
        process_logits=cast("LogitsProcessor | None", given.get("_process_logits")),
        end_tokens=_end_tokens(given.get("_end_tokens")),
        penalty_window=whole_number(
            "The penalties' window", given.get("_penalty_window", PENALTY_WINDOW), -1, None
        ),
        turn=turn,
    )


def _logit_bias(value: object, n_vocab: int) -> tuple[tuple[int, float], ...]:
    if not isinstance(value, Mapping):
        raise OptionError(f"logit_bias must be a dict from token id to number, not {show(value)}.")
    biases = {}
    for key, bias in value.items():
        token = whole_number("A token id in logit_bias", key, 0, n_vocab - 1)
        if isinstance(bias, Real) and bias == -math.inf:
            biases[token] = -math.inf
        else:
            name = f"logit_bias[{token}], unless it is -inf,"
            biases[token] = number(name, bias, -_LARGEST_BIAS, _LARGEST_BIAS)
    if len(biases) == n_vocab and max(biases.values()) == -math.inf:
        raise OptionError("logit_bias bans every token. Leave at least one.")
    return tuple(biases.items())


def _end_tokens(value: Any) -> frozenset[int] | None:
    if value is None:
        return None
    return frozenset(whole_number("An end token", token, 0, None) for token in value)


def _stop_strings(value: object) -> tuple[str, ...]:
    stops = (value,) if isinstance(value, str) else value
    if isinstance(stops, list | tuple | Set) and all(isinstance(s, str) and s for s in stops):
        return tuple(stops)
    raise OptionError(f"stop must be a non-empty string or a list of them, not {show(value)}.")


def _logprobs(value: object, n_vocab: int) -> int | None:
    if isinstance(value, bool):
        return 0 if value else None
    return whole_number("logprobs", value, 0, n_vocab)


def _event(value: object) -> Event | None:
    if value is None or (isinstance(value, Event) and not isinstance(value, type)):
        return value
    raise OptionError(f"cancel must be a threading.Event, not {show(value)}.")
