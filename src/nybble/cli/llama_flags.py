"""llama.cpp's flags that are not one of the library's options under another name.

Even those that are refused are declared, or click would read `-fit` as `-f it`.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import click
from click import Option

_KV_TYPES = {"f16": "float16", "q8_0": "int8"}

# Commas join the spellings of one flag.
_TUNING = (
    "-b,--batch-size -ub,--ubatch-size -lm,--load-mode -lzm,--lazy-mode --numa --prio --poll "
    "-C,--cpu-mask --cpu-strict -sm,--split-mode -mg,--main-gpu -ts,--tensor-split "
    "-ot,--override-tensor -fitt,--fit-target -fitc,--fit-ctx"
)
_RUN_TUNING = (
    "-tb,--threads-batch -Cr,--cpu-range --prio-batch --poll-batch -fit,--fit "
    "-Cb,--cpu-mask-batch -Crb,--cpu-range-batch"
)
_RUN_SWITCHES = (
    "--mlock --mmap --no-mmap --warmup --no-warmup --repack -nr,--no-repack -kvo,--kv-offload "
    "-nkvo,--no-kv-offload --no-host --op-offload --no-op-offload --swa-full "
    "-kvu,--kv-unified -cb,--cont-batching -nocb,--no-cont-batching "
    # These ask for what happens anyway.
    "--jinja --no-context-shift --no-display-prompt --simple-io --perf"
)
_BENCH_TUNING = (
    "-fa,--flash-attn -mmp,--mmap -nkvo,--no-kv-offload -nopo,--no-op-offload --no-host --repack"
)
# With the value that switches each off, if it has one.
_RUN_LACKING = (
    "--tfs=1 --dynatemp-range=0 --mirostat=0 --mirostat-lr=0.1 "
    "--mirostat-ent=5 --keep=0 --rope-freq-base=0 --rope-freq-scale=0 --rope-scale=1 "
    "-np,--parallel=1 -gan,--grp-attn-n=1 --rope-scaling --samplers --sampler-seq,--sampling-seq "
    "--lora-scaled --control-vector --override-kv --in-prefix --in-suffix --prompt-cache "
    "-bf,--binary-file -mu,--model-url -hft,--hf-token -hfd,-hfrd,--hf-repo-draft -dev "
    "-md,--model-draft -rea,--reasoning -ptc,--print-token-count --chat-template-file "
    "--dynatemp-exp=1 -gaw,--grp-attn-w=512 "
    "-lv,--verbosity -lcs,--lookup-cache-static -lcd,--lookup-cache-dynamic -mmu,--mmproj-url"
)
_RUN_LACKING_SWITCHES = (
    "--context-shift -sp,--special -if,--interactive-first -mli,--multiline-input --display-prompt"
)
_BENCH_LACKING = "-embd,--embeddings=0 --delay=0 -oe,--output-err -hft,--hf-token -dev"
_INSTEAD = {
    "-md": "Use --speculate.",
    "-dev": "Use --device.",
    "-hft": "Set HF_TOKEN.",
    "--chat-template-file": "Give the file to --chat-template.",
    "--lora-scaled": "Use --lora.",
}


def _refuse(off: str, context: click.Context, flag: click.Parameter, value: Any) -> None:
    try:
        if value is None or (off and float(value) == float(off)):
            return
    except ValueError:
        pass
    advice = _INSTEAD.get(flag.opts[0], f"Drop it, or give {off}." if off else "Drop it.")
    raise click.UsageError(f"nybble does not have llama.cpp's {'/'.join(flag.opts)}. {advice}")


def _refuse_list(context: click.Context, flag: click.Parameter, texts: tuple[str, ...]) -> None:
    if len(texts) > 1 or "," in "".join(texts):
        raise click.UsageError(f"{flag.opts[0]} changes nothing in nybble, so give one value.")


def _hidden(flags: str, **more: Any) -> list[Option]:
    return [
        Option(flag.split(","), hidden=True, expose_value=False, **more) for flag in flags.split()
    ]


def _lacking(flags: str, **more: Any) -> list[Option]:
    return [
        option
        for spellings, _, off in (flag.partition("=") for flag in flags.split())
        for option in _hidden(spellings, callback=partial(_refuse, off), is_eager=True, **more)
    ]


_SHARED = (
    Option(["-hf", "-hfr", "--hf-repo"], metavar="REPO[:TAG]", help="A GGUF repository (Q4_K_M)."),
    Option(["-hff", "--hf-file"], metavar="NAME", help="The file in that repository."),
    *(
        Option(names, type=click.Choice(list(_KV_TYPES)), help="As --kv. Keys and values match.")
        for names in (["-ctk", "--cache-type-k"], ["-ctv", "--cache-type-v"])
    ),
)
_IGNORED = (
    *_hidden(f"{_TUNING} {_RUN_TUNING}"),
    *_hidden(_RUN_SWITCHES, is_flag=True),
    # Older releases give these two no value.
    *_hidden(
        "-fa,--flash-attn -co,--color",
        is_flag=False,
        flag_value="on",
        type=click.Choice(["on", "off", "auto", "1", "0"]),
    ),
)
RUN = (
    *_SHARED,
    *_IGNORED,
    *_lacking(_RUN_LACKING),
    *_lacking(_RUN_LACKING_SWITCHES, is_flag=True, default=None),
)
SERVE = (
    *_SHARED,
    *_IGNORED,
    # The server batches requests and reuses prefixes by itself, and always has its metrics.
    *_hidden("-np,--parallel --cache-reuse --threads-http"),
    *_hidden("--metrics", is_flag=True),
    *_lacking(_RUN_LACKING.replace("-np,--parallel=1", "")),
    *_lacking("--context-shift -sp,--special", is_flag=True, default=None),
)
BENCH = (
    *_SHARED,
    *_hidden(f"{_TUNING} {_BENCH_TUNING}", multiple=True, callback=_refuse_list),
    *_hidden("--progress", is_flag=True),
    *_lacking(_BENCH_LACKING),
)


def take_hub_model(flags: dict[str, Any]) -> list[str]:
    """Remove -hf and -hff from `flags`, and return the model that they name, if any."""
    repository, file = flags.pop("hf_repo"), flags.pop("hf_file")
    if repository is None:
        if file is not None:
            raise click.UsageError("-hff names a file in a repository. Add -hf.")
        return []
    name, _, tag = repository.partition(":")
    if "/" not in name:
        raise click.BadParameter("give owner/name or owner/name:Q4_K_M.", param_hint="-hf")
    return [f"{name}:{file or tag or 'Q4_K_M'}"]


def take_cache_types(flags: dict[str, Any]) -> None:
    """Turn -ctk and -ctv in `flags` into --kv."""
    keys, values = flags.pop("cache_type_k"), flags.pop("cache_type_v")
    if keys is None and values is None:
        return
    if (keys or "f16") != (values or "f16"):
        raise click.UsageError("Keys and values have one type here. Give -ctk and -ctv the same.")
    kv = _KV_TYPES[keys or values]
    if flags["kv"] not in (None, kv):
        raise click.UsageError("--kv disagrees with -ctk and -ctv. Drop it.")
    flags["kv"] = kv


def only_one(flags: Mapping[str, object]) -> None:
    """`flags` has the value of each flag under its spelling."""
    given = [name for name, value in flags.items() if value is not None]
    if len(given) > 1:
        raise click.UsageError(f"Give {given[0]} or {given[1]}, not both.")
