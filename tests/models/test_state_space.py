"""State-space models against dense Gaussian algebra, pykalman and published fits."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pykalman import KalmanFilter
from scipy import linalg, stats

import spark_em as em
from tests.support import assert_params_close, is_nondecreasing, load_reference, run_plain_em

PYKALMAN_NAMES = {
    "transition": "transition_matrices",
    "observation": "observation_matrices",
    "process_noise": "transition_covariance",
    "measurement_noise": "observation_covariance",
    "initial_mean": "initial_state_mean",
    "initial_covariance": "initial_state_covariance",
}


def generate_random_params(state_count, width, rng, radius=0.9):
    """Return parameters whose transition matrix has the spectral radius `radius`."""

    def draw_covariance(size):
        root = rng.normal(size=(size, size))
        return root @ root.T / size + 0.2 * np.eye(size)

    transition = rng.normal(size=(state_count, state_count))
    return {
        "transition": transition * radius / np.abs(np.linalg.eigvals(transition)).max(),
        "observation": rng.normal(size=(width, state_count)),
        "offset": np.zeros(width),
        "process_noise": draw_covariance(state_count),
        "measurement_noise": draw_covariance(width),
        "initial_mean": rng.normal(size=state_count),
        "initial_covariance": draw_covariance(state_count),
    }


class DensePosterior(NamedTuple):
    means: np.ndarray
    variances: np.ndarray
    log_likelihood: float


def compute_dense_prior(params, step_count):
    """Return the mean and covariance of all steps' states, concatenated."""
    transition = params["transition"]

    def compute_response(lag):
        return np.linalg.matrix_power(transition, lag) if lag >= 0 else np.zeros_like(transition)

    steps = range(step_count)
    responses = np.block([[compute_response(step - shock) for shock in steps] for step in steps])
    process_noises = [params["process_noise"]] * (step_count - 1)
    shock_covariance = linalg.block_diag(params["initial_covariance"], *process_noises)
    mean = responses[:, : len(transition)] @ params["initial_mean"]
    return mean, responses @ shock_covariance @ responses.T


def compute_dense_posterior(params, values):
    """Condition the joint normal distribution of all steps on the `values` that are present."""
    step_count = len(values)
    mean, covariance = compute_dense_prior(params, step_count)
    is_present = ~np.isnan(values.ravel())
    observation = np.kron(np.eye(step_count), params["observation"])[is_present]
    noise = np.kron(np.eye(step_count), params["measurement_noise"])[np.ix_(is_present, is_present)]
    value_covariance = observation @ covariance @ observation.T + noise
    gain = covariance @ observation.T @ np.linalg.inv(value_covariance)
    residuals = (values - params["offset"]).ravel()[is_present] - observation @ mean
    variances = (covariance - gain @ observation @ covariance).diagonal()
    return DensePosterior(
        means=(mean + gain @ residuals).reshape(step_count, -1),
        variances=variances.reshape(step_count, -1),
        log_likelihood=stats.multivariate_normal(cov=value_covariance).logpdf(residuals),
    )


@given(
    seed=st.integers(0, 999),
    state_count=st.integers(1, 3),
    width=st.integers(1, 3),
    observed_count=st.integers(1, 8),
    is_singular=st.booleans(),
)
def test_outputs_match_dense_algebra_with_missing_values_and_gaps(
    seed, state_count, width, observed_count, is_singular
):
    rng = np.random.default_rng(seed)
    params = generate_random_params(state_count, width, rng, 1.1)
    params["offset"] = rng.normal(size=width)
    if is_singular:
        params["process_noise"][0, :] = 0
        params["process_noise"][:, 0] = 0
    step_count = observed_count + 2  # The last two steps are forecast.
    values = rng.normal(size=(step_count, width))
    has_row = np.append(True, rng.random(step_count - 1) < 0.7)
    has_row[observed_count:] = False
    values[1:][rng.random((step_count - 1, width)) < 0.3] = np.nan
    values[~has_row] = np.nan
    table = pd.DataFrame(values).assign(t=10 + 0.25 * np.arange(step_count))[has_row]
    model = em.StateSpace(state_count, range(width), order="t", step=0.25, offset="free")
    fit = em.Fit.given(model, params)

    scored = fit.transform(table)
    means, variances, log_likelihood = compute_dense_posterior(params, values)
    assert scored.log_density.sum() == pytest.approx(log_likelihood, rel=1e-10)
    np.testing.assert_allclose(np.stack(scored.state), means[has_row], atol=1e-9)
    np.testing.assert_allclose(np.stack(scored.state_variance), variances[has_row], atol=1e-9)
    for step in np.flatnonzero(has_row):
        prefix = compute_dense_posterior(params, values[: step + 1])
        np.testing.assert_allclose(scored.filtered[step], prefix.means[-1], atol=1e-9)
        np.testing.assert_allclose(scored.filtered_variance[step], prefix.variances[-1], atol=1e-9)

    forecast = fit.forecast(table, 2)
    future_steps = np.flatnonzero(has_row)[-1] + np.array([1, 2])
    expected_means = means[future_steps] @ params["observation"].T + params["offset"]
    np.testing.assert_allclose(np.stack(forecast["mean"]), expected_means, atol=1e-9)
    np.testing.assert_allclose(
        np.stack(forecast.state_variance), variances[future_steps], atol=1e-9
    )


