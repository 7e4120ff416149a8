import numpy as np
import pytest
from gguf import GGMLQuantizationType, quants

from nybble.quantize.calibrating.executor import ParallelExecutor
from nybble.quantize.coded import GridName
from nybble.quantize.grids import decode, make_grid, round_matrix
from nybble.quantize.grids.kinds import group_lines
from nybble.quantize.grids.rounding import choose_codes, order_by_block, search_groups
from nybble.quantize.methods.statistics import Factor, loss_within_groups
from nybble.quantize.outputs.gguf.packing import pack

pytestmark = pytest.mark.slow

GGUF = ["Q4_0", "Q5_0", "Q8_0", "Q4_1", "Q5_1", "IQ4_NL", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
GGUF += ["Q2_K", "IQ4_XS"]
CODEBOOKS = ["IQ3_S", "IQ3_XXS", "IQ2_S"]
GRIDS = [GridName(kind) for kind in GGUF] + [
    *(GridName("symmetric", bits, 64) for bits in (2, 3, 4, 8)),
    GridName("asymmetric", 4, 128),
]
every_grid = pytest.mark.parametrize("name", GRIDS, ids=lambda name: f"{name.kind}-{name.bits}")

rng = np.random.default_rng(0)
WEIGHTS = rng.standard_normal((70, 512), np.float32) * 0.05
# Correlated inputs of very different sizes, as a model's are.
INPUTS = rng.standard_normal((2500, 512), np.float32)
INPUTS += 0.3 * INPUTS[:, :40] @ rng.standard_normal((40, 512), np.float32)
INPUTS *= np.exp(0.5 * rng.standard_normal(512, np.float32))
HESSIAN = INPUTS.T @ INPUTS
DIAGONAL = 1.01 * HESSIAN.diagonal()


@pytest.fixture
def executor(tmp_path):
    with ParallelExecutor(tmp_path, 2) as executor:
        yield executor


def output_error(coded):
    return np.square(INPUTS @ (decode(coded) - WEIGHTS).T, dtype=np.float64).sum()


@pytest.mark.parametrize("kind", ["Q4_0", "Q5_0", "Q8_0", "Q4_1", "Q5_1"])
def test_searched_scales_beat_those_of_the_gguf_package(kind):
    theirs = GGMLQuantizationType[kind]
    expected = quants.dequantize(quants.quantize(WEIGHTS, theirs), theirs)
    ours = decode(round_matrix(WEIGHTS, make_grid(GridName(kind))))
    assert np.square(ours - WEIGHTS).sum() < np.square(expected - WEIGHTS).sum()


@every_grid
def test_each_weight_gets_its_nearest_level_and_the_error_suits_the_bits(name):
    grid = make_grid(name)
    coded = round_matrix(WEIGHTS, grid)
    scales, offsets = (a.repeat(grid.group_size, axis=1)[..., None] for a in group_lines(coded))
    nearest = np.abs(scales * grid.levels + offsets - WEIGHTS[..., None]).min(axis=2)
    errors = decode(coded) - WEIGHTS
    np.testing.assert_allclose(np.abs(errors), nearest, atol=1e-6)
    # Even steps over +-3 deviations would leave an error of 6 / levels / sqrt(12).
    assert errors.std() < WEIGHTS.std() * 6 / (grid.n_levels - 1) / 12**0.5


@pytest.mark.parametrize("kind", ["Q3_K", "Q4_K", "Q5_K", "Q6_K"])
@pytest.mark.parametrize("factor", [2e-3, 6e-4, 2e-4])
def test_a_block_scale_does_not_underflow(kind, factor):
    """A channel's scale may divide a row of small weights by 32."""
    grid = make_grid(GridName(kind))
    usual, small = (decode(round_matrix(WEIGHTS * f, grid)) / f for f in (1, factor))
    assert (small - WEIGHTS).std() < 1.2 * (usual - WEIGHTS).std()


@every_grid
@pytest.mark.parametrize("value", [0, 1e-12, 0.25, -3e4])
def test_a_constant_matrix_is_kept(name, value):
    weights = np.full((3, 256), value, np.float32)
    with np.errstate(all="raise", under="ignore"):
        np.testing.assert_allclose(
            decode(round_matrix(weights, make_grid(name))), value, 0.1, 1e-11
        )


@every_grid
def test_error_feedback_lowers_the_error_in_the_outputs_on_every_grid(name, executor):
    grid = make_grid(name)
    plain = round_matrix(WEIGHTS, grid)
    by_block = Factor(HESSIAN, DIAGONAL, order_by_block(HESSIAN.diagonal(), grid), executor)
    by_input = Factor(HESSIAN, DIAGONAL, np.argsort(-HESSIAN.diagonal()), executor)
    within = loss_within_groups(HESSIAN, DIAGONAL, grid.group_size)
    assert output_error(search_groups(WEIGHTS, grid, within)) < output_error(plain)
    assert output_error(choose_codes(WEIGHTS, plain, by_input.loss)) < 0.6 * output_error(plain)
    assert output_error(search_groups(WEIGHTS, grid, by_block.loss)) < 0.6 * output_error(plain)


@pytest.mark.parametrize("kind", GGUF + CODEBOOKS)
def test_the_gguf_package_decodes_exactly_our_values(kind, executor):
    grid = make_grid(GridName(kind))
    factor = Factor(HESSIAN, DIAGONAL, order_by_block(HESSIAN.diagonal(), grid), executor)
    for coded in round_matrix(WEIGHTS, grid), search_groups(WEIGHTS, grid, factor.loss):
        theirs = quants.dequantize(pack(coded), GGMLQuantizationType[kind])
        np.testing.assert_array_equal(theirs, decode(coded))


def test_static_feedback_is_gptq_as_published(executor):
    """In float64, with the Cholesky factor of the inverse."""
    order = np.argsort(-HESSIAN.diagonal())
    plain = round_matrix(WEIGHTS, make_grid(GridName("Q4_0")))
    scales = plain.parameters["scales"].astype(np.float64).repeat(32, axis=1)[:, order]
    damped = (HESSIAN + 0.01 * np.diag(HESSIAN.diagonal())).astype(np.float64)[order][:, order]
    upper = np.linalg.cholesky(np.linalg.inv(damped)).T
    weights, codes = WEIGHTS[:, order].astype(np.float64), np.empty(WEIGHTS.shape)
    for i, column in enumerate(order):
        level = np.rint(weights[:, i] / scales[:, i]).clip(-8, 7)
        codes[:, column] = level + 8
        weights[:, i:] -= np.outer(weights[:, i] - level * scales[:, i], upper[i, i:] / upper[i, i])
    ours = choose_codes(WEIGHTS, plain, Factor(HESSIAN, DIAGONAL, order, executor).loss)
    # A tie that float32 breaks the other way changes the rest of its row.
    assert (ours.codes == codes).all(axis=1).mean() > 0.9


def test_a_factor_solves_its_damped_system(executor):
    hessian, right = HESSIAN[:300, :300], WEIGHTS.T[:300]
    damped = hessian.astype(np.float64) + 0.1 * np.diag(hessian.diagonal())
    expected = np.linalg.solve(damped, right)
    solved = Factor(hessian, 1.1 * hessian.diagonal(), rng.permutation(300), executor).solve(right)
    np.testing.assert_allclose(solved, expected, atol=1e-4 * np.abs(expected).max())
