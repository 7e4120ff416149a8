"""LLM, the server, batch jobs and the benchmark on an adapter."""

import json
import sys

import httpx
import pytest
from support import outside
from support.batches import chat_line, read_records, write_lines
from support.live_server import live_server
from support.tiny import tiny_gguf, tiny_llama

from nybble import LLM, NybbleError, loading
from nybble.backends.gpu import adapters, connection, device
from nybble.backends.gpu.memory import OutOfGpuMemory
from nybble.cli import app
from nybble.cli.facts import gather_facts
from nybble.errors import ContextOverflowError, ResourceError
from nybble.measure.doctor.gpus import survey_gpus

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("adapter")]

EXACT = {"quant": "none", "activations": "float", "threads": 1}
GREEDY = {"temperature": 0, "ignore_eos": True, "max_tokens": 8}
PROMPT = "one two three " * 5  # more than a page


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    config = {"num_hidden_layers": 4, "max_position_embeddings": 20_000}
    return tiny_llama(tmp_path_factory.mktemp("llm"), **config)


@pytest.fixture(scope="module")
def on_cpu(folder):
    with LLM(folder, **EXACT) as llm:
        yield llm


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["nybble", *map(str, arguments)])
        assert app.dispatch() == 0
        return capsys.readouterr().out

    return run


@pytest.fixture
def small_card(monkeypatch):
    """Makes the device refuse more than some bytes."""
    allocate = device.Device.allocate

    def shrink(n_bytes):
        def refusing(self, gpu_buffers):
            allocate(self, gpu_buffers)
            if self.allocated_bytes > n_bytes:
                raise OutOfGpuMemory("full")

        monkeypatch.setattr(device.Device, "allocate", refusing)

    return shrink


@pytest.fixture
def lose_device(monkeypatch):
    """Sets the mark that wgpu's report of a loss sets."""

    def lose():
        for shared in connection._connections.values():
            monkeypatch.setattr(shared, "is_lost", True)

    return lose


def gpu_bytes(folder, layers):
    facts = gather_facts(str(folder), **EXACT, vram_budget=layers, context=4096)
    return facts["gpu"]["placement"]["gpu_bytes"]


def test_a_budget_alone_selects_the_gpu_and_holds(folder, on_cpu, adapter, notices):
    budget = gpu_bytes(folder, "2 layers")
    with LLM(folder, vram_budget=budget, **EXACT) as llm:
        assert llm.generate(PROMPT, **GREEDY).tokens == on_cpu.generate(PROMPT, **GREEDY).tokens
        assert 0 < llm.loaded.engine.backend.allocated_bytes <= budget
        with pytest.raises(ContextOverflowError, match="4096"):
            llm.generate("a" * 4096)
    placed, capped = notices()
    assert str(adapter) in placed
    assert "2 of 4 layers" in placed
    assert ("software adapter" in placed) == (adapter.kind == "software")
    assert "4,096 tokens, not 20,000" in capped


def test_the_adapter_is_found_and_listed(adapter):
    assert loading.has_gpu()
    survey = survey_gpus()
    assert survey["chosen"] == str(adapter)
    assert adapter.name in [each["name"] for each in survey["adapters"]]


@pytest.mark.parametrize("options", [{"device": "gpu"}, {"vram_budget": "1GB"}])
def test_no_adapter_is_refused(folder, monkeypatch, options):
    monkeypatch.setattr(adapters, "list_adapters", list)
    with pytest.raises(NybbleError, match=r"No GPU.*driver"):
        LLM(folder, **options)
    assert not loading.has_gpu()


def test_a_budget_too_small_is_refused(folder):
    with pytest.raises(NybbleError, match=r"too small.*at least"):
        LLM(folder, vram_budget="1kB")


def test_with_no_budget_loading_backs_off(folder, on_cpu, small_card, notices):
    small_card(room := gpu_bytes(folder, "3 layers"))
    with LLM(folder, device="gpu", **EXACT) as llm:
        assert llm.loaded.engine.backend.allocated_bytes <= room
        assert llm.generate(PROMPT, **GREEDY).tokens == on_cpu.generate(PROMPT, **GREEDY).tokens
    assert "so nybble is trying" in notices()[0]


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"vram_budget": "1GB"}, "Lower vram_budget"),
        ({"vram_budget": "all layers"}, "Lower vram_budget or the layers"),
        ({"device": "gpu"}, 'not hold a layer.*device="cpu"'),
    ],
)
def test_a_failed_allocation_names_the_fix(folder, small_card, options, fix):
    small_card(0)
    with pytest.raises(ResourceError, match=f"could not allocate.*{fix}"):
        LLM(folder, context=128, **options)


