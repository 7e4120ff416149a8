"""Placements on the real shaders."""

from dataclasses import replace

import numpy as np
import pytest
from support.gpu import adapter  # noqa: F401
from support.reference import FLOAT_TOLERANCE, relative_error
from support.splits import TOKENS, converse, on_cpu, placed, step

from nybble.backends.base import Chunk
from nybble.backends.cpu.layouts import choose_storage
from nybble.backends.gpu.backend import GpuBackend, Pending
from nybble.backends.gpu.compiling import MAX_LOGIT_ROWS
from nybble.backends.split import start_backend, starting
from nybble.backends.split.priorities import Priorities
from nybble.errors import ClosedError, ResourceError

pytestmark = pytest.mark.slow

# Sums in another order can tip the rounding of any K or V to float16, which is what
# FLOAT_TOLERANCE allows for. All else is float32 on both devices.


@pytest.fixture
def gpu(request):
    return request.getfixturevalue("adapter")


@pytest.fixture
def created(gpu, monkeypatch):
    """The size of every buffer that wgpu is asked for."""
    from wgpu.backends.wgpu_native import GPUDevice

    sizes, create = [], GPUDevice._create_buffer  # behind each of the public ways

    def spy(*arguments, **options):
        buffer = create(*arguments, **options)
        sizes.append(buffer.size)
        return buffer

    monkeypatch.setattr(GPUDevice, "_create_buffer", spy)
    return sizes


def start(placement, gpu, quant="none", kv="float16", activations="float"):
    options = {"quant": quant, "kv": kv, "activations": activations}
    return start_backend(placement, gpu, **options, threads=1, cpus=None)


def several(plan, firing, gpu, quant="none"):
    """One layer, then the middle of the order, then all but the embedding.

    No budget gives some of these, because a tiny model's scratch outweighs its weights.
    """
    order = Priorities(plan, choose_storage(plan, quant, "float"), firing)
    first = placed(plan, n_layers=1, quant=quant, capabilities=gpu.capabilities)
    middle = 2 if firing is None else order.n_layers + 3
    if firing is not None:
        assert any(0 < n < firing.shape[1] for n in order.hot_neurons(middle))
    return [replace(first, parts=order.split(n)) for n in (1, middle, order.n_parts - 1)]


@pytest.mark.parametrize(
    ("name", "quant"),
    [
        ("tied", "int4"),
        ("falcon 40b", "none"),
        ("opt 350m", "none"),
        ("powerinfer llama Q4_0", "none"),
        ("powerinfer falcon F16", "none"),
    ],
)
def test_splits_match_the_cpu(gpu, model, small_blocks, name, quant):
    plan, firing = model(name)
    expected = converse(on_cpu(plan, quant))
    for placement in several(plan, firing, gpu, quant):
        assert relative_error(converse(start(placement, gpu, quant)), expected) < FLOAT_TOLERANCE


@pytest.mark.parametrize("name", ["tied", "experts", "wide relu"])
def test_the_bytes_really_allocated_stay_within_the_budget(gpu, created, model, name):
    (plan, firing), rng = model(name), np.random.default_rng(0)
    kv, n_pages = str(rng.choice(["float16", "int8"])), int(rng.integers(3, 40))
    options = {"kv": kv, "n_pages": n_pages, "capabilities": gpu.capabilities}
    least = placed(plan, n_layers=1, **options).footprint.total
    most = placed(plan, **options).footprint.total
    used = []
    for budget in [*sorted(rng.integers(least, most, 2).tolist()), most]:
        placement = placed(plan, firing, budget=budget, **options)
        created.clear()
        backend = start(placement, gpu, kv=kv)
        step(backend, [Chunk(TOKENS[:2], 0, [[backend.allocate_page(0)]], 1)])
        backend.close()
        # The ledger also counts what wgpu stages for a write, which is no buffer of ours.
        assert placement.footprint.weights + placement.footprint.kv < sum(created)
        assert sum(created) <= backend.allocated_bytes <= placement.footprint.total <= budget
        used.append(placement.footprint.weights)
    assert used == sorted(used)


@pytest.mark.parametrize("n_layers", [1, 3])
def test_hidden_states_match_the_cpus(gpu, model, n_layers):
    plan, _ = model("tied")
    backend = start(placed(plan, n_layers=n_layers, capabilities=gpu.capabilities), gpu)
    results = [converse(each, output="hidden") for each in (backend, on_cpu(plan))]
    assert relative_error(*results) < FLOAT_TOLERANCE


def test_more_logits_than_one_pass_holds(gpu, model):
    plan, _ = model("tied")
    results = []
    split = start(placed(plan, n_layers=2, capabilities=gpu.capabilities), gpu)
    for backend in (split, on_cpu(plan)):
        pages = [backend.allocate_page(0) for _ in range(2)]
        results.append(step(backend, [Chunk(TOKENS, 0, [pages], len(TOKENS))]))
        backend.close()
    assert len(TOKENS) > MAX_LOGIT_ROWS
    assert relative_error(*results) < FLOAT_TOLERANCE


def test_a_step_abandoned_while_the_gpu_runs_leaves_no_trace(gpu, model, small_blocks, monkeypatch):
    plan, firing = model("powerinfer llama Q4_0")
    backend = start(several(plan, firing, gpu)[1], gpu)
    chunks = [Chunk(TOKENS[:5], 0, [[backend.allocate_page(0)]], 2)]
    expected, wait = step(backend, chunks), Pending.wait
    for n_waits in range(3):
        answers = iter([True] * n_waits + [False])
        with monkeypatch.context() as patch:
            patch.setattr(Pending, "wait", lambda *a, go=answers: wait(*a) if next(go) else None)
            assert not backend.step(chunks, np.empty_like(expected), lambda: False)
        assert np.array_equal(step(backend, chunks), expected)
    backend.close()
    with pytest.raises(ClosedError):
        step(backend, chunks)


def test_the_gpu_is_freed_if_the_cpu_cannot_load(gpu, model, monkeypatch):
    closed, close = [], GpuBackend.close

    def refuse(*_, **__):
        raise ResourceError("no memory")

    monkeypatch.setattr(starting, "CpuBackend", refuse)
    monkeypatch.setattr(GpuBackend, "close", lambda self: closed.append(close(self)))
    with pytest.raises(ResourceError, match="no memory"):
        start(placed(model("tied")[0], n_layers=1, capabilities=gpu.capabilities), gpu)
    assert len(closed) == 1
