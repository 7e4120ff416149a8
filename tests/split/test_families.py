"""Every family under random budgets and flags. A second CPU back end stands in for the GPU."""

import numpy as np
import pytest
from support.recent import RECENT_FAMILIES, save_recent
from support.reference import FLOAT_TOLERANCE, relative_error
from support.splits import TOKENS, new_pages, on_cpu, placed, read_model, step
from support.stand_in import start

from nybble.backends.base import NO_STATE, Chunk
from nybble.backends.cpu.layouts import choose_storage
from nybble.backends.split import Wishes
from nybble.backends.split.priorities import Priorities
from nybble.models import operations as ops

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=RECENT_FAMILIES)
def plan(request, tmp_path_factory):
    return read_model(save_recent(request.param, tmp_path_factory.mktemp("family")))[0]


def amount(placement):
    experts = (each.n_on_gpu for each in placement.experts)
    return [placement.gpu_layers, placement.head_on_gpu, placement.is_whole, *experts]


def test_placements_fit_grow_with_the_budget_and_keep_each_slot_on_one_device(plan):
    rng = np.random.default_rng(0)
    for n_cpu_moe in (0, int(rng.integers(1, len(plan.layers) + 1))):
        options = {"wishes": Wishes(n_cpu_moe, may_send=True), "n_pages": int(rng.integers(4, 40))}
        least = placed(plan, n_layers=1, **options).footprint.total
        full = placed(plan, **options)
        assert (full.gpu_layers, full.head_on_gpu, full.is_complete) == (len(plan.layers), 1, 1)
        assert all(n == total * (layer >= n_cpu_moe) for layer, total, n in full.experts)
        most = max(least, full.footprint.total)
        budgets = sorted(rng.integers(least, most, 3, endpoint=True).tolist())
        placements = [placed(plan, budget=budget, **options) for budget in budgets]
        assert all(p.footprint.total <= b for p, b in zip(placements, budgets, strict=True))
        assert (np.diff([amount(each) for each in (*placements, full)], axis=0) >= 0).all()
        for split in (each.parts for each in (*placements, full) if not each.is_whole):
            gpu, cpu = set(split.gpu.plan.slots), set(split.cpu.plan.slots)
            assert not gpu & cpu
            assert gpu | cpu == set(plan.slots)
            assert not split.gpu.plan.tables_on_disk


def continue_twice(backend):
    """A prompt that is cut for its many outputs, and two tokens that go on from its state."""
    tables = [new_pages(backend, 1)]
    prompt, after = (backend.allocate_state() if backend.state_bytes else NO_STATE for _ in "ab")
    chunks = [Chunk(TOKENS[:25], 0, tables, 20, next_state=prompt)]
    chunks += [Chunk([token], 25, tables, 1, state=prompt, next_state=after) for token in (1, 2)]
    logits = np.concatenate([step(backend, [chunk]) for chunk in chunks])
    backend.close()
    return logits


def test_splits_compute_the_model_with_one_round_trip_for_each_cut_mixture(plan):
    expected, rng = continue_twice(on_cpu(plan)), np.random.default_rng(0)
    order = Priorities(plan, choose_storage(plan, "none", "float"), None)
    counts = [n for n in range(1, order.n_parts + 1) if not order.is_whole(n)]
    for n_parts in {*counts[: order.n_layers + 1], *rng.choice(counts, 2).tolist(), counts[-1]}:
        split, calls = order.split(n_parts), []
        logits = continue_twice(start(split, calls))
        n_cut = sum(
            isinstance(op, ops.Experts) and op.is_routed for op in split.cpu.plan.operations
        )
        if n_cut:  # The experts' results add up in another order.
            assert relative_error(logits, expected) < FLOAT_TOLERANCE
        else:
            assert np.array_equal(logits, expected)
        assert calls.count("wait") <= (1 + n_cut) * calls.count("begin")
