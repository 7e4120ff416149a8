import json
import os
import shutil
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest
from support.tiny import tiny_gguf, tiny_llama

from nybble import LLM
from nybble.errors import InputError, OptionError, ResourceError
from nybble.quantize.coded import Coded, GridName
from nybble.quantize.job import running
from nybble.quantize.job.config import read_config
from nybble.quantize.job.folder import WorkFolder
from nybble.quantize.job.running import run_job
from nybble.quantize.job.store import Store
from nybble.quantize.source import Part

pytestmark = pytest.mark.slow

N_TOKENS = 32
TEXT = bytes(np.random.default_rng(0).integers(97, 123, 6 * N_TOKENS).tolist())


def make_model(folder, **options):
    return tiny_llama(folder / "tiny", max_position_embeddings=N_TOKENS, **options)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    (folder / "text.txt").write_bytes(TEXT)
    return {"model": make_model(folder), "calibration": folder / "text.txt"}


@pytest.fixture
def output(tmp_path):
    (tmp_path / "place").mkdir()
    return tmp_path / "place" / "out"


@pytest.fixture
def job(inputs, output):
    def run(**changes):
        flags = inputs | {"output": output, "method": "gptq", "windows": 2, "threads": 1} | changes
        for name in ("model", "output", "calibration"):
            flags[name] = flags[name] and str(flags[name])
        return run_job(read_config(**flags))

    return run


@pytest.fixture
def interrupt(job, monkeypatch):
    """Run a job until Ctrl-C ends it after the first layer."""
    finish = Store.finish_stage

    def finish_two(store, state):
        finish(store, state)
        if store.n_finished == 2:
            raise KeyboardInterrupt

    def run(**changes):
        with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
            patch.setattr(Store, "finish_stage", finish_two)
            job(**changes)

    return run


def contents(path):
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    return {file.name: file.read_bytes() for file in files}


def test_the_report_is_of_the_file_on_the_held_out_text(job, inputs, output):
    report = job(quant="Q4_0")
    kls = []
    with LLM(inputs["model"], quant="none") as source, LLM(output) as quantized:
        for window in np.frombuffer(TEXT, np.uint8).reshape(6, -1)[2:].tolist():
            p, q = (llm.logits(window)[16:-1].astype(float) for llm in (source, quantized))
            p, q = (x - np.logaddexp.reduce(x, axis=1, keepdims=True) for x in (p, q))
            kls += list((np.exp(p) * (p - q)).sum(axis=1))
    # The loaded source rounds K and V to 11 bits, which is small beside weights of 4.
    assert report.evaluation.mean_kl == pytest.approx(np.mean(kls), rel=0.01)
    n_parameters = 2 * 260 * 64 + 2 * (2 * 64 * 64 + 2 * 32 * 64 + 3 * 96 * 64 + 2 * 64) + 64
    assert report.n_bytes == output.stat().st_size
    assert report.bits_per_weight == pytest.approx(8 * report.n_bytes / n_parameters)
    assert os.listdir(output.parent) == [output.name]


@pytest.mark.parametrize(
    "flags", [{"method": "best", "format": "awq"}, {"calibration": None, "quant": "Q4_0"}]
)
def test_a_kill_at_any_moment_resumes_to_the_same_bytes(job, output, tmp_path, monkeypatch, flags):
    """A copy of the folder in mid-call is what a kill at that moment would leave."""
    copies = []

    def copying(real):
        def call(*arguments):
            copies.append(shutil.copytree(output.parent, tmp_path / str(len(copies))))
            return real(*arguments)

        return call

    with monkeypatch.context() as patch:
        moments = [(WorkFolder, "save"), (Store, "finish_stage")]
        for owner, name in (*moments, (running, "give_name"), (running, "measure")):
            patch.setattr(owner, name, copying(getattr(owner, name)))
        report = job(**flags)
    assert [(copy / output.name).exists() for copy in copies[-2:]] == [False, True]
    for copy in copies[:-2:2] + copies[-2:]:
        assert job(output=copy / output.name, threads=2, **flags) == report
        assert contents(copy / output.name) == contents(output)
        assert os.listdir(copy) == [output.name]


def test_resuming_repeats_no_finished_work(job, interrupt, monkeypatch, notices):
    interrupt(calibration=None)
    keep, layers = Store.keep, set()
    monkeypatch.setattr(running, "write_windows", None)
    monkeypatch.setattr(Store, "keep", lambda *call: (layers.add(call[1].layer), keep(*call)))
    job(calibration=None)
    assert layers - {None} == {1}
    assert "nybble: resuming, with 2 of 4 stages done." in notices()


def test_the_format_is_named_before_the_slow_work(interrupt, output, notices):
    interrupt(method="awq")
    assert f"nybble: making {output}: GGUF Q4_K_M, method awq." in notices()


