"""Other engines, each run at the settings that suit it best."""

from __future__ import annotations

import os
import shlex
import shutil
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from statistics import median

from nybble.errors import OptionError
from nybble.measure.bench.case import Phase, Workload
from nybble.measure.bench.programs import (
    GPU_FLAGS,
    Arguments,
    BatchedBench,
    LlamaBench,
    PeerProgram,
    PeerTask,
)

_CONTENDING_SHARE = 0.85  # One round can be this far off, as a share of the best rate.
_OUR_FLAGS = frozenset(
    (
        *("-m", "--model", "-t", "--threads", "-tb", "--threads-batch", "-tgb", "-o", "--output"),
        *("-p", "--n-prompt", "-n", "--n-gen", "-d", "--n-depth", "-pg", "-gp"),
        *("-npp", "-ntg", "-npl", "-pps", "--output-format"),
    )
)


class Peer:
    def __init__(self, name: str, fixed: Arguments = ()) -> None:
        self.name, self.fixed = name, fixed
        self.path = find_llama_bench(name)

    @property
    def has_own_layers(self) -> bool:
        return bool(GPU_FLAGS.intersection(self.fixed))

    def program(self, work: Workload) -> PeerProgram:
        """Raises OptionError if it can time no part of the work."""
        program = self._single if work.batch == 1 else self._batched
        if not program.phases(work):
            fix = "Leave out --depth" if work.depth else "Give it a prompt of 1 token or more"
            raise OptionError(f"{program.path} cannot time this work. {fix}.")
        return program

    @cached_property
    def _single(self) -> PeerProgram:
        return LlamaBench(self.path)

    @cached_property
    def _batched(self) -> PeerProgram:
        path = _program_in(self.path.resolve().parent, "llama-batched-bench")
        if path is None:
            raise OptionError(
                f"A batch above 1 needs llama-batched-bench beside {self.path}. Build that too."
            )
        return BatchedBench(path)


class Contest:
    """A peer's rounds of one job. The first tries every setting, and drops the clear losers."""

    def __init__(self, peer: Peer, work: Workload, gpu_layers: int = 0, n_cpu_moe: int = 0) -> None:
        self.peer = peer
        self.program = peer.program(work)
        candidates = [peer.fixed] if peer.fixed else self.program.candidates()
        if gpu_layers and not peer.has_own_layers:
            share = ("-ngl", str(gpu_layers), *(("-ncmoe", str(n_cpu_moe)) if n_cpu_moe else ()))
            candidates = [(*settings, *share) for settings in candidates]
        self._rates: dict[Phase, dict[Arguments, list[float]]] = {
            phase: {settings: [] for settings in candidates} for phase in self.program.phases(work)
        }

    @property
    def winners(self) -> dict[Phase, Arguments]:
        """The settings with the best median."""
        return {
            phase: max(rates, key=lambda settings: median(rates[settings]))
            for phase, rates in self._rates.items()
        }

    @property
    def rates(self) -> dict[Phase, list[float]]:
        return {phase: self._rates[phase][settings] for phase, settings in self.winners.items()}

    def run_round(self, job: PeerTask, tell: Callable[[str], None]) -> None:
        for settings in {each: None for rates in self._rates.values() for each in rates}:
            phases = [phase for phase, rates in self._rates.items() if settings in rates]
            measured = self.program.rates(job, settings, phases)
            tell(f"{' '.join([self.peer.name, *settings])}: {show_rates(measured)}")
            for phase, rate in measured.items():
                self._rates[phase][settings].append(rate)
        for phase, rates in self._rates.items():
            least = _CONTENDING_SHARE * max(each[0] for each in rates.values())
            self._rates[phase] = {key: each for key, each in rates.items() if each[0] >= least}


def show_rates(rates: dict[Phase, float]) -> str:
    return ", ".join(f"{phase} {rate:.2f}" for phase, rate in rates.items()) + " tokens/s"


def find_peers(names: Sequence[str], arguments: Sequence[str]) -> list[Peer]:
    """`arguments` holds nothing, one text for all the peers, or one for each."""
    if arguments and (not names or len(arguments) not in (1, len(names))):
        raise OptionError(
            f"There are {len(arguments)} of --peer-args for {len(names)} of --against. "
            "Give it once for all the peers, or once for each, in their order."
        )
    texts = arguments if len(arguments) > 1 else ["".join(arguments)] * len(names)
    return [Peer(name, _split(text)) for name, text in zip(names, texts, strict=True)]


def find_llama_bench(name: str) -> Path:
    """A program, a folder that holds one (also in bin or build/bin), or a name on PATH."""
    path = Path(os.path.expanduser(name)).absolute()
    if name and path.is_dir():
        for folder in ("", "bin", "build/bin", "build/bin/Release"):
            if found := _program_in(path / folder, "llama-bench"):
                return found
    elif path.is_file():
        return path
    elif on_path := shutil.which(name):
        return Path(on_path).absolute()
    raise OptionError(
        f"There is no llama-bench at {name!r}. Give --against the program or its folder."
    )


def _program_in(folder: Path, name: str) -> Path | None:
    return next(filter(Path.is_file, (folder / name, folder / f"{name}.exe")), None)


def _split(text: str) -> Arguments:
    try:
        words = tuple(shlex.split(text, posix=os.name == "posix"))
    except ValueError as error:
        raise OptionError(f"Cannot split --peer-args {text!r}: {error}.") from None
    if taken := _OUR_FLAGS.intersection(words):
        raise OptionError(
            f"--peer-args cannot hold {min(taken)}: nybble gives both engines the same file, "
            "threads and lengths, and chooses the output's format."
        )
    return words
