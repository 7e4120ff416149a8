"""Every prefix of every kind of model, with a second CPU back end in the GPU's place."""

import numpy as np
import pytest
from support.reference import FLOAT_TOLERANCE, INT8_TOLERANCE, relative_error
from support.splits import TOKENS, converse, on_cpu, step
from support.stand_in import start

from nybble.backends.base import Chunk
from nybble.backends.cpu.layouts import choose_storage
from nybble.backends.split import priorities
from nybble.backends.split.priorities import Priorities
from nybble.errors import ClosedError, ResourceError

pytestmark = pytest.mark.slow


def order_of(plan, firing=None, quant="none", activations="float"):
    return Priorities(plan, choose_storage(plan, quant, activations), firing)


@pytest.mark.parametrize(("quant", "activations"), [("none", "float"), ("int4", "int8")])
@pytest.mark.parametrize(
    "name",
    ["tied", "gpt2", "falcon 40b", "opt 350m", "gemma2", "powerinfer llama Q4_0"],
)
def test_a_split_by_layers_keeps_every_bit(model, name, quant, activations):
    plan, _ = model(name)
    expected = converse(on_cpu(plan, quant, activations))
    order = order_of(plan, None, quant, activations)
    for n_parts in range(1, order.n_parts):
        logits = converse(start(order.split(n_parts), None, quant, activations))
        assert np.array_equal(logits, expected)


@pytest.mark.parametrize(("quant", "activations"), [("none", "float"), ("int4", "int8")])
@pytest.mark.parametrize("name", ["opt", "opt 350m"])
def test_cutting_only_up_keeps_every_bit(model, small_blocks, name, quant, activations):
    plan, firing = model(name)
    expected = converse(on_cpu(plan, quant, activations))
    order = order_of(plan, firing, quant, activations)
    for n_parts in range(1, order.n_parts):
        logits = converse(start(order.split(n_parts), None, quant, activations))
        assert np.array_equal(logits, expected)


@pytest.mark.parametrize(
    ("kind", "activations", "tolerance"),
    [("F16", "float", FLOAT_TOLERANCE), ("Q4_0", "int8", INT8_TOLERANCE)],
)
@pytest.mark.parametrize("architecture", ["llama", "bamboo", "falcon-40b", "opt"])
def test_hot_and_cold_add_up(model, small_blocks, architecture, kind, activations, tolerance):
    # Down's sum is taken in another order, which can tip a rounding of K, V or an input.
    plan, firing = model(f"powerinfer {architecture} {kind}")
    expected = converse(on_cpu(plan, "none", activations))
    order = order_of(plan, firing, "none", activations)
    for n_parts in range(1, order.n_parts):
        logits = converse(start(order.split(n_parts), None, "none", activations))
        assert relative_error(logits, expected) < tolerance


@pytest.mark.parametrize("name", ["tied", "opt 350m", "gemma2"])
def test_a_split_gives_the_same_hidden_states(model, name):
    plan, _ = model(name)
    expected, order = converse(on_cpu(plan), output="hidden"), order_of(plan)
    for n_parts in range(1, order.n_parts):
        assert np.array_equal(converse(start(order.split(n_parts)), output="hidden"), expected)


def calls_of_a_token(split):
    calls = []
    backend = start(split, calls)
    step(backend, [Chunk([1], 0, [[backend.allocate_page(0)]], 1)])
    return calls


def test_a_split_by_layers_is_one_submission_and_moves_only_the_residual(model):
    order = order_of(model("tied")[0])
    for n_parts in range(1, order.n_parts):
        split = order.split(n_parts)
        assert calls_of_a_token(split).count("submit") == 1
        (segment,) = (stage.gpu for stage in split.stages if stage.gpu)
        assert [buffer.name for buffer in segment.inputs] == ["residual"]
        assert [buffer.name for buffer in segment.outputs] == ["residual"] * (n_parts <= 3)


@pytest.mark.parametrize("name", ["opt", "powerinfer llama F16"])
def test_cold_neurons_run_between_submitting_the_hot_ones_and_waiting(model, small_blocks, name):
    plan, firing = model(name)
    order = order_of(plan, np.ones_like(firing))
    assert order.hot_neurons(5) == (64, 64)
    calls = " ".join(calls_of_a_token(order.split(5))).replace("cpu cpu", "cpu")
    assert calls.count("submit cpu wait") == 2


def test_the_busiest_neurons_of_all_layers_go_first(model, monkeypatch):
    monkeypatch.setattr(priorities, "BLOCK_NEURONS", 32)
    plan, firing = model("powerinfer llama F16")
    firing = np.ones_like(firing)
    firing[1, 0::5], firing[1, 1::5], firing[0, 3::5] = 9, 5, 7
    order = order_of(plan, firing)
    assert [order.hot_neurons(n) for n in range(3, 7)] == [(0, 0), (0, 32), (32, 32), (32, 64)]
    for name in ("ffn_gate", "ffn_up", "ffn_down_t"):
        (part,) = (t for t in order.split(4).gpu.storages if t.name == f"blk.1.{name}.weight")
        assert part.row_numbers.tolist() == list(range(0, 160, 5))


def test_no_layer_weight_is_on_both_devices(model, small_blocks):
    plan, firing = model("powerinfer llama Q4_0")
    order, total = order_of(plan, firing), sum(t.n_weights for t in choose_storage(plan, "none"))
    for split in map(order.split, range(1, order.n_parts)):
        assert sum(t.n_weights for t in [*split.gpu.storages, *split.cpu.storages]) == total


def test_any_mix_of_chunks_gives_the_same_logits(model):
    plan, _ = model("tied")
    backends = on_cpu(plan), start(order_of(plan).split(2))
    pages = [[backend.allocate_page(0) for _ in range(5)] for backend in backends]
    rng = np.random.default_rng(0)
    for _ in range(30):
        lengths = rng.integers(1, 41, rng.integers(1, 6)).tolist()
        wanted = [int(rng.choice([0, 1, min(n, 16), n])) for n in lengths]
        expected, logits = (
            step(
                backend,
                [Chunk(TOKENS[:n], 0, [[own[i]]], wanted[i]) for i, n in enumerate(lengths)],
            )
            for backend, own in zip(backends, pages, strict=True)
        )
        assert np.array_equal(logits, expected)


def test_a_step_stops_between_any_two_stages_and_can_be_repeated(model, small_blocks):
    plan, firing = model("powerinfer llama F16")
    split = order_of(plan, firing).split(5)
    backend = start(split)
    chunks = [Chunk(TOKENS[:5], 0, [[backend.allocate_page(0)]], 1)]
    expected = step(backend, chunks)
    for n_calls in range(len(split.stages) - 1):
        answers = iter([False] * n_calls + [True])
        assert not backend.step(chunks, np.empty_like(expected), answers.__next__)
        assert np.array_equal(step(backend, chunks), expected)


def test_pages_are_on_both_sides_or_neither(model, monkeypatch):
    plan, _ = model("tied")
    backend = start(order_of(plan).split(1))
    assert backend.groups[0].page_bytes == on_cpu(plan).groups[0].page_bytes
    page = backend.allocate_page(0)
    backend.free_page(0, page)

    def refuse(group):
        raise ResourceError("no memory")

    with monkeypatch.context() as patch:
        patch.setattr(backend._cpu, "allocate_page", refuse)
        with pytest.raises(ResourceError):
            backend.allocate_page(0)
    assert backend.allocate_page(0) == page
    backend.close()
    with pytest.raises(ClosedError):
        step(backend, [Chunk([1], 0, [[page]], 1)])
