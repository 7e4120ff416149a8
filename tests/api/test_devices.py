"""The GPU's options, flags and planning, as far as they need no adapter."""

import json
import random
import sys
from types import SimpleNamespace

import pytest
from support.tiny import tiny_llama, tiny_mixtral

from nybble import LLM, NybbleError, loading
from nybble.backends.gpu import adapters
from nybble.backends.gpu.memory import BASELINE
from nybble.cli import app
from nybble.cli.facts import gather_facts
from nybble.errors import OptionError
from nybble.loading import gpu
from nybble.measure.doctor.gpus import survey_gpus

pytestmark = pytest.mark.slow


@pytest.fixture
def no_extra(monkeypatch):
    for name in ["wgpu", *(name for name in sys.modules if name.startswith("wgpu."))]:
        monkeypatch.setitem(sys.modules, name, None)


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["nybble", *map(str, arguments)])
        assert app.dispatch() == status
        return capsys.readouterr()[bool(status)]

    return run


@pytest.fixture(scope="module")
def long_folder(tmp_path_factory):
    config = {"num_hidden_layers": 4, "max_position_embeddings": 50_000}
    return tiny_llama(tmp_path_factory.mktemp("long"), **config)


def planned(folder, **options):
    return gather_facts(str(folder), "auto", **options)["gpu"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"device": "cpu", "vram_budget": "1GB"}, "1GB.*asks for the GPU. Leave out"),
        ({"device": "cpu", "vram_budget": "2 layers"}, "2 layers.*asks for the GPU"),
        ({"device": "gpu", "vram_budget": "0 layers"}, "nothing there. Leave out"),
        ({"device": "gpu", "sparsity": 0.3}, "only on the CPU. Leave out"),
        ({"vram_budget": "1GB", "sparsity": 0.3}, "only on the CPU. Leave out"),
    ],
)
def test_contradictions_are_refused_before_the_model_is_sought(options, words):
    with pytest.raises(OptionError, match=words):
        LLM("./absent", **options)


@pytest.mark.parametrize("options", [{"device": "gpu"}, {"vram_budget": "1GB"}])
def test_a_missing_extra_is_named(folder, no_extra, options):
    with pytest.raises(NybbleError, match=r"pip install.*\[gpu\]"):
        LLM(folder, **options)
    assert not loading.has_gpu()
    survey = survey_gpus()
    assert not survey["adapters"]
    assert "[gpu]" in survey["problem"]


def test_a_broken_driver_breaks_neither_has_gpu_nor_the_doctor(monkeypatch):
    def broken():
        raise OSError("bad driver")

    monkeypatch.setattr(adapters, "list_adapters", broken)
    assert not loading.has_gpu()
    assert "bad driver" in survey_gpus()["problem"]


def test_the_cpu_imports_nothing_of_the_gpu(folder, python):
    script = """
        import sys, nybble
        for options in ({}, {"device": "cpu"}, {"vram_budget": "0 layers"}):
            nybble.LLM(sys.argv[1], **options).generate("Hi", max_tokens=1)
        print([name for name in sys.modules if "gpu" in name])
    """
    assert python(script, folder).strip() == "[]"


@pytest.mark.parametrize(
    ("flags", "budget", "n_layers", "is_whole"),
    [
        ("--vram-budget 3.5", 7 << 29, 4, True),
        ("--vram-budget 3.5GB", 3_500_000_000, 4, True),
        ("--device gpu", None, 4, True),
        ("-ngl 3", None, 3, False),
        ("-ngl -1", None, 4, True),
        ("--n-gpu-layers all", None, 4, True),
        ("--gpu-layers 99", None, 4, True),
    ],
)
def test_inspect_places_without_the_extra(
    long_folder, no_extra, command, flags, budget, n_layers, is_whole
):
    facts = json.loads(command("inspect", long_folder, "--json", *flags.split()))["gpu"]
    assert (facts["adapter"], facts["budget_bytes"]) == (None, budget)
    assert (facts["placement"]["gpu_layers"], facts["placement"]["whole"]) == (n_layers, is_whole)
    text = command("inspect", long_folder, *flags.split())
    assert facts["summary"] in text
    assert "baseline" in text


