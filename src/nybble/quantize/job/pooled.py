"""What differs in a job for an embedder or a reranker, which has no logits to calibrate by."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from nybble.errors import OptionError
from nybble.llm import LLM
from nybble.quantize.job import seed_texts
from nybble.quantize.job.config import QuantizeConfig
from nybble.quantize.source import Source


@dataclass(frozen=True)
class Drift:
    """How far the output's results lie from the source's."""

    measure: str  # in words
    mean: float


def without_calibration(config: QuantizeConfig, source: Source) -> QuantizeConfig:
    """Plain rounding is the best that there is for such a model."""
    if config.calibration or config.method not in ("rtn", "best"):
        raise OptionError(
            f"{source.checkpoint.name} is a model for {source.spec.purpose}, which cannot be "
            "calibrated. Use --method rtn, without --calibration."
        )
    return replace(config, method="rtn", n_windows=0)


def measure_drift(config: QuantizeConfig, source: Source) -> Drift:
    is_reranker = source.spec.purpose == "reranking"
    texts = [*seed_texts.PROSE, *seed_texts.QUESTIONS]

    def run(llm: LLM) -> NDArray[np.float32]:
        with llm:
            if is_reranker:
                return llm.rerank(texts[-1], texts, prompt="", truncate=True)
            return llm.embed(texts, prompt="", truncate=True, normalize=True)

    exact = run(LLM(config.model, quant="none", lora=config.lora, threads=config.threads))
    ours = run(LLM(config.output, threads=config.threads))
    if is_reranker:
        return Drift("difference from the source's scores", float(np.abs(ours - exact).mean()))
    cosines = (ours * exact).sum(axis=1, dtype=np.float64)
    return Drift("cosine distance from the source's vectors", float(1 - cosines.mean()))