@pytest.mark.parametrize("step_count", [200, 4200], ids=["unsplit", "segmented"])
def test_em_iterations_match_pykalman(step_count):
    rng = np.random.default_rng(0)
    model = em.StateSpace(3, initial_covariance="free")
    values = em.Fit.given(model, generate_random_params(3, 2, rng)).sample(step_count)
    values[40:45] = np.nan
    start = generate_random_params(3, 2, rng)
    reference = KalmanFilter(
        **{pykalman_name: start[name] for name, pykalman_name in PYKALMAN_NAMES.items()},
        em_vars=list(PYKALMAN_NAMES.values()),
    )
    for iteration_count in (1, 2):
        reference = reference.em(np.ma.masked_invalid(values), n_iter=1)
        expected = {name: getattr(reference, PYKALMAN_NAMES[name]) for name in PYKALMAN_NAMES}
        actual = run_plain_em(model, values, iteration_count, start=start).params
        assert_params_close(actual, expected, 1e-9)


@pytest.mark.parametrize("name", ["nile", "nile_gaps"])
@pytest.mark.parametrize("drops_nulls", [False, True], ids=["nulls", "absent rows"])
def test_local_level_matches_reference_fit_of_nile(name, drops_nulls):
    table, reference = load_reference(f"local_level_{name}")
    if drops_nulls:
        table = table.dropna()
    expected = reference["fits"]["known_initial"]
    model = em.StateSpace.local_level("y", order="year", initial_mean=1000, initial_variance=1e6)
    fit = em.fit(model, table)
    assert fit.log_likelihood == pytest.approx(expected["loglik"], abs=1e-6)
    assert fit.n_params == 2

    errors = fit.standard_errors()
    variance_keys = {"measurement_noise": "observation_variance", "process_noise": "level_variance"}
    for parameter, key in variance_keys.items():
        assert fit.params[parameter].item() == pytest.approx(expected["estimates"][key], rel=1e-4)
        assert errors[parameter].item() == pytest.approx(expected["standard_errors"][key], rel=1e-3)

    scored = fit.transform(table)
    for output, key in {"state": "smoothed_level", "state_variance": "smoothed_variance"}.items():
        actual = np.ravel(scored[output].tolist())
        np.testing.assert_allclose(actual, np.array(expected[key])[table.index], 1e-4)


@pytest.mark.parametrize("step_seconds", [1, 0.001])
def test_noisy_ar1_is_recovered_from_timestamps_with_gaps(step_seconds):
    model = em.StateSpace.noisy_ar1("y", order="t")
    true_params = {
        "transition": 0.9,
        "process_noise": 1,
        "measurement_noise": 4,
        "initial_mean": 0,
        "initial_covariance": 1,
    }
    table = em.Fit.given(model, true_params).sample(100_000).sample(frac=0.8, random_state=0)
    timestamps = pd.Timestamp("2027-01-01") + pd.to_timedelta(table.t * step_seconds, "s")
    fit = em.fit(model, table.assign(t=timestamps))
    assert fit.model.step == pytest.approx(step_seconds, rel=1e-4)
    errors = fit.standard_errors()
    for name in ("transition", "process_noise", "measurement_noise"):
        assert abs(fit.params[name] - true_params[name]) < 4 * errors[name]


@pytest.mark.parametrize(("process_deviation", "measurement_deviation"), [(1, 0), (0, 1)])
def test_fit_converges_to_a_variance_of_zero(process_deviation, measurement_deviation):
    rng = np.random.default_rng(2)
    levels = 1e6 + process_deviation * rng.normal(size=300).cumsum()
    values = levels + measurement_deviation * rng.normal(size=300)
    fit = em.fit(em.StateSpace.local_level(), values)
    residuals = np.diff(values, prepend=values[0]) if process_deviation else values - values.mean()
    expected = stats.norm.logpdf(residuals, 0, np.sqrt(np.mean(residuals**2))).sum()
    assert fit.log_likelihood > expected - 0.01


def test_diagonal_noise_is_recovered_with_a_fixed_trend_transition():
    model = em.StateSpace(
        2, transition=[[1, 1], [0, 1]], observation=[1, 0], process_noise="diagonal"
    )
    true_params = {
        "process_noise": np.diag([1, 0.01]),
        "measurement_noise": 4,
        "initial_mean": [5, 1],
        "initial_covariance": 0,
    }
    fit = em.fit(model, em.Fit.given(model, true_params).sample(20_000))
    np.testing.assert_allclose(fit.params.process_noise, true_params["process_noise"], 0.25)


@pytest.mark.parametrize("seed", range(3))
def test_free_model_exceeds_likelihood_of_true_params(seed):
    model = em.StateSpace(3)
    true_fit = em.Fit.given(model, generate_random_params(3, 2, np.random.default_rng(seed)))
    values = true_fit.sample(3000)
    fit = em.fit(model, values)
    assert fit.log_likelihood > true_fit.log_density(values).sum()
    assert is_nondecreasing(fit.history)
    for name in ("process_noise", "measurement_noise"):
        assert np.linalg.eigvalsh(fit.params[name])[0] > 0


@pytest.mark.parametrize(
    ("times", "message"),
    [
        ([0, 1, 2.5, 4], "1.5 apart in time, which is not a whole number of steps of 1"),
        ([0, 1, 2, 1e12], "gaps in time"),
    ],
)
def test_fractional_or_excessive_gaps_raise_data_error(times, message):
    table = pd.DataFrame({"t": times, "y": [1, 3, 2, 5]})
    with pytest.raises(em.DataError, match=message):
        em.fit(em.StateSpace.local_level(order="t"), table)
