"""Quantizing to a size: the knapsack, the measured losses, and the job."""

import itertools
import json
import re
import sys
from contextlib import suppress

import gguf
import numpy as np
import pytest
from support.recent import save_recent
from support.tiny import tiny_llama, tiny_mixtral

from nybble import LLM
from nybble.checkpoints import open_checkpoint
from nybble.cli.app import dispatch
from nybble.errors import InputError, OptionError
from nybble.quantize.job import running, sizing
from nybble.quantize.job.config import read_config
from nybble.quantize.job.folder import WorkFolder
from nybble.quantize.job.store import Store
from nybble.quantize.sizing.choosing import Chooser, describe_types
from nybble.quantize.sizing.knapsack import Option, solve
from nybble.quantize.sizing.measuring import measure_losses, stack_of
from nybble.quantize.source import Part, read_source

N_TOKENS = 32


@pytest.mark.parametrize("seed", range(20))
def test_the_knapsack_finds_the_best_of_all_mixes(seed):
    rng = np.random.default_rng(seed)
    sizes = 32 * rng.integers(1, 200, (5, 4))
    items = [list(map(Option, row.tolist(), rng.random(4) / row)) for row in sizes]
    budget = int(rng.integers(sizes.min(axis=1).sum(), sizes.max(axis=1).sum() + 500))
    mixes = (np.sum(mix, axis=0) for mix in itertools.product(*items))
    least = min(loss for n_bytes, loss in mixes if n_bytes <= budget)
    n_bytes, loss = np.sum([i[k] for i, k in zip(items, solve(items, budget), strict=True)], axis=0)
    assert n_bytes <= budget
    assert loss == pytest.approx(least)


def test_the_knapsack_leaves_no_room_that_it_could_use():
    rng = np.random.default_rng(0)
    sizes = rng.integers(10**6, 10**7, (100, 1)) * np.arange(2, 9)
    items = [list(map(Option, row.tolist(), rng.random() / 4 ** np.arange(7))) for row in sizes]
    budget = int(sizes.mean(axis=1).sum())
    chosen = np.array(solve(items, budget))
    left = budget - sizes[np.arange(100), chosen].sum()
    assert 0 <= left < (sizes[:, 1] - sizes[:, 0])[chosen < 6].min()


def test_the_types_are_listed_with_their_layers():
    kinds = {f"blk.{layer}.ffn_up.weight": "Q4_K" for layer in (0, 1, 10, 2, 4)}
    kinds |= {"blk.3.ffn_up.weight": "Q6_K", "token_embd.weight": "Q3_K"}
    assert describe_types(kinds) == (
        "types, by layer:\n  ffn_up      Q4_K in 0-2,4,10; Q6_K in 3\n  token_embd  Q3_K\n"
        "bits of each type: Q3_K 3.44, Q4_K 4.5, Q6_K 6.56\n"
    )


def kl(p, q):
    p, q = (x - np.logaddexp.reduce(x, axis=1, keepdims=True) for x in (p, q))
    return (np.exp(p) * (p - q)).sum(axis=1).mean()


@pytest.mark.slow
def test_measured_losses_follow_the_real_kl(tmp_path):
    """Each matrix alone is rounded by the gguf package, and the float engine gives the KL."""
    names = {
        Part(None, "embedding"): "model.embed_tokens",
        Part(None, "head"): "lm_head",
        Part(0, "query"): "model.layers.0.self_attn.q_proj",
        Part(0, "value"): "model.layers.0.self_attn.v_proj",
        Part(0, "up"): "model.layers.0.mlp.up_proj",
        Part(1, "attention_out"): "model.layers.1.self_attn.o_proj",
        Part(1, "down"): "model.layers.1.mlp.down_proj",
    }
    windows = np.random.default_rng(0).integers(0, 256, (4, N_TOKENS), np.int32)

    def logits(name):
        def edit(tensors):
            tensors["model.layers.1.mlp.down_proj.weight"] *= 0.1
            if name:
                kind, weights = gguf.GGMLQuantizationType.Q4_0, tensors[f"{name}.weight"]
                weights[:] = gguf.dequantize(gguf.quantize(weights, kind), kind)

        with LLM(tiny_llama(tmp_path / f"model{name}", edit=edit), quant="none") as llm:
            return np.concatenate([llm.logits(each) for each in windows.tolist()]).astype(float)

    exact = logits("")
    with open_checkpoint(tmp_path / "model") as checkpoint:
        source = read_source(checkpoint)
        candidates = dict.fromkeys(source.matrices, ("Q4_0", "Q5_0"))
        losses = measure_losses(source, candidates, "rtn", windows, tmp_path, 1)
    real = np.array([kl(exact, logits(name)) for name in names.values()])
    assert real.max() > 50 * real.min()
    # A factor of 2 in a loss is half a bit in the type that it gets.
    np.testing.assert_allclose(np.log2([losses[p]["Q4_0"] for p in names] / real), 0, atol=1)
    assert all(3 < each["Q4_0"] / each["Q5_0"] < 5.5 for each in losses.values())


