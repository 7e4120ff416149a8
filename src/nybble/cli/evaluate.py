"""`nybble eval`: measure a model's quality on a text."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

import click

from nybble.cli import options, terminal
from nybble.cli.progress import progress_bars

_LEAST_WINDOW = 8
# The window is the context here, no chat takes place, and nothing is generated.
_UNUSED = ("context", "chat_template", "speculate")
_LOAD = [option for option in options.LOAD if option.name not in _UNUSED]


@click.command("eval")
@click.argument("model")
@click.option("--text", "-f", "--file", required=True, metavar="FILE", help="The text to score.")
@click.option("--reference", metavar="MODEL", help="Compare with this model's predictions.")
@click.option(
    "-c",
    "--ctx-size",
    "window",
    type=click.IntRange(_LEAST_WINDOW),
    default=512,
    metavar="N",
    help="Tokens in a window; 512 by default.",
)
@click.option(
    "--chunks", type=int, default=-1, metavar="N", help="The most windows to score; -1 is all."
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def evaluate(
    model: str,
    text: str,
    reference: str | None,
    window: int,
    chunks: int,
    as_json: bool,
    **flags: Any,
) -> None:
    """Measure perplexity, and KL divergence from a reference.

    The text is cut into windows as llama-perplexity cuts it. --quant and the flags after it apply
    to MODEL, which is measured as stored unless --quant is given; auto is what `run` would use.
    The reference keeps its own weights and runs densely on the CPU, with float activations.
    """
    if chunks < 1 and chunks != -1:
        raise click.UsageError(f"--chunks is {chunks}. Give 1 or more, or -1 for the whole text.")

    from nybble.measure.evaluation.job import evaluate_file

    with progress_bars():
        report = evaluate_file(
            model,
            text,
            reference,
            window=window,
            limit=None if chunks == -1 else chunks,
            load_options={"quant": "none"} | options.given(_LOAD, flags),
        )
    if as_json:
        terminal.write(json.dumps(report, indent=2) + "\n")
    else:
        terminal.write("".join(f"{label:<22}{value}\n" for label, value in _rows(report)))


evaluate.params += _LOAD


def _rows(report: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    def row(label: str, template: str) -> tuple[str, str]:
        return label, template.format_map(report)

    yield "model", _describe(report["model"])
    if gpu := report["model"]["gpu"]:
        yield "GPU", "{adapter}: {placement}".format_map(gpu)
    if report["reference"]:
        yield "reference", _describe(report["reference"])
    yield row("text", "{text}: {n_windows:,} x {window:,} tokens, {n_scored:,} of them scored")
    yield row("perplexity", "{perplexity:.4f} ± {perplexity_error:.4f}")
    if report["reference"]:
        yield row(
            "reference perplexity", "{reference_perplexity:.4f} ± {reference_perplexity_error:.4f}"
        )
        yield row("mean KL", "{mean_kl:.6f} ± {kl_error:.6f}")
        yield row("99th-percentile KL", "{p99_kl:.6f} ± {p99_kl_error:.6f}")
        yield row("same top token", "{top_agreement:.2%} ± {top_agreement_error:.2%}")


def _describe(side: Mapping[str, Any]) -> str:
    weights = "as stored" if side["quant"] == "none" else f"quantized to {side['quant']}"
    skipping = ", predictors on" if side["predictors"] else ""
    if side["sparsity"]:
        skipping = f", sparsity {side['sparsity']:g}"
    return (
        f"{side['name']}: {weights}, {side['bits_per_weight']:.2f} bits a weight, "
        f"{side['activations']} activations, {side['kv']} KV{skipping}"
    )
