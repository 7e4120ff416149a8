"""memory_budget, and models whose experts are packed late or stay on the disk."""

import json
import logging
import os
import re
import shutil
import sys
import time

import numpy as np
import pytest
from server.talk import TEXT, ask, metric
from support.live_server import live_server
from support.mixtures import N_CHOSEN, N_EXPERTS, write_gguf_mixture
from support.quantized import awq, gptq, write_tensors
from support.quantized_cases import AWQ, GPTQ
from support.tiny import edit_json, tiny_llama

from nybble import LLM, _core
from nybble.backends.cpu import weights
from nybble.cli.facts import gather_facts
from nybble.cli.serve_models import open_directory
from nybble.errors import CheckpointError, OptionError, ResourceError
from nybble.loading import Registry, check_options, engines, memory
from nybble.loading.catalog import describe_named
from nybble.machine import parse_bytes
from nybble.measure.doctor import examine, write_report

pytestmark = pytest.mark.slow

SIZES = {"hidden_size": 256, "intermediate_size": 512}
TOKENS = np.random.default_rng(0).integers(256, size=90).tolist()


def write_folder_mixture(folder, packer, settings):
    floats, rng = {}, np.random.default_rng(0)
    tiny_llama(folder, edit=floats.update, **SIZES)
    tensors = {name: values for name, values in floats.items() if ".mlp." not in name}
    drawn = {
        shape: [packer(rng, *shape)[0] for _ in range(5)] for shape in ((512, 256), (256, 512))
    }
    for layer in range(2):
        stem = f"model.layers.{layer}.block_sparse_moe"
        tensors[f"{stem}.gate.weight"] = rng.standard_normal((N_EXPERTS, 256), "float32")
        for expert in range(N_EXPERTS):
            for role, shape in (("w1", (512, 256)), ("w3", (512, 256)), ("w2", (256, 512))):
                for part, values in drawn[shape][rng.integers(5)].items():
                    tensors[f"{stem}.experts.{expert}.{role}.{part}"] = values
    write_tensors(folder / "model.safetensors", tensors)
    experts = {"num_local_experts": N_EXPERTS, "num_experts_per_tok": N_CHOSEN}
    edit_json(folder / "config.json", model_type="mixtral", quantization_config=settings, **experts)
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_gguf_mixture(tmp_path_factory.mktemp("mixture") / "m.gguf", split=8)


def copy_parts(model, folder):
    return [shutil.copy(part, folder) for part in sorted(model.parent.iterdir())]


def least_budget(model):
    with pytest.raises(ResourceError, match="budget is 1 MB") as refusal:
        LLM(model, memory_budget="1MB")
    return parse_bytes(re.search(r"at least ([\d.]+ \w+)", str(refusal.value))[1], "")


@pytest.fixture(scope="module")
def budget(model):
    return least_budget(model) + 4_000_000


def results(llm):
    reply = llm.generate(TOKENS[:9], max_tokens=12, ignore_eos=True, seed=1)
    return llm.logits(TOKENS).tobytes(), reply.tokens


@pytest.fixture(scope="module")
def expected(model):
    with LLM(model, threads=2) as llm:
        assert llm.loaded.engine.backend.experts is None
        return results(llm)


@pytest.mark.parametrize("n_more", [0, 6_000_000, 12_000_000, 10**9])
def test_every_budget_gives_the_same_bits(model, expected, n_more):
    with LLM(model, threads=2, memory_budget=least_budget(model) + n_more) as llm:
        assert (llm.loaded.settings.streaming is None) == (n_more == 10**9)
        assert results(llm) == expected


@pytest.mark.parametrize(
    "packing", [(awq(), AWQ), (gptq(order=True), GPTQ | {"desc_act": True})], ids=["awq", "gptq"]
)
def test_a_quantized_folder_streams(tmp_path, packing):
    folder = write_folder_mixture(tmp_path, *packing)
    with LLM(folder, threads=2) as whole, LLM(folder, memory_budget=least_budget(folder)) as llm:
        assert llm.loaded.settings.streaming.resident_share < 0.5
        assert results(llm) == results(whole)


def test_a_dense_model_fits_its_budget_or_is_refused(folder):
    with LLM(folder, memory_budget=least_budget(folder)) as llm:
        assert llm.loaded.engine.occupancy().cache_budget < 5_000_000
        assert llm.generate("Hello", max_tokens=2).timings.expert_misses == 0
    with pytest.raises(OptionError, match="memory_budget must be"):
        LLM(folder, memory_budget="lots")


