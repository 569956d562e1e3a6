"""The family contract, checked without a model, for every family in the catalogue."""

import pickle
from typing import NamedTuple

import numpy as np
import pytest

import spark_em as em
from spark_em.core.blocks import Block
from spark_em.core.fields import Category, Numeric
from spark_em.core.model import FitContext
from spark_em.core.records import Params
from spark_em.core.sample import Sample
from spark_em.core.schema import KnownSchema
from spark_em.core.validation import ValidationErrors
from spark_em.families import capabilities
from spark_em.families.base import BoundFamily, PreparedFamily, gather_statistics
from spark_em.families.catalogue import FAMILIES, build_family
from tests.models.cases import CORRELATED, FLAGS, draw_customers
from tests.support import assert_params_close

K = 2
#: A new family needs an example here.
EXAMPLES = {
    "gaussian": em.Gaussian(["u", "v"]),
    "low-rank gaussian": em.Gaussian(CORRELATED, "low-rank", rank=2),
    "student-t": em.StudentT(["u", "v"]),
    "laplace": em.Laplace(["error", "u"]),
    "poisson": em.Poisson(["visits", "calls"]),
    "bernoulli": em.Bernoulli(FLAGS),
    "binomial": em.Binomial("taken", "offers"),
    "categorical": em.Categorical(["plan", "region"]),
    "multinomial": em.Multinomial(["visits", "calls", "of_ten"]),
    "exponential": em.Exponential("wait"),
    "gamma": em.Gamma(["spend", "income"]),
    "log-normal": em.LogNormal(["spend", "income"]),
    "linear-regression": em.LinearRegression("y ~ x"),
    "product": build_family([em.Gaussian(["u", "v"]), em.Poisson("visits"), em.Gamma("spend")]),
    "product of two gaussians": build_family([em.Gaussian("u"), em.Gaussian("v")]),
    "product with a low-rank gaussian": build_family(
        [em.Gaussian(CORRELATED, "low-rank", rank=1), em.Gaussian("u")]
    ),
    "product with a categorical": build_family([em.Poisson("visits"), em.Categorical("plan")]),
}
LEVELS = {"plan": ("basic", "plus", "pro"), "region": ("north", "south")}


class Problem(NamedTuple):
    """`params` are one M step from the initial ones, for the rows' `weights` (k, n)."""

    bound: BoundFamily
    family: PreparedFamily
    block: Block
    weights: np.ndarray
    params: Params


def get_proportions(params):
    return np.full(K, 1 / K)


def encode_table(settings, table):
    """Return the bound family, and its columns of `table` as a block."""
    schema = KnownSchema(
        [Category(name, LEVELS[name]) if name in LEVELS else Numeric(name) for name in table]
    )
    bound = settings.bind(settings.select_fields(schema))
    for name, levels in LEVELS.items():
        table[name] = table[name].map({level: code for code, level in enumerate(levels)})
    values = np.array([table[name] for name in bound.feature_names], float)
    if isinstance(settings, em.Multinomial):
        values[:, np.isnan(values).any(axis=0)] = np.nan
    return bound, Block(values, np.ones(len(table)), has_missing=bool(np.isnan(values).any()))


def run_m_step(family, params, block, weights):
    return Params(**family.m_step(gather_statistics(family, params, block, weights), params))


def compute_log_densities(family, params, block, offsets=(0.0, 0.0)):
    out = np.empty((K, len(block)))
    family.compute_log_densities(params, block, np.array(offsets), out)
    return out


def compute_objective(problem, params):
    return (problem.weights * compute_log_densities(problem.family, params, problem.block)).sum()


@pytest.fixture(scope="module", params=[0.0, 0.1], ids=["complete", "incomplete"])
def missing_rate(request):
    return request.param


@pytest.fixture(scope="module", params=EXAMPLES)
def problem(request, missing_rate):
    table, labels = draw_customers(300, missing=missing_rate)
    bound, block = encode_table(EXAMPLES[request.param], table)
    sample = Sample(block, bound.feature_names, is_complete=True)
    family = bound.prepare(FitContext(sample, lambda task, result_bytes=0: task(block)))
    weights = np.where(np.arange(K)[:, None] == labels, 0.99, 0.01)
    initial_params = Params(**family.estimate_initial_params(block, weights))
    params = run_m_step(family, initial_params, block, weights)
    return Problem(bound, family, block, weights, params)


def test_every_family_in_the_catalogue_has_an_example():
    for kind, family_class in FAMILIES.items():
        assert type(EXAMPLES[kind]) is family_class


def test_bound_and_pickled_families_give_the_same_log_densities(problem):
    expected = compute_log_densities(problem.family, problem.params, problem.block)
    assert np.isfinite(expected).all()
    for family in (problem.bound, pickle.loads(pickle.dumps(problem.family))):
        actual = compute_log_densities(family, problem.params, problem.block)
        np.testing.assert_allclose(actual, expected, atol=1e-10)


def test_offsets_are_added_to_log_densities(problem):
    plain = compute_log_densities(problem.family, problem.params, problem.block)
    shifted = compute_log_densities(problem.family, problem.params, problem.block, (1.0, -2.0))
    np.testing.assert_allclose(shifted, plain + np.array([[1.0], [-2.0]]), atol=1e-10)


