"""Mixed models whose likelihood has several optima."""

import numpy as np
import pytest
from scipy.optimize import minimize

import spark_em as em
from tests.models.unbalanced_groups import (
    compute_one_way_profile,
    draw_unbalanced_groups,
    draw_unbalanced_terms,
)


@pytest.mark.parametrize(
    ("seed", "reml", "copy_count"),
    [(29, False, 1), (532, False, 1), (8, True, 1), (44, True, 1), (29, False, 3000)],
)
def test_optimum_at_zero_is_found_if_it_is_the_higher(seed, reml, copy_count):
    table = draw_unbalanced_groups(seed, copy_count)
    profile = compute_one_way_profile(table, reml)
    assert (np.diff(profile) > 0).any(), "the case needs a second optimum"
    fit = em.fit(em.MixedModel("y ~ (1 | g)", reml=reml), table)
    assert fit.params.covariance_g.item() == 0
    assert fit.log_likelihood == pytest.approx(profile.max(), abs=1e-4)


@pytest.mark.parametrize("reml", [False, True])
def test_random_unbalanced_groups_reach_the_maximum_of_the_profile(reml):
    for seed in range(1000, 1020):
        table = draw_unbalanced_groups(seed)
        fit = em.fit(em.MixedModel("y ~ (1 | g)", reml=reml), table)
        expected = compute_one_way_profile(table, reml).max()
        assert fit.log_likelihood == pytest.approx(expected, abs=1e-3), seed


def maximize_dense_likelihood(table, build_effect_matrix, parameter_count):
    """Return the best of 12 runs of BFGS on the likelihood, with V = σ² (I + Z Zᵀ)."""
    row_count = len(table)
    border = np.column_stack([np.ones(row_count), table.x, table.y])

    def compute_loss(parameters):
        effects = build_effect_matrix(*parameters)
        columns = np.hstack([effects, border])
        penalty = np.diag(np.arange(columns.shape[1]) < effects.shape[1])
        pivots = np.linalg.cholesky(columns.T @ columns + penalty).diagonal()
        deviance = row_count * (1 + np.log(2 * np.pi * pivots[-1] ** 2 / row_count))
        return deviance / 2 + np.log(pivots[:-3]).sum()

    rng = np.random.default_rng(0)
    starts = rng.normal(size=(12, parameter_count)) * 10 ** rng.uniform(-2, 1, (12, 1))
    return -min(minimize(compute_loss, start).fun for start in starts)


@pytest.mark.parametrize(
    ("seed", "terms"), [(64, "(1 | g) + (1 | h)"), (2, "(x || g)"), (105, "(x | g)")]
)
def test_several_terms_and_slopes_reach_the_best_optimum(seed, terms):
    table = draw_unbalanced_terms(seed, "x" in terms, "h" in terms)
    g = np.eye(table.g.max() + 1)[table.g]
    h = np.eye(table.h.max() + 1)[table.h]
    slopes = g * table[["x"]].to_numpy()
    build_effect_matrix, parameter_count = {
        "(1 | g) + (1 | h)": (lambda a, b: np.hstack([a * g, b * h]), 2),
        "(x || g)": (lambda a, b: np.hstack([a * g, b * slopes]), 2),
        "(x | g)": (lambda a, b, c: np.hstack([a * g + c * slopes, b * slopes]), 3),
    }[terms]
    expected = maximize_dense_likelihood(table, build_effect_matrix, parameter_count)
    fit = em.fit(em.MixedModel(f"y ~ x + {terms}"), table)
    assert fit.log_likelihood == pytest.approx(expected, abs=1e-3)
