"""A mixture whose routed experts are shared between the real shaders and the CPU."""

import re
from dataclasses import replace

import numpy as np
import pytest
from support.gpu import adapter  # noqa: F401
from support.mixtures import write_gguf_mixture
from support.plans import MIXED, RESIDUAL, WIDTH, attention, plan_of, random_matrix
from support.recent import save_recent
from support.reference import FLOAT_TOLERANCE, INT8_TOLERANCE, relative_error
from support.splits import TOKENS, never, on_cpu, placed, step
from support.tiny import tiny_llama

from nybble import LLM
from nybble.backends.base import Chunk
from nybble.backends.cpu.layouts import choose_storage
from nybble.backends.gpu.backend import GpuBackend
from nybble.backends.gpu.device import Device
from nybble.backends.gpu.memory import OutOfGpuMemory
from nybble.backends.split import Wishes, mixtures, sending, start_backend
from nybble.backends.split.experts import SplitExperts
from nybble.backends.split.priorities import Priorities
from nybble.backends.split.sending import Cost, Rates
from nybble.cli.facts import gather_facts
from nybble.errors import ResourceError
from nybble.machine import parse_bytes
from nybble.models import operations as ops
from nybble.models.state import Paged

pytestmark = pytest.mark.slow

N_EXPERTS, N_CHOSEN, N_HOT = 16, 2, 4
SCORES = ops.Buffer("scores", N_EXPERTS)
FEW_TOKENS = [3, 5] * 32  # These use few experts, and use them often.
MANY_TOKENS = np.random.default_rng(0).integers(WIDTH, size=128).tolist()


def mixture(seed):
    """Each expert has everything that must move along with its matrices."""
    rng = np.random.default_rng(seed)

    def matrix():
        scales = rng.uniform(0.5, 2, WIDTH).astype(np.float32)
        return replace(random_matrix(rng.integers(1 << 30)), row_scales=scales)

    def expert():
        names = "gate_bias", "up_bias", "down_bias"
        biases = dict(zip(names, rng.standard_normal((3, WIDTH), np.float32), strict=True))
        return ops.Expert(matrix(), matrix(), matrix(), factor=rng.uniform(0.5, 2), **biases)

    experts = tuple(expert() for _ in range(N_EXPERTS))
    shared = ops.SharedExpert(matrix(), matrix(), matrix()) if seed else None
    router = random_matrix(seed + 10).rows(0, N_EXPERTS)
    return [
        ops.Norm(RESIDUAL, MIXED, "rms", np.ones(WIDTH, np.float32), None, 1e-6),
        ops.Linear(MIXED, (ops.Projection(router, SCORES),)),
        ops.Experts(MIXED, SCORES, RESIDUAL, experts, N_CHOSEN, True, "silu", shared),
    ]


@pytest.fixture(scope="module")
def plan():
    return plan_of(mixture(0), mixture(1), attention(Paged(1, WIDTH, WIDTH)))


