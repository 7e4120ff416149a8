import numpy as np
import pytest

from nybble import _core
from nybble.quantize.calibrating.executor import ParallelExecutor
from nybble.quantize.calibrating.products import sum_products

rng = np.random.default_rng(0)


@pytest.fixture(params=_core.available_isas())
def executor(request, tmp_path, monkeypatch):
    monkeypatch.setenv("NYBBLE_ISA", request.param)
    with ParallelExecutor(tmp_path, 2) as executor:
        yield executor


@pytest.mark.parametrize(("n_tokens", "shape"), [(1, (1, 3)), (259, (200, 65)), (8300, (7, 70))])
def test_sums_of_codes_are_exact(executor, n_tokens, shape):
    x, y = (rng.integers(-20, 21, (n_tokens, width)).astype(np.float32) for width in shape)
    x[::256], y[::256] = 63, -63  # Every scale is then 1, times the weight.
    x[:256, 0], y[:256, 0] = 63, 63  # These would overflow the soonest.
    for other, expected in ((None, x.T @ x), (y.__getitem__, x.T @ y)):
        weights = np.full(n_tokens, -2, np.float32)
        total = sum_products(x.__getitem__, other, weights, expected.shape, executor)
        np.testing.assert_allclose(total, 4 * expected, rtol=1e-6, atol=0.1)


def test_huge_tokens_and_silent_channels_leave_a_sound_hessian(executor):
    x = rng.standard_t(3, (1000, 90)).astype(np.float32) * np.logspace(-9, 9, 90, dtype=np.float32)
    x[::512, ::7] *= 3000
    x[:, 5] = 0
    weights = rng.uniform(0.1, 2, len(x)).astype(np.float32)
    exact = (x * weights[:, None]).astype(np.float64)
    sizes = np.maximum(np.linalg.norm(exact, axis=0), 1e-30)
    total = sum_products(x.__getitem__, None, weights, (90, 90), executor)
    # A code is off by up to 1/126 of its run's largest value, and such errors mostly cancel.
    assert np.abs((total - exact.T @ exact) / np.outer(sizes, sizes)).max() < 2 / 126
    assert np.linalg.eigvalsh(total / np.outer(sizes, sizes)).min() > -1e-6