@pytest.mark.slow
def test_a_head_with_outliers_in_its_inputs_gets_short_blocks(tmp_path):
    """llama.cpp gives one step to 256 inputs of Q6_K, and to 32 of Q5_1 or Q8_0."""

    def edit(tensors):
        tensors["model.norm.weight"][3] *= 100
        tensors["lm_head.weight"][:, 3] /= 100

    windows = np.random.default_rng(0).integers(0, 256, (4, N_TOKENS), np.int32)
    folder, head = tiny_llama(tmp_path / "model", hidden_size=256, edit=edit), Part(None, "head")
    with LLM(folder, quant="none") as llm:
        exact = np.concatenate([llm.logits(each) for each in windows.tolist()]).astype(float)
    with open_checkpoint(folder) as checkpoint:
        source = read_source(checkpoint)
        weights = source.matrices[head].to_float32().astype(float)
        candidates = Chooser(source, "best", 10**9).candidates
        losses = measure_losses(source, {head: candidates[head]}, "best", windows, tmp_path, 1)
    hidden = np.linalg.lstsq(weights, exact.T)[0].T
    steps = np.abs(hidden).max(axis=1, keepdims=True) / 127
    real = kl(exact, np.rint(hidden / steps) * steps @ weights.T)
    assert 0.7 * real < losses[head]["Q6_K"] < 1.4 * real
    assert losses[head]["Q5_1"] < losses[head]["Q6_K"] / 2
    assert "Q5_1" not in candidates[Part(0, "up")]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen4", "gemma4 e", "glm hybrid", "granite experts hybrid"])
def test_every_matrix_and_table_of_a_family_is_measured(tmp_path, name):
    windows = np.random.default_rng(0).integers(0, 256, (2, N_TOKENS), np.int32)
    with open_checkpoint(save_recent(name, tmp_path / "model")) as checkpoint:
        source = read_source(checkpoint)
        candidates = {
            stack_of(part): ("Q4_0", "Q8_0")
            for part, tensor in source.matrices.items()
            if tensor.shape[1] % 32 == 0 and not re.search("router|^mtp_", part.role)
        }
        losses = measure_losses(source, candidates, "best", windows, tmp_path, 2)
    assert losses.keys() == candidates.keys()
    assert all(0 <= 30 * each["Q8_0"] <= each["Q4_0"] < np.inf for each in losses.values())
    assert np.median([each["Q4_0"] for each in losses.values()]) > 0


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_bytes(bytes(np.random.default_rng(0).integers(97, 123, 8 * N_TOKENS).tolist()))
    return str(path)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    def quieten(tensors):
        tensors["model.layers.1.mlp.down_proj.weight"] *= 0.02

    folder = tmp_path_factory.mktemp("model") / "tiny"
    return str(tiny_llama(folder, max_position_embeddings=N_TOKENS, edit=quieten))


@pytest.fixture
def job(model, text, tmp_path):
    def run(size, name="out.gguf", model=model, **changes):
        flags = {"calibration": text, "windows": 4, "threads": 1, "size": size} | changes
        running.run_job(read_config(model, str(tmp_path / name), **flags))
        return tmp_path / name

    return run


def types_in(path):
    return {each.name: each.tensor_type.name for each in gguf.GGUFReader(path).tensors}


@pytest.mark.slow
def test_the_least_size_works_as_it_is_printed(job, tmp_path):
    with pytest.raises(OptionError, match="does not fit in 9 B") as refusal:
        job("9B")
    assert not list(tmp_path.iterdir())
    least = job(re.search(r"--size (\S+)\.$", str(refusal.value))[1], method="rtn")
    n_bytes = least.stat().st_size
    assert job(str(n_bytes), "exact.gguf", method="rtn").stat().st_size == n_bytes
    assert set(types_in(job("1GB", "roomy.gguf", method="rtn")).values()) == {"F32", "Q8_0"}


@pytest.mark.slow
@pytest.mark.parametrize("method", ["awq", "gptq", "best"])
def test_the_bytes_go_where_they_matter(job, method):
    path = job("85kB", method=method)
    assert 84_000 < path.stat().st_size <= 85_000
    types = types_in(path)
    assert types["blk.1.ffn_up.weight"] in ("Q4_0", "IQ4_NL")
    assert types["output.weight"] in ("Q5_0", "Q5_1", "Q8_0")


@pytest.mark.slow
def test_experts_get_the_small_types(job, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    source = tiny_mixtral(tmp_path / "source.gguf", kind="F16", **sizes)
    size = source.stat().st_size // 5
    path = job(str(size), model=str(source), calibration=None, windows=1, method="gptq")
    assert 0.98 * size < path.stat().st_size <= size
    assert re.match("I?Q[23]_", types_in(path)["blk.0.ffn_up_exps.weight"])


@pytest.mark.slow
def test_a_resumed_job_keeps_its_mix_and_its_bytes(job, tmp_path, monkeypatch):
    whole = job("85kB", "whole.gguf", threads=2)
    with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
        patch.setattr(Store, "finish_stage", interrupt)
        job("85kB")
    with pytest.raises(InputError, match="--size 85000"):
        job("90kB")
    monkeypatch.setattr(sizing, "measure_losses", None)
    mix = WorkFolder(tmp_path / "out.gguf").mix
    saved = mix.read_text()
    mix.write_text(json.dumps(dict.fromkeys(json.loads(saved), "Q8_0")))
    with pytest.raises(InputError, match="damaged"):
        job("85kB")
    mix.write_text(saved)
    assert job("85kB").read_bytes() == whole.read_bytes()


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.slow
def test_the_command_prints_what_it_chose(model, tmp_path, monkeypatch, capsys):
    path = tmp_path / "out.gguf"
    flags = ["-o", str(path), "--size", "85kB", "--windows", "1"]
    monkeypatch.setattr(sys, "argv", ["nybble", "quantize", model, *flags])
    assert dispatch() == 0
    assert re.search(rf"\n  output +{types_in(path)['output.weight']}\n", capsys.readouterr().out)
