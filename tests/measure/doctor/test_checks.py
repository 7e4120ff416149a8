"""Each cause, staged in a fake /proc and /sys, or behind a fake system call."""

from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.fake_machine import CPUS, nodes, stage

from nybble.machine import ThreadChoice, place_threads
from nybble.machine.linux import read_processors
from nybble.machine.threads import choose_threads
from nybble.measure.doctor import activity, storage
from nybble.measure.doctor.host import Host
from nybble.measure.doctor.software import check_software, tuning_variables
from nybble.measure.doctor.systems import check_macos, check_windows
from nybble.measure.doctor.threads import check_threads

SMT = {f"{CPUS}/cpu{i}/topology/thread_siblings_list": f"{i % 4},{i % 4 + 4}" for i in range(8)}
HYBRID = {"sys/devices/cpu_atom/cpus": "4-7"}
NUMA = nodes("0-3", "4-7")
QUOTA = {"sys/fs/cgroup/cpu.max": "250000 100000"}
EIGHT = ThreadChoice(8, "")


@pytest.fixture
def host(tmp_path):
    def make(files=None, allowed=range(8), **environment):
        stage(tmp_path, {f"{CPUS}/online": "0-7"} | (files or {}))
        return Host(tmp_path, frozenset(allowed), read_processors(tmp_path, allowed), environment)

    return make


def assert_finds(findings, cause, words=""):
    findings = list(findings)
    assert [finding.cause for finding in findings] == ([cause] if cause else [])
    assert all(words in f"{finding.problem} {finding.fix}" for finding in findings)


@pytest.mark.parametrize(
    ("files", "allowed", "asked", "gigabytes", "cause", "words"),
    [
        ({}, range(8), None, 1, None, ""),
        ({}, range(8), 8, 1, None, ""),
        (QUOTA, range(8), None, 1, "cpu-quota", "2.5 CPUs. Raise"),
        (QUOTA, range(8), 8, 1, "cpu-quota", "Use 2 threads"),
        ({"sys/fs/cgroup/cpu.max": "800000 100000"}, range(8), None, 1, None, ""),
        ({}, range(2), None, 1, "affinity", "2 of 8 CPUs"),
        ({}, range(8), 9, 1, "too-many-threads", "Use 8 threads"),
        ({}, range(8), 2, 1, "too-few-threads", "8 cores"),
        (SMT, range(8), None, 1, None, ""),
        (SMT, range(4), None, 1, None, ""),
        (SMT, range(8), 8, 1, "shared-cores", "Use 4 threads"),
        (HYBRID, range(8), None, 1, None, ""),
        (HYBRID, range(4), None, 1, None, ""),
        (HYBRID, range(8), 6, 1, "efficiency-cores", "Use 4 threads"),
        (NUMA, range(8), None, 1, None, ""),
        (NUMA, range(8), 4, 1, None, ""),
        (NUMA, range(4), None, 1, None, ""),
        (NUMA, range(8), 8, 1, "numa", "at most 4 threads"),
        (NUMA, range(8), None, 12, "numa", "do not fit"),
        (NUMA | {"proc/self/numa_maps": "400000 interleave:0-1"}, range(8), None, 12, None, ""),
    ],
)
def test_threads(host, files, allowed, asked, gigabytes, cause, words):
    host = host(files, allowed)
    choice = ThreadChoice(asked, "", is_asked=True) if asked else choose_threads(host.processors)
    placed = place_threads(choice, gigabytes * 10**9, host.root, allowed)
    assert_finds(check_threads(host, placed), cause, words)


def ticks(*, user=0, idle=0, steal=0, busy_cpus=0):
    rows = [(user + idle, 0) if cpu < busy_cpus else (user, idle) for cpu in range(8)]
    lines = [f"cpu{i} {used} 0 0 {free} 0 0 0 {steal} 0 0" for i, (used, free) in enumerate(rows)]
    return {"proc/stat": "\n".join(["cpu  1 1 1 1 1 1 1 1 0 0", *lines, "", "ctxt 5"])}