def test_statistics_add_over_blocks(problem):
    _, family, block, weights, params = problem
    expected = gather_statistics(family, params, block, weights)
    first = gather_statistics(family, params, block[:100], weights[:, :100])
    second = gather_statistics(family, params, block[100:], weights[:, 100:])
    for name, value in (first + second).items():
        np.testing.assert_allclose(value, expected[name], rtol=1e-10, atol=1e-9, err_msg=name)
    np.testing.assert_allclose(expected.counts, weights.sum(axis=1))


def test_m_step_is_feasible_and_does_not_lower_the_objective(problem):
    _, family, block, weights, params = problem
    updated = run_m_step(family, params, block, weights)
    space = family.build_space(K, get_proportions)
    assert list(updated) == list(space)
    assert_params_close(space.project_params(updated), updated, 1e-10)
    if not family.options.needs_backtracking:
        assert compute_objective(problem, updated) >= compute_objective(problem, params) - 1e-9


def test_gradient_matches_finite_differences(problem):
    _, family, block, weights, optimum = problem
    assert family.options.is_smooth == isinstance(family, capabilities.Differentiable)
    if not family.options.is_smooth:
        return
    params = run_m_step(family, optimum, block, weights[::-1])
    stats = gather_statistics(family, params, block, weights)
    gradient = capabilities.compute_gradient(family, stats, params)
    bases = family.build_space(K, get_proportions).compute_tangent_basis(params)
    step = 1e-5
    for name, basis in bases.items():
        for direction in basis:
            forward = params.replace(**{name: params[name] + step * direction})
            backward = params.replace(**{name: params[name] - step * direction})
            difference = compute_objective(problem, forward) - compute_objective(problem, backward)
            expected = pytest.approx(difference / (2 * step), rel=1e-5, abs=1e-4)
            assert (gradient[name] * direction).sum() == expected, name


def test_tangent_basis_has_one_direction_for_each_free_parameter(problem):
    space = problem.family.build_space(K, get_proportions)
    bases = space.compute_tangent_basis(problem.params)
    assert {name: len(basis) for name, basis in bases.items()} == space.count_free_parameters()


def test_validation_inverts_to_public(problem):
    space = problem.bound.build_space(K, get_proportions)
    validated = space.validate_params(space.to_public(problem.params), exact=True)
    assert_params_close(validated, problem.params, 1e-14)


def test_space_and_smoothing_preserve_the_enclosing_models_parameters(problem):
    params = problem.params.replace(weights=[0.25, 0.75])
    space = problem.family.build_space(K, get_proportions)
    for result in (
        space.to_public(params),
        space.project_params(params),
        space.clip_step(params, params),
        space.orient_params(params, keeps_signs=False),
        capabilities.smooth_params(problem.family, params, np.full(K, 10.0)),
    ):
        assert set(result) == set(params)
        np.testing.assert_array_equal(result.weights, params.weights)


def test_spurious_gains_of_a_stack_are_those_of_each_run(problem):
    row_counts = np.array([[2.5, 40.0], [30.0, 30.0], [9.0, 3.0]])
    stack = Params(**{name: np.concatenate([value] * 3) for name, value in problem.params.items()})
    expected = [
        capabilities.compute_spurious_gains(problem.family, problem.params, counts)
        for counts in row_counts
    ]
    actual = capabilities.compute_spurious_gains(problem.family, stack, row_counts)
    np.testing.assert_allclose(actual, expected, atol=1e-12, strict=True)


def test_search_methods_return_the_documented_shapes(problem):
    _, family, block, weights, params = problem
    points, widths = family.compute_features(block)
    assert points.shape == (len(widths), len(block))
    assert (widths > 0).all()
    assert len(np.unique(family.compute_sort_keys(params), axis=0)) == K
    assert capabilities.find_collapsed_components(family, params).tolist() == [False, False]
    gains = capabilities.compute_spurious_gains(family, params, weights.sum(axis=1))
    np.testing.assert_array_equal(gains, np.zeros(K))
    losses = capabilities.compute_merge_losses(family, params, block, weights, np.array([1, 0]))
    assert losses.shape == (K,)
    assert (losses > 0).all()


def test_drawn_rows_are_in_the_support(problem):
    rows = problem.block.with_values(problem.block.values.copy())
    component_indices = problem.weights.argmax(axis=0)
    problem.bound.draw(problem.params, component_indices, rows, np.random.default_rng(0))
    assert np.isfinite(rows.values).all()
    errors = ValidationErrors()
    problem.bound.check(rows, errors)
    errors.raise_if_any()


def test_can_impute_tells_whether_imputation_succeeds(problem):
    family, _, block, weights, params = problem
    cache = family.compute_cache(params, block)
    draw_arguments = (params, weights.argmax(axis=0), block, np.random.default_rng(0))
    if not capabilities.can_impute(family):
        with pytest.raises(em.SettingError, match="does not impute"):
            capabilities.compute_expected_values(family, params, block, cache)
        with pytest.raises(em.SettingError, match="does not impute"):
            capabilities.draw_missing_values(family, *draw_arguments)
        return
    is_missing = np.isnan(block.values)
    means = capabilities.compute_expected_values(family, params, block, cache)
    assert np.isfinite(np.broadcast_to(means, (K, *is_missing.shape))[:, is_missing]).all()
    assert np.isfinite(capabilities.draw_missing_values(family, *draw_arguments)[is_missing]).all()


def test_summary_tables_have_a_column_for_each_component(problem):
    tables = problem.bound.describe_params(problem.params)
    assert tables
    assert all(table.header == ["", "0", "1"] for table in tables)
