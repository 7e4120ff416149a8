"""The GPU's recurrences against float64, at odd sizes and at those of real models."""

from contextlib import closing

import numpy as np
import pytest
from support.gpu import limited

from nybble.backends.base import NO_STATE, Chunk
from nybble.backends.gpu.backend import GpuBackend
from nybble.errors import ResourceError
from nybble.models.operations import Buffer, Convolve, DeltaRule, SelectiveScan
from nybble.models.plan import Plan
from nybble.models.state import Recurrent

pytestmark = pytest.mark.slow

N_SEQUENCES, N_TOKENS = 10, 21  # more than a grid has layers, and than are staged at once


def normal(rng, *shape):
    return rng.standard_normal(shape, dtype="float32")


def load(adapter, op, n_states):
    plan = Plan((op,), Buffer("unwritten logits", 1))
    settings = {"kv": "float16", "activations": "float", "n_pages": 0, "threads": 1}
    return closing(GpuBackend(plan, {}, adapter, exported=[op.out], n_states=n_states, **settings))


def check(adapter, op, inputs, expected):
    """The arrays are [sequence, token, width]. Each sequence is cut at its own two places."""
    results = [[] for _ in range(N_SEQUENCES)]
    cuts = [(0, 1 + i, 2 + 2 * i, N_TOKENS) for i in range(N_SEQUENCES)]
    with load(adapter, op, 2 * N_SEQUENCES) as gpu:
        states = [(gpu.allocate_state(), gpu.allocate_state()) for _ in cuts]
        for turn in (0, 1, 1, 2):  # The repeat needs its state unchanged. The last is in place.
            spans = [range(*each[turn : turn + 2]) for each in cuts]
            chunks = [
                Chunk(
                    [0] * len(span),
                    span.start,
                    [],
                    0,
                    state=(NO_STATE, a, b)[turn],
                    next_state=(a, b, b)[turn],
                )
                for span, (a, b) in zip(spans, states, strict=True)
            ]
            gpu.begin(chunks, np.empty((0, 1), "float32"))
            rows = {
                buffer: np.concatenate([x[span] for x, span in zip(values, spans, strict=True)])
                for buffer, values in inputs.items()
            }
            out = gpu.submit(0, 1, rows, [op.out]).wait()[op.out]
            for own, span in zip(results, spans, strict=True):
                own[span.start :], out = out[: len(span)], out[len(span) :]
        check_rewinding(gpu, op, inputs, states[0], np.array(results))
    # No sum is more than a few hundred roundings of 6e-8 deep, and their errors add as squares.
    error = np.abs(np.array(results) - expected.reshape(N_SEQUENCES, N_TOKENS, -1))
    assert error.max() <= 4e-6 * np.abs(expected).max()


def check_rewinding(gpu, op, inputs, states, expected):
    """The second chunk of a step drafts two wrong tokens after nine right ones."""
    (a, b), other = states, Chunk([0] * 3, 0, [], 0, next_state=2)

    def run(chunks, pick):
        gpu.begin(chunks, np.empty((0, 1), "float32"))
        return gpu.submit(0, 1, {k: pick(x) for k, x in inputs.items()}, [op.out]).wait()[op.out]

    run([Chunk([0] * 2, 0, [], 0, next_state=a)], lambda x: x[0, :2])
    draft = Chunk([0] * 11, 2, [], 0, state=a, next_state=b, is_draft=True)
    run([other, draft], lambda x: np.concatenate([x[1, :3], x[0, 2:11], x[2, :2]]))
    gpu.rewind_state(1, 9)
    rest = run([Chunk([0] * 10, 11, [], 0, state=b, next_state=a)], lambda x: x[0, 11:])
    assert np.abs(rest - expected[0, 11:]).max() <= 1e-6 * np.abs(expected).max()


def draw(rng, **widths):
    return {Buffer(name, n): normal(rng, N_SEQUENCES, N_TOKENS, n) for name, n in widths.items()}


def by_head(x, n_heads):
    return x.reshape(N_SEQUENCES, N_TOKENS, n_heads, -1).astype("float64")


