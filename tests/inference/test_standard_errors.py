"""Standard errors equal those from an independently computed Hessian."""

import itertools

import numpy as np
import pytest
from scipy.optimize import least_squares

import spark_em as em
from spark_em.fitting import passes
from spark_em.optimizers import problem
from tests.support import assert_params_close, compute_log_likelihood, load_faithful

ROWS = load_faithful().to_numpy()


def build_covariances(first_log_variances, second_log_variances, angles):
    """Return two 2 × 2 covariances from their log variances along rotated axes."""
    rotations = np.array(
        [[[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]] for angle in angles]
    )
    variances = np.exp([first_log_variances, second_log_variances])
    return (rotations * variances[:, None, :]) @ rotations.swapaxes(1, 2)


#: For each structure: the number of free values u, and a parameterization unlike the library's.
PARAMETERIZATIONS = {
    "VVV": (6, lambda u: build_covariances(u[:2], u[2:4], u[4:])),
    "EEE": (3, lambda u: build_covariances(u[:2], u[:2], [u[2], u[2]])),
    "VII": (2, lambda u: build_covariances(u[[0, 0]], u[[1, 1]], [0, 0])),
    "VEI": (3, lambda u: build_covariances(u[:2], u[:2] + u[2], [0, 0])),
    "VVE": (5, lambda u: build_covariances(u[:2], u[2:4], [u[4], u[4]])),
    "EEV": (4, lambda u: build_covariances(u[:2], u[:2], u[2:])),
    "EVV": (5, lambda u: build_covariances(u[:2], np.add(u[:2], [u[2], -u[2]]), u[3:])),
}


def solve_free_values(to_covariances, size, covariances):
    def compute_residuals(values):
        return (to_covariances(values) - covariances).ravel()

    solutions = (
        least_squares(compute_residuals, start, xtol=1e-15, ftol=1e-15, gtol=1e-15)
        for start in np.random.default_rng(0).normal(-1, 1, (8, size))
    )
    return min(solutions, key=lambda solution: solution.cost).x


@pytest.mark.parametrize("structure", PARAMETERIZATIONS)
def test_standard_errors_match_brute_force_hessian(structure):
    rows = ROWS / [1, 10]
    fit = em.fit(em.GaussianMixture(2, covariance=structure), rows)
    size, to_covariances = PARAMETERIZATIONS[structure]
    free_values = solve_free_values(to_covariances, size, fit.params.covariances)
    optimum = np.concatenate([fit.params.weights[:1], fit.params.means.ravel(), free_values])

    def build_params(offset):
        vector = optimum + offset
        return {
            "weights": np.array([vector[0], 1 - vector[0]]),
            "means": vector[1:5].reshape(2, 2),
            "covariances": to_covariances(vector[5:]),
        }

    def compute_second_difference(first_step, second_step):
        total = 0.0
        for first_sign, second_sign in itertools.product([1, -1], repeat=2):
            params = build_params(first_sign * first_step + second_sign * second_step)
            total += first_sign * second_sign * compute_log_likelihood(params, rows)
        return total / 4

    steps = 2e-4 * np.eye(len(optimum))
    hessian = [[compute_second_difference(first, second) for first in steps] for second in steps]
    covariance = np.linalg.inv(-np.array(hessian))  # In units of the steps.
    for name, errors in fit.standard_errors().items():
        jacobian = np.array(
            [(build_params(step)[name] - build_params(-step)[name]).ravel() / 2 for step in steps]
        )
        expected = np.sqrt(np.einsum("ai,ab,bi->i", jacobian, covariance, jacobian))
        np.testing.assert_allclose(errors.ravel(), expected, rtol=1e-3, atol=1e-9)


def test_errors_from_objective_match_errors_from_gradient(monkeypatch):
    fit = em.fit(em.GaussianMixture(2, covariance="VEE"), ROWS)
    expected = fit.standard_errors()
    monkeypatch.setattr(problem, "has_gradient", lambda model: False)
    errors = fit.standard_errors()
    assert errors != expected
    assert_params_close(errors, expected, 1e-4)


def test_errors_scale_with_units_and_are_zero_if_fixed():
    scales = np.array([1e-7, 1e5])
    fixed = {"weights": [0.36, 0.64]}
    expected = em.fit(em.GaussianMixture(2), ROWS, fixed=fixed).standard_errors()
    scaled = em.fit(em.GaussianMixture(2), (ROWS + 1e6) * scales, fixed=fixed).standard_errors()
    np.testing.assert_allclose(scaled.means / scales, expected.means, rtol=1e-3)
    np.testing.assert_allclose(
        scaled.covariances / np.outer(scales, scales), expected.covariances, rtol=1e-3
    )
    assert expected.weights.tolist() == [0, 0]


def test_errors_do_not_depend_on_pass_size_limit(monkeypatch):
    fit = em.fit(em.GaussianMixture(2), ROWS)
    expected = fit.standard_errors()
    monkeypatch.setattr(passes, "MAX_PASS_BYTES", 500)
    assert fit.standard_errors() == expected


def test_errors_are_rejected_for_collapsed_component():
    rows = np.vstack([ROWS, np.zeros((50, 2))])
    with pytest.raises(em.DataError, match="boundary of the parameter space"):
        em.fit(em.GaussianMixture(3), rows).standard_errors()


def test_loaded_fit_requires_its_training_rows(tmp_path):
    fit = em.fit(em.GaussianMixture(2), load_faithful())
    fit.save(tmp_path)
    loaded = em.load(tmp_path)
    assert loaded.standard_errors(load_faithful()[::-1]) == fit.standard_errors()
    with pytest.raises(em.SettingError, match="pass them as data="):
        loaded.standard_errors()
    with pytest.raises(em.DataError, match="not the rows"):
        loaded.standard_errors(load_faithful()[1:])


@pytest.mark.parametrize("option", ["weights", "labels"])
def test_loaded_fit_takes_its_array_options_again(option):
    rows = load_faithful()
    values = {option: 1 + (ROWS[:, 0] > 3)}
    fit = em.fit(em.GaussianMixture(2), rows, **values)
    loaded = em.Fit.from_json(fit.to_json())
    with pytest.raises(em.SettingError, match=f"pass it again as {option}="):
        loaded.standard_errors(rows)
    with pytest.raises(em.SettingError, match="data=, which is missing"):
        fit.standard_errors(**values)

    expected = fit.standard_errors()
    assert_params_close(loaded.standard_errors(rows, **values), expected, 1e-9)
    with_column = loaded.standard_errors(rows.assign(extra=values[option]), **{option: "extra"})
    assert_params_close(with_column, expected, 1e-9)
    assert_params_close(
        loaded.bootstrap(3, data=rows, **values).standard_errors(),
        fit.bootstrap(3).standard_errors(),
        1e-9,
    )


def test_weights_are_refused_if_the_fit_had_none():
    with pytest.raises(em.SettingError, match="fitted without weights"):
        em.fit(em.GaussianMixture(1), ROWS).standard_errors(ROWS, weights=np.ones(len(ROWS)))
