"""The calibration's own forward pass, the channel changes, and whole methods, on each family."""

import functools
from dataclasses import replace

import numpy as np
import pytest
from support import inkling, qwen3_5, qwen4
from support.families import CONFIGS, N_POSITIONS, build_reference, save
from support.family_checks import logits_of as engine_logits
from support.hybrids import HYBRIDS, save_hybrid
from support.reference import FLOAT_TOLERANCE, random_tokens, relative_error, run_model
from support.relatives import RELATIVES

from nybble.checkpoints import open_checkpoint
from nybble.models import build_plan
from nybble.quantize.calibrating import executor, kernels, reference_logits
from nybble.quantize.calibrating.forward import Forward, read_floats
from nybble.quantize.calibrating.lowering import lower
from nybble.quantize.calibrating.reference import apply_head
from nybble.quantize.coded import Coded, GridName
from nybble.quantize.grids import decode
from nybble.quantize.methods.folding import Change, FoldedLayer, find_channels, foldable_weights
from nybble.quantize.methods.scales import balance
from nybble.quantize.quantizer import METHODS, Quantizer
from nybble.quantize.source import read_source

pytestmark = pytest.mark.slow

TOKENS = random_tokens(N_POSITIONS)
WINDOWS, HELD_OUT = np.random.default_rng(0).integers(3, 250, (2, 12, N_POSITIONS), np.int32)
QWEN = {"layer_types": [qwen3_5.LINEAR, qwen3_5.FULL]}
WRITERS = {
    "qwen3_5_moe": lambda folder: qwen3_5.tiny_qwen3_5(folder, **qwen3_5.MOE | QWEN),
    "qwen4": lambda folder: qwen4.tiny_qwen4(folder, **QWEN),
    "inkling": lambda folder: inkling.tiny_inkling(folder, **inkling.SHORT),
    **{f"{name} hybrid": functools.partial(save_hybrid, name) for name in HYBRIDS},
}
WITH_REFERENCE = CONFIGS | RELATIVES
FAMILIES = [*WITH_REFERENCE, *WRITERS]


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp("family")
        if name in WRITERS:  # Their own tests compare the engine with transformers.
            WRITERS[name](folder)
            expected = engine_logits(TOKENS, folder, context=N_POSITIONS)
            return read_source(open_checkpoint(folder)), expected
        model = build_reference(WITH_REFERENCE[name])
        save(model, folder, WITH_REFERENCE[name])
        source = read_source(open_checkpoint(folder))
        if name.startswith("phi3") or "dynamic" in name:  # RoPE depends on the context.
            source = with_context(source, N_POSITIONS)
        return source, run_model(model, TOKENS)

    return make


def with_context(source, context):
    short = build_plan(source.spec, source.checkpoint, context).operations
    operations = tuple(
        replace(op, rope=other.rope) if hasattr(op, "rope") else op
        for op, other in zip(source.plan.operations, short, strict=True)
    )
    return replace(source, plan=replace(source.plan, operations=operations))


def logits_of(source, layers, rows_of, folder, windows=(TOKENS,)):
    """`rows_of` takes a FoldedLayer, a tensor and a slice."""
    head = source.plan.linears[-1]
    with executor.ParallelExecutor(folder, 1) as pool:
        forward = Forward(pool, np.array(windows, np.int32))
        for layer in layers:

            def supply(site, layer=layer):
                return {each: functools.partial(rows_of, layer, each) for each in site.tensors}

            forward.run(layer.operations(), layer.stage.carried, supply)
        return apply_head(head, forward.buffers[head.source], pool)


def quantize(source, method, folder, threads=1, windows=WINDOWS):
    floats = {each for op in source.plan.linears if op.keep_floats for each in op.matrices()}

    def grid_of(part):
        tensor = source.matrices[part]
        is_kept = part.layer is None or tensor in floats or tensor.shape[1] % 16
        return None if is_kept else GridName("symmetric", 3, 16)

    kept, state = {}, {}
    with Quantizer(source, grid_of, method, windows, folder, threads) as quantizer:
        for stage in range(quantizer.n_stages):
            state = quantizer.run(stage, state, kept.__setitem__)
    assert kept.keys() >= set(filter(grid_of, source.matrices))
    return kept


def held_out_error(source, kept, folder):
    layers = [FoldedLayer(stage) for stage in lower(source)]
    for layer in layers:
        pairs = ((old, kept[part]) for part, old in source.vectors.items() if part in kept)
        layer._vectors = {id(old): (old, new) for old, new in pairs}

    def rows_of(_, tensor, rows):
        coded = kept.get(source.part_of(tensor))
        return decode(coded)[rows] if coded else read_floats(tensor, rows)

    expected = np.concatenate(list(reference_logits(source, HELD_OUT, folder, 1)))
    return np.linalg.norm(logits_of(source, layers, rows_of, folder, HELD_OUT) - expected)


@pytest.mark.parametrize("name", FAMILIES)
def test_calibration_computes_what_transformers_does(case, name, tmp_path, monkeypatch):
    source, expected = case(name)
    monkeypatch.setattr(kernels, "_STEP_TOKENS", 23)  # A window then takes several steps.
    _, logits = reference_logits(source, np.array([TOKENS[::-1], TOKENS], np.int32), tmp_path, 1)
    assert relative_error(logits, expected) < FLOAT_TOLERANCE


