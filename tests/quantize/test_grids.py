import numpy as np
import pytest
from gguf import GGMLQuantizationType, quants

from nybble.quantize.calibrating.executor import ParallelExecutor
from nybble.quantize.coded import GridName
from nybble.quantize.grids import decode, make_grid, round_matrix
from nybble.quantize.grids.codebooks import UNITS
from nybble.quantize.grids.kinds import group_lines
from nybble.quantize.grids.rounding import (
    choose_codes,
    order_by_block,
    order_by_run,
    plain_loss,
    search_groups,
)
from nybble.quantize.methods.factoring import Factor, loss_within_groups, plan_revision
from nybble.quantize.outputs.gguf.packing import pack

pytestmark = pytest.mark.slow

GGUF = ["Q4_0", "Q5_0", "Q8_0", "Q4_1", "Q5_1", "IQ4_NL", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
GGUF += ["Q2_K", "IQ4_XS"]
CODEBOOKS = ["IQ3_S", "IQ3_XXS", "IQ2_S"]
GRIDS = [GridName(kind) for kind in GGUF + CODEBOOKS] + [
    *(GridName("symmetric", bits, 64) for bits in (2, 3, 4, 8)),
    GridName("asymmetric", 4, 128),
]
every_grid, every_scalar_grid = (
    pytest.mark.parametrize("name", names, ids=lambda name: f"{name.kind}-{name.bits}")
    for names in (GRIDS, [name for name in GRIDS if name.kind not in CODEBOOKS])
)

rng = np.random.default_rng(0)
WEIGHTS = rng.standard_normal((70, 512), np.float32) * 0.05
# Correlated inputs of very different sizes, as a model's are.
INPUTS = rng.standard_normal((2500, 512), np.float32)
INPUTS += 0.3 * INPUTS[:, :40] @ rng.standard_normal((40, 512), np.float32)
INPUTS *= np.exp(0.5 * rng.standard_normal(512, np.float32))
HESSIAN = INPUTS.T @ INPUTS
DIAGONAL = 1.01 * HESSIAN.diagonal()
DAMPED = HESSIAN.astype(np.float64) + np.diag(DIAGONAL - HESSIAN.diagonal())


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


@every_scalar_grid
def test_each_weight_gets_its_nearest_level_and_the_error_suits_the_bits(name):
    grid = make_grid(name)
    coded = round_matrix(WEIGHTS, grid)
    scales, offsets = (a.repeat(grid.group_size, axis=1)[..., None] for a in group_lines(coded))
    nearest = np.abs(scales * grid.levels + offsets - WEIGHTS[..., None]).min(axis=2)
    errors = decode(coded) - WEIGHTS
    np.testing.assert_allclose(np.abs(errors), nearest, atol=1e-6)
    # Even steps over +-3 deviations would leave an error of 6 / levels / sqrt(12).
    assert errors.std() < WEIGHTS.std() * 6 / (grid.n_levels - 1) / 12**0.5


@pytest.mark.parametrize("kind", ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", *CODEBOOKS])
@pytest.mark.parametrize("factor", [2e-3, 6e-4, 2e-4])
def test_a_block_scale_does_not_underflow(kind, factor):
    """A channel's scale may divide a row of small weights by 32."""
    grid = make_grid(GridName(kind))
    usual, small = (decode(round_matrix(WEIGHTS * f, grid)) / f for f in (1, factor))
    assert (small - WEIGHTS).std() < 1.2 * (usual - WEIGHTS).std()


@pytest.mark.parametrize("kind", CODEBOOKS)
@pytest.mark.parametrize("value", [0, 1e-12, 0.25, -3e4])
def test_a_codebook_comes_near_a_constant_matrix(kind, value):
    """Few entries are constant, none is zero, and the least float16 scale is 6e-8."""
    coded = round_matrix(np.full((3, 256), value, np.float32), make_grid(GridName(kind)))
    np.testing.assert_allclose(decode(coded), value, 0.3, 1e-7)


@every_scalar_grid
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
    by_input = Factor(HESSIAN, DIAGONAL, order_by_run(HESSIAN.diagonal(), grid), executor)
    within = loss_within_groups(HESSIAN, DIAGONAL, grid.group_size)
    assert output_error(search_groups(WEIGHTS, grid, within)) < output_error(plain)
    assert output_error(choose_codes(WEIGHTS, plain, by_input.loss)) < 0.6 * output_error(plain)
    assert output_error(search_groups(WEIGHTS, grid, by_block.loss)) < 0.6 * output_error(plain)


@pytest.mark.parametrize("kind", GGUF + CODEBOOKS)
def test_the_gguf_package_decodes_exactly_our_values(kind, executor):
    grid = make_grid(GridName(kind))
    factor = Factor(HESSIAN, DIAGONAL, order_by_block(HESSIAN.diagonal(), grid), executor)
    revision = plan_revision(HESSIAN, DIAGONAL, factor.loss.order, grid)
    weights = WEIGHTS * (np.arange(len(WEIGHTS)) > 0)[:, None]  # Zeros too need valid entries.
    plain = round_matrix(weights, grid)
    static = Factor(HESSIAN, DIAGONAL, order_by_run(HESSIAN.diagonal(), grid), executor)
    for coded in (
        plain,
        choose_codes(weights, plain, static.loss),
        search_groups(weights, grid, factor.loss, 9, revision),
    ):
        theirs = quants.dequantize(pack(coded), GGMLQuantizationType[kind])
        np.testing.assert_array_equal(theirs, decode(coded))


@pytest.mark.parametrize(
    "name", [GridName("Q4_0"), GridName("IQ4_NL"), GridName("asymmetric", 4, 10)], ids=str
)
def test_static_feedback_is_gptq_as_published(name, executor):
    """In float64, with the Cholesky factor of the inverse."""
    grid = make_grid(name)
    n_in = 512 - 512 % grid.group_size
    given, hessian, diagonal = WEIGHTS[:, :n_in], HESSIAN[:n_in, :n_in], DIAGONAL[:n_in]
    order, plain = np.argsort(-diagonal), round_matrix(given, grid)
    scales, offsets = (a.repeat(grid.group_size, axis=1) for a in group_lines(plain))
    upper = np.linalg.cholesky(np.linalg.inv(DAMPED[order][:, order])).T
    weights, codes = given[:, order].astype(np.float64), np.empty(given.shape)
    for i, column in enumerate(order):
        errors = weights[:, [i]] - (scales[:, [column]] * grid.levels + offsets[:, [column]])
        codes[:, column] = nearest = np.abs(errors).argmin(axis=1)
        weights[:, i:] -= np.outer(errors[range(len(errors)), nearest], upper[i, i:] / upper[i, i])
    ours = choose_codes(given, plain, Factor(hessian, diagonal, order, executor).loss)
    # A tie that float32 breaks the other way changes the rest of its row.
    assert (ours.codes == codes).all(axis=1).mean() > 0.9


@pytest.mark.parametrize("kind", CODEBOOKS)
def test_the_codebook_search_finds_what_trying_every_entry_and_sign_does(kind):
    theirs = getattr(quants, kind)
    theirs.init_grid()
    entries = theirs.grid.reshape(theirs.grid_shape) * UNITS[kind]
    weights, importance = WEIGHTS[:5], DIAGONAL.astype(np.float64) ** 2
    coded = search_groups(weights, make_grid(GridName(kind)), plain_loss(importance))
    scales = group_lines(coded)[0]
    shape = len(weights), -1, 1, entries.shape[1]
    sizes = scales.repeat(512 // scales.shape[1], axis=1).reshape(shape) * entries
    x, importance = np.abs(weights).reshape(shape), importance.reshape(1, *shape[1:])
    costs = (importance * (x - sizes) ** 2).sum(axis=3)
    least = costs.min(axis=2).reshape(len(weights), 64, -1)
    expected = least.sum(axis=2)
    if kind == "IQ3_XXS":  # A run with an odd number of negative weights must get one sign wrong.
        flipped = (costs + (4 * importance * x * sizes).min(axis=3)).min(axis=2)
        is_odd = (weights < 0).reshape(-1, 64, 8).sum(axis=2) % 2
        expected += is_odd * (flipped.reshape(least.shape) - least).min(axis=2)
    found = (importance.ravel() * (decode(coded) - weights) ** 2).reshape(-1, 64, 8).sum(axis=2)
    np.testing.assert_allclose(found, expected, rtol=1e-4)  # The search keeps 15 bits of a cost.


@every_grid
def test_a_revision_lowers_the_loss_and_raises_no_row(name, executor):
    grid = make_grid(name)
    order = order_by_block(DIAGONAL, grid)
    loss = Factor(HESSIAN, DIAGONAL, order, executor).loss
    before, after = (
        np.einsum("ij,ij->i", errors @ DAMPED, errors)
        for revision in (None, plan_revision(HESSIAN, DIAGONAL, order, grid))
        for errors in [decode(search_groups(WEIGHTS, grid, loss, 12, revision)) - WEIGHTS]
    )
    assert (after <= before * (1 + 1e-4)).all()
    assert after.sum() < 0.998 * before.sum()


def test_a_factor_solves_its_damped_system(executor):
    hessian, right = HESSIAN[:300, :300], WEIGHTS.T[:300]
    damped = hessian.astype(np.float64) + 0.1 * np.diag(hessian.diagonal())
    expected = np.linalg.solve(damped, right)
    solved = Factor(hessian, 1.1 * hessian.diagonal(), rng.permutation(300), executor).solve(right)
    np.testing.assert_allclose(solved, expected, atol=1e-4 * np.abs(expected).max())
