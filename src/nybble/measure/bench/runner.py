"""Checking a case, then running its rounds in turn with the peers'."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

from nybble.backends.cpu import CpuBackend
from nybble.checkpoints import open_checkpoint
from nybble.errors import OptionError, ResourceError
from nybble.loading import (
    GpuUse,
    check_options,
    default_prefix_bytes,
    open_draft,
    read_tokenizer,
    resolve_config,
    resolve_draft_config,
)
from nybble.measure.bench.case import Case, Phase, Workload
from nybble.measure.bench.peers import Contest, Peer, show_rates
from nybble.measure.bench.programs import PeerTask
from nybble.measure.bench.results import Result, summarize
from nybble.measure.bench.trials import advise_budget
from nybble.measure.bench.worker import start_worker
from nybble.measure.limits import Limits, measure_limits
from nybble.models import describe_config
from nybble.reporting import say_once

_BRIEF_PREFILL_S = 0.25


@dataclass(frozen=True)
class Subject:
    """What a model's headers say."""

    name: str
    path: Path
    is_gguf: bool
    is_quantized: bool


def find_subject(model: str) -> Subject:
    """Downloads the model if need be, so that no load time includes that."""
    with open_checkpoint(model, check_config=describe_config) as found:
        return Subject(found.name, found.path, found.format == "gguf", found.is_quantized)


def check_case(case: Case, subject: Subject, peers: Sequence[Peer]) -> None:
    """Refuse now what would otherwise fail after minutes of measuring."""
    work = case.workload
    options = check_options(**case.llm_options)
    with open_checkpoint(case.model) as checkpoint:
        resolved = resolve_config(checkpoint, options)
        configs = [resolved]
        if options.draft_model is not None:
            with open_draft(options.draft_model) as draft:
                drafting = resolve_draft_config(
                    draft, options, resolved, read_tokenizer(checkpoint)
                )
            configs.append(drafting)
        token_bytes = sum(each.costs.kv_bytes for each in configs)
        state_bytes = sum(each.costs.state_bytes for each in configs)
        context, cache_bytes = resolved.context, options.cache_budget
        if options.gpu:
            from nybble.backends.gpu.adapters import choose_adapter
            from nybble.backends.gpu.pages import count_pages
            from nybble.loading.gpu import GpuPlanner

            fit = GpuPlanner(checkpoint, configs, options, choose_adapter()).fit()
            n_pages = fit.n_pages
            for group in resolved.plan.cache_groups:  # A window's smaller pool may fill up first.
                n_own = count_pages(group.window, fit.n_pages, fit.placement.max_rows)
                n_kept = min(work.n_in, (group.window or work.n_in) + CpuBackend.segment_tokens)
                if work.batch * n_kept > n_own * CpuBackend.page_tokens:
                    n_pages = min(n_pages, n_own)
            context, cache_bytes = fit.context, n_pages * CpuBackend.page_tokens * token_bytes
            if fit.placement.hot_neurons and not all(peer.has_own_layers for peer in peers):
                raise OptionError(
                    "llama-bench cannot split a layer's neurons as this budget does. "
                    "Choose its layers with --peer-args '-ngl N'."
                )
    if work.batch > 1 and work.follows_prompt and work.n_steps:
        weight_bytes = sum(each.weight_bytes for each in configs)
        budget = cache_bytes or default_prefix_bytes(weight_bytes)
        _check_room(work, token_bytes, state_bytes, budget)
    if work.context > context:
        raise OptionError(
            f"{work.n_in}-{work.n_out} tokens at depth {work.depth} need a context of "
            f"{work.context}, but {subject.name} has {context}. Raise it with -c."
        )
    if peers and not subject.is_gguf:
        raise OptionError(f"--against needs a GGUF file for both engines, not {subject.name}.")
    if peers and "," in str(subject.path.absolute()):
        raise OptionError(f"llama-bench splits paths at commas. Move or rename {subject.path}.")
    if options.asks_for_drafts:
        _check_speculation(peers)
    if peers and options.sparsity:
        say_once("the peers have no sparsity, so they read weights that nybble skips.")
    for peer in peers:
        if len(peer.program(work).phases(work)) < len(work.n_tokens):
            say_once(f"{peer.name} cannot time a prompt at a depth, so only decoding is compared.")