@pytest.mark.parametrize(
    ("flags", "n_on_gpu", "n_cpu_moe"),
    [
        ("-ngl 99 --n-cpu-moe 1", [0, 8], 1),
        ("-ngl 99 -ncmoe 0", [8, 8], 0),
        ("-ngl 99 -ncmoe 50", [0, 0], 2),
        ("-ngl 1 -ncmoe 1", [0, 8], 0),  # The first layer is on the CPU anyway.
        ("--device gpu --cpu-moe", [0, 0], 2),
        ("--vram-budget 1GB -cmoe -ncmoe 1", [0, 0], 2),
    ],
)
def test_cpu_moe_keeps_the_first_layers_experts_on_the_cpu(
    tmp_path, no_extra, command, flags, n_on_gpu, n_cpu_moe
):
    start = ["inspect", tiny_mixtral(tmp_path / "m.gguf"), *flags.split()]
    placement = json.loads(command(*start, "--json"))["gpu"]["placement"]
    assert [each["n_on_gpu"] for each in placement["experts"]] == n_on_gpu
    assert placement["n_cpu_moe"] == n_cpu_moe
    assert placement["head_on_gpu"] == ("-ngl 1 " not in flags)
    assert f"{n_on_gpu[0]} of 8 in layer" in command(*start)


def test_cpu_moe_changes_nothing_without_a_gpu_or_without_experts(long_folder, no_extra, notices):
    assert planned(long_folder, vram_budget="all layers", cpu_moe=True)["placement"]["whole"]
    assert planned(long_folder, device="cpu", cpu_moe=2) is None
    assert not notices()
    assert planned(long_folder, cpu_moe=True) is None
    assert "-ngl 99" in notices()[0]


def test_no_layers_is_the_cpu(folder, command):
    assert json.loads(command("inspect", folder, "--json", "-ngl", 0))["gpu"] is None


@pytest.mark.parametrize("name", ["run", "serve", "batch", "bench", "eval", "inspect"])
def test_every_command_reads_the_flags(folder, command, tmp_path, name):
    more = {
        "run": ["-p", "Hi"],
        "serve": ["--port", 0],
        "batch": ["in.jsonl", "-o", tmp_path / "out.jsonl"],
        "eval": ["--text", "in.txt"],
    }
    start = [name, folder, *more.get(name, [])]
    assert "not a number of layers" in command(*start, "-ngl", "-2", status=2)
    assert "not in the range" in command(*start, "-cmoe", "-ncmoe", "-1", status=2)
    assert "Add a unit" in command(*start, "--vram-budget", 3500, status=2)
    if name != "run":  # it would read the tests' standard input first
        assert "Drop one" in command(*start, "-ngl", 1, "--vram-budget", 1, status=2)
        with pytest.raises(OptionError, match="asks for the GPU"):
            command(*start, "--device", "cpu", "-ngl", 1)


def test_the_doctor_refuses_to_predict_a_gpu(folder, command):
    with pytest.raises(OptionError, match="nybble bench"):
        command("doctor", folder, "--device", "gpu")


def test_a_budget_too_small_names_one_that_works(long_folder, no_extra):
    with pytest.raises(OptionError, match="too small") as refusal:
        planned(long_folder, vram_budget=1000)
    least = str(refusal.value).split("at least ")[1].split(",")[0]
    assert planned(long_folder, vram_budget=least)["placement"]["gpu_layers"] >= 1


def test_the_context_grows_only_into_room_that_the_weights_leave(long_folder, no_extra):
    least, most = (
        planned(long_folder, vram_budget=layers, context=context)["placement"]["gpu_bytes"]
        for layers, context in (("1 layer", 4096), ("all layers", 50_000))
    )
    rng = random.Random(0)
    budgets = [least, most, *(int(least * (most / least) ** rng.random()) for _ in range(20))]
    ranks = []
    for budget in sorted(budgets):
        facts = planned(long_folder, vram_budget=budget)
        placement = facts["placement"]
        assert placement["gpu_bytes"] <= budget
        assert facts["context"] <= facts["pool_tokens"] < facts["context"] + 64
        assert placement["whole"] or facts["context"] == 4096
        ranks.append((placement["gpu_layers"], placement["whole"], facts["context"]))
    assert ranks == sorted(ranks)
    assert ranks[-1] == (4, True, 50_000)


def test_a_context_or_a_cache_budget_sizes_the_pool(long_folder, no_extra):
    assert planned(long_folder, device="gpu", context=6400)["pool_tokens"] == 6400
    for kv in ("float16", "int8"):
        budget = 640 * gather_facts(str(long_folder), "auto", kv=kv)["kv_bytes_per_token"]
        facts = planned(long_folder, device="gpu", kv=kv, cache_budget=budget)
        assert facts["pool_tokens"] == 640
        assert facts["placement"]["gpu_kv_bytes"] <= budget


@pytest.mark.parametrize(
    ("kind", "memory", "budget"),
    [
        ("discrete", 1000, 800),
        ("discrete", None, None),
        ("integrated", None, 300),
        ("integrated", 100, 80),
        ("software", 1000, 300),
    ],
)
def test_the_rule_for_no_budget(monkeypatch, kind, memory, budget):
    monkeypatch.setattr(gpu, "available_memory", lambda: 600)
    adapter = SimpleNamespace(kind=kind, memory_bytes=memory, capabilities=BASELINE)
    assert gpu.safe_budget(adapter) == budget