@pytest.mark.parametrize(("width", "dilation", "n_heads"), [(75, 3, 0), (96, 1, 3)])
def test_convolutions(adapter, width, dilation, n_heads):
    rng = np.random.default_rng(0)
    inputs = draw(rng, source=width, **({"offsets": 4 * n_heads} if n_heads else {}))
    (source, *offsets), (x, *added) = inputs, inputs.values()
    taps, bias, slot = normal(rng, 4, width), normal(rng, width), Recurrent((3 * dilation, width))
    out = Buffer("out", width)
    op = Convolve(source, out, slot, taps, bias, "silu", dilation, True, *offsets)
    padded, y = np.pad(x.astype("float64"), [(0, 0), (3 * dilation, 0), (0, 0)]), bias
    for tap, weight in enumerate(taps):
        if n_heads:
            weight = weight + by_head(*added, n_heads)[..., 3 - tap].repeat(width // n_heads, -1)
        y = y + weight * padded[:, tap * dilation :][:, :N_TOKENS]
    check(adapter, op, inputs, y / (1 + np.exp(-y)))


@pytest.mark.parametrize(
    ("key_size", "value_size", "tiled", "n_threads"), [(128, 128, False, 256), (37, 45, True, 64)]
)
def test_the_delta_rule(adapter, key_size, value_size, tiled, n_threads):
    rng = np.random.default_rng(0)
    inputs = draw(rng, qkv=4 * key_size + 4 * value_size, alpha=4, beta=4)
    decay, bias = np.float32([-0.1, -1, -16, -3000]), np.float32([30, 0, -3, -10])
    slot, out = Recurrent((4, key_size, value_size)), Buffer("out", 4 * value_size)
    op = DeltaRule(*inputs, out, slot, 2, decay, bias, tiled, 0.5)
    qkv, alpha, beta = (each.astype("float64") for each in inputs.values())
    qk = by_head(qkv[..., : 4 * key_size], 4)
    qk /= np.sqrt((qk**2).sum(-1, keepdims=True) + 0.5)
    heads = np.array([0, 1, 0, 1] if tiled else [0, 0, 1, 1])
    q, k, v = qk[:, :, heads], qk[:, :, 2 + heads], by_head(qkv[..., 4 * key_size :], 4)
    state, y = np.zeros((N_SEQUENCES, *slot.shape)), np.zeros_like(v)
    for t in range(N_TOKENS):
        state *= np.exp(decay * np.logaddexp(0, alpha[:, t] + bias))[..., None, None]
        change = v[:, t] - np.einsum("shk,shkv->shv", k[:, t], state)
        state += np.einsum("shk,shv,sh->shkv", k[:, t], change, 1 / (1 + np.exp(-beta[:, t])))
        y[:, t] = np.einsum("shk,shkv->shv", q[:, t], state) / key_size**0.5
    check(limited(adapter, workgroup_threads=n_threads), op, inputs, y)


def test_the_selective_scan(adapter):
    rng, state_size, head_size = np.random.default_rng(0), 200, 20
    inputs = draw(rng, xbc=4 * head_size + 4 * state_size, steps=4)
    decay, (bias, skip) = np.float32([-0.1, -1, -4, -16]), normal(rng, 2, 4)
    slot, out = Recurrent((4, state_size, head_size)), Buffer("out", 4 * head_size)
    op = SelectiveScan(*inputs, out, slot, 2, decay, bias, skip)
    xbc, steps = inputs.values()
    x, bc = by_head(xbc[..., : out.width], 4), by_head(xbc[..., out.width :], 4)
    b, c = bc[:, :, [0, 0, 1, 1]], bc[:, :, [2, 2, 3, 3]]
    steps = np.logaddexp(0, steps.astype("float64") + bias)
    state, y = np.zeros((N_SEQUENCES, *slot.shape)), skip[:, None] * x
    for t in range(N_TOKENS):
        state *= np.exp(decay * steps[:, t])[..., None, None]
        state += np.einsum("shk,shv,sh->shkv", b[:, t], x[:, t], steps[:, t])
        y[:, t] += np.einsum("shk,shkv->shv", c[:, t], state)
    check(adapter, op, inputs, y)


def test_states_beyond_the_pool_are_refused(adapter):
    op = Convolve(Buffer("x", 8), Buffer("out", 8), Recurrent((1, 8)), np.ones((2, 8), "float32"))
    with load(adapter, op, 1) as gpu:
        state = gpu.allocate_state()
        with pytest.raises(ResourceError, match="cache_budget"):
            gpu.allocate_state()
        gpu.free_state(state)
        assert gpu.allocate_state() == state
        with pytest.raises(ValueError, match="does not exist"):
            gpu.begin([Chunk([0], 0, [], 0, next_state=1)], np.empty((0, 1), "float32"))
