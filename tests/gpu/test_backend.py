"""Whole models on the GPU, against the CPU's exact path."""

import time
from contextlib import closing

import numpy as np
import pytest
from support.families import CONFIGS, N_POSITIONS, build_reference, save
from support.gpu import limited
from support.relatives import RELATIVES
from support.tiny import tiny_gguf, tiny_gpt2, tiny_llama

from nybble.backends.base import Chunk
from nybble.backends.cpu.backend import CpuBackend
from nybble.backends.cpu.layouts import choose_storage
from nybble.backends.gpu import pieces
from nybble.backends.gpu.backend import GpuBackend
from nybble.backends.gpu.compiling import count_bytes
from nybble.backends.gpu.memory import OutOfGpuMemory
from nybble.backends.gpu.steps import cut_by_outputs
from nybble.backends.gpu.timing import measure_read_bandwidth
from nybble.checkpoints import open_checkpoint
from nybble.errors import ClosedError, ResourceError, UnsupportedError
from nybble.models import build_plan, describe
from nybble.reporting import showing_progress

pytestmark = pytest.mark.slow

TOKENS = np.random.default_rng(0).integers(0, 256, 256).tolist()
# Sums in another order differ by about 1e-6, which now and then rounds an element of K or V to its
# neighbour. A layer of these models passes on about the size that it is given, so even if every
# element did, each layer would move the logits by about one such step, relative to the largest.
# The layers' errors are independent, so they add as squares.
KV_STEP = {"float16": 2.0**-10, "int8": 1 / 127}


@pytest.fixture
def load(adapter):
    """Returns a model's GPU and CPU back ends."""
    opened = []

    def load(model, *, on=adapter, kv="float16", quant="none", n_pages=8):
        with open_checkpoint(model) as checkpoint:
            plan = build_plan(describe(checkpoint), checkpoint, N_POSITIONS)
            storages = choose_storage(plan, quant, "float")
            options = {"kv": kv, "activations": "float"}
            gpu = GpuBackend(plan, storages, on, n_pages=n_pages, threads=1, **options)
            opened.extend([gpu, CpuBackend(plan, quant=quant, threads=1, **options)])
            gpu.counted = count_bytes(
                plan, storages, n_pages=n_pages, capabilities=on.capabilities, **options
            )
        return opened[-2:]

    yield load
    for backend in opened:
        backend.close()


def step(backend, chunks):
    logits = np.full(
        (sum(chunk.n_outputs for chunk in chunks), backend.n_vocab), np.nan, np.float32
    )
    assert backend.step(chunks, logits, lambda: False)
    return logits


