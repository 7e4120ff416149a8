"""The types that each tensor may have, and the mix of them that fits a size."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from decimal import ROUND_CEILING, Context
from math import prod
from statistics import median

from nybble.checkpoints.tensor import BLOCKS
from nybble.errors import OptionError
from nybble.machine import format_bytes
from nybble.quantize.outputs.gguf import GgufOutput
from nybble.quantize.outputs.gguf.container import Entry, file_bytes
from nybble.quantize.outputs.gguf.layout import GgufTensor
from nybble.quantize.sizing.knapsack import Option, solve
from nybble.quantize.sizing.measuring import Losses, stack_of
from nybble.quantize.source import Source

# A type's loss counts this many times, so a slower type is chosen only where it is clearly better.
# Codebooks take longer to look up than to read, and tables of levels are slow without VNNI.
_HANDICAPS = {
    **dict.fromkeys(("IQ2_S", "IQ3_XXS", "IQ3_S"), 1.1),
    **dict.fromkeys(("IQ4_XS", "IQ4_NL"), 1.04),
    **dict.fromkeys(("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"), 1),
    **dict.fromkeys(("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"), 1),
}
# Where the K-quants fit, they lose less than these in as many bytes or fewer. The head keeps them,
# since llama.cpp rounds its inputs more finely for them.
_ONLY_FOR_SHORT_BLOCKS = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL")


class Chooser:
    """Raises OptionError if no mix of types fits in `size` bytes."""

    def __init__(self, source: Source, method: str, size: int) -> None:
        output = GgufOutput(source, "Q8_0", method)
        self._output, self._size = output, size
        self._tensors = [each for each in output.tensors if output.grid(each.parts[0])]
        (head,) = map(source.part_of, source.plan.linears[-1].matrices())
        self._kinds = [
            _candidates(each.shape[-1], is_head=head in each.parts) for each in self._tensors
        ]
        self.candidates = {
            stack_of(part): kinds
            for tensor, kinds in zip(self._tensors, self._kinds, strict=True)
            for part in tensor.parts
        }
        least = output.bytes_with(self._named([0] * len(self._tensors)))
        if least > size:
            enough = format_bytes(int(Context(3, ROUND_CEILING).create_decimal(least)))
            raise OptionError(
                f"This model does not fit in {format_bytes(size)}, even with the smallest types. "
                f"The least is --size {enough.replace(' ', '')}."
            )
        self._spare = size - least
        self.all_fit = output.n_bytes <= size

    def choose(self, losses: Losses) -> dict[str, str]:
        """Each tensor's type. One that has no losses, as in an MTP layer, is taken as typical."""
        measured = {
            tensor.name: {kind: sum(losses[stack][kind] for stack in stacks) for kind in kinds}
            for tensor, kinds in zip(self._tensors, self._kinds, strict=True)
            if all(map(losses.__contains__, stacks := dict.fromkeys(map(stack_of, tensor.parts))))
        }
        ratios = [
            loss / _typical_loss(tensor, kind)
            for tensor in self._tensors
            for kind, loss in measured.get(tensor.name, {}).items()
        ]
        scale, items = median(ratios or [1]), []
        for tensor, kinds in zip(self._tensors, self._kinds, strict=True):
            own = measured.get(tensor.name) or {k: scale * _typical_loss(tensor, k) for k in kinds}
            sizes = [file_bytes(0, {tensor.name: Entry(kind, tensor.shape)}) for kind in kinds]
            extras = [n_bytes - sizes[0] for n_bytes in sizes]
            items.append(list(map(Option, extras, (own[k] * _HANDICAPS[k] for k in kinds))))
        return self._named(solve(items, self._spare))

    def output(self, kinds: dict[str, str]) -> GgufOutput:
        """Raises ValueError for a mix that `choose` could not have given."""
        picks = zip(self._tensors, self._kinds, strict=True)
        kinds = self._named([own.index(kinds.get(tensor.name, "")) for tensor, own in picks])
        if self._output.bytes_with(kinds) > self._size:
            raise ValueError("The mix is too large.")
        return self._output.with_types(kinds, f"GGUF of at most {format_bytes(self._size)}")

    def _named(self, indices: list[int]) -> dict[str, str]:
        picks = zip(self._tensors, self._kinds, indices, strict=True)
        return {tensor.name: kinds[index] for tensor, kinds, index in picks}


def describe_types(kinds: Mapping[str, str]) -> str:
    """A line for each kind of tensor, with the layers that have each type, and then a key."""
    layers: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for name, kind in sorted(kinds.items(), key=lambda item: _bits(item[1])):
        words = name.removesuffix(".weight").split(".")
        if words[0] == "blk":
            layers[".".join(words[2:])][kind].append(int(words[1]))
        else:
            layers[".".join(words)][kind] = []
    width = max(map(len, layers), default=0)
    lines = "".join(
        f"  {name:{width}}  {'; '.join(kind + _ranges(each) for kind, each in by_kind.items())}\n"
        for name, by_kind in sorted(layers.items())
    )
    used = sorted(dict.fromkeys(kinds.values()), key=_bits)
    key = ", ".join(f"{kind} {_bits(kind):.3g}" for kind in used)
    return f"types, by layer:\n{lines}bits of each type: {key}\n"


def _ranges(layers: list[int]) -> str:
    firsts = sorted(layer for layer in layers if layer - 1 not in layers)
    lasts = sorted(layer for layer in layers if layer + 1 not in layers)
    runs = (str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))
    return f" in {','.join(runs)}" if layers else ""


def _candidates(n_in: int, *, is_head: bool) -> list[str]:
    """From the smallest to the largest."""
    kinds = [kind for kind in _HANDICAPS if n_in % BLOCKS[kind].n_weights == 0]
    if "Q4_K" in kinds and not is_head:
        kinds = [kind for kind in kinds if kind not in _ONLY_FOR_SHORT_BLOCKS]
    return sorted(kinds, key=_bits)


def _bits(kind: str) -> float:
    return 8 * BLOCKS[kind].n_bytes / BLOCKS[kind].n_weights


def _typical_loss(tensor: GgufTensor, kind: str) -> float:
    """Up to a factor: each further bit halves the errors."""
    return float(prod(tensor.shape) * 4 ** -_bits(kind))
