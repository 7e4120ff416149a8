"""Attention's operations and Norm, against float64."""

from dataclasses import replace

import numpy as np
import pytest
from support.gpu import limited
from support.matrices import encoded_matrix

from nybble.backends.base import NO_PAGE, Bidirectional, Chunk, ImageSpan
from nybble.backends.cpu.layouts import choose_storage
from nybble.backends.gpu.backend import GpuBackend
from nybble.models.operations import (
    Attend,
    Buffer,
    ChooseBlocks,
    EncoderAttend,
    Linear,
    Norm,
    Projection,
    RelativeBias,
    Rope,
    StoreIndex,
    StoreKV,
)
from nybble.models.plan import Plan
from nybble.models.state import Indexed, Paged, Windowed

pytestmark = pytest.mark.slow

NO_LOGITS = np.empty((0, 1), np.float32)
EPSILON = 2.0**-24


def load(adapter, operations, out, kv="float16", n_pages=1):
    plan = Plan(tuple(operations), Buffer("logits", 1))
    options = {"activations": "float", "threads": 1, "exported": [out]}
    return GpuBackend(plan, {}, adapter, kv=kv, n_pages=n_pages, **options)


def attention(n_heads, n_kv_heads, size, rope=None, *, n_turned=0, is_windowed=False, **traits):
    """With `n_turned` the slot is latent, and the key is that many of its dimensions."""
    slot = Paged(n_kv_heads, size, 0 if n_turned else size)
    if is_windowed:
        slot = Windowed(n_kv_heads, size, size, traits["window"])
    if "blocks" in traits:
        slot = Indexed(n_kv_heads, size, size, 4)
    query, out = Buffer("query", n_heads * size), Buffer("out", n_heads * size)
    key = Buffer("key", n_turned or n_kv_heads * size)
    value = Buffer("value", n_kv_heads * size - n_turned)
    attend = Attend(query, out, slot, rope, n_heads, size**-0.5, **traits)
    return StoreKV(key, value, slot, rope), attend


def rope_of(n_pairs, adjacent=False, magnitude=1.0):
    return Rope((1e4 ** -(np.arange(n_pairs) / n_pairs)).astype(np.float32), adjacent, magnitude)


def inputs_of(store, attend):
    return [attend.query, store.key, store.value, *attend.buffers_read()[1:]]


def run(backend, store, attend, parts, images=()):
    """Each part is (queries, keys, values, any further inputs, first position, pages)."""
    chunks = [Chunk([0] * len(part[0]), part[-2], [part[-1]], 0, images=images) for part in parts]
    backend.begin(chunks, NO_LOGITS)
    buffers = inputs_of(store, attend)
    inputs = {each: np.concatenate([part[i] for part in parts]) for i, each in enumerate(buffers)}
    out = backend.submit(0, 2, inputs, [attend.out]).wait()[attend.out]
    return np.split(out, np.cumsum([len(part[0]) for part in parts])[:-1])


def random_rows(rng, n_rows, store, attend):
    buffers = inputs_of(store, attend)
    rows = [rng.standard_normal((n_rows, each.width), np.float32) for each in buffers]
    if attend.blocks:
        for position, listed in enumerate(rows[-1]):
            n_whole, n_chosen = (position + 1) // 4, len(listed) - 1
            chosen = sorted(rng.permutation(max(n_whole, n_chosen))[:n_chosen])
            listed[:] = [*chosen, max(n_whole, n_chosen)]
    return rows


def rotate(heads, positions, rope):
    if rope is None:
        return heads
    n = len(rope.frequencies)
    angles = (positions.astype(np.float32)[:, None] * rope.frequencies).astype(float)[:, None]
    a, b = (
        (np.s_[0 : 2 * n : 2], np.s_[1 : 2 * n : 2])
        if rope.adjacent
        else (np.s_[:n], np.s_[n : 2 * n])
    )
    turned = (heads[..., a] + 1j * heads[..., b]) * np.exp(1j * angles) * rope.magnitude
    heads = heads.copy()
    heads[..., a], heads[..., b] = turned.real, turned.imag
    return heads


