import json
import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from support.mixtures import N_CHOSEN, N_EXPERTS, write_gguf_mixture
from support.powerinfer import tiny_powerinfer
from support.quantized import write_quantized
from support.quantized_cases import CASES
from support.splits import placed, read_model

from nybble.backends.gpu.memory import BASELINE
from nybble.backends.split import Wishes
from nybble.checkpoints import Tensor, open_checkpoint
from nybble.checkpoints.tensor import BLOCKS
from nybble.errors import OptionError
from nybble.machine.sizes import parse_bytes
from nybble.models import build_plan, describe
from nybble.models.blocks.attention import Attention
from nybble.models.blocks.feed_forward import FeedForward
from nybble.models.sparsity import with_sparsity

pytestmark = pytest.mark.slow

GB = 10**9


def amount(placement):
    hot = placement.hot_neurons or ()
    return np.array([placement.gpu_layers, placement.head_on_gpu, placement.is_whole, *hot])


def least_budget(plan, firing, **options):
    with pytest.raises(OptionError, match="too small for even one layer") as refusal:
        placed(plan, firing, budget=1, **options)
    return parse_bytes(re.search(r"at least (.*?B)", str(refusal.value))[1], "budget")


@pytest.mark.parametrize("name", ["tied", "wide relu"])
def test_a_larger_budget_never_places_less(model, name):
    (plan, firing), rng = model(name), np.random.default_rng(0)
    for n_pages, kv, quant in [(1, "float16", "none"), (9, "int8", "int4")]:
        options = {"n_pages": n_pages, "kv": kv, "quant": quant}
        least = least_budget(plan, firing, **options)
        most = placed(plan, firing, **options).footprint.total
        budgets = sorted([least, *rng.integers(least, most, 12).tolist(), most])
        placements = [placed(plan, firing, budget=budget, **options) for budget in budgets]
        assert all(p.footprint.total <= b for p, b in zip(placements, budgets, strict=True))
        assert (np.diff([amount(each) for each in placements], axis=0) >= 0).all()
        assert (placements[0].is_whole, placements[-1].is_whole) == (False, True)
        if firing is not None and quant == "none":
            assert len({each.hot_neurons for each in placements}) > 3


def test_a_number_of_layers_counts_from_the_last(model):
    plan, _ = model("tied")
    for n_layers in (1, 2, 3):
        placement = placed(plan, n_layers=n_layers)
        names = {tensor.name for tensor in placement.parts.gpu.storages}
        assert {int(name.split(".")[2]) for name in names} == set(range(3 - n_layers, 3))
        assert placement.describe().startswith(f"{n_layers} of 3 layers on the GPU")
        assert json.loads(json.dumps(placement.facts()))["gpu_layers"] == n_layers
        n_bytes = placement.footprint.total
        assert placed(plan, budget=n_bytes).gpu_layers == n_layers
        assert placed(plan, n_layers=n_layers, budget=n_bytes).footprint.total == n_bytes
        with pytest.raises(OptionError, match=f"With {n_layers} of 3 layers"):
            placed(plan, n_layers=n_layers, budget=n_bytes - 1)
    whole = placed(plan, n_layers=99)
    assert (whole.is_whole, whole.embedding_on_gpu, whole.cpu_weight_bytes) == (True, True, 0)


def test_a_mixture_places_its_experts_last_and_gives_spare_room_to_longer_steps(tmp_path):
    plan, _ = read_model(write_gguf_mixture(tmp_path / "m.gguf", vocab_size=60_000))
    options, seen = {"n_pages": 32, "wishes": Wishes(may_send=True)}, []
    least, most = least_budget(plan, None, **options), placed(plan, **options).footprint.total
    for budget in np.linspace(least, most, 14, dtype=int).tolist():
        placement = placed(plan, budget=budget, **options)
        assert placement.footprint.total <= budget
        seen.append((placement.gpu_layers, placement.head_on_gpu, placement.max_rows > 256))
        if any(each.n_on_gpu for each in placement.experts):
            assert seen[-1][:2] == (2, True)
    assert {(2, False, True), (2, True, False), (2, True, True)} <= set(seen)
    narrow = replace(BASELINE, binding_bytes=512 * 4 * N_CHOSEN * 512)  # the experts' hidden rows
    pinned = {"n_layers": 9, "n_pages": 32, "wishes": Wishes(n_cpu_moe=2)}
    assert placed(plan, **pinned).max_rows == 128 * N_EXPERTS // N_CHOSEN
    assert placed(plan, **pinned, capabilities=narrow).max_rows == 512


