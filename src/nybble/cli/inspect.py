"""`nybble inspect`: describe a model, and how often its neurons fire."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click

from nybble.cli import options, terminal
from nybble.cli.progress import lasting_progress, progress_bars
from nybble.machine import format_bytes

_STORED_COUNTS = {
    "model": "the model's activation folder",
    "cache": "cached by --activations",
    None: "none; --activations makes them",
}


@click.command(params=[click.Argument(["model"]), options.QUANT])
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option(
    "--activations",
    "text",
    metavar="TEXT",
    help="Count the ReLU neurons that fire over this text file.",
)
@click.option(
    "--plot",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Draw the counts in a .png, .svg or .pdf.",
)
def inspect(
    model: str, quant: str | None, as_json: bool, text: str | None, plot: Path | None
) -> None:
    """Show what a model is and what running it takes.

    MODEL is a Hugging Face name, a folder or a GGUF file. Only --activations loads its weights.
    """
    from nybble.cli.facts import gather_facts
    from nybble.measure.activations.plot import draw
    from nybble.measure.bench.outputs import check_outputs, write_whole
    from nybble.measure.bench.plot import check_plot

    if plot:
        check_plot(plot)
        check_outputs([plot], [Path(text)] if text else [])
    with progress_bars() if text is None else lasting_progress():
        quant = "auto" if quant is None else quant
        facts = gather_facts(model, quant, text, needs_firing=plot is not None)
    if as_json:
        terminal.write(json.dumps(facts, indent=2) + "\n")
    else:
        terminal.write("".join(f"{label:<15}{value}\n" for label, value in _rows(facts)))
    if plot:
        write_whole(plot, draw(facts["firing"], facts["name"], plot))


def _rows(facts: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    yield "model", f"{facts['name']} ({facts['format']})"
    yield "path", facts["path"]
    yield "architecture", facts["architecture"]
    yield "parameters", f"{facts['parameters']:,}"
    yield "layers", "{layers}, {width} wide, feed-forward {ffn_width}".format_map(facts)
    yield "attention", "{heads} heads of {head_size}, {kv_heads} KV heads".format_map(facts)
    if window := facts["window"]:
        yield "window", "{tokens:,} tokens, in {layers} of the layers".format_map(window)
    if experts := facts["experts"]:
        yield "experts", "{chosen} of {count} for each token, {width} wide".format_map(experts)
    if predictors := facts["predictors"]:
        ranks = " to ".join(map(str, dict.fromkeys(end(predictors["ranks"]) for end in (min, max))))
        sizes = "{parameters:,} parameters, threshold {threshold:g}".format_map(predictors)
        yield "predictors", f"rank {ranks}, {sizes}"
    yield "context", _describe_context(facts["context"], facts["longest_context"])
    yield "positions", _describe_positions(facts["positions"], facts["rope"])
    yield "vocabulary", f"{facts['vocabulary']:,}{', tied head' if facts['tied_head'] else ''}"
    end_tokens = ", ".join(map(str, facts["end_tokens"])) or "none"
    yield "tokenizer", f"{facts['tokenizer_tokens']:,} tokens; end tokens: {end_tokens}"
    yield "chat template", "yes" if facts["chat_template"] else "none"
    sampling = ", ".join(
        f"{name} {value}" if name == "stop" else f"{name} {value:g}"
        for name, value in facts["sampling"].items()
    )
    yield "sampling", sampling or "not stated"
    for index, (encoding, share) in enumerate(facts["tensor_types"].items()):
        amount = f"{share['tensors']} {encoding}, {format_bytes(share['bytes'])}"
        yield "" if index else "tensors", amount
    quant = "as stored" if facts["quant"] == "none" else f"quantized to {facts['quant']}"
    yield "weights", f"{format_bytes(facts['weight_bytes'])} in memory, {quant}"
    per_token, in_all = format_bytes(facts["kv_bytes_per_token"]), format_bytes(facts["kv_bytes"])
    yield "KV cache", f"{per_token} a token, {in_all} for the full context"
    yield "free memory", format_bytes(facts["available_bytes"])
    yield "kernels", f"{facts['isa']} (available: {', '.join(facts['available_isas'])})"
    yield "threads", f"{facts['threads']} ({facts['threads_reason']})"
    if facts["activation"] == "relu" and not facts["experts"]:
        yield "stored counts", _STORED_COUNTS[facts["stored_counts"]]
    if facts["firing"]:
        yield from _firing_rows(facts["firing"])


def _firing_rows(firing: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    from nybble.measure.activations.plot import bars
    from nybble.measure.activations.split import HOT_FIRING_PERCENT

    if firing["tokens"]:
        yield (
            "active",
            "{active:.1%} of the neurons for a token, over {tokens:,} tokens".format_map(firing),
        )
    yield "hot", f"{firing['hot']:.1%} of the neurons do {HOT_FIRING_PERCENT}% of the firing"
    yield "cold", f"{1 - firing['hot']:.1%}, counting {firing['silent']:.1%} that never fired"
    yield from (("", bar) for bar in bars(firing))


def _describe_context(default: int, longest: int) -> str:
    if longest == default:
        return f"{default:,} tokens"
    return f"{default:,} tokens by default; RoPE scaling takes a larger context up to {longest:,}"


def _describe_positions(kind: str, rope: Mapping[str, Any] | None) -> str:
    if rope is None:
        return "ALiBi" if kind == "alibi" else kind
    scaling = "no" if rope["kind"] == "default" else rope["kind"]
    return f"RoPE, theta {rope['theta']:,.10g}, {scaling} scaling"