def test_other_work_is_never_mixed_in(job, interrupt, output, tmp_path):
    def nudge(tensors):
        tensors["model.layers.0.mlp.up_proj.weight"][5, 5] += 1

    interrupt()
    (tmp_path / "other.txt").write_bytes(TEXT[::-1])
    for change, cause in [
        ({"model": make_model(tmp_path, edit=nudge)}, "another model or adapter"),
        ({"calibration": tmp_path / "other.txt"}, "another calibration text"),
        ({"method": "awq"}, "--method gptq"),
        ({"quant": "Q8_0"}, "--quant Q4_K_M"),
    ]:
        with pytest.raises(InputError, match=f"from a run with {cause}\\. Go back"):
            job(**change)
    job()
    assert output.is_file()


@pytest.mark.parametrize("flags", [{"format": "gptq"}, {"calibration": None, "quant": "Q4_0"}])
def test_work_of_format_1_finishes_with_the_same_bytes(job, interrupt, output, notices, flags):
    job(output=output.with_name("whole"), **flags)
    interrupt(**flags)
    file = WorkFolder(output).path / "terms.json"
    terms = json.loads(file.read_text())
    assert (terms.pop("format"), terms.pop("window length")) == (3, N_TOKENS)
    assert terms["--group"] == (32 if "format" in flags else None)
    del terms["--size"]
    terms |= {"version of nybble": "0.1.0", "--group": None}
    if terms["calibration text"]:
        terms["calibration text"] = "of an older tokenizer"
    file.write_text(json.dumps(terms))
    file.with_name("nybble.lock-journal").touch()
    with pytest.raises(InputError, match="--method gptq"):
        job(method="awq", **flags)
    job(**flags)
    assert "nybble: resuming, with 2 of 4 stages done." in notices()
    assert list(contents(output).values()) == list(contents(output.with_name("whole")).values())
    assert not file.parent.exists()


def test_work_of_format_2_resumes(job, interrupt, output, notices):
    interrupt()
    file = WorkFolder(output).path / "terms.json"
    terms = json.loads(file.read_text()) | {"format": 2}
    del terms["--size"]
    file.write_text(json.dumps(terms))
    job()
    assert "nybble: resuming, with 2 of 4 stages done." in notices()


def test_work_of_a_newer_format_is_refused_and_kept(job, output):
    folder = WorkFolder(output).path
    folder.mkdir()
    (folder / "nybble.lock").touch()
    (folder / "terms.json").write_text('{"format": 4}')
    with pytest.raises(InputError, match="Upgrade nybble"):
        job()
    assert (folder / "terms.json").exists()


def test_damaged_work_is_reported(job, interrupt, output):
    interrupt()
    part = WorkFolder(output).stages / "0.up.npz"
    data = bytearray(part.read_bytes())
    data[len(data) // 2] ^= 1
    part.write_bytes(data)
    with pytest.raises(InputError, match=r"damaged\. Delete"):
        job()
    assert not output.exists()


def test_a_second_run_leaves_the_first_alone(job, output, monkeypatch):
    measure = running.measure

    def with_rival(*arguments):
        with pytest.raises(ResourceError, match="Another run"):
            job()
        return measure(*arguments)

    monkeypatch.setattr(running, "measure", with_rival)
    job()
    assert os.listdir(output.parent) == [output.name]


def test_nothing_of_the_users_is_overwritten(job, inputs, output):
    for taken in (inputs["model"], inputs["calibration"]):
        with pytest.raises(InputError, match="exists already"):
            job(output=taken)
    theirs = make_model(WorkFolder(output).path)
    before = contents(theirs)
    with pytest.raises(InputError, match="in the way"):
        job()
    with pytest.raises(OptionError, match="holds its input"):
        job(model=theirs)
    assert contents(theirs) == before


def test_a_name_taken_meanwhile_costs_no_work(job, output, monkeypatch, notices):
    flush = running.flush
    with monkeypatch.context() as patch:
        patch.setattr(running, "flush", lambda path: (flush(path), output.write_text("mine")))
        for _ in range(2):
            with pytest.raises(InputError, match="exists already"):
                job()
    assert output.read_text() == "mine"
    output.unlink()
    job()
    assert "nybble: resuming, with 4 of 4 stages done." in notices()


def test_refusals_come_before_any_work_and_leave_nothing(job, output, tmp_path, monkeypatch):
    monkeypatch.setattr(running, "write_windows", None)
    with pytest.raises(OptionError, match="already quantized"):
        job(model=tiny_gguf(tmp_path / "q.gguf"), calibration=None)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=50_000))
    with pytest.raises(ResourceError, match="but 50 kB is free"):
        job(calibration=None)
    assert not os.listdir(output.parent)


@pytest.mark.parametrize(("bits", "n_in"), [(2, 64), (4, 64), (4, 33), (5, 64), (8, 64)])
def test_saved_matrices_read_back(tmp_path, bits, n_in):
    rng, part = np.random.default_rng(bits), Part(1, "up", 0)
    codes = rng.integers(0, 1 << bits, (500, n_in), np.uint8)
    coded = Coded(GridName("symmetric", bits, n_in), codes, {"scales": np.ones((500, 1), "f2")})
    store = Store(tmp_path, SimpleNamespace(matrices={part: codes}))
    store.keep(part, coded)
    np.testing.assert_equal(vars(store.matrix(part)), vars(coded))
    (file,) = tmp_path.iterdir()
    assert (file.stat().st_size < 0.6 * codes.size) == (bits <= 4 and n_in % 2 == 0)