@pytest.mark.parametrize(
    ("later", "cause"),
    [(ticks(idle=20, busy_cpus=1), None), (ticks(idle=20, busy_cpus=5), "busy"), (ticks(), None)],
    ids=["nearly idle", "busy", "a sandbox's counters"],
)
def test_other_programs(host, monkeypatch, later, cause):
    machine, clock = host(ticks()), iter(range(9))
    fake_time = {"perf_counter": partial(next, clock), "process_time": lambda: 0}
    monkeypatch.setattr(activity, "time", SimpleNamespace(sleep=lambda _: host(later), **fake_time))
    free = activity.measure_free_cpus(machine, EIGHT)
    assert_finds(activity.check_free_cpus(machine, EIGHT, free), cause, "use 3 threads")


def clock(now, cap):
    values = {"scaling_cur": now, "scaling_max": cap, "cpuinfo_max": 3600}
    return {f"{CPUS}/cpu0/cpufreq/{name}_freq": 1000 * mhz for name, mhz in values.items()}


@pytest.mark.parametrize(
    ("later", "cause", "words"),
    [
        (ticks(user=95, steal=5) | clock(2200, 3600), None, ""),
        (ticks(user=60, idle=50, steal=40), "stolen-time", "40%"),
        (clock(400, 3600), "clock", "11% of its 3.6 GHz"),
        (clock(1800, 1800), "clock", "capped at 50%"),
        ({f"{CPUS}/cpu3/thermal_throttle/core_throttle_count": 901}, "clock", "hot"),
        ({"sys/fs/cgroup/cpu.stat": "nr_periods 1006\nnr_throttled 901"}, None, ""),
        ({"sys/fs/cgroup/cpu.stat": "nr_periods 1006\nnr_throttled 905"}, "throttled", "5 of 6"),
        ({"proc/vmstat": "pswpin 190000"}, "swapping", "Close"),
    ],
)
def test_under_load(host, later, cause, words):
    old_troubles = {
        "sys/fs/cgroup/cpu.stat": "nr_periods 1000\nnr_throttled 900",
        "proc/vmstat": "pswpin 90000",
        f"{CPUS}/cpu3/thermal_throttle/core_throttle_count": 900,
    }
    before = activity.read_counters(host(ticks() | old_troubles))
    machine = host(later)
    assert_finds(
        activity.check_load(machine, before, activity.read_counters(machine)), cause, words
    )


def test_low_bandwidth():
    assert_finds(activity.check_bandwidth(EIGHT, 5e9), "low-bandwidth", "5 GB/s")
    assert_finds(activity.check_bandwidth(ThreadChoice(1, ""), 5e9), None)


HUGE_PAGES = "sys/kernel/mm/transparent_hugepage/enabled"


@pytest.mark.parametrize(
    ("files", "isa", "build", "cause"),
    [
        ({HUGE_PAGES: "always [madvise] never"}, "avx2", "Release", None),
        ({HUGE_PAGES: "always madvise [never]"}, "avx2", "Release", "huge-pages"),
        ({"proc/cpuinfo": "flags : sse2 avx2 hypervisor"}, "avx2", "Release", None),
        ({"proc/cpuinfo": "flags : sse2 hypervisor"}, "portable", "Release", "hidden-avx"),
        ({"proc/cpuinfo": "flags : sse2 avx"}, "portable", "Release", "portable-kernels"),
        ({}, "avx2", "Debug", "debug-build"),
        ({"proc/self/maps": "7f r-xp /usr/lib/libasan.so.8"}, "avx2", "Release", "debug-build"),
    ],
)
def test_software(host, files, isa, build, cause):
    assert_finds(check_software(host(files), isa, [isa], build), cause)


