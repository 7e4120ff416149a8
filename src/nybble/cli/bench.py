"""`nybble bench`: its flags."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from nybble.cli import options
from nybble.errors import OptionError

_LOAD = [option for option in options.LOAD if option.name not in ("threads", "chat_template")]
_SAMPLING = [o for o in options.GENERATION if o.name not in ("max_tokens", "stop", "ignore_eos")]
_SET_BY_CONFIG = {"models", "lengths", "batches", "depths", "rounds", "against", "quant"}
_FILE = click.Path(path_type=Path, readable=False)

_Callback = Callable[[click.Context, click.Parameter, tuple[str, ...]], list[Any]]
_Decorator = Callable[[Callable[..., None]], Callable[..., None]]


def _each(convert: Callable[[str], Any]) -> _Callback:
    """For a flag that may be repeated, and takes values with commas between them."""

    def callback(context: click.Context, flag: click.Parameter, texts: tuple[str, ...]) -> Any:
        try:
            return list(dict.fromkeys(convert(part) for text in texts for part in text.split(",")))
        except OptionError as error:
            raise click.BadParameter(str(error)) from None

    return callback


def _lengths(text: str) -> tuple[int, int]:
    from nybble.measure.bench.case import parse_lengths

    return parse_lengths(text)


def _batch(text: str) -> int:
    from nybble.measure.bench.case import MAX_BATCH

    return int(click.IntRange(1, MAX_BATCH)(text))


def _threads(text: str) -> int | None:
    return None if text.strip() == "-1" else int(click.IntRange(1, 1024)(text))


def _list(*names: str, convert: Callable[[str], Any], default: str, **more: Any) -> _Decorator:
    return click.option(*names, multiple=True, default=[default], callback=_each(convert), **more)


@click.command()
@click.argument("models", nargs=-1, metavar="[MODEL]...")
@_list(
    "--in-out",
    "lengths",
    convert=_lengths,
    default="512-128",
    metavar="IN-OUT,...",
    help="Tokens in the prompt and the reply (512-128).",
)
@_list(
    "--batch",
    "batches",
    convert=_batch,
    default="1",
    metavar="N,...",
    help="Sequences at once (1).",
)
@_list(
    "-d",
    "--depth",
    "depths",
    convert=click.IntRange(0),
    default="0",
    metavar="N,...",
    help="Tokens already in the context (0).",
)
@_list(
    "-t", "--threads", convert=_threads, default="-1", metavar="N,...", help="Threads; -1 chooses."
)
@click.option(
    "-r", "--rounds", type=click.IntRange(1, 1000), default=3, metavar="N", help="Trials (3)."
)
@click.option(
    "--against", multiple=True, metavar="PATH", help="A llama-bench to run in turn. Repeatable."
)
@click.option(
    "--peer-args",
    multiple=True,
    metavar="TEXT",
    help="Settings in place of the search: once for all peers, or once for each.",
)
@click.option("--config", type=_FILE, metavar="FILE", help="Run an ipex-llm config.yaml.")
@click.option("--profile", is_flag=True, help="Show where a token's time goes.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--csv", type=_FILE, metavar="FILE", help="Also write a table.")
@click.option("--plot", type=_FILE, metavar="FILE", help="Also draw a .png, .svg or .pdf.")
@click.pass_context
def bench(context: click.Context, /, **flags: Any) -> None:
    """Time models, alone or in turn with llama.cpp.

    Each MODEL is a Hugging Face name, a folder or a GGUF file. With none, a synthetic one is timed.
    Every combination of the listed values is run.
    """
    if flags["config"] is not None:
        _refuse_beside_config(context)

    from nybble.cli.bench_run import Request, run_bench

    load_options, sampling = options.given(_LOAD, flags), options.given(_SAMPLING, flags)
    shared = {option.name for option in (*_LOAD, *_SAMPLING)}
    own = {name: value for name, value in flags.items() if name not in shared}
    run_bench(Request(load_options=load_options, sampling=sampling, **own))


bench.params += [*_SAMPLING, *_LOAD]


def _refuse_beside_config(context: click.Context) -> None:
    for flag in context.command.params:
        is_given = context.get_parameter_source(flag.name or "") is ParameterSource.COMMANDLINE
        if is_given and (flag.name in _SET_BY_CONFIG or flag in _SAMPLING):
            name = "MODEL" if flag.name == "models" else flag.opts[-1]
            raise click.UsageError(f"--config says what to run and how. Drop it, or {name}.")
