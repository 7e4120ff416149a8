"""LoRA adapters on the GPU, against models that have them merged in."""

import asyncio

import numpy as np
import pytest
from support.lora import draw_factors, llama_factors, merging, write_peft
from support.reference import FLOAT_TOLERANCE, INT8_TOLERANCE, random_tokens, relative_error
from support.same_bits import load
from support.tiny import N_TOKENS, tiny_llama

from nybble import LLM

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("adapter")]

TOKENS = random_tokens(9)
EXACT = {"quant": "none", "activations": "float", "threads": 1, "context": 256}
REPLY = {"max_tokens": 2, "temperature": 0, "ignore_eos": True, "logprobs": N_TOKENS}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The base, its adapters, and the merged model for each choice. One adapts only the gates."""
    folder = tmp_path_factory.mktemp("lora")
    tables = {"lm_head": np.empty((260, 64)), "model.embed_tokens": np.empty((64, 260))}
    factors = {
        "a": llama_factors(1, rank=5) | draw_factors(tables, wanted=""),
        "b": {name: each for name, each in llama_factors(2, rank=18).items() if "gate" in name},
    }
    base = tiny_llama(folder / "base")
    adapters = {name: write_peft(folder / name, each) for name, each in factors.items()}
    merged = {n: tiny_llama(folder / f"{n} merged", edit=merging(f)) for n, f in factors.items()}
    return base, adapters, merged | {False: base}


def all_logprobs(reply):
    return np.array([[logprob for _, logprob in sorted(each.top)] for each in reply.logprobs])


@pytest.mark.parametrize("share", ["all layers", "1 layers"])
def test_each_request_of_a_batch_gets_its_own_adapter(models, share):
    base, adapters, merged = models

    async def together(llm):
        return await asyncio.gather(*(llm.agenerate(TOKENS, lora=c, **REPLY) for c in merged))

    with load(base, lora=adapters, vram_budget=share, chunk_tokens=4, **EXACT) as llm:
        replies = asyncio.run(together(llm))
    for reply, model in zip(replies, merged.values(), strict=True):
        with LLM(model, **EXACT) as llm:
            expected = all_logprobs(llm.generate(TOKENS, **REPLY))
        assert relative_error(all_logprobs(reply), expected) < FLOAT_TOLERANCE


def test_a_quantized_model_takes_factors_as_halves(models):
    base, adapters, merged = models
    with LLM(merged["a"], **EXACT) as llm:
        expected = llm.logits(TOKENS[:3])
    with LLM(base, lora=adapters["a"], device="gpu", quant="int8", context=256) as llm:
        assert relative_error(llm.logits(TOKENS[:3]), expected) < INT8_TOLERANCE