def _check_speculation(peers: Sequence[Peer]) -> None:
    if peers:
        raise OptionError(
            "llama-bench does not speculate, and drafts after random tokens would make the ratio "
            "arbitrary. Drop --against or --speculate."
        )
    say_once(
        "the prompts are random tokens, so the share of drafts accepted says nothing of real "
        "text. Time your own prompt with `nybble run`."
    )


def _check_room(work: Workload, token_bytes: int, state_bytes: int, budget: int) -> None:
    """Decoding must find every prompt still in the cache, with a recurrent state of its own."""
    n_bytes = (work.depth + work.batch * work.n_in) * token_bytes + work.batch * state_bytes
    if n_bytes > budget:
        raise ResourceError(
            f"The KV cache would not keep {work.batch} prompts of {work.n_in:,} tokens. "
            + advise_budget(work, token_bytes, state_bytes)
        )


def peer_layers(gpu: GpuUse | None) -> int:
    """llama.cpp counts the head as one more layer."""
    return gpu.facts["gpu_layers"] + gpu.facts["head_on_gpu"] if gpu else 0


def peer_cpu_moe(gpu: GpuUse | None) -> int:
    return gpu.facts["n_cpu_moe"] if gpu else 0


def run_case(
    case: Case,
    subject: Subject,
    peers: Sequence[Peer] = (),
    *,
    profile: bool = False,
    tell: Callable[[str], None] = lambda line: None,
) -> Result:
    """`tell` gets a line of progress after each run."""
    work = case.workload
    trials = []
    with start_worker(case) as worker:
        settings = worker.settings
        gpu = settings.gpu
        contests = [Contest(peer, work, peer_layers(gpu), peer_cpu_moe(gpu)) for peer in peers]
        limits = None if gpu else measure_limits(settings.threads)
        for index in range(case.rounds):
            trials.append(trial := worker.run_trial())
            rates: dict[Phase, float] = {p: work.n_tokens[p] / trial[p].seconds for p in trial}
            tell(f"round {index + 1} of {case.rounds}: {show_rates(rates)}")
            is_brief = "prefill" in trial and trials[0]["prefill"].seconds < _BRIEF_PREFILL_S
            job = PeerTask(
                subject.path.absolute(), settings.threads, work, is_brief, gpu is not None
            )
            for contest in contests:
                contest.run_round(job, lambda line: tell(f"  {line}"))
    if limits:  # A disturbed measurement would flatter the shares, so the better of two counts.
        limits = Limits(*map(max, astuple(limits), astuple(measure_limits(settings.threads))))
    speeds = {
        phase: summarize(
            phase,
            [trial[phase] for trial in trials],
            work=work,
            costs=settings.costs,
            limits=limits,
            contests=contests,
            profile=profile,
        )
        for phase in work.n_tokens
    }
    return Result(
        model=case.label or subject.name,
        input_tokens=work.n_in,
        output_tokens=work.n_out,
        batch=work.batch,
        depth=work.depth,
        threads=settings.threads,
        isa=settings.isa,
        quant=settings.quant,
        activations=settings.activations,
        kv=settings.kv,
        speculate=settings.speculate,
        sparsity=settings.sparsity,
        adapter=gpu.adapter if gpu else None,
        placement=gpu.placement if gpu else None,
        load_seconds=worker.load_seconds,
        peak_memory_bytes=worker.peak_memory,
        limits=limits,
        prefill=speeds.get("prefill"),
        decode=speeds.get("decode"),
    )