@pytest.fixture
def start(request, plan, monkeypatch, tmp_path):
    """A function that starts the model with N_HOT experts of each layer on the GPU."""
    gpu = request.getfixturevalue("adapter")
    monkeypatch.setattr(sending, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(mixtures, "_SENT_BYTES", 3 * 3 * 4 * WIDTH**2)

    def start(**wishes):
        wishes = Wishes(most_rows=256, **wishes)
        order = Priorities(plan, choose_storage(plan, "none", "float"), None, wishes)
        n_parts = next(n for n in range(1, 99) if {*order.hot_experts(n).values()} == {N_HOT})
        placement = placed(plan, n_layers=1, capabilities=gpu.capabilities)
        options = {"quant": "none", "kv": "float16", "activations": "float", "threads": 1}
        backend = start_backend(
            replace(placement, parts=order.split(n_parts)), gpu, **options, cpus=None
        )
        request.addfinalizer(backend.close)
        return backend

    return start


def read(backend, tokens):
    pages = [backend.allocate_page(0) for _ in range(2)]
    logits = step(backend, [Chunk(tokens, 0, [pages], min(len(tokens), 64))])
    for page in pages:
        backend.free_page(0, page)
    return logits


def hot_in_first_layer(backend):
    first = next(iter(backend.mixtures.hot_set.mixtures.values()))
    return set(np.flatnonzero(first.places[0] >= 0).tolist())


def chosen_in_first_layer(plan, tokens):
    """The norm scales a token's scores, which leaves their order."""
    table, router = (plan.operations[n].matrices()[0].blocks.view(np.float32) for n in (0, 2))
    scores = table[tokens, :, 0].astype(np.float64) @ router[:, :, 0].T
    return set(np.argsort(-scores)[:, :N_CHOSEN].ravel().tolist())


def test_the_most_used_experts_move_to_the_gpu_and_the_same_calls_repeat(plan, start):
    texts, cpu, runs = [FEW_TOKENS] * 9 + [MANY_TOKENS, [7]], on_cpu(plan), []
    used = chosen_in_first_layer(plan, FEW_TOKENS)
    for backend in (start(), start()):
        assert not used <= hot_in_first_layer(backend)
        runs.append([read(backend, text) for text in texts])
        assert used <= hot_in_first_layer(backend)
    for text, first, second in zip(texts, *runs, strict=True):
        assert np.array_equal(first, second)
        assert relative_error(first, read(cpu, text)) < FLOAT_TOLERANCE


def test_an_interrupted_upload_leaves_both_experts_on_the_cpu(plan, start, monkeypatch):
    backend, replace_expert = start(), GpuBackend.replace_expert

    def spoil(self, slot, expert, packed):
        replace_expert(self, slot, expert, np.zeros_like(packed))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(GpuBackend, "replace_expert", spoil)
        with pytest.raises(KeyboardInterrupt):
            [read(backend, FEW_TOKENS) for _ in range(3)]
    expected = read(on_cpu(plan), MANY_TOKENS)
    assert relative_error(read(backend, MANY_TOKENS), expected) < FLOAT_TOLERANCE


def test_a_long_prompt_sends_experts_only_where_that_pays(plan, start):
    backend, expected = start(may_send=True), read(on_cpu(plan), MANY_TOKENS)
    experts, counts = backend.mixtures, []
    for upload_s, tokens in [(1000, MANY_TOKENS), (0, MANY_TOKENS[:64]), (20, MANY_TOKENS)]:
        experts.rates = Rates(gpu=Cost(upload_s, 0), cpu=Cost(1, 1))
        logits = read(backend, tokens)
        counts.append(experts.sender.n_sent)
    assert counts[:2] == [0, 0]
    assert 2 * 3 < counts[2] < 2 * (N_EXPERTS - N_HOT)  # several batches, and some for the CPU
    assert relative_error(logits, expected) < FLOAT_TOLERANCE

    chunks = [Chunk(MANY_TOKENS, 0, [[backend.allocate_page(0) for _ in range(2)]], 64)]
    assert not backend.step(chunks, logits, lambda: experts.sender.n_sent > counts[2])
    assert backend.step(chunks, logits, never)
    assert relative_error(logits, expected) < FLOAT_TOLERANCE


def test_rates_are_measured_once_and_again_if_their_file_is_damaged(start, tmp_path, monkeypatch):
    measured = start(may_send=True).mixtures.rates
    assert all(sum(cost) > 0 for cost in measured)
    monkeypatch.setattr(SplitExperts, "_time", lambda self, stage, begin, n: [(n, 1), (n, n)])
    assert start(may_send=True).mixtures.rates == measured
    (path,) = tmp_path.rglob("*.json")
    for damaged in ["", "[1]", re.sub(r"\[\[[^,]+", "[[NaN", path.read_text())]:
        path.write_text(damaged)
        assert start(may_send=True).mixtures.rates == (Cost(1, 0), Cost(0, 1))


def test_no_other_choice_of_how_many_to_send_is_faster():
    rng = np.random.default_rng(0)
    for _ in range(200):
        rates, n_tokens = Rates(*map(Cost._make, rng.lognormal(0, 3, (2, 2)))), rng.poisson(3, 12)

        def seconds(sent, rates=rates, n_tokens=n_tokens):
            kept = np.delete(n_tokens, sent)
            return max(rates.gpu.of(n_tokens[sent]).sum(), rates.cpu.of(kept[kept > 0]).sum())

        sent, busiest = rates.choose(n_tokens), np.argsort(-n_tokens)
        best = min(seconds(busiest[:n]) for n in range(13))
        if len(sent):
            assert seconds(sent) == pytest.approx(best)
        else:
            assert best >= 0.8 * seconds(busiest[:0])


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    return write_gguf_mixture(tmp_path_factory.mktemp("mixture") / "m.gguf")


@pytest.mark.usefixtures("adapter")
def test_the_default_pool_grows_only_within_a_memory_budget(tmp_path):
    path = str(tiny_llama(tmp_path, max_position_embeddings=1 << 18))

    def context(**options):
        return gather_facts(path, "none", vram_budget="1 layers", **options)["gpu"]["context"]

    with pytest.raises(ResourceError) as refusal:
        context(context=8192, memory_budget="1MB")
    least = re.search(r"least ([\d.]+ \w+)", str(refusal.value))[1]
    assert context(memory_budget=least) == 8192 < context()


@pytest.mark.usefixtures("adapter")
def test_a_vram_budget_and_a_memory_budget_work_together(gguf, notices):
    path, tokens, options = gguf, [3, 5, 7] * 20, {"context": 256, "threads": 1}
    facts = gather_facts(str(path), "none", vram_budget="all layers", cpu_moe=True, **options)
    vram = facts["gpu"]["placement"]["gpu_bytes"] + 8_000_000
    with LLM(path, **options) as cpu:
        expected = cpu.logits(tokens)
    with pytest.raises(ResourceError, match="budget is 1 MB") as refusal:
        LLM(path, vram_budget=vram, memory_budget="1MB", **options)
    least, results = parse_bytes(re.search(r"least ([\d.]+ \w+)", str(refusal.value))[1], ""), []
    for budget in (None, least):
        with LLM(path, vram_budget=vram, memory_budget=budget, **options) as llm:
            backend, settings = llm.loaded.engine.backend, llm.loaded.settings
            results.append([llm.logits(tokens) for _ in range(3)])
            reply = llm.generate(tokens[:5], max_tokens=3, ignore_eos=True, seed=1)
            assert backend.allocated_bytes <= vram
            assert backend.mixtures.rates is None  # The adapter is a software one.
        assert all(0 < each["n_on_gpu"] < 48 for each in settings.gpu.facts["experts"])
        assert (reply.timings.expert_misses > 0) == bool(settings.streaming) == bool(budget)
    assert np.array_equal(*results)
    assert relative_error(results[0][-1], expected) < INT8_TOLERANCE
    assert re.search(
        r"2 of 2 layers, \d+ of 96 routed experts and the head on", " ".join(notices())
    )


@pytest.mark.usefixtures("adapter")
def test_a_full_card_costs_a_count_of_layers_only_its_long_steps(gguf, monkeypatch, notices):
    options = {"vram_budget": "all layers", "cpu_moe": 1, "context": 512}
    planned = gather_facts(str(gguf), "none", **options)["gpu"]["placement"]
    allocate = Device.allocate

    def refuse(self, gpu_buffers):
        allocate(self, gpu_buffers)
        if self.allocated_bytes >= planned["gpu_bytes"]:
            raise OutOfGpuMemory("full")

    monkeypatch.setattr(Device, "allocate", refuse)
    with LLM(gguf, **options) as llm:
        facts = llm.loaded.settings.gpu.facts
    assert (planned["step_tokens"], facts["step_tokens"]) == (512, 256)
    assert facts["experts"] == planned["experts"]
    assert "trying shorter steps" in notices()[0]


@pytest.mark.usefixtures("adapter")
@pytest.mark.parametrize("family", ["qwen4", "gemma4 experts"])
def test_cpu_moe_keeps_prefixes_states_and_windows(tmp_path, family):
    """One has a shared expert and recurrent slots on both devices, and the other has neither."""
    exact = {"quant": "none", "activations": "float", "threads": 1, "context": 128}
    greedy, replies = {"max_tokens": 4, "temperature": 0, "ignore_eos": True, "logprobs": 1}, []
    save_recent(family, tmp_path)
    for options in ({"speculate": False}, {"vram_budget": "all layers", "cpu_moe": True}):
        with LLM(tmp_path, **exact, **options) as llm:
            llm.generate(TOKENS[:40], max_tokens=1)
            replies.append(llm.generate(TOKENS, **greedy))
    expected, reply = replies
    assert (reply.tokens, reply.timings.cached_tokens) == (expected.tokens, 40)
    chosen = ([each.logprob for each in reply.logprobs] for reply in replies)
    np.testing.assert_allclose(*chosen, atol=2e-3)
