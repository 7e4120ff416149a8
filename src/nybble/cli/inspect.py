"""`nybble inspect`: describe a model, and how often its neurons fire."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from itertools import groupby
from operator import itemgetter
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
# Those that change a placement. Here --activations names a text.
_SIZING = ("quant", "kv", "context", "cache_budget", "memory_budget")
_LOAD = [*(option for option in options.LOAD if option.name in _SIZING), *options.DEVICE]


@click.command(params=[click.Argument(["model"]), *_LOAD])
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
def inspect(model: str, as_json: bool, text: str | None, plot: Path | None, **flags: Any) -> None:
    """Show what a model is and what running it takes.

    MODEL is a Hugging Face name, a folder or a GGUF file. Only --activations loads its weights.
    With --vram-budget, -ngl or --device gpu, it also shows what would go on the GPU.
    """
    from nybble.cli.facts import gather_facts
    from nybble.measure.activations.plot import draw
    from nybble.measure.bench.outputs import check_outputs, write_whole
    from nybble.measure.bench.plot import check_plot

    if plot:
        check_plot(plot)
        check_outputs([plot], [Path(text)] if text else [])
    with progress_bars() if text is None else lasting_progress():
        given = {"quant": "auto"} | options.given(_LOAD, flags)
        facts = gather_facts(model, text=text, needs_firing=plot is not None, **given)
    if as_json:
        terminal.write(json.dumps(facts, indent=2) + "\n")
    else:
        rows = _rows(facts, flags["context"] is not None)
        terminal.write("".join(f"{label:<15}{value}\n" for label, value in rows))
    if plot:
        write_whole(plot, draw(facts["firing"], facts["name"], plot))


def _rows(facts: Mapping[str, Any], is_context_asked: bool) -> Iterator[tuple[str, str]]:
    yield "model", f"{facts['name']} ({facts['format']})"
    yield "path", facts["path"]
    yield "architecture", facts["architecture"]
    if pooling := facts["pooling"]:
        result = f"{pooling['size']:,} values" if facts["purpose"] == "embedding" else "a score"
        result += " of length 1" * pooling["normalized"]
        yield facts["purpose"], f"{result}, pooled by {' and '.join(pooling['modes'])}"
        for name, prompt in pooling["prompts"].items():
            yield "prompt", f"{name!r}: {prompt!r}"
    yield "parameters", f"{facts['parameters']:,}"
    yield "layers", "{layers}, {width} wide, feed-forward {ffn_width}".format_map(facts)
    if facts["heads"]:
        yield "attention", "{heads} heads of {head_size}, {kv_heads} KV heads".format_map(facts)
    if delta_net := facts["delta_net"]:
        heads = "{value_heads} value heads of {value_size}, {key_heads} key heads"
        yield "delta net", (heads + ", in {layers} of the layers").format_map(delta_net)
    if mamba := facts["mamba"]:
        heads = "{heads} heads of {head_size}, state {state_size}"
        yield "Mamba-2", (heads + ", in {layers} of the layers").format_map(mamba)
    if sparse := facts["sparse_attention"]:
        yield "sparse", "the best {tokens:,} tokens, in {layers} of the layers".format_map(sparse)
    if facts["streams"] > 1:
        yield "residual", "{streams} streams".format_map(facts)
    if n_bytes := facts["table_bytes"]:
        yield "tables", f"{format_bytes(n_bytes)}, which stay on disk"
    if window := facts["window"]:
        yield "window", "{tokens:,} tokens, in {layers} of the layers".format_map(window)
    if experts := facts["experts"]:
        yield "experts", "{chosen} of {count} for each token, {width} wide".format_map(experts)
    if predictors := facts["predictors"]:
        ranks = " to ".join(map(str, dict.fromkeys(end(predictors["ranks"]) for end in (min, max))))
        sizes = "{parameters:,} parameters, threshold {threshold:g}".format_map(predictors)
        yield "predictors", f"rank {ranks}, {sizes}"
    yield "context", _describe_context(facts, is_context_asked)
    yield "positions", _describe_positions(facts["positions"], facts["rope"])
    yield "vocabulary", f"{facts['vocabulary']:,}{', tied head' if facts['tied_head'] else ''}"
    end_tokens = ", ".join(map(str, facts["end_tokens"])) or "none"
    yield "tokenizer", f"{facts['tokenizer_tokens']:,} tokens; end tokens: {end_tokens}"
    yield "chat template", "yes" if facts["chat_template"] else "none"
    sampling = ", ".join(
        f"{name} {value:g}" if isinstance(value, float) else f"{name} {value}"
        for name, value in facts["sampling"].items()
    )
    yield "sampling", sampling or "not stated"
    for index, (encoding, share) in enumerate(facts["tensor_types"].items()):
        amount = f"{share['tensors']} {encoding}, {format_bytes(share['bytes'])}"
        yield "" if index else "tensors", amount
    quant = "as stored" if facts["quant"] == "none" else f"quantized to {facts['quant']}"
    yield "weights", f"{format_bytes(facts['weight_bytes'])} in memory, {quant}"
    if n_bytes := facts["mtp_bytes"]:
        yield "", f"{format_bytes(n_bytes)} of that is the MTP layer, which drafts tokens"
    per_token, in_all = format_bytes(facts["kv_bytes_per_token"]), format_bytes(facts["kv_bytes"])
    has_cache = facts["kv_bytes"] > 0
    yield "KV cache", f"{per_token} a token, {in_all} for the full context" if has_cache else "none"
    if facts["state_bytes"]:
        size = format_bytes(facts["state_bytes"])
        yield "state", f"{size} at any length; the full context's figure counts two copies"
    yield "free memory", format_bytes(facts["available_bytes"])
    if streaming := facts["streaming"]:
        from nybble.loading.streaming import describe_forecast

        lines = describe_forecast(streaming)
        yield from (("" if index else "streaming", line) for index, line in enumerate(lines))
    yield "kernels", f"{facts['isa']} (available: {', '.join(facts['available_isas'])})"
    yield "threads", f"{facts['threads']} ({facts['threads_reason']})"
    if facts["gpu"]:
        yield from _gpu_rows(facts["gpu"], facts["context"])
    if facts["activation"] == "relu" and not facts["experts"]:
        yield "stored counts", _STORED_COUNTS[facts["stored_counts"]]
    if facts["firing"]:
        yield from _firing_rows(facts["firing"])


def _gpu_rows(gpu: Mapping[str, Any], trained: int) -> Iterator[tuple[str, str]]:
    yield "GPU", gpu["adapter"] or "none, so this is planned for WebGPU's baseline limits"
    if gpu["problem"]:
        yield "", gpu["problem"]
    if gpu["budget_bytes"] is not None:
        yield "GPU budget", format_bytes(gpu["budget_bytes"])
    yield "placement", gpu["summary"]
    shares = groupby(gpu["placement"]["experts"], itemgetter("n_on_gpu", "n_experts"))
    for index, ((n_on_gpu, n_experts), run) in enumerate(shares):
        first, *others = (each["layer"] for each in run)
        layers = f"layers {first} to {others[-1]}" if others else f"layer {first}"
        yield "" if index else "GPU's experts", f"{n_on_gpu} of {n_experts} in {layers}"
    capped = f"; the context is capped at {gpu['context']:,}, and -c sets another"
    yield "KV pool", f"{gpu['pool_tokens']:,} tokens{capped * (gpu['context'] < trained)}"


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


def _describe_context(facts: Mapping[str, Any], is_asked: bool) -> str:
    default, longest = facts["context"], facts["longest_context"]
    if longest == default or is_asked:
        return f"{default:,} tokens"
    if facts["rope"] and facts["rope"]["kind"] == "default":
        return f"{default:,} tokens by default; its window takes a larger one up to {longest:,}"
    return f"{default:,} tokens by default; RoPE scaling takes a larger context up to {longest:,}"


def _describe_positions(kind: str, rope: Mapping[str, Any] | None) -> str:
    if rope is None:
        return "ALiBi" if kind == "alibi" else kind
    scaling = "no" if rope["kind"] == "default" else rope["kind"]
    return f"RoPE, theta {rope['theta']:,.10g}, {scaling} scaling"
