"""Every field of the two requests, each with the function that checks it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from nybble.engine.checks import choice, number, refuse_unknown, show, whole_number
from nybble.errors import InputError, OptionError
from nybble.protocol.errors import invalid, unsupported
from nybble.text.tokenizer import check_text

MAX_CHOICES = 128  # in one request: n times the number of prompts
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
MAX_ALTERNATIVES = 20

Reader = Callable[[str, Any], Any]  # takes a field's name and value

_KINDS = {bool: "true or false", str: "a string", list: "a list", dict: "an object"}
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def read_fields(value: object, readers: Mapping[str, Reader], within: str = "") -> dict[str, Any]:
    """The checked fields of an object, less those that are null. Raises ApiError."""
    if not isinstance(value, dict):
        message = f"{within or 'The request'} must be a JSON object, not {show(value)}."
        raise invalid(within or None, message)
    fields = {}
    for name, item in value.items():
        if item is None:
            continue
        path = f"{within}.{name}" if within else name
        try:
            if name not in readers:
                usable = [key for key, read in readers.items() if not isinstance(read, _Refused)]
                refuse_unknown([name[:80]], usable, within or "This endpoint")
            fields[name] = readers[name](path, item)
        except (OptionError, InputError) as error:
            code = "invalid_value" if name in readers else "unknown_parameter"
            raise invalid(path, str(error), code) from None
    return fields


def _typed(kind: type) -> Reader:
    def read(name: str, value: object) -> object:
        if not isinstance(value, kind):
            raise OptionError(f"{name} must be {_KINDS[kind]}, not {show(value)}.")
        return value

    return read


_flag, _text, _list, _object = map(_typed, (bool, str, list, dict))


def _whole(low: int, high: int | None = None) -> Reader:
    def read(name: str, value: object) -> int:
        if isinstance(value, float) and value.is_integer():  # JSON does not tell 2.0 from 2
            value = int(value)
        return whole_number(name, value, low, high)

    return read


def _real(low: float, high: float) -> Reader:
    return partial(number, low=low, high=high)


def _nested(**readers: Reader) -> Reader:
    return lambda name, value: read_fields(value, readers, name)


@dataclass(frozen=True)
class _Refused:
    advice: str

    def __call__(self, name: str, value: object) -> NoReturn:
        raise unsupported(name, self.advice)


def _only(*harmless: object, advice: str) -> Reader:
    """For a feature that nybble lacks, but whose field clients fill in with its default."""

    def read(name: str, value: object) -> None:
        if value not in harmless:
            message = f"{name} {show(value)} is not supported. {advice}"
            raise invalid(name, message, "unsupported_value")

    return read


def _stops(name: str, value: object) -> list[str]:
    stops: list[Any] = value if isinstance(value, list) else [value]
    if len(stops) > MAX_STOPS:
        raise OptionError(f"{name} has {len(stops):,} strings, and the limit is {MAX_STOPS}.")
    for stop in stops:
        if not isinstance(stop, str) or not 0 < len(stop) <= MAX_STOP_CHARACTERS:
            raise OptionError(
                f"{name} takes strings of 1 to {MAX_STOP_CHARACTERS:,} characters, "
                f"not {show(stop)}."
            )
        check_text(stop, name)
    return stops


def _logit_bias(name: str, value: object) -> dict[int, float]:
    biases = {}
    for key, bias in _object(name, value).items():
        if not (key.isascii() and key.isdigit() and len(key) < 20):
            raise OptionError(f"The keys of {name} must be token ids, not {show(key)}.")
        biases[int(key)] = number(f"{name}[{key}]", bias, -100, 100)
    return biases


def _prompts(name: str, value: object) -> list[Any]:
    """The library checks each token id."""
    if isinstance(value, str):
        return [value]
    if not isinstance(value, list) or not value:
        raise OptionError(
            f"{name} must be a string, a list of token ids or a list of prompts, not {show(value)}."
        )
    return value if isinstance(value[0], str | list) else [value]


def _left_to_library(name: str, value: object) -> object:
    return value


# These go to the library under their own names.
_OPTIONS: dict[str, Reader] = {
    "max_tokens": _whole(0),
    "temperature": _real(0, 2),
    "top_p": _real(0, 1),
    "presence_penalty": _real(-2, 2),
    "frequency_penalty": _real(-2, 2),
    "logit_bias": _logit_bias,
    "seed": _whole(-(2**64), 2**64 - 1),
    "stop": _stops,
    "response_format": _object,
    # Not OpenAI's.
    "top_k": _whole(0),
    "min_p": _real(0, 1),
    "repeat_penalty": _left_to_library,
    "ignore_eos": _flag,
    "speculate": _flag,
    "grammar": _text,
    "json_schema": _object,
}
_TOOL_OPTIONS: dict[str, Reader] = {
    "tools": _list,
    "tool_choice": _left_to_library,
    "parallel_tool_calls": _flag,
}
OPTION_FIELDS = (*_OPTIONS, *_TOOL_OPTIONS)

_COMMON: dict[str, Reader] = {
    **_OPTIONS,
    "model": _text,
    "n": _whole(1, MAX_CHOICES),
    "stream": _flag,
    "stream_options": _nested(
        include_usage=_flag, include_obfuscation=_only(False, advice="Chunks are never padded.")
    ),
    "user": _text,
}

COMPLETION_FIELDS: dict[str, Reader] = {
    "prompt": _prompts,
    **_COMMON,
    "echo": _flag,
    "logprobs": _whole(0, MAX_ALTERNATIVES),
    "best_of": _whole(0),
    "suffix": _only("", advice="Write the model's fill-in-the-middle tokens in the prompt."),
}

CHAT_FIELDS: dict[str, Reader] = {
    "messages": _list,
    **_COMMON,
    **_TOOL_OPTIONS,
    "max_completion_tokens": _whole(0),
    "logprobs": _flag,
    "top_logprobs": _whole(0, MAX_ALTERNATIVES),
    "reasoning_effort": partial(choice, allowed=_EFFORTS),
    "thinking": _flag,
    "chat_template_kwargs": _nested(enable_thinking=_flag),
    # These cannot change a reply.
    "metadata": _object,
    "store": _flag,
    "service_tier": _text,
    "safety_identifier": _text,
    "prediction": _object,
    "prompt_cache_key": _text,
    "prompt_cache_retention": _text,
    "prompt_cache_options": _object,
    # These would.
    "modalities": _only(["text"], [], advice="nybble writes only text."),
    "verbosity": _only("medium", advice="Ask for a length in the system message."),
    "audio": _Refused("nybble writes only text."),
    "moderation": _Refused("nybble has no moderation model."),
    "web_search_options": _Refused("Offer a search function in tools."),
    "functions": _Refused("Use tools."),
    "function_call": _Refused("Use tool_choice."),
}
