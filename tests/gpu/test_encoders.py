"""Embedders and rerankers through the public API, against the CPU's exact path."""

import numpy as np
import pytest
from support.encoders import TEXTS, save_transformer, tiny_bert

from nybble import LLM

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("adapter")]

EXACT = {"quant": "none", "activations": "float", "threads": 1}
LONG = "the cat sat on a mat " * 100
FLOAT_ERROR = 2e-5  # Nothing is rounded below float32, whose sums differ by their order.


@pytest.mark.parametrize(
    ("family", "share"),
    [("modernbert", "all layers"), ("gemma", "2 layers"), ("gemma", "3 layers")],
)
def test_rotation_windows_and_shared_heads_match_the_cpu(tmp_path, family, share):
    folder = save_transformer(tmp_path / "model", family)
    texts = [*TEXTS, LONG, *TEXTS]
    with LLM(folder, **EXACT) as cpu, LLM(folder, vram_budget=share, **EXACT) as gpu:
        got, expected = (llm.embed(texts, truncate=True) for llm in (gpu, cpu))
    np.testing.assert_allclose(got, expected, atol=FLOAT_ERROR)


def test_a_reranker_tells_a_pairs_texts_apart_in_a_long_step(tmp_path):
    folder = tiny_bert(tmp_path / "model", is_reranker=True)
    with LLM(folder, **EXACT) as cpu, LLM(folder, device="gpu", **EXACT) as gpu:
        got, expected = (llm.rerank("who is the cat?", [*TEXTS, LONG]) for llm in (gpu, cpu))
    np.testing.assert_allclose(got, expected, atol=FLOAT_ERROR)


def test_an_encoder_is_quantized_as_on_the_cpu(tmp_path):
    folder, options = tiny_bert(tmp_path / "model"), EXACT | {"quant": "int8"}
    with LLM(folder, **options) as cpu, LLM(folder, device="gpu", **options) as gpu:
        np.testing.assert_allclose(gpu.embed(TEXTS), cpu.embed(TEXTS), atol=FLOAT_ERROR)
