"""`nybble run`: answer one prompt, or chat."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import click

from nybble.cli import llama_flags, options, reply_flags, terminal
from nybble.cli.progress import progress_bars
from nybble.cli.prompt import gather_prompt, read_filled_file, repair_text
from nybble.errors import OptionError

if TYPE_CHECKING:
    from nybble.llm import LLM

_LOAD = (*options.LOAD, options.LORA, *options.DISK_CACHE)


@click.command()
@click.argument("model", required=False)
@click.argument("words", nargs=-1, type=repair_text, metavar="[PROMPT]")
@click.option("-m", "--model", "model_flag", metavar="MODEL", help="In place of MODEL.")
@click.option(
    "-p", "--prompt", type=repair_text, metavar="TEXT", help="The prompt. A pipe is added to it."
)
@click.option("-f", "--file", metavar="FILE", help="Read the prompt from FILE.")
@click.option(
    "--image", "images", metavar="FILE", multiple=True, help="Show a picture. Repeatable."
)
@click.option(
    "-sys", "--system-prompt", type=repair_text, metavar="TEXT", help="The system message."
)
@click.option("-sysf", "--system-prompt-file", metavar="FILE", help="Read it from FILE.")
@click.option("-e", "--escape/--no-escape", help="Expand \\n and the like in -p, -f and -r.")
@click.option(
    "--raw",
    "-no-cnv",
    "--no-conversation",
    "raw",
    is_flag=True,
    help="Continue the prompt as it is, with no chat template.",
)
@click.option(
    "-cnv",
    "--conversation",
    "-i",
    "--interactive",
    "converse",
    is_flag=True,
    help="At a terminal, chat after answering the prompt.",
)
@click.option("-st", "--single-turn", is_flag=True, help="Leave after one reply.")
@click.option(
    "--no-history",
    is_flag=True,
    envvar="NYBBLE_NO_HISTORY",
    show_envvar=True,
    help="Keep nothing that is typed in a chat for later runs.",
)
def run(
    model: str | None,
    words: tuple[str, ...],
    model_flag: str | None,
    prompt: str | None,
    file: str | None,
    images: tuple[str, ...],
    system_prompt: str | None,
    system_prompt_file: str | None,
    escape: bool,
    raw: bool,
    converse: bool,
    single_turn: bool,
    no_history: bool,
    **flags: Any,
) -> None:
    """Answer a prompt, or chat if there is none.

    MODEL is a Hugging Face name, a folder or a GGUF file. The reply goes to standard output, and
    timings to standard error. Sampling defaults come from the model.
    """
    models = [name for name in (model, model_flag) if name is not None]
    models += llama_flags.take_hub_model(flags)
    if len(models) != 1:
        raise click.UsageError("Name one model: as MODEL, with -m or with -hf.")
    if words:
        llama_flags.only_one({"PROMPT": words, "-p": prompt, "-f": file})
        prompt = " ".join(words)
    llama_flags.take_cache_types(flags)
    load_options = options.given(_LOAD, flags)
    if isinstance(load_options.get("lora"), dict):
        raise click.UsageError("run applies one adapter. Give --lora once, without a name.")
    system_prompt = _read_system_prompt(system_prompt, system_prompt_file)
    if raw and converse:
        raise click.UsageError("--raw (-no-cnv) keeps no conversation. Drop it, or -cnv and -i.")
    if raw and (system_prompt is not None or "chat_template" in load_options):
        raise click.UsageError("--raw uses no chat template. Drop it, or -sys and --chat-template.")
    if raw and images:
        raise click.UsageError("--raw takes only text. Drop it, or --image.")
    generation_options = reply_flags.read_reply_options(flags, escape=escape)
    prompt = gather_prompt(prompt, file, raw=raw, escape=escape)

    from nybble.cli.chat_files import read_image_part
    from nybble.cli.conversation import TerminalChat
    from nybble.engine.options import read_options
    from nybble.llm import LLM

    # Refuse a bad value now, not after a download or a typed message. Token ids must wait.
    read_options(generation_options, {}, n_vocab=2**31 - 1, where="run")
    pictures = [read_image_part(path) for path in images]

    with progress_bars(), LLM(models[0], **load_options) as llm:
        llm.loaded.check_purpose("generation")
        if not raw and not llm.loaded.settings.has_chat_template:
            if images:
                raise OptionError("An image needs a chat template. Give one with --chat-template.")
            _explain_missing_template(system_prompt, converse)
            raw = True
        conversation = TerminalChat(llm, generation_options, system_prompt=system_prompt, raw=raw)
        conversation.attachments += pictures
        terminal.note(_describe_load(llm), dim=True)
        if prompt is not None:
            conversation.answer(prompt)
        if prompt is None or (converse and not single_turn and sys.stdin.isatty()):
            from nybble.cli.chat import chat

            chat(conversation, single_turn=single_turn, keeps_history=not no_history)


run.params += [*options.GENERATION, *reply_flags.FLAGS, *_LOAD]
run.params += llama_flags.RUN


def _read_system_prompt(text: str | None, file: str | None) -> str | None:
    llama_flags.only_one({"-sys": text, "-sysf": file})
    return text if file is None else read_filled_file(file, "system message")


def _explain_missing_template(system_prompt: str | None, converse: bool) -> None:
    if system_prompt is not None or converse:
        what, flag = ("A conversation", "-cnv and -i") if converse else ("A system prompt", "-sys")
        raise OptionError(
            f"{what} needs a chat template, and this model has none. "
            f"Give one with --chat-template, or drop {flag}."
        )
    terminal.note(
        "nybble: this model has no chat template, so it continues the text as with --raw. "
        "To chat, give one with --chat-template, such as vicuna, llama-2, alpaca or chatml."
    )


def _describe_load(llm: LLM) -> str:
    settings = llm.loaded.settings
    quant = "" if settings.quant == "none" else f" | quant {settings.quant}"
    speculate = f" | speculate {settings.speculate}" if settings.speculate else ""
    sparsity = "" if settings.sparsity is None else f" | sparsity {settings.sparsity:g}"
    kernels = settings.gpu.adapter if settings.gpu else f"{settings.isa} kernels"
    return (
        f"loaded in {settings.load_seconds:.2f} s{quant} | "
        f"{kernels} | threads: {settings.threads} ({settings.threads_reason}) | "
        f"context {settings.context:,}{speculate}{sparsity}"
    )
