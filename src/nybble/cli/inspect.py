"""`nybble inspect`: describe a model without loading its weights."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

import click

from nybble.cli import options, terminal
from nybble.cli.progress import progress_bars
from nybble.machine import format_bytes


@click.command(params=[click.Argument(["model"]), options.QUANT])
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def inspect(model: str, quant: str | None, as_json: bool) -> None:
    """Show what a model is and what running it takes.

    MODEL is a Hugging Face name, a folder or a GGUF file. Its weights are not loaded.
    """
    from nybble.cli.facts import gather_facts

    with progress_bars():
        facts = gather_facts(model, "auto" if quant is None else quant)
    if as_json:
        terminal.write(json.dumps(facts, indent=2) + "\n")
    else:
        terminal.write("".join(f"{label:<15}{text}\n" for label, text in _rows(facts)))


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


def _describe_context(default: int, longest: int) -> str:
    if longest == default:
        return f"{default:,} tokens"
    return f"{default:,} tokens by default; RoPE scaling takes a larger context up to {longest:,}"


def _describe_positions(kind: str, rope: Mapping[str, Any] | None) -> str:
    if rope is None:
        return "ALiBi" if kind == "alibi" else kind
    scaling = "no" if rope["kind"] == "default" else rope["kind"]
    return f"RoPE, theta {rope['theta']:,.10g}, {scaling} scaling"
