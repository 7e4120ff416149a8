"""`nybble quantize`: write a low-bit copy of a float model."""

from __future__ import annotations

from typing import Any

import click

from nybble.cli import options, terminal
from nybble.cli.progress import lasting_progress


@click.command()
@click.argument("model")
@click.option("-o", "--output", required=True, metavar="OUT", help="The file or folder to create.")
@click.option("--size", metavar="SIZE", help="The best GGUF file of at most this size, like 9GB.")
@click.option("--method", metavar="M", help="rtn, awq, gptq, or best (the default).")
@click.option("--format", metavar="F", help="gguf (the default), or an awq or gptq folder.")
@click.option(
    "--quant",
    metavar="Q",
    help="For GGUF: Q8_0, Q6_K, Q5_K_M, Q4_K_M, Q4_0, IQ4_NL, IQ4_XS, Q3_K_M, IQ3_S, IQ3_XXS, "
    "Q2_K or IQ2_M; the default is the type in OUT's name, or else Q4_K_M. "
    "For gptq: int2, int3, int4 (the default) or int8. For awq: int4.",
)
@click.option("--group", type=int, metavar="N", help="Inputs that share a scale, in a folder.")
@click.option("--lora", metavar="ADAPTER", help="A LoRA adapter to merge into the weights first.")
@click.option("--calibration", metavar="FILE", help="Text or JSONL. Without it, the model writes.")
@click.option("--windows", type=int, metavar="N", help="Calibration windows of 512 tokens (32).")
@click.option("-s", "--seed", type=int, metavar="N", help="Picks the text the model writes (0).")
def quantize(model: str, output: str, **flags: Any) -> None:
    """Write a low-bit copy of a float model, in a format that other programs read.

    OUT appears when it is whole. After an interruption the same command resumes. It ends by
    printing the size, and the KL divergence from MODEL on text that it did not calibrate on.
    """
    from nybble.machine import format_bytes
    from nybble.quantize.job.config import read_config
    from nybble.quantize.job.folder import WorkFolder
    from nybble.quantize.job.pooled import Drift
    from nybble.quantize.job.running import run_job

    config = read_config(model, output, **flags)
    try:
        with lasting_progress():
            report = run_job(config)
    except KeyboardInterrupt:
        if (work := WorkFolder(config.output).path).exists():
            terminal.note(
                f"Stopped. The work so far is in {work}, and the same command resumes it."
            )
        raise
    quality = report.evaluation
    terminal.write(
        f"{config.output}: {report.description}, method {report.method}\n"
        f"{report.types}"
        f"size: {format_bytes(report.n_bytes)}, {report.bits_per_weight:.2f} bits per weight\n"
    )
    if isinstance(quality, Drift):
        terminal.write(f"mean {quality.measure}: {quality.mean:.2g}\n")
        return
    terminal.write(
        f"mean KL against the source: {quality.mean_kl:.4g} ± {quality.kl_error:.2g}, "
        f"on held-out text {'from the file' if config.calibration else 'that the model wrote'}\n"
        f"same top token: {quality.top_agreement:.1%}\n"
    )


quantize.params += [option for option in options.LOAD if option.name == "threads"]