def test_a_model_that_does_not_fit_streams_and_says_so(model, expected, monkeypatch, caplog):
    monkeypatch.setattr(memory, "available_memory", lambda: 20_000_000)
    monkeypatch.setattr("nybble.reporting._said", set())
    with caplog.at_level(logging.WARNING, "nybble"), LLM(model, threads=2) as llm:
        assert results(llm) == expected
    notices = [record.message for record in caplog.records if "disk" in record.message]
    assert len(notices) == 1
    assert re.search(r"about [\d.,]+ tokens/s", notices[0])


def test_the_cache_leaves_room_for_experts_that_are_yet_to_be_packed(model, monkeypatch):
    monkeypatch.setattr(engines, "LEAST_LAZY_BYTES", 0)
    monkeypatch.setattr(memory, "available_memory", lambda: 100_000_000)
    with LLM(model) as llm:
        expert_bytes = N_EXPERTS * 3 * 512 * (144 + 210)
        assert llm.loaded.engine.occupancy().cache_budget <= 0.8 * (100_000_000 - expert_bytes)


def test_timings_count_the_hits_and_the_bytes(model, budget):
    with LLM(model, memory_budget=budget, speculate=False) as llm:
        replies = llm.generate_many([[1], [2], [3]], max_tokens=1)
        timings = llm.generate([4], max_tokens=10, ignore_eos=True).timings
        totals = llm.loaded.engine.backend.experts.counts()
    assert timings.expert_hits + timings.expert_misses == 10 * 2 * N_CHOSEN
    assert 0 <= timings.expert_hit_rate < 1
    smallest, largest = (3 * 512 * block_bytes for block_bytes in (144, 210))
    assert smallest * timings.expert_misses <= timings.expert_bytes_read
    assert timings.expert_bytes_read <= largest * (timings.expert_misses + 10 * 3)  # with guesses
    n_bytes = timings.expert_bytes_read + sum(each.timings.expert_bytes_read for each in replies)
    assert n_bytes == totals.n_read_bytes


def test_the_budget_sets_aside_a_large_vocabulary_with_its_index_for_grammars(tmp_path):
    small, large = (tiny_llama(tmp_path / str(n), vocab_size=n) for n in (1_000, 101_000))
    # A token takes these bytes in the tokenizer, in the index, and in 64 rows of logits.
    assert least_budget(large) - least_budget(small) >= 100_000 * (600 + 460 + 4 * 64)


def test_a_server_streams_within_its_budget_and_reports_the_reads(model, budget):
    options = check_options(threads=2)
    with (
        pytest.raises(ResourceError, match="at least"),
        open_directory([str(model)], (), options, budget, None),
    ):
        pytest.fail("The server's own memory was not counted.")
    with (
        open_directory([str(model)], (), options, budget + 46_000_000, None) as directory,
        live_server(directory) as url,
    ):
        timings = ask(url, TEXT, {"prompt": "Hello", "max_tokens": 8}).json["timings"]
        assert metric(url, "expert_read_bytes_total") == timings["expert_bytes_read"] > 0
        assert metric(url, "expert_misses_total") == timings["expert_misses"]
        assert metric(url, "expert_hits_total") == timings["expert_hits"]


def test_experts_give_way_to_the_cache(model, budget):
    with LLM(model, memory_budget=budget) as llm:
        backend = llm.loaded.engine.backend
        backend.finish_loading()

        def hit_rate():
            llm.loaded.engine.forget_prefixes()
            return llm.generate(TOKENS, max_tokens=1).timings.expert_hit_rate

        before = hit_rate()
        n_pages = 4_000_000 // backend.groups[0].page_bytes
        pages = [backend.allocate_page(0) for _ in range(n_pages)]
        assert hit_rate() < before - 0.05
        for page in pages:
            backend.free_page(0, page)


def test_drafts_start_out_costing_their_experts(model, budget):
    with LLM(model, memory_budget=budget) as llm:
        slope = llm.loaded.settings.streaming.token_slope
        costs = llm.loaded.engine._core._speculator._costs
        assert 0.5 < slope <= 1
        assert costs.relative[3] == pytest.approx(1 + 2 * slope)


@pytest.mark.skipif(os.name == "nt", reason="Windows lets nothing write a file that is in use")
def test_a_truncated_part_is_named(model, budget, tmp_path):
    parts = copy_parts(model, tmp_path)
    with LLM(parts[0], memory_budget=budget) as llm:
        for part in parts:
            os.truncate(part, 1000)
        for _ in range(2):
            with pytest.raises(CheckpointError, match=r"-of-.* was changed or truncated"):
                llm.generate(TOKENS, max_tokens=2)


