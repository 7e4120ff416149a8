"""Where slots let a model be split."""

import numpy as np
from support.plans import WIDTH, attention, convolution, plan_of
from support.splits import placed

from nybble.models.state import Paged


def test_a_split_never_falls_between_a_slots_writer_and_a_reader():
    rng = np.random.default_rng(0)
    for _ in range(10):
        slots, layers = [], []
        for _ in range(6):
            stores = not slots or rng.random() < 0.6
            slots.append(Paged(1, WIDTH, WIDTH) if stores else slots[rng.integers(len(slots))])
            layers.append(attention(slots[-1], stores=stores))
        for n_layers in range(1, 7):
            placement = placed(plan_of(*layers), n_layers=n_layers)
            split = placement.parts
            assert not {*split.gpu.plan.slots} & {*split.cpu.plan.slots}
            assert any(stage.drops_rows for stage in split.stages)
            least = max(n_layers, 6 - max(map(slots.index, slots)))  # with the last writer
            whole = (n for n in range(least, 7) if not {*slots[:-n]} & {*slots[-n:]})
            assert placement.gpu_layers == next(whole)


def test_a_recurrent_slot_counts_on_the_device_that_has_it():
    paged = attention(Paged(1, WIDTH, WIDTH))
    plan = plan_of(convolution(4), convolution(4), paged)
    first, second = (placed(plan, n_layers=n_layers) for n_layers in (1, 2))
    assert second.footprint.kv - first.footprint.kv == second.n_states * 4 * 3 * WIDTH
