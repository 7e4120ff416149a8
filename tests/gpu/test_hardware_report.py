"""The report that users run to tell us about their machines."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from nybble.checkpoints import open_checkpoint
from nybble.models import build_plan, describe
from nybble.models.architectures import FROM_CONFIG

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def find_benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)


def test_it_makes_a_model_of_every_family(tmp_path):
    from benchmarks.hardware.families import CONFIGS, write_family

    # These only read another family's settings in another way.
    aliases = ["idefics3", "mistral3", "qwen4_exp", "RefinedWeb"]
    covered = {FROM_CONFIG[name.split()[0]] for name in [*CONFIGS, *aliases]}
    assert [name for name in FROM_CONFIG if FROM_CONFIG[name] not in covered] == []
    for name in CONFIGS:
        write_family(name, tmp_path / name)
        with open_checkpoint(tmp_path / name) as checkpoint:
            assert build_plan(describe(checkpoint), checkpoint).operations


def test_the_shrunk_mixture_opens(tmp_path):
    from benchmarks.hardware.speed import write_model

    path = write_model("mixture", tmp_path, is_small=True).path
    with open_checkpoint(path) as checkpoint:
        assert build_plan(describe(checkpoint), checkpoint).operations
    path.unlink()


def test_a_crash_and_a_hang_cost_only_their_own_rows():
    from benchmarks.hardware.isolation import isolated

    assert isolated(time.monotonic() + 60, os._exit, 3) == "the process ended with status 3"
    assert isolated(time.monotonic() + 0.1, time.sleep, 600) == "out of time"
    assert isolated(time.monotonic() + 60, int, "x").startswith("ValueError: ")


def test_it_writes_one_report_and_leaves_nothing_else(adapter, tmp_path):
    output = tmp_path / "report.md"
    command = [sys.executable, "-m", "benchmarks.hardware", "-o", output, "--scratch", tmp_path]
    command += ["--small", "--minutes", "60", "--cases", "Q4_0", "--parts", "accuracy", "dense"]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    report = output.read_text(encoding="utf-8")
    assert "1 are right, 0 failed" in report
    assert "Its speeds mean nothing" in report
    for row in "all layers", "2 layers", "1":
        assert re.search(rf"^\| {row} \| [\d,.]+ \(.*%", report, re.MULTILINE)
    assert "| Operation in decode | Shader |" in report
    assert os.listdir(tmp_path) == ["report.md"]
    again = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "exists" in again.stderr
    assert output.read_text(encoding="utf-8") == report


@pytest.mark.skipif(sys.platform == "win32", reason="signals a process group")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_it_quietly_and_leaves_only_the_report(adapter, tmp_path, number):
    command = [sys.executable, "-m", "benchmarks.hardware", "-o", tmp_path / "report.md"]
    command += ["--scratch", tmp_path, "--minutes", "60"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A shell has its background jobs ignore Ctrl-C, which the child would inherit.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(command, cwd=ROOT, start_new_session=True, **pipes) as process:
        signal.signal(signal.SIGINT, before)
        next(line for line in process.stdout if line.startswith("|---"))
        time.sleep(0.3)
        os.killpg(process.pid, number)
        errors = process.communicate(timeout=120)[1]
    assert "Stopped." in errors
    assert "Traceback" not in errors
    assert os.listdir(tmp_path) == ["report.md"]