@pytest.mark.parametrize("name", FAMILIES)
def test_changing_channels_leaves_the_logits(case, name, tmp_path):
    (source, expected), rng = case(name), np.random.default_rng(0)
    layers, can_fold = list(map(FoldedLayer, lower(source))), foldable_weights(source, bool)
    for layer in layers[1:-1]:
        for channels in find_channels(layer.stage, can_fold):
            n = channels.owners.max() + 1
            # Other factors would round cached values differently, and so flip close routings.
            scales = np.exp2(rng.integers(-2, 3, n) * channels.can_scale).astype(np.float32)
            layer.fold(
                channels, Change(scales, rng.permutation(n) if channels.can_reorder else None)
            )
    assert name == "inkling" or any(layer.inputs for layer in layers)
    logits = logits_of(source, layers, FoldedLayer.rows, tmp_path)
    assert relative_error(logits, expected) < FLOAT_TOLERANCE


def test_outliers_are_smoothed_as_far_as_the_weights_are_fine(case, tmp_path):
    (source, _), rng = case("mistral"), np.random.default_rng(0)
    channels = next(find_channels(lower(source)[1], foldable_weights(source, bool)))
    weights = np.concatenate([read_floats(each) for each in channels.consumers])
    x = rng.standard_normal((1000, weights.shape[1]), np.float32)
    x[:, 3] += 60  # A real outlier is large in every token.

    def error_of_8_bits(by):
        steps = np.abs(x / by).max(axis=1, keepdims=True) / 127
        return np.square((np.rint(x / by / steps) * steps * by - x) @ weights.T).sum()

    with executor.ParallelExecutor(tmp_path, 1) as pool:
        coarse, fine = (balance(channels, x, n_levels, pool).scales for n_levels in (2, 32))
    assert error_of_8_bits(fine) < error_of_8_bits(coarse) / 4
    np.testing.assert_array_equal(np.flatnonzero(coarse != fine), [3])


@pytest.mark.parametrize("name", ["mistral", "mixtral"])
def test_calibration_lowers_the_error_and_best_lowers_it_most(case, name, tmp_path):
    source, _ = case(name)
    errors = {m: held_out_error(source, quantize(source, m, tmp_path), tmp_path) for m in METHODS}
    assert errors["best"] < min(errors["gptq"], errors["awq"])
    assert max(errors["gptq"], errors["awq"]) < errors["rtn"]


@pytest.mark.parametrize("name", ["gemma4 e", "gemma4 experts", *WRITERS])
def test_best_beats_plain_rounding_in_every_kind_of_layer(case, name, tmp_path):
    source, _ = case(name)
    best, plain = (quantize(source, method, tmp_path) for method in ("best", "rtn"))
    assert held_out_error(source, best, tmp_path) < held_out_error(source, plain, tmp_path)


@pytest.mark.parametrize("method", METHODS[1:])
@pytest.mark.parametrize("n_windows", [1, 12])
def test_an_expert_that_calibration_seldom_reaches_is_no_worse_than_plainly_rounded(
    case, method, n_windows, tmp_path
):
    source, _ = case("gpt_oss hybrid")
    (bias, *_) = (each for part, each in source.vectors.items() if part.role == "router.bias")
    original, sites = bias.copy(), []
    with executor.ParallelExecutor(tmp_path, 1) as pool:
        forward = Forward(pool, HELD_OUT)
        for stage in lower(source)[:2]:
            forward.run(*stage, lambda site: sites.append(site) or {})
    bias[:2] -= 100, 3  # No token chooses the first expert, and few the second.
    calibrated = quantize(source, method, tmp_path, windows=WINDOWS[:n_windows])
    bias[:] = original
    plain = quantize(source, "rtn", tmp_path)

    def error(kept, expert):
        return sum(
            np.square(site.inputs @ (decode(kept[part]) - read_floats(tensor)).T).sum()
            for site in sites
            for tensor in site.tensors
            if (part := source.part_of(tensor)).expert == expert
        )

    for expert in range(2):
        assert 0 < error(calibrated, expert) < error(plain, expert)


def test_a_window_may_be_longer_than_the_vocabulary(case):
    table = case("mistral")[0].plan.operations[0].table
    tokens = np.arange(3 * table.shape[0]) % table.shape[0]
    np.testing.assert_array_equal(read_floats(table, tokens), table.to_float32()[tokens])


@pytest.mark.parametrize("name", ["mistral", "qwen3_5_moe"])
def test_threads_and_spilling_to_disk_change_no_bit(case, name, tmp_path, monkeypatch):
    def as_bytes(value):
        arrays = [value.codes, *value.parameters.values()] if isinstance(value, Coded) else [value]
        return [array.tobytes() for array in arrays]

    source, _ = case(name)
    first = quantize(source, "best", tmp_path)
    monkeypatch.setattr(executor, "SPILL_BYTES", 1)
    monkeypatch.setattr(executor, "available_memory", lambda: 0)
    second = quantize(source, "best", tmp_path, threads=3)
    assert {part: as_bytes(first[part]) for part in first} == {
        part: as_bytes(second[part]) for part in second
    }
    assert not list(tmp_path.iterdir())