def test_inspect_and_doctor_predict_the_rate(model, budget):
    forecast = gather_facts(str(model), "auto", memory_budget=budget)["streaming"]
    assert 0 < forecast["resident_share"] < 0.5
    assert (
        forecast["tokens_per_second"] * forecast["read_bytes_per_token"]
        < (forecast["disk_bytes_per_second"])
    )
    assert gather_facts(str(model), "auto")["streaming"] is None
    report = json.loads(json.dumps(examine(str(model), {"memory_budget": budget})))
    assert "streamed-experts" in [finding["cause"] for finding in report["findings"]]
    assert "stay on disk" in write_report(report)


def test_a_streamed_model_takes_all_of_a_shared_budget(model, folder, budget, monkeypatch):
    monkeypatch.setattr("nybble.loading.budget._PROCESS_BYTES", 0)
    options = check_options(threads=2)
    registry = Registry(options, least_budget(model) + 1_000_000)
    small, large = (registry.add(describe_named(str(each), options)) for each in (folder, model))
    try:
        registry.load(small)
        assert registry.load(large).settings.streaming
        assert (small.model, registry.budget.free_bytes) == (None, 0)
        assert LLM.from_loaded(large.model).generate(TOKENS, max_tokens=2).timings.expert_misses
        registry.load(small)
        assert large.model is None
    finally:
        registry.close()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_model_that_fits_is_packed_between_steps_and_then_lets_go(
    model, expected, monkeypatch, tmp_path
):
    def is_open():
        links = (os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd"))
        return any(link.startswith(str(tmp_path)) for link in links)

    monkeypatch.setattr(engines, "LEAST_LAZY_BYTES", 0)
    sizes, allocate = [], _core.allocate
    monkeypatch.setattr(_core, "allocate", lambda n: sizes.append(n) or allocate(n))
    with LLM(copy_parts(model, tmp_path)[0], threads=2) as llm:
        assert sizes.count(max(sizes)) == 1  # Packing has taken the block that was fetched ahead.
        assert results(llm) == expected
        deadline = time.monotonic() + 20
        while is_open():
            assert time.monotonic() < deadline
            time.sleep(0.02)
        store = llm.loaded.engine.backend.experts
        n_misses = store.counts().n_misses
        assert llm.generate(TOKENS[::-1], max_tokens=2).timings.expert_bytes_read == 0
        assert store.counts().n_misses == n_misses


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forking_closing_and_exiting_while_experts_are_read(python, model, budget):
    script = """
        import os, signal, sys, time
        from nybble import LLM
        from nybble.loading import engines

        def text(llm):
            return llm.generate([*range(50)], max_tokens=4, temperature=0, ignore_eos=True).tokens

        engines.LEAST_LAZY_BYTES = 0
        expected = text(LLM(sys.argv[1], threads=2))
        lazy, streamed = (LLM(sys.argv[1], threads=2, memory_budget=n) for n in (None, sys.argv[2]))
        streamed.generate([9], max_tokens=1)
        child = os.fork()
        signal.alarm(60)
        assert text(lazy) == text(streamed) == expected
        assert lazy.loaded.engine.backend.experts.counts().n_misses == 0  # Both share its memory.
        lazy.close()
        assert child == 0 or os.waitpid(child, 0)[1] == 0
        left_open = LLM(sys.argv[1], threads=2)
        time.sleep(0.105)
    """
    python(script, model, budget)


@pytest.mark.skipif(os.name == "nt", reason="sends itself a signal")
def test_ctrl_c_among_the_reads_loses_only_that_reply(python, model, budget):
    script = """
        import os, signal, sys, threading
        from nybble import LLM

        signal.signal(signal.SIGINT, signal.default_int_handler)
        llm = LLM(sys.argv[1], threads=2, memory_budget=sys.argv[2])
        expected = llm.logits([*range(80)]).tobytes()
        for seconds in (0.01, 0.03, 0.07):
            try:
                threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGINT)).start()
                while True:
                    llm.generate([1], max_tokens=400, ignore_eos=True)
            except KeyboardInterrupt:
                assert llm.logits([*range(80)]).tobytes() == expected
    """
    python(script, model, budget)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_process_stays_within_its_budget(python, model, budget):
    script = """
        import sys
        from nybble import LLM
        from nybble.machine import peak_memory

        with LLM(sys.argv[1], memory_budget=sys.argv[2], threads=2) as llm:
            llm.loaded.finish_loading()
            llm.generate([n % 251 for n in range(400)], max_tokens=8, ignore_eos=True)
        print(peak_memory())
    """
    assert int(python(script, model, budget)) <= budget


def test_pages_that_are_fetched_for_the_weights_still_count_as_free():
    assert weights.bytes_fetched_ahead() == 0
    with weights.allocating_ahead(3_000_000, 1_000_000):
        assert weights.bytes_fetched_ahead() == 1_000_000