def test_variables(host):
    harmless = host(OMP_NUM_THREADS="4", KMP_BLOCKTIME="1", NYBBLE_API_KEY="x", HOME="/")
    assert_finds(check_software(harmless, "avx2", ["avx2"], "Release"), None)
    shown = {"KMP_BLOCKTIME": "1", "NYBBLE_API_KEY": "(hidden)", "OMP_NUM_THREADS": "4"}
    assert tuning_variables(harmless) == shown
    preloading = host(LD_PRELOAD="libx.so")
    assert_finds(check_software(preloading, "avx2", ["avx2"], "Release"), "variable", "libx.so")


@pytest.mark.parametrize(
    ("file", "read_rate", "cause", "words"),
    [
        ("/home/m.gguf", 2e9, None, ""),
        ("/home/m.gguf", 2e7, "slow-disk", "20 MB/s"),
        ("/mnt/c/m.gguf", None, "slow-disk", "(9p)"),
        ("/mnt/cd/m.gguf", None, None, ""),
        ("/mnt/c/local/m.gguf", None, None, ""),
        ("/my share/m.gguf", None, "slow-disk", "(nfs4)"),
    ],
)
def test_disks(host, file, read_rate, cause, words):
    mounts = [("/", "fuse.fuse-overlayfs"), ("/mnt/c", "9p"), ("/mnt/c/local", "ext4")]
    mounts += [(r"/my\040share", "autofs"), (r"/my\040share", "nfs4")]
    lines = [f"1 1 0:1 / {folder} rw shared:1 - {kind} source rw" for folder, kind in mounts]
    machine = host({"proc/self/mountinfo": "\n".join(lines)})
    assert_finds(storage.check_storage(machine, Path(file), read_rate), cause, words)


def test_the_read_rate_comes_from_a_folders_largest_file(tmp_path, monkeypatch):
    stage(tmp_path, {"config.json": "{}"})
    with open(tmp_path / "weights", "wb") as weights:
        weights.truncate(64 << 20)
    monkeypatch.setattr(storage, "perf_counter", partial(next, iter([0, 8, 8, 0, 1, 1])))
    assert storage.measure_read_rate(storage.weights_file(tmp_path)) == 1 << 20
    assert storage.measure_read_rate(tmp_path / "config.json") is None


def test_macos():
    assert_finds(check_macos(lambda name: 0, " lowpowermode  0\n sleep  1\n"), None)
    assert_finds(check_macos({"sysctl.proc_translated": 1}.get, ""), "emulated", "arm64")
    assert_finds(check_macos(lambda name: None, " sleep  1\n lowpowermode  1\n"), "clock")


def writing(argument, values):
    def call(*arguments):
        arguments[argument][: len(values)] = values
        return 1

    return call


@pytest.mark.parametrize(
    ("calls", "python", "cause"),
    [
        ({"GetPriorityClass": lambda process: 0x20}, "win-amd64", None),
        ({"GetPriorityClass": lambda process: 0x40}, "win-amd64", "efficiency-mode"),
        ({"GetProcessInformation": writing(2, [1, 1, 1])}, "win-amd64", "efficiency-mode"),
        ({"GetProcessInformation": writing(2, [1, 1, 0])}, "win-amd64", None),
        ({"GetSystemPowerStatus": writing(0, [0, 1, 50, 1])}, "win-amd64", "clock"),
        ({"IsWow64Process2": writing(2, [0xAA64])}, "win-amd64", "emulated"),
        ({"IsWow64Process2": writing(2, [0xAA64])}, "win-arm64", None),
        ({"GetNumaHighestNodeNumber": writing(0, [1])}, "win-amd64", "numa"),
    ],
)
def test_windows(calls, python, cause):
    assert_finds(check_windows(SimpleNamespace(**calls), python), cause)


@pytest.mark.parametrize(("free", "cause"), [(7.9, None), (4.0, "busy")])
def test_idle_second_hardware_threads_are_not_free_cores(host, free, cause):
    assert_finds(activity.check_free_cpus(host(SMT), ThreadChoice(4, ""), free), cause)
