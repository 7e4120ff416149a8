import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from nybble import NybbleError
from nybble.measure.bench.case import Workload
from nybble.measure.bench.peers import Contest, Peer, find_peers
from nybble.measure.bench.programs import PeerProgram, PeerTask

pytestmark = pytest.mark.slow


def compete(fake, work, *, rounds=2, arguments=(), is_brief=False):
    (peer,) = find_peers([str(fake.folder)], arguments)
    contest = Contest(peer, work)
    for _ in range(rounds):
        contest.run_round(PeerTask(Path("model.gguf"), 2, work, is_brief), lambda line: None)
    return contest


def test_the_first_round_tries_every_setting_and_later_ones_drop_clear_losers(fake_peer):
    fake = fake_peer("llama")
    contest = compete(fake, Workload(16, 4, depth=100, apart=True))
    assert contest.rates == {"prefill": [200, 200], "decode": [10, 10]}
    assert contest.winners == {"prefill": ("-fa", "on"), "decode": ("-fa", "off")}
    assert fake.calls() == [
        "-t 2 -p 2,16 -n 4 -d 100 --no-warmup -r 1 -o json -fa off",
        "-t 2 -p 2,16 -n 4 -d 100 --no-warmup -r 1 -o json -fa on",
        "-t 2 -p 2,16 -n 0 -d 100 --no-warmup -r 1 -o json -fa on",
        "-t 2 -p 0 -n 4 -d 100 -r 1 -o json -fa off",
    ]


def test_a_close_setting_stays_in_and_can_win_on_its_median(fake_peer, monkeypatch):
    script = {"off": iter([10, 7, 7]), "on": iter([9, 9, 8])}
    monkeypatch.setattr(
        PeerProgram,
        "rates",
        lambda self, job, settings, phases: {"decode": next(script[settings[1]])},
    )
    contest = compete(fake_peer("llama"), Workload(0, 4), rounds=3)
    assert (contest.winners, contest.rates) == ({"decode": ("-fa", "on")}, {"decode": [9, 9, 8]})


def test_fixed_settings_run_once_a_round_and_brief_work_keeps_its_warm_up(fake_peer):
    fake = fake_peer("llama")
    contest = compete(fake, Workload(16, 4, apart=True), arguments=["-fa 1"], is_brief=True)
    assert contest.rates == {"prefill": [200, 200], "decode": [5, 5]}
    assert fake.calls() == ["-t 2 -p 16 -n 4 -r 1 -o json -fa 1"] * 2


def test_ik_llama_repacks_and_reaches_a_depth_by_its_own_flag(fake_peer):
    fake = fake_peer("ik")
    contest = compete(fake, Workload(16, 4, depth=100, apart=True))
    assert contest.rates == {"decode": [30, 30]}
    assert fake.calls()[4:] == ["-t 2 -p 0 -n 0 -gp 100,4 -r 1 -o json -fa 0 -rtr 1"]


@pytest.mark.parametrize(("kind", "factor"), [("llama", 1), ("ik", 3), ("hasty", 1)])
def test_a_batch_goes_to_the_batched_program(fake_peer, kind, factor):
    fake = fake_peer(kind)
    contest = compete(fake, Workload(300, 9, batch=8), rounds=1)
    assert contest.rates == {"prefill": [200 * factor], "decode": [10 * factor]}
    assert fake.calls()[0] == "-t 2 -tb 2 -c 4096 -npp 300 -ntg 8 -npl 8 -fa off"


@pytest.mark.parametrize(
    ("kind", "message"),
    [("failing", r"status 1\.\n.*noise \| error: failed to load model$"), ("mute", "no result")],
)
def test_a_failure_shows_the_end_of_the_output(fake_peer, kind, message):
    with pytest.raises(NybbleError, match=message):
        compete(fake_peer(kind), Workload(16, 4, apart=True))


def test_two_peers_are_compared_round_by_round(bench, model, fake_peer, tmp_path):
    llama, ik = fake_peer("llama"), fake_peer("ik")
    peers = ["--against", llama.folder / "llama-bench", "--peer-args", ""]
    peers += ["--against", ik.folder, "--peer-args", "-rtr 1"]
    plot = tmp_path / "plot.svg"
    report = bench(model, "--in-out", "16-4", "-t", 1, "-r", 2, *peers, "--json", "--plot", plot)
    (result,) = report["results"]
    for phase, expected in {
        "prefill": [("-fa on", 200), ("-rtr 1", 300)],
        "decode": [("-fa off", 10), ("-rtr 1", 30)],
    }.items():
        speed = result[phase]
        assert speed["start"] == 0
        for other, (settings, rate) in zip(speed["against"], expected, strict=True):
            assert other["settings"] == settings
            ours = speed["tokens_per_second"]["rounds"]
            assert other["ratio"]["rounds"] == [value / rate for value in ours]
    assert all(call.startswith("-t 1 ") for call in llama.calls() + ik.calls())
    assert str(ik.folder) in plot.read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--batch", 2, "--depth", 5], "Leave out --depth"),
        (["--peer-args", "-t 8"], "cannot hold -t"),
        (["--peer-args", "'"], "Cannot split"),
        (["--peer-args", "a", "--peer-args", "b"], "2 of --peer-args for 1"),
    ],
)
def test_unfair_comparisons_are_refused_first(bench, model, fake_peer, flags, message):
    fake = fake_peer("llama")
    with pytest.raises(NybbleError, match=message):
        bench(model, "--against", fake.folder, *flags)
    assert not (fake.folder / "calls").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_ends_the_peer_and_the_worker(model, fake_peer, number):
    fake = fake_peer("stuck")
    command = [sys.executable, "-m", "nybble", "bench", model, "--in-out", "4-2"]
    with subprocess.Popen(
        [*command, "--against", fake.folder],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),  # background jobs ignore SIGINT
    ) as process:
        deadline = time.monotonic() + 120
        while not (fake.folder / "pid").exists():
            assert time.monotonic() < deadline
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.02)
        os.kill(process.pid, number)
        assert b"Traceback" not in process.stderr.read()  # which ends only once the worker has
    assert process.returncode == 128 + number
    assert not psutil.pid_exists(int((fake.folder / "pid").read_text()))


@pytest.mark.parametrize(("fixed", "layers"), [((), "21 -ncmoe 3"), (("-ngl", "5"), "5")])
def test_a_peer_gets_our_gpu_layers_unless_it_has_its_own(fake_peer, fixed, layers):
    peer, work = fake_peer("llama"), Workload(8, 4)
    contest = Contest(Peer(str(peer.folder), fixed), work, gpu_layers=21, n_cpu_moe=3)
    contest.run_round(PeerTask(Path("model.gguf"), 2, work, True), lambda line: None)
    assert {tuple(call.split(" -ngl ")[1:]) for call in peer.calls()} == {(layers,)}
    assert contest.winners["decode"][-1] == layers.split()[-1]
