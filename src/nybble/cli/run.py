"""`nybble run`: answer one prompt, or chat."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from nybble.cli import options, terminal
from nybble.cli.progress import progress_bars
from nybble.cli.prompt import gather_prompt, repair_text
from nybble.errors import OptionError

if TYPE_CHECKING:
    from nybble.llm import LLM


@click.command()
@click.argument("model")
@click.option(
    "-p", "--prompt", type=repair_text, metavar="TEXT", help="The prompt. A pipe is added to it."
)
@click.option("-f", "--file", metavar="FILE", help="Read the prompt from FILE.")
@click.option(
    "-sys", "--system-prompt", type=repair_text, metavar="TEXT", help="The system message."
)
@click.option("--raw", is_flag=True, help="Continue the prompt as it is, with no chat template.")
def run(
    model: str,
    prompt: str | None,
    file: str | None,
    system_prompt: str | None,
    raw: bool,
    **flags: Any,
) -> None:
    """Answer a prompt, or chat if there is none.

    MODEL is a Hugging Face name, a folder or a GGUF file. The reply goes to standard output, and
    timings to standard error. Sampling defaults come from the model.
    """
    load_options = options.given(options.LOAD, flags)
    if raw and (system_prompt is not None or "chat_template" in load_options):
        raise click.UsageError("--raw uses no chat template. Drop it, or -sys and --chat-template.")
    prompt = gather_prompt(prompt, file, raw=raw)

    from nybble.cli.chat import chat
    from nybble.cli.conversation import Conversation
    from nybble.engine.options import read_options
    from nybble.llm import LLM

    # Refuse a bad value now, not after a download or a typed message. No flag names a token id.
    generation_options = options.given(options.GENERATION, flags)
    read_options(generation_options, {}, n_vocab=1, where="run")

    with progress_bars(), LLM(model, **load_options) as llm:
        if not raw and not llm._settings.has_chat_template:
            _explain_missing_template(system_prompt)
            raw = True
        conversation = Conversation(llm, generation_options, system_prompt=system_prompt, raw=raw)
        terminal.note(_describe_load(llm), dim=True)
        if prompt is None:
            chat(conversation)
        else:
            conversation.answer(prompt)


run.params += [*options.GENERATION, *options.LOAD]


def _explain_missing_template(system_prompt: str | None) -> None:
    if system_prompt is not None:
        raise OptionError(
            "A system prompt needs a chat template, and this model has none. "
            "Give one with --chat-template, or drop -sys."
        )
    terminal.note(
        "nybble: this model has no chat template, so it continues the text as with --raw. "
        "To chat, give one with --chat-template, such as vicuna, llama-2, alpaca or chatml."
    )


def _describe_load(llm: LLM) -> str:
    settings = llm._settings
    speculate = f" | speculate {settings.speculate}" if settings.speculate else ""
    sparsity = "" if settings.sparsity is None else f" | sparsity {settings.sparsity:g}"
    kernels = settings.gpu.adapter if settings.gpu else f"{settings.isa} kernels"
    return (
        f"loaded in {settings.load_seconds:.2f} s | quant {settings.quant} | "
        f"{kernels} | threads: {settings.threads} ({settings.threads_reason}) | "
        f"context {settings.context:,}{speculate}{sparsity}"
    )
