"""`nybble bench` with llama-bench's flags: its tests, reported in its forms."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from datetime import datetime, timezone
from importlib import metadata
from itertools import product
from typing import Any

from nybble import machine
from nybble.cli import terminal
from nybble.cli.bench_run import BenchFlags, unwind_on_termination
from nybble.cli.facts import gather_facts
from nybble.cli.progress import progress_bars
from nybble.engine.options import read_options
from nybble.measure.bench import llama_format
from nybble.measure.bench.case import Case
from nybble.measure.bench.runner import check_case, find_subject, peer_cpu_moe, peer_layers
from nybble.measure.bench.synthetic import synthetic_model
from nybble.measure.bench.worker import start_worker


def run_tests(
    flags: BenchFlags, tests: Sequence[tuple[int, int]], form: str, *, warm_up: bool
) -> None:
    """Each of `tests` is a prompt's length and a number of decoding steps."""
    read_options(flags.sampling, {}, n_vocab=1, where="bench")
    with ExitStack() as stack:
        unwind_on_termination(stack)
        models = flags.models or [str(stack.enter_context(synthetic_model()))]
        with progress_bars():
            subjects = {model: find_subject(model) for model in models}
        cases = [
            Case(
                model,
                llama_format.workload(*test, depth),
                flags.rounds,
                flags.load_options | ({"threads": threads} if threads else {}),
                flags.sampling,
                warm_ups=None if warm_up else 0,
            )
            for model, threads, depth, test in product(models, flags.threads, flags.depths, tests)
        ]
        for case in cases:
            check_case(case, subjects[case.model], ())
        facts = {model: _describe(model, flags.load_options) for model in models}
        rows = (_measure(case, facts[case.model]) for case in cases)
        for line in llama_format.render(rows, form):
            terminal.write(f"{line}\n")
    if form == "md":
        terminal.write(f"\nbuild: {_build()} (0)\n")


def _build() -> str:
    try:
        return f"nybble-{metadata.version('nybble')}"
    except metadata.PackageNotFoundError:
        return "nybble"


def _describe(model: str, load_options: dict[str, Any]) -> dict[str, Any]:
    facts = gather_facts(model, **{"quant": "auto", **load_options})
    stored = facts["tensor_types"]
    if facts["quant"] == "none":
        kind, n_bytes = next(iter(stored)), sum(share["bytes"] for share in stored.values())
    else:
        kind, n_bytes = facts["quant"], facts["weight_bytes"]
    size = llama_format.show_parameters(facts["parameters"]).replace(" ", "")
    return {
        "build_commit": _build(),
        "build_number": 0,
        "cpu_info": machine.describe()["cpu"],
        "model_filename": model,
        "model_type": f"{facts['architecture']} {size} {kind}",
        "model_size": n_bytes,
        "model_n_params": facts["parameters"],
    }


def _measure(case: Case, facts: dict[str, Any]) -> llama_format.Row:
    work = case.workload
    name = llama_format.name_test(work.n_in, work.n_steps, work.depth)
    terminal.note(f"timing {name}", dim=True)
    started = datetime.now(timezone.utc)
    with start_worker(case) as worker:
        settings = worker.settings
        trials = [worker.run_trial() for _ in range(case.rounds)]
    kv = "q8_0" if settings.kv == "int8" else "f16"
    run = {
        "gpu_info": settings.gpu.adapter if settings.gpu else "",
        "backends": "WebGPU" if settings.gpu else "CPU",
        "n_threads": settings.threads,
        "type_k": kv,
        "type_v": kv,
        "n_gpu_layers": peer_layers(settings.gpu),
        "n_cpu_moe": peer_cpu_moe(settings.gpu),
        "n_prompt": work.n_in,
        "n_gen": work.n_steps,
        "n_depth": work.depth,
        "test_time": f"{started:%Y-%m-%dT%H:%M:%SZ}",
    }
    seconds = [sum(timing.seconds for timing in trial.values()) for trial in trials]
    return llama_format.make_row(facts | run, seconds)