def reference(op, kv, queries, keys, values, *others, first=0, ends=0):
    """The exact result, and the deviation that rounding K and V gives each head of it."""
    others = dict(zip(op.buffers_read()[1:], others, strict=True))
    if not op.slot.value_size:
        keys = values = np.hstack([keys, values])
    size, group = op.slot.key_size, op.n_heads // op.slot.n_kv_heads
    positions = first + np.arange(len(queries))
    q, k, v = (x.astype(float).reshape(len(x), -1, size) for x in (queries, keys, values))
    q, k = rotate(q, positions, op.rope) * op.scale, rotate(k, positions, op.rope)
    k, v = k.repeat(group, 1), (v if op.slot.value_size else k).repeat(group, 1)
    if op.log_length:
        q *= np.maximum(1, np.log(positions + 1) / np.log(op.log_length))[:, None, None]
    scores = np.einsum("qhd,khd->hqk", q, k)
    if op.soft_cap:
        scores = op.soft_cap * np.tanh(scores / op.soft_cap)
    distances = positions[:, None] - positions
    if op.slopes is not None:
        scores -= op.slopes[:, None, None] * distances
    if op.relative:
        profiles = np.pad(op.relative.profiles, ((0, 0), (0, len(q))))
        mixes = others[op.relative.mixes].reshape(len(q), op.n_heads, -1)
        scores += np.einsum("qhp,pqk->hqk", mixes, profiles[:, distances.clip(0)])
    if op.blocks:
        scores[:, ~(others[op.blocks][:, :, None] == positions // 4).any(1)] = -np.inf
    is_later = positions >= np.maximum(positions + 1, ends)[:, None]
    scores[:, is_later | (distances >= (op.window or np.inf))] = -np.inf
    sinks = others.get(op.sink_scores, np.full(1, -np.inf) if op.sinks is None else op.sinks)
    weights = np.exp(scores)
    weights /= weights.sum(-1, keepdims=True) + np.exp(np.atleast_2d(sinks).T[..., None])
    # An element's error is uniform within a step, which is at most this. A key's errors move its
    # score by |q| times as much, and so the output by that times its weight and value.
    largest = max(np.abs(k).max(), np.abs(v).max())
    error = largest * (1 / 127 if kv == "int8" else 2.0**-10) / 12**0.5
    spread = np.linalg.norm(weights, axis=-1).T * (1 + np.linalg.norm(q, axis=-1) * v.std())
    exact = np.einsum("hqk,khd->qhd", weights, v).reshape(len(q), -1)
    return exact, (error * spread).repeat(size, 1)


PROFILES = np.random.default_rng(9).standard_normal((3, 70), np.float32)
RELATIVE = {"relative": RelativeBias(Buffer("mixes", 18), PROFILES), "sink_scores": Buffer("s", 6)}
SINKS = np.linspace(-3, 9, 6, dtype=np.float32)
SLOPES = np.array([0.5, 0.01], np.float32)
CASES = {
    "grouped": ("float16", 6, 2, 32, {"rope": rope_of(16)}),
    "one query a head": ("int8", 3, 3, 32, {"rope": rope_of(5, adjacent=True, magnitude=1.2)}),
    "windowed": ("float16", 9, 1, 32, {"window": 70, "soft_cap": 2.0, "log_length": 20}),
    "odd size": ("int8", 2, 1, 43, {"slopes": SLOPES, "rope": rope_of(20)}),
    "largest": ("float16", 2, 1, 512, {"rope": rope_of(256)}),
    "sinks": ("int8", 6, 2, 32, {"sinks": SINKS, "window": 9}),
    "relative": ("float16", 6, 2, 32, RELATIVE),
    "latent": ("int8", 3, 1, 576, {"rope": rope_of(32, adjacent=True), "n_turned": 64}),
    "sparse": ("float16", 6, 2, 32, {"rope": rope_of(8), "blocks": Buffer("blocks", 21)}),
    "wide tiles": ("int8", 18, 2, 32, {"rope": rope_of(16), "window": 70}),
}


@pytest.mark.parametrize("case", CASES)
def test_ragged_sequences_on_spoilt_pages_match_float64(adapter, case):
    kv, *shape, traits = CASES[case]
    check_ragged(adapter, *attention(*shape, **traits), kv)


@pytest.mark.parametrize("case", ["one query a head", "sparse"])
def test_a_pool_may_span_bindings_and_needs_no_subgroups(adapter, case):
    kv, *shape, traits = CASES[case]
    adapter = limited(adapter, binding_bytes=1 << 20, has_subgroups=False, has_f16=False)
    backend = check_ragged(adapter, *attention(*shape, **traits), kv, n_pages=250)
    assert backend.n_pages * backend.groups[0].page_bytes > 2 << 20


@pytest.mark.parametrize("seed", range(2))
def test_random_heads_and_windows_in_wide_tiles_over_several_bindings(adapter, seed):
    rng = np.random.default_rng(seed)
    n_kv_heads = int(rng.choice([1, 3, 7, 17]))
    n_heads = n_kv_heads * int(rng.integers(16, 22) // n_kv_heads + 1)
    traits = {"window": int(rng.integers(1, 140)), "sinks": rng.standard_normal(n_heads)}
    operations = attention(n_heads, n_kv_heads, 32, rope_of(16), **traits)
    adapter = limited(adapter, binding_bytes=2 << 20)
    check_ragged(adapter, *operations, "int8", n_pages=1200 // n_kv_heads)


def check_ragged(adapter, store, attend, kv, n_pages=8):
    rng = np.random.default_rng(0)
    backend = load(adapter, [store, attend], attend.out, kv, n_pages)
    pages = rng.permutation(np.linspace(0, n_pages - 1, 8).astype(int)).tolist()
    for page in pages:
        spoilt = random_rows(rng, 64, store, attend)
        spoilt[1][:] = spoilt[2][:] = np.nan
        run(backend, store, attend, [(*spoilt, 0, [page])])
    tables, cuts = (
        (pages[:3], pages[3:5], pages[5:6]),
        ([0, 131, 132, 139], [0, 1, 2, 67], [0, 2, 3, 4]),
    )
    rows = [random_rows(rng, each[-1], store, attend) for each in cuts]
    outputs = []
    for step in range(3):
        parts = [
            (*(x[cut[step] : cut[step + 1]] for x in own), cut[step], table)
            for own, cut, table in zip(rows, cuts, tables, strict=True)
        ]
        outputs.append(run(backend, store, attend, parts))
        backend.copy_page(0, tables[0][0], pages[6 + step % 2])
        tables[0][0] = pages[6 + step % 2]
    for own, pieces in zip(rows, zip(*outputs, strict=True), strict=True):
        exact, deviation = reference(attend, kv, *own)
        assert (np.abs(np.concatenate(pieces) - exact) <= 6 * deviation).all()
    backend.close()
    return backend


@pytest.mark.parametrize("window", [None, 9])
def test_an_images_tokens_see_one_another_where_it_says(adapter, window):
    store, attend = attention(3, 1, 32, window=window)
    backend = load(adapter, [store, attend], attend.out, n_pages=3)
    rows, ends = random_rows(np.random.default_rng(5), 150, store, attend), np.zeros(150)
    images = [
        ImageSpan(start=start, n_tokens=n_tokens, key=-1, bidirectional=kind, rows=rows[0])
        for start, n_tokens, kind in zip((2, 50, 121), (9, 21, 20), Bidirectional, strict=True)
    ]
    for image in images[1 if window else 2 :]:
        ends[image.start : image.end] = image.end
    (out,) = run(backend, store, attend, [(*rows, 0, [0, 1, 2])], images)
    exact, deviation = reference(attend, "float16", *rows, ends=ends)
    assert (np.abs(out - exact) <= 6 * deviation).all()
    with pytest.raises(ValueError, match="inside an image"):
        run(backend, store, attend, [(*(x[:60] for x in rows), 0, [0])], images)
    backend.close()


def test_the_best_blocks_are_chosen_and_a_tie_goes_to_the_earlier(adapter, monkeypatch):
    """Small integers make every score exact, and many of them equal."""
    monkeypatch.setattr("nybble.backends.gpu.sparse_attention._MOST_SCORE_BYTES", 150_000)
    rng, n_tokens, n_chosen = np.random.default_rng(6), 1280, 40
    slot, rope = Indexed(1, 4, 4, 6), Rope(np.zeros(2, np.float32), adjacent=False)
    key, query, out = Buffer("key", 6), Buffer("query", 5 * 6), Buffer("out", n_chosen + 1)
    operations = StoreIndex(key, slot, rope), ChooseBlocks(query, out, slot, rope)
    backend = load(adapter, operations, out, n_pages=20)
    keys, queries = (rng.integers(-3, 4, (n_tokens, each.width)) for each in (key, query))
    pages = rng.permutation(20).tolist()
    for start in range(0, n_tokens, 256):
        backend.begin([Chunk([0] * 256, start, [pages], 0)], NO_LOGITS)
        inputs = {key: keys[start:][:256], query: queries[start:][:256]}
        for position, listed in enumerate(backend.submit(0, 2, inputs, [out]).wait()[out], start):
            scores = (keys[3 : position + 1 : 4] @ queries[position].reshape(5, 6).T).clip(0).sum(1)
            best = [*np.sort(np.argsort(-scores, kind="stable")[:n_chosen]), len(scores)]
            assert listed[: len(best)].tolist() == best
    backend.close()


def test_an_encoder_turns_each_part_of_a_head_by_its_own_axis(adapter):
    query, key, value = Buffer("query", 96), Buffer("key", 48), Buffer("value", 48)
    angles, out = Buffer("angles", 24), Buffer("out", 96)
    op = EncoderAttend(query, key, value, out, 24, 24**-0.5, angles=angles, n_axes=2)
    rng = np.random.default_rng(7)
    inputs = {each: rng.standard_normal((70, each.width), np.float32) for each in op.reads()}
    backend = load(adapter, [op], out)
    backend.begin([Chunk([0] * 70, 0, [], 0)], NO_LOGITS)
    got = backend.submit(0, 1, inputs, [out]).wait()[out]
    backend.close()

    def as_complex(buffer):
        halves = inputs[buffer].astype(float).reshape(70, -1, 2, 2, 6)
        return halves[:, :, :, 0] + 1j * halves[:, :, :, 1]

    q, k = (as_complex(each) * as_complex(angles) for each in (query, key))
    weights = np.exp(np.einsum("qhap,khap->hqk", q, k.repeat(2, 1).conj()).real * op.scale)
    weights /= weights.sum(-1, keepdims=True)
    exact = np.einsum("hqk,khd->qhd", weights, inputs[value].reshape(70, 2, 24).repeat(2, 1))
    # A score of up to about 20 has a few roundings, which move its weight by that share.
    assert np.abs(got - exact.reshape(70, -1)).max() <= 100 * EPSILON * np.abs(exact).max()


def test_angles_stay_exact_far_into_a_context_whose_old_pages_are_gone(adapter):
    store, attend = attention(1, 1, 32, rope_of(16), window=2, is_windowed=True)
    backend = load(adapter, [store, attend], attend.out, n_pages=2)
    rows, first = random_rows(np.random.default_rng(1), 20, store, attend), 131_000
    (out,) = run(backend, store, attend, [(*rows, first, [NO_PAGE] * 2046 + [1, 0])])
    exact, deviation = reference(attend, "float16", *rows, first=first)
    assert (np.abs(out - exact) <= 6 * deviation)[1:].all()
    backend.close()


@pytest.mark.parametrize("size", [32, 160])
def test_merging_rounds_the_output_as_a_dispatch_of_its_own_would(adapter, size):
    rng, (store, attend), out = np.random.default_rng(0), attention(6, 2, size), Buffer("o", 16)
    weight = encoded_matrix(rng, "Q4_0", 16, attend.out.width)[0]
    plan = Plan(
        (store, attend, Linear(attend.out, (Projection(weight, out),))), Buffer("logits", 1)
    )
    options = {"kv": "float16", "activations": "int8", "n_pages": 1, "threads": 1}
    storages = choose_storage(plan, "none", "int8")
    backend = GpuBackend(plan, storages, adapter, exported=[out], **options)
    inputs = dict(zip(inputs_of(store, attend), random_rows(rng, 3, store, attend), strict=True))
    backend.begin([Chunk([0] * 3, 0, [[0]], 0)], NO_LOGITS)
    fused = backend.submit(0, 3, inputs, [out]).wait()[out]
    assert backend.n_dispatches == 4
    np.testing.assert_array_equal(backend.submit(2, 3, {}, [out]).wait()[out], fused)
    assert backend.n_dispatches == 6
    backend.close()


def test_halves_round_to_even_and_saturate(adapter):
    store, attend = attention(1, 1, 32, window=1)
    backend = load(adapter, [store, attend], attend.out)
    rng = np.random.default_rng(2)
    values = (rng.standard_normal((64, 32)) * 2.0 ** rng.integers(-12, 20, (64, 32))).astype("f4")
    values[0] = 1 + np.arange(32) * 2.0**-11
    values[np.abs(values) < 2.0**-14] = 0  # a driver may flush these
    (out,) = run(backend, store, attend, [(0 * values, 0 * values, values, 0, [0])])
    np.testing.assert_array_equal(out, values.clip(-65504, 65504).astype(np.float16))
    backend.close()


def test_one_sequences_nan_stays_its_own(adapter):
    store, attend = attention(1, 1, 32)
    backend = load(adapter, [store, attend], attend.out, n_pages=3)
    rows = random_rows(np.random.default_rng(3), 1, store, attend)
    parts = [(*rows, 0, [0]), (*(x * np.nan for x in rows), 0, [1]), (*rows, 0, [2])]
    before, _, after = run(backend, store, attend, parts)
    np.testing.assert_array_equal([before, after], [rows[2].astype(np.float16)] * 2)
    backend.close()


@pytest.mark.parametrize("has_subgroups", [False, True])
@pytest.mark.parametrize(("width", "run_width"), [(1000, 1000), (72, 24)])
@pytest.mark.parametrize("kind", ["rms", "layer"])
@pytest.mark.parametrize("place", ["apart", "in place", "added"])
def test_norms_match_float64(adapter, has_subgroups, width, run_width, kind, place):
    adapter = limited(adapter, has_subgroups=has_subgroups and adapter.capabilities.has_subgroups)
    rng = np.random.default_rng(4)
    weight, bias = rng.standard_normal((2, run_width), np.float32)
    x, old = rng.standard_normal((2, 3, width), np.float32) + 1
    source = Buffer("source", width)
    op = Norm(source, Buffer("out", width), kind, weight, bias if kind == "layer" else None, 0.01)
    op = (
        replace(op, out=source) if place == "in place" else replace(op, accumulate=place == "added")
    )
    backend = load(adapter, [op], op.out)
    backend.begin([Chunk([0] * 3, 0, [[]], 0)], NO_LOGITS)
    out = backend.submit(0, 1, {op.out: old} | {source: x}, [op.out]).wait()[op.out]
    backend.close()

    runs = x.astype(float).reshape(3, -1, run_width)
    runs -= runs.mean(-1, keepdims=True) * (kind == "layer")
    scaled = runs / np.sqrt(np.square(runs).mean(-1, keepdims=True) + 0.01) * weight
    exact = (scaled + bias * (kind == "layer")).reshape(3, width) + old * op.accumulate
    # Two sums, each at most 70 additions deep, and a few roundings more.
    assert np.abs(out - exact).max() <= 150 * EPSILON * np.abs(exact).max()