@pytest.mark.parametrize("share", ["all layers", "2 layers"])
def test_prefixes_are_reused_and_requests_share_a_small_pool(folder, on_cpu, share):
    with LLM(folder, vram_budget=share, context=192, **EXACT) as llm:
        llm.generate(PROMPT, **GREEDY)
        longer = llm.generate(PROMPT[:-2] + "four", **GREEDY)
        assert longer.timings.cached_tokens == len(PROMPT) - 2
        assert longer.tokens == on_cpu.generate(PROMPT[:-2] + "four", **GREEDY).tokens
        prompts = [letter + PROMPT[:60] for letter in "abcd"]  # two pages each, of three
        ours, theirs = (each.generate_many(prompts, **GREEDY) for each in (llm, on_cpu))
        assert [reply.tokens for reply in ours] == [reply.tokens for reply in theirs]


@pytest.mark.parametrize("drafter", ["lookup", "model"])
def test_speculation_keeps_the_text(folder, on_cpu, drafter):
    options = GREEDY | {"max_tokens": 40, "logit_bias": {ord("a"): 50, ord("b"): 50}}
    speculate = folder if drafter == "model" else drafter
    with LLM(folder, device="gpu", context=256, speculate=speculate, **EXACT) as llm:
        reply = llm.generate("abbaabab" * 3, **options)
    assert reply.timings.drafted_tokens
    assert reply.tokens == on_cpu.generate("abbaabab" * 3, **options).tokens


def test_the_server_reports_a_lost_device(folder, lose_device):
    body = {"prompt": "Hi", "max_tokens": 2}
    with (
        LLM(folder, device="gpu", context=128, **EXACT) as llm,
        live_server(llm) as url,
        httpx.Client(base_url=url, timeout=60, trust_env=False) as client,
    ):
        assert client.post("/v1/completions", json=body).status_code == 200
        assert client.get("/health").status_code == 200
        lose_device()
        answers = [client.post("/v1/completions", json=body) for _ in range(2)]
        for answer in (*answers, client.get("/health")):
            assert answer.status_code == 503
            assert "was lost" in answer.json()["error"]["message"]
        with pytest.raises(ResourceError, match="was lost"):
            llm.generate("Hi")


def test_a_batch_job_that_loses_its_device_can_go_on(
    folder, command, tmp_path, lose_device, monkeypatch
):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    write_lines(source, [chat_line(index, max_tokens=2) for index in range(3)])
    job, load = ["batch", folder, source, "-o", output, "-c", 256, "--quant", "none"], loading.load
    monkeypatch.setattr("nybble.batch.worker.load", lambda *given: (load(*given), lose_device())[0])
    with pytest.raises(ResourceError, match="was lost"):
        command(*job, "--device", "gpu")
    assert not output.exists()
    command(*job)
    assert [record["error"] for record in read_records(output)] == [None] * 3


def test_bench_names_the_adapter_and_no_limit_of_the_cpu(adapter, command, tmp_path):
    model, table = tiny_gguf(tmp_path / "tiny.gguf", kind="F32"), tmp_path / "rates.csv"
    flags = ["-ngl", 1, "--in-out", "4-3", "-r", 1, "-t", 1, "--profile", "--csv", table]
    text = command("bench", model, *flags)
    for output in (text, table.read_text()):
        assert str(adapter) in output
        assert "1 of 2 layers" in output
        assert "peak of" not in output
        assert "bandwidth" not in output
    assert "GB/s" in text


def test_eval_compares_the_gpu_with_the_cpu(folder, adapter, command, tmp_path):
    (text := tmp_path / "text.txt").write_text(PROMPT)
    flags = ["--text", text, "-c", 16, "--chunks", 1, "--reference", folder, "--json"]
    report = json.loads(command("eval", folder, "--device", "gpu", *flags))
    assert (report["model"]["gpu"]["adapter"], report["reference"]["gpu"]) == (str(adapter), None)
    assert report["top_agreement"] == 1


def test_smollm_answers_a_question():
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with LLM(outside.hub_folder(outside.SMOLLM), vram_budget="all layers", context=128) as llm:
        assert "Paris" in llm.chat(question, temperature=0, max_tokens=8).text