def test_refusals(model):
    plan, _ = model("tied")
    with pytest.raises(OptionError, match="at least 1 layer"):
        placed(plan, n_layers=0)
    with pytest.raises(OptionError, match="sparsity works only on the CPU"):
        placed(with_sparsity(plan, 0.3))


def test_counts_that_cannot_be_used_fall_back_to_layers(model, tmp_path):
    plan, firing = model("powerinfer opt Q4_0")
    write_quantized(tmp_path, *CASES["awq-gemm"])
    checkpoint = open_checkpoint(tmp_path)
    spec = describe(checkpoint).map_blocks(FeedForward, partial(replace, activation="relu"))
    awq = build_plan(spec, checkpoint)
    for each, counts, reason in [
        (plan, 0 * firing, "all zero"),
        (plan, firing[:1], "another shape"),
        (read_model(tmp_path)[0], np.ones((2, 96)), "plain ReLU"),
        (awq, np.ones((2, 96)), "AWQ"),
    ]:
        placement = placed(each, counts, budget=placed(each, n_layers=1).footprint.total)
        assert (placement.gpu_layers, placement.hot_neurons) == (1, None)
        assert reason in placement.describe()


def weightless(path, n_layers, width, ffn_width, n_kv_heads, *, predictors):
    """A Q4_0 model of this shape, all of whose blocks are the same few bytes."""
    tiny_powerinfer(path, "llama", "Q4_0")
    checkpoint = open_checkpoint(path)
    heads = {"n_heads": width // 128, "n_kv_heads": n_kv_heads, "head_size": 128}
    spec = describe(checkpoint).map_blocks(Attention, partial(replace, **heads))
    spec = spec.map_blocks(FeedForward, partial(replace, width=ffn_width))
    spec = replace(spec, layers=spec.layers[:1] * n_layers, width=width, n_vocab=32_000)
    layer = {"attn_norm": (width,), "ffn_norm": (width,), "fc1": (1024, width)}
    layer |= dict.fromkeys(["attn_q", "attn_output"], (width, width)) | {"fc2": (ffn_width, 1024)}
    layer |= dict.fromkeys(["attn_k", "attn_v"], (128 * n_kv_heads, width))
    layer |= dict.fromkeys(["ffn_gate", "ffn_up", "ffn_down_t"], (ffn_width, width))
    shapes = {f"blk.{i}.{name}": shape for i in range(n_layers) for name, shape in layer.items()}
    shapes |= dict.fromkeys(["token_embd", "output"], (32_000, width)) | {"output_norm": (width,)}

    def tensor(name, shape):
        encoding, n_rows = ("F32", 1) if len(shape) == 1 else ("Q4_0", shape[0])
        block = BLOCKS[encoding]
        blocks = np.broadcast_to(
            np.zeros(block.n_bytes, np.uint8), (n_rows, shape[-1] // block.n_weights, block.n_bytes)
        )
        return Tensor(name, encoding, shape, blocks, lambda: None)

    checkpoint.tensors = {f"{k}.weight": tensor(f"{k}.weight", v) for k, v in shapes.items()}
    return build_plan(spec, checkpoint, predictors=predictors)


def test_a_real_shape_spends_its_budget_on_weights(tmp_path):
    shape, budget = (32, 4096, 11008, 32), 3.5 * GB
    n_layers, width, ffn_width, n_kv_heads = shape
    options = {"budget": int(budget), "n_pages": 32, "activations": "int8"}
    layer_weights = width * (2 * width + 2 * 128 * n_kv_heads + 3 * ffn_width)
    layer_bytes = layer_weights * 18 // 32 + 2048 * 2 * 128 * n_kv_heads * 2

    dense = placed(weightless(tmp_path / "a.gguf", *shape, predictors=False), **options)
    assert 0.95 * budget - layer_bytes < dense.gpu_layers * layer_bytes <= budget

    rng = np.random.default_rng(0)
    firing = rng.random((n_layers, ffn_width)) * rng.uniform(1, 3, (n_layers, 1))
    relu = placed(weightless(tmp_path / "b.gguf", *shape, predictors=True), firing, **options)
    assert (relu.gpu_layers, relu.head_on_gpu) == (n_layers, True)
    assert len(set(relu.hot_neurons)) > 8
    assert all(n % 256 == 0 for n in relu.hot_neurons)
    assert 0.99 * budget < relu.footprint.total <= budget
    assert relu.footprint.scratch < 0.05 * budget
