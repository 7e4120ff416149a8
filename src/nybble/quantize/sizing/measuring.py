"""The KL that each type would add in each matrix, from one pass over the layers.

Small errors add up, so a matrix's loss is the product of three factors, each measured by itself:

1. the power of the noise that harms its products as much as the type does (`noise.py`);
2. the relative error that such noise leaves in the residual stream at the end of its branch;
3. the KL that this much error causes. That hardly depends on which matrix made it, and changes
   slowly with depth, so only a few probes go on through the later layers.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nybble.checkpoints import Tensor
from nybble.checkpoints.tensor import BLOCKS
from nybble.quantize.calibrating.executor import ParallelExecutor
from nybble.quantize.calibrating.forward import Site
from nybble.quantize.calibrating.lowering import Stage, lower
from nybble.quantize.grids.kinds import Floats
from nybble.quantize.methods.statistics import floored
from nybble.quantize.sizing.branch import Branch, Buffers, Lookup, split_branches
from nybble.quantize.sizing.divergence import divergences
from nybble.quantize.sizing.noise import (
    Errors,
    Powers,
    mean_squares,
    rounded_inputs,
    site_errors,
    table_errors,
)
from nybble.quantize.source import Part, Source
from nybble.reporting import progress

N_WINDOWS = 10  # The types' errors are measured on these.
_N_PROBED, _WINDOW_TOKENS = 4, 192  # Noise is tried on the first few.
_DEPTHS = (0, 0.05, 0.2, 0.5, 0.8, 1)  # of the probes, as shares of the branches
# These are far above the errors of computing in 8 bits, and still have a KL in proportion.
_MATRIX_POWER, _STREAM_POWER = 0.1, 0.02

Losses = dict[Part, dict[str, float]]  # The keys are stacks, and then types.


def stack_of(part: Part) -> Part:
    """Stacked experts, heads and shards share a type, and so a loss."""
    return part._replace(expert=None)


def measure_losses(
    source: Source,
    candidates: Mapping[Part, Sequence[str]],
    method: str,
    windows: NDArray[np.int32],
    scratch: Path,
    threads: int,
) -> Losses:
    """For those of the stacks in `candidates` that the logits depend on."""
    with ParallelExecutor(scratch, threads) as executor:
        windows = windows[:N_WINDOWS, :_WINDOW_TOKENS]
        return _Pass(source, candidates, method, windows, executor).run()


class _Pass:
    def __init__(
        self,
        source: Source,
        candidates: Mapping[Part, Sequence[str]],
        method: str,
        windows: NDArray[np.int32],
        executor: ParallelExecutor,
    ) -> None:
        self._source, self._method, self._executor = source, method, executor
        self._windows, self._probed = windows, windows[:_N_PROBED]
        self._stacks = {tensor: stack_of(part) for part, tensor in source.matrices.items()}
        self._kinds = {t: candidates[s] for t, s in self._stacks.items() if s in candidates}
        # Each probe's buffers, under the number of its branch or under its table.
        self._probes: dict[int | Tensor, Buffers] = {}
        self._injected: dict[int, NDArray[np.float64]] = {}  # each probe's error in each window
        # A branch's number, a stack, and the error in the stream for each of its types.
        self._stream_errors: list[tuple[int, Part, Powers]] = []

    def run(self) -> Losses:
        stages = list(split_branches(lower(self._source)))
        sizes = list(map(self._n_weights, stages))
        probed = _probed_branches(stages, sizes)
        buffers: Buffers = {}
        with progress("Preparing: choosing types", sum(sizes), "weights") as advance:
            for number, stage in enumerate(stages):
                branch = Branch(stage, self._kinds.__contains__, self._executor)
                before, buffers = buffers, branch.observe(self._windows, buffers)
                self._advance_probes(branch)
                for lookup in branch.lookups:
                    self._probe_table(branch, lookup, self._first(before))
                self._measure(branch, number, before, buffers, is_probed=number in probed)
                advance(sizes[number])
        return self._finish(buffers)

    def _n_weights(self, stage: Stage) -> int:
        matrices = (each for op in stage.operations for each in op.matrices())
        return sum(each.n_weights for each in matrices if each in self._kinds)

    def _advance_probes(self, branch: Branch) -> None:
        names = list(self._probes)

        def advance(which: slice) -> Buffers:
            return branch.run(self._probed, self._probes[names[which.start]])

        results = list(self._executor.results(advance, len(names), 1))
        self._probes = dict(zip(names, results, strict=True))

    def _probe_table(self, branch: Branch, lookup: Lookup, given: Buffers) -> None:
        table = lookup.table if isinstance(lookup.table, Tensor) else lookup.table[0]
        if table in self._kinds:
            noisy = branch.run_with_noisy_rows(self._probed, given, lookup, _STREAM_POWER)
            self._probes[table] = noisy

    def _measure(
        self, branch: Branch, number: int, before: Buffers, after: Buffers, *, is_probed: bool
    ) -> None:
        sites, seeds = branch.sites, defaultdict[Part, dict[Tensor, int]](dict)
        for index, tensor in enumerate(sites):
            seeds[self._stacks[tensor]][tensor] = number << 32 | index
        # The busiest expert stands for its stack.
        samples = [max(each, key=lambda t: len(sites[t].inputs)) for each in seeds.values()]
        errors, stacks = self._errors({each: sites[each] for each in samples}), list(seeds)
        given, clean = self._first(before), self._first(after)
        written = sorted((b for b in after if after[b] is not before.get(b)), key=repr)

        def change_by(which: slice) -> Buffers:
            own = seeds[stacks[which.start]]
            noisy = branch.run_with_noise(self._probed, given, own, _MATRIX_POWER)
            return {buffer: noisy[buffer] - clean[buffer] for buffer in written}

        changes = list(self._executor.results(change_by, len(stacks), 1))
        for stack, sample, change in zip(stacks, samples, changes, strict=True):
            gain = float(self._relative_error(change, clean).mean()) / _MATRIX_POWER
            powers = {kind: gain * each for kind, each in errors[sample].in_products.items()}
            self._stream_errors.append((number, stack, powers))
        if is_probed and changes:
            total = {buffer: np.sum([each[buffer] for each in changes], 0) for buffer in written}
            if (error := self._relative_error(total, clean)).all():
                power = _STREAM_POWER / float(error.mean())
                self._probes[number] = clean | {b: clean[b] + power**0.5 * total[b] for b in total}
                self._injected[number] = power * error

    def _errors(self, sites: Mapping[Tensor, Site]) -> dict[Tensor, Errors]:
        distinct = list(dict.fromkeys(sites.values()))

        def of_site(which: slice) -> dict[Tensor, Errors]:
            site = distinct[which.start]
            kinds = {each: self._kinds[each] for each in sites if sites[each] is site}
            return site_errors(site, kinds, self._method, self._executor)

        results = self._executor.results(of_site, len(distinct), 1)
        return {tensor: errors for each in results for tensor, errors in each.items()}

    def _finish(self, buffers: Buffers) -> Losses:
        head = self._source.plan.linears[-1]
        (matrix,), hidden = head.matrices(), buffers[head.source]
        noisy = [each[head.source] for each in self._probes.values()]
        # llama.cpp rounds a matrix's inputs in the blocks of its type. Scales are not folded into
        # the head's, so their outliers can cost more than its weights' errors do.
        blocks = sorted({BLOCKS[kind].n_weights for kind in self._kinds.get(matrix, ())})
        noisy += [rounded_inputs(hidden[: self._probed.size], size) for size in blocks]
        of_head, *others = divergences(head, hidden, noisy, self._probed.size, self._executor)
        of_probes, of_blocks = others[: len(self._probes)], others[len(self._probes) :]
        losses: Losses = {}

        def add(stack: Part, gain: float, powers: Powers) -> None:
            before = losses.get(stack, {})
            losses[stack] = {k: before.get(k, 0) + gain * power for k, power in powers.items()}

        tied: dict[Tensor, Powers] = {}
        if matrix in self._kinds:
            errors = self._errors({matrix: Site((matrix,), hidden)})[matrix]
            add(self._stacks[matrix], _typical(self._by_window(of_head)), errors.in_products)
            by_block = dict(
                zip(blocks, map(_typical, map(self._by_window, of_blocks)), strict=True)
            )
            of_inputs = {kind: by_block[BLOCKS[kind].n_weights] for kind in self._kinds[matrix]}
            add(self._stacks[matrix], 1, of_inputs)
            tied[matrix] = errors.in_weights
        gains = {}
        for name, kl in zip(self._probes, of_probes, strict=True):
            if isinstance(name, Tensor):
                powers = tied.get(name) or table_errors(name, self._kinds[name], self._executor)
                add(self._stacks[name], _typical(self._by_window(kl)) / _STREAM_POWER, powers)
            else:
                gains[name] = np.log(_typical(self._by_window(kl) / self._injected[name]))
        for number, stack, powers in self._stream_errors if gains else ():
            add(stack, float(np.exp(np.interp(number, list(gains), list(gains.values())))), powers)
        return losses

    def _relative_error(self, change: Buffers, clean: Buffers) -> NDArray[np.float64]:
        """In each window. What reads a stream normalizes it, so each token is its own measure."""
        shares = [mean_squares(change[b]) / floored(mean_squares(clean[b])) for b in change]
        return self._by_window(np.sum(shares, axis=0))

    def _by_window(self, of_tokens: Floats) -> NDArray[np.float64]:
        return np.asarray(of_tokens.reshape(self._probed.shape).mean(axis=1, dtype=np.float64))

    def _first(self, buffers: Buffers) -> Buffers:
        return {buffer: rows[: self._probed.size] for buffer, rows in buffers.items()}


def _probed_branches(stages: Sequence[Stage], n_weights: Sequence[int]) -> set[int]:
    """A branch that starts a new buffer, such as shared keys, is not typical of its depth."""
    rounded = np.flatnonzero(n_weights).tolist()
    usual = [n for n in rounded if n and stages[n].carried <= stages[n - 1].carried] or rounded
    return {usual[round(depth * (len(usual) - 1))] for depth in _DEPTHS if usual}


def _typical(of_windows: NDArray[np.float64]) -> float:
    """The geometric mean, or a language that the model hardly knows would outweigh all others."""
    return float(np.exp(np.log(np.maximum(of_windows, 1e-30)).mean()))
