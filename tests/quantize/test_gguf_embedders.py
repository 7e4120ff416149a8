"""Embedders and rerankers as GGUF files, against sentence-transformers."""

import gguf
import numpy as np
import pytest
from support.encoders import FAMILIES, TEXTS, save_embedder, save_transformer, tiny_bert
from support.gguf_writing import plan_gguf
from support.written import POOLED, write_floats

from nybble import LLM
from nybble.errors import OptionError, UnsupportedError
from nybble.quantize.job.config import read_config
from nybble.quantize.job.running import run_job

pytestmark = pytest.mark.slow

QUERY = "who is the cat?"


def exact(path):
    return LLM(path, quant="none", activations="float", threads=1)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_embeds_as_sentence_transformers(family, tmp_path):
    expected = POOLED[f"{family} embedder"](tmp_path / "model").encode(TEXTS)
    first = write_floats(tmp_path / "model", tmp_path / "first.gguf")
    for path in (first, write_floats(first, tmp_path / "second.gguf")):
        with exact(path) as llm:  # A decoder's KV cache rounds to 11 bits.
            tolerance = 3e-3 if family == "qwen3" else 2e-5
            np.testing.assert_allclose(llm.embed(TEXTS), expected, atol=tolerance)


@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "modernbert"])
def test_a_reranker_keeps_its_whole_classifier(family, tmp_path):
    from sentence_transformers import CrossEncoder
    from torch.nn import Identity

    folder = POOLED[f"{family} reranker"](tmp_path / "model")
    reference = CrossEncoder(str(folder), device="cpu", activation_fn=Identity())
    expected = reference.predict([(QUERY, text) for text in TEXTS[1:]])
    with exact(write_floats(folder, tmp_path / "out.gguf")) as llm:
        np.testing.assert_allclose(llm.rerank(QUERY, TEXTS[1:]), expected, atol=2e-5)


@pytest.mark.parametrize("is_reranker", [False, True])
def test_the_job_rounds_them_plainly_and_refuses_to_calibrate(is_reranker, tmp_path):
    folder, path = str(tiny_bert(tmp_path / "model", is_reranker=is_reranker)), tmp_path / "m.gguf"
    with pytest.raises(OptionError, match="--method rtn"):
        run_job(read_config(folder, str(path), method="gptq"))
    with pytest.raises(UnsupportedError, match="only as GGUF"):
        run_job(read_config(folder, str(path.with_suffix("")), method="rtn", format="awq"))
    assert [each.name for each in tmp_path.iterdir()] == ["model"]
    report = run_job(read_config(folder, str(path), quant="Q8_0"))
    assert (report.method, report.n_bytes) == ("rtn", path.stat().st_size)
    assert 0 < report.evaluation.mean < 0.05
    kinds = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    assert (kinds["blk.0.attn_q.weight"], kinds["position_embd.weight"]) == ("Q8_0", "F32")


@pytest.mark.parametrize(
    ("settings", "trait"),
    [({"mode": "max"}, "the pooling max"), ({"dense": [(32, None)]}, "modules after the pooling")],
)
def test_a_pooling_without_a_key_is_refused_by_name(settings, trait, tmp_path):
    save_embedder(tmp_path / "model", "bert", **settings)
    with pytest.raises(UnsupportedError, match=f"cannot be written as GGUF.*{trait}"):
        plan_gguf(tmp_path / "model")


def test_a_language_model_that_reranks_is_refused_by_name(tmp_path):
    kind = "AutoModelForSequenceClassification"
    with pytest.raises(UnsupportedError, match="this kind of reranker"):
        plan_gguf(save_transformer(tmp_path / "model", "qwen3", kind, num_labels=1))


def test_prompts_are_told_of(tmp_path, notices):
    save_embedder(tmp_path / "model", "bert", prompts={"query": "query: "})
    plan_gguf(tmp_path / "model")
    assert "prompts, so give them with each text: {'query': 'query: '}" in notices()[0]
