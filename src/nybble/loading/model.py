"""LoadedModel: what the rest of the package may use of a model that is in memory."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

from nybble.engine import scoring
from nybble.engine.lora import choose_lora
from nybble.engine.model import Model

if TYPE_CHECKING:
    from nybble.backends.cpu import CpuBackend
    from nybble.backends.cpu.costs import Costs
    from nybble.engine.tasks import Rows
    from nybble.loading.streaming import StreamingForecast


@dataclass(frozen=True)
class GpuUse:
    adapter: str
    placement: str
    facts: dict[str, Any]  # of the placement, for JSON


@dataclass(frozen=True)
class LoadReport:
    """What loading chose."""

    quant: str  # This applies to float matrices, so it is "none" for a quantized checkpoint.
    activations: str
    kv: str
    isa: str
    threads: int
    threads_reason: str
    context: int
    has_chat_template: bool
    load_seconds: float
    n_vocab: int
    weight_bytes: int  # in memory, with those of a draft model or an MTP layer
    kv_bytes: int  # what a position takes of the cache budget, with a draft model's share
    state_bytes: int  # likewise for one sequence's recurrent state
    costs: Costs  # of a dense step
    speculate: str | None  # what drafts, such as "lookup" or the draft model's name
    sparsity: float | None  # as asked
    gpu: GpuUse | None
    streaming: StreamingForecast | None = None  # if some experts stay on the disk


@dataclass(frozen=True, kw_only=True)
class LoadedModel(Model):
    """A running engine, with all that is needed to address it and to measure it.

    The methods are thread-safe. Those inherited from Model turn a prompt and options into a Reply,
    which `engine.blocking` or `engine.asynchronous` then runs.
    """

    settings: LoadReport

    def with_lora(self, lora: object) -> LoadedModel:
        """The same model, whose requests take this adapter unless they name another."""
        chosen = choose_lora(lora, self.adapters, self.lora)
        return self if chosen == self.lora else replace(self, lora=chosen, original=self)

    def logits(self, tokens: object, n_dense: int | None = None) -> Rows:
        """The logits of a fresh sequence, as if it had generated all but its first `n_dense`."""
        return scoring.all_logits(self, tokens, n_dense)

    def last_logits(self, tokens: object, n_last: int = 1) -> Rows:
        """The last rows of `logits(tokens)`, by way of the prefix cache."""
        return scoring.last_logits(self, tokens, n_last)

    def finish_loading(self) -> None:
        """Pack now the experts that would be packed between steps, so that none is timed."""
        if self.settings.gpu is None or not self.settings.gpu.facts["whole"]:
            cast("CpuBackend", self.engine.backend).finish_loading()

    def operation_seconds(self) -> dict[str, float]:
        """The time that each kind of operation has taken in all steps so far."""
        return cast("CpuBackend", self.engine.backend).operation_seconds()

    def weight_counts(self) -> tuple[float, float]:
        """The weights skipped in all steps so far, and the weights that could have been."""
        if self.settings.gpu is not None:
            return 0.0, 0.0
        return cast("CpuBackend", self.engine.backend).weight_counts()

    def gpu_fault(self) -> str | None:
        """Why the last step on a GPU failed. Unlike a shortage of RAM, that seldom passes."""
        return self.engine.fault if self.settings.gpu else None

    def close(self) -> None:
        """Stop all work, and free the weights and the cache. Closing again does nothing."""
        self.engine.close()
        if self.vision is not None:
            self.vision.close()