def in_chunks(backend, cuts):
    groups, n_pages = range(len(backend.groups)), -(-cuts[-1] // 64)
    tables = [[backend.allocate_page(group) for _ in range(n_pages)] for group in groups]
    spans = zip([0, *cuts], cuts, strict=False)
    logits = [step(backend, [Chunk(TOKENS[a:b], a, tables, b - a)]) for a, b in spans]
    for group, pages in enumerate(tables):
        for page in pages:
            backend.free_page(group, page)
    return np.concatenate(logits)


def assert_close(got, expected, kv="float16", n_layers=2):
    assert np.abs(got - expected).max() <= KV_STEP[kv] * n_layers**0.5 * np.abs(expected).max()


def write_family(folder, family):
    if family == "gpt2":
        tiny_gpt2(folder)
    else:
        save(build_reference(CONFIGS[family]), folder, CONFIGS[family])


@pytest.mark.parametrize("family", [*(each for each in CONFIGS if each not in RELATIVES), "gpt2"])
def test_every_family_matches_the_cpu(load, tmp_path, family):
    """test_recent_families.py has the others."""
    write_family(tmp_path, family)
    gpu, cpu = load(tmp_path)
    got, expected = (in_chunks(each, [N_POSITIONS - 1, N_POSITIONS]) for each in (gpu, cpu))
    assert_close(got, expected, n_layers=len(gpu._program.pool.banks))


@pytest.mark.parametrize("family", ["mpt", "gemma2"])  # Only heads of 32 or more are mixed.
def test_an_int8_cache_has_the_cpus_codes(load, tmp_path, family):
    write_family(tmp_path, family)
    backends = *load(tmp_path, kv="int8"), load(tmp_path)[1]
    got, expected, finer = (in_chunks(each, [N_POSITIONS - 1, N_POSITIONS]) for each in backends)
    assert_close(got, expected, "int8")
    # Most int8 codes are the CPU's own: other codes would be 1.4 times as far as float16 is.
    assert np.linalg.norm(got - expected) < np.linalg.norm(finer - expected)


def test_quantizing_on_load_gives_the_cpus_codes(load, tmp_path):
    gpu, cpu = load(tiny_llama(tmp_path), quant="int4")
    assert_close(in_chunks(gpu, [20]), in_chunks(cpu, [20]))


@pytest.mark.parametrize("kv", KV_STEP)
def test_ragged_batches_that_share_pages_match_the_cpu(load, tmp_path, kv):
    def run(backend):
        a, b, c, d, e = (backend.allocate_page(0) for _ in range(5))
        assert not len(step(backend, [Chunk(TOKENS[:70], 0, [[a, b]], 0)]))
        backend.copy_page(0, b, c)
        mixed = [Chunk(TOKENS[70:73], 70, [[a, b]], 2), Chunk(TOKENS[:9], 0, [[d]], 0)]
        mixed += [Chunk(TOKENS[:1], 70, [[a, c]], 1), Chunk(TOKENS[100:164], 0, [[e]], 63)]
        decoding = [
            Chunk([5], 73, [[a, b]], 1),
            Chunk([6], 9, [[d]], 1),
            Chunk([7], 71, [[a, c]], 1),
        ]
        return np.concatenate([step(backend, mixed), step(backend, decoding)])

    assert_close(*map(run, load(tiny_llama(tmp_path), kv=kv)), kv)


def test_chunkings_agree_and_the_same_calls_repeat_exactly(load, tmp_path):
    gpu, _ = load(tiny_llama(tmp_path))
    cuts = [1, 2, 3, 4, 9, 64, 65, 200, 256]
    first = in_chunks(gpu, cuts)
    assert_close(in_chunks(gpu, [256]), first)
    np.testing.assert_array_equal(in_chunks(gpu, cuts), first)


def test_a_plain_adapter_with_small_bindings_matches_the_cpu(load, adapter, tmp_path):
    features = dict.fromkeys(["has_f16", "has_subgroups", "has_packed_dot"], False)
    plain = limited(adapter, binding_bytes=400_000, storage_bindings=8, **features)
    gpu, cpu = load(tiny_llama(tmp_path, intermediate_size=32), on=plain, n_pages=70)
    for _ in range(gpu._program.pool.banks[0].pages.stop - 1):
        gpu.allocate_page(0)
    assert_close(in_chunks(gpu, [129, 130]), in_chunks(cpu, [129, 130]))
    with pytest.raises(UnsupportedError, match="in one piece"):
        load(tmp_path, on=limited(adapter, binding_bytes=1 << 15))


def spy(monkeypatch, kind, name, before):
    from wgpu.backends import wgpu_native

    from nybble.backends.gpu.native import Queue

    owner = Queue if kind == "Queue" else getattr(wgpu_native, kind)
    real = getattr(owner, name)

    def call(*arguments, **keywords):
        before(*arguments, **keywords)
        return real(*arguments, **keywords)

    monkeypatch.setattr(owner, name, call)


def test_the_ledger_is_the_count_and_what_wgpu_was_asked(load, tmp_path, monkeypatch):
    sizes, staged, bars = [], [0], []
    spy(monkeypatch, "GPUDevice", "create_buffer", lambda _, size, usage: sizes.append(size))
    spy(monkeypatch, "Queue", "write", lambda *a: staged.append(staged[-1] + len(a[3])))
    spy(monkeypatch, "Queue", "wait", lambda *_: staged.append(0))

    def display(description, total, unit):
        bars.append([description, total])
        return closing(Bar(bars[-1]))

    with showing_progress(display):
        gpu, _ = load(tiny_gguf(tmp_path / "model.gguf", kind="F32", num_hidden_layers=4))
    in_chunks(gpu, [256])
    staging = gpu._program.staging_bytes
    assert gpu.allocated_bytes == gpu.counted.total == sum(sizes) + staging
    assert max(staged) <= staging < gpu.counted.weights
    assert gpu.counted.kv == 8 * gpu.groups[0].page_bytes
    assert bars == [["Loading the GPU", 0], ["Loading", 0]]


class Bar:
    def __init__(self, left):
        self.left = left

    def __call__(self, amount):
        self.left[1] -= amount

    def close(self):
        pass


def test_a_token_is_one_upload_and_one_submission_encoded_ahead(load, tmp_path, monkeypatch):
    gpu, _ = load(tiny_llama(tmp_path))
    in_chunks(gpu, [1])
    calls = []
    spy(monkeypatch, "Queue", "write", lambda *_: calls.append("write"))
    spy(monkeypatch, "Queue", "submit", lambda *_: calls.append("submit"))
    spy(monkeypatch, "Queue", "encode", lambda *_: calls.append("encode"))
    in_chunks(gpu, [1, 2])
    assert calls == ["write", "submit", "encode"] * 2


def test_a_long_step_is_cut_into_submissions_with_the_same_result(load, tmp_path, monkeypatch):
    gpu, _ = load(tiny_llama(tmp_path))
    whole, calls = in_chunks(gpu, [40]), []
    gpu, _ = load(tmp_path)
    monkeypatch.setattr(pieces, "_SUBMISSION_ROW_BYTES", 40 * 50_000)
    spy(monkeypatch, "Queue", "submit", lambda *_: calls.append("submit"))
    np.testing.assert_array_equal(in_chunks(gpu, [40]), whole)
    assert len(calls) > 3


@pytest.mark.parametrize("raises", [False, True])
def test_a_stopped_step_leaves_the_back_end_usable(load, tmp_path, monkeypatch, raises):
    monkeypatch.setattr(pieces, "_SUBMISSION_ROW_BYTES", 9 * 50_000)
    gpu, _ = load(tiny_llama(tmp_path))
    expected, logits = in_chunks(gpu, [9]), np.zeros((1, gpu.n_vocab), np.float32)

    def stop():
        if raises:
            raise KeyboardInterrupt
        return True

    with monkeypatch.context() as patch:
        patch.setattr(gpu._device._queue, "wait", lambda *_: time.sleep(0.06))
        try:
            assert not gpu.step([Chunk(TOKENS[:9], 0, [[7]], 1)], logits, stop)
        except KeyboardInterrupt:
            assert raises
    np.testing.assert_array_equal(in_chunks(gpu, [9]), expected)
    assert not logits.any()


@pytest.mark.parametrize("has_timestamps", [True, False])
def test_timing_covers_every_dispatch_and_keeps_the_result(
    load, tmp_path, monkeypatch, has_timestamps
):
    gpu, _ = load(tiny_llama(tmp_path))
    expected, n_dispatches = in_chunks(gpu, [1]), gpu.n_dispatches
    if not has_timestamps:
        monkeypatch.setattr(gpu._device._device, "_features", set())
    started = time.perf_counter()
    with gpu.timing_shaders() as times:
        np.testing.assert_array_equal(in_chunks(gpu, [1]), expected)
    assert 0 < sum(each.seconds for each in times.values()) < time.perf_counter() - started
    assert sum(each.n_dispatches for each in times.values()) == n_dispatches
    assert sum(each.weight_bytes for each in times.values()) >= gpu.counted.weights
    np.testing.assert_array_equal(in_chunks(gpu, [1]), expected)


def test_bandwidth_is_measured_over_several_bindings(adapter):
    assert 0 < measure_read_bandwidth(limited(adapter, binding_bytes=5 << 20)) < float("inf")


def test_a_library_with_other_signatures_is_refused(adapter, monkeypatch):
    from nybble.backends.gpu import native

    monkeypatch.setitem(native._SIGNATURES, "wgpuDevicePoll", "uint32_t(*)(WGPUDevice, uint32_t)")
    with pytest.raises(UnsupportedError, match="WGPU_LIB_PATH"):
        native.find_functions.__wrapped__()


@pytest.mark.parametrize("call", ["submit", "map", "wait", "view", "unmap"])
@pytest.mark.parametrize("is_done", [False, True])
def test_an_interrupt_around_any_call_leaves_the_back_end_usable(
    load, tmp_path, monkeypatch, call, is_done
):
    gpu, _ = load(tiny_llama(tmp_path))
    expected, real = in_chunks(gpu, [1]), getattr(gpu._device._queue, call)

    def interrupted(*arguments):
        if is_done:
            real(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(gpu._device._queue, call, interrupted)
        with pytest.raises(KeyboardInterrupt):
            in_chunks(gpu, [1])
    np.testing.assert_array_equal(in_chunks(gpu, [1]), expected)


def test_a_refused_allocation_frees_the_earlier_ones(load, tmp_path, monkeypatch):
    import wgpu

    made, freed = [], []

    def refuse(_, size, usage):
        if len(made) == 9:
            raise wgpu.GPUOutOfMemoryError("Not enough memory left.")
        made.append(size)

    spy(monkeypatch, "GPUDevice", "create_buffer", refuse)
    spy(monkeypatch, "GPUBuffer", "destroy", lambda buffer: freed.append(buffer.size))
    with pytest.raises(OutOfGpuMemory, match="vram_budget"):
        load(tiny_llama(tmp_path))
    assert sorted(freed) == sorted(made)


def test_misuse_is_refused(load, tmp_path):
    gpu, _ = load(tiny_llama(tmp_path), n_pages=1)
    assert gpu.allocate_page(0) == 0
    with pytest.raises(ResourceError, match="cache_budget"):
        gpu.allocate_page(0)
    for chunk, cause in [
        (Chunk([260], 0, [[0]], 1), "vocabulary"),
        (Chunk([1], 64, [[0]], 1), "too short"),
        (Chunk([1], 0, [[1]], 1), "does not exist"),
        (Chunk([1], 0, [[0]], 2), "out of range"),
    ]:
        with pytest.raises(ValueError, match=cause):
            step(gpu, [chunk])
    gpu.close()
    with pytest.raises(ClosedError):
        step(gpu, [Chunk([1], 0, [[0]], 1)])


def test_cutting_by_logits_keeps_every_token_and_its_wish():
    def rows(chunks):
        return [
            (token, each.start + i, each.page_tables, i >= len(each.tokens) - each.n_outputs)
            for each in chunks
            for i, token in enumerate(each.tokens)
        ]

    rng = np.random.default_rng(0)
    for _ in range(200):
        sizes = rng.integers(1, 12, rng.integers(1, 6))
        chunks = [
            Chunk(TOKENS[:n], 3 * i, [[i]], int(rng.integers(n + 1))) for i, n in enumerate(sizes)
        ]
        steps = list(cut_by_outputs(chunks, 4))
        assert [row for each in steps for row in rows(each)] == rows(chunks)
        assert all(each and sum(chunk.n_outputs for chunk in each) <= 4 for each in steps)
