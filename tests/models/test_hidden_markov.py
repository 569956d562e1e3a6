import itertools

import numpy as np
import pandas as pd
import pytest
from hmmlearn import hmm
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import logsumexp

import spark_em as em
from tests.support import assert_params_close, load_reference, run_plain_em


def generate_random_params(state_count, rng, forbidden_fraction=0.0):
    transition = rng.dirichlet(np.ones(state_count), state_count)
    is_forbidden = rng.random((state_count, state_count)) < forbidden_fraction
    np.fill_diagonal(is_forbidden, False)
    transition[is_forbidden] = 0
    return {
        "initial": rng.dirichlet(np.ones(state_count)),
        "transition": transition / transition.sum(axis=1, keepdims=True),
        "means": rng.normal(size=(state_count, 1)) * 2,
        "covariances": rng.uniform(0.5, 2, (state_count, 1, 1)),
    }


def build_hmmlearn_model(params):
    state_count = len(params["initial"])
    model = hmm.GaussianHMM(state_count, "full", 0, covars_prior=0, n_iter=1, init_params="")
    model.startprob_ = params["initial"]
    model.transmat_ = params["transition"]
    model.means_ = params["means"]
    model.covars_ = params["covariances"]
    return model


def compute_path_log_densities(params, paths, values):
    """Return log p(path, values) for each row of `paths`. NaN is a missing value."""
    deviations = np.sqrt(params["covariances"][paths, 0, 0])
    log_emissions = np.nan_to_num(stats.norm.logpdf(values, params["means"][paths, 0], deviations))
    with np.errstate(divide="ignore"):
        log_transitions = np.log(params["transition"][paths[:, :-1], paths[:, 1:]])
    log_initial = np.log(params["initial"][paths[:, 0]])
    return log_initial + log_transitions.sum(axis=1) + log_emissions.sum(axis=1)


def rename_reference_params(params):
    return {name.replace("variances", "covariances"): value for name, value in params.items()}


@given(
    seed=st.integers(0, 999),
    step_count=st.integers(1, 6),
    forbidden_fraction=st.sampled_from([0, 0.5, 1]),
    scale=st.sampled_from([1, 300]),
)
def test_scores_match_path_enumeration_with_outliers_and_forbidden_transitions(
    seed, step_count, forbidden_fraction, scale
):
    rng = np.random.default_rng(seed)
    params = generate_random_params(3, rng, forbidden_fraction)
    values = rng.normal(size=step_count) * scale
    values[1:][rng.random(step_count - 1) < 0.2] = np.nan
    paths = np.array(list(itertools.product(range(3), repeat=step_count)))
    log_densities = compute_path_log_densities(params, paths, values)
    log_likelihood = logsumexp(log_densities)

    fit = em.Fit.given(em.HiddenMarkov(em.Gaussian(), 3), params)
    assert fit.log_density(values).sum() == pytest.approx(log_likelihood, rel=1e-13)
    expected = np.einsum("p,ptj->tj", np.exp(log_densities - log_likelihood), np.eye(3)[paths])
    np.testing.assert_allclose(fit.predict_proba(values), expected, atol=1e-9)
    path_index = np.ravel_multi_index(fit.predict(values), (3,) * step_count)
    assert log_densities[path_index] == pytest.approx(log_densities.max(), rel=1e-13)


@pytest.mark.parametrize(
    "lengths", [[20] * 70 + [1, 1, 7], [9000, 3, 4097], [140_000]], ids=["short", "long", "buckets"]
)
@pytest.mark.parametrize("forbidden_fraction", [0, 0.4])
def test_iterations_and_scores_match_hmmlearn_for_whole_and_split_sequences(
    lengths, forbidden_fraction
):
    params = generate_random_params(4, np.random.default_rng(1), forbidden_fraction)
    values = em.Fit.given(em.HiddenMarkov(em.Gaussian(), 4), params).sample(sum(lengths))
    table = pd.DataFrame({"id": np.repeat(np.arange(len(lengths)), lengths), "y": values[:, 0]})
    table = table.assign(t=np.arange(len(values)) ** 1.5).sample(frac=1, random_state=0)
    model = em.HiddenMarkov(em.Gaussian(), 4, "id", "t")
    reference = build_hmmlearn_model(params)
    for iteration_count in (1, 2):
        fit = run_plain_em(model, table, iteration_count, start=params)
        reference.fit(values, lengths)
        expected = {
            "initial": reference.startprob_,
            "transition": reference.transmat_,
            "means": reference.means_,
            "covariances": reference.covars_,
        }
        assert_params_close(fit.params, expected, 1e-8)

    scored = fit.transform(table).sort_index()
    assert fit.log_likelihood == pytest.approx(reference.score(values, lengths), rel=1e-9)
    assert fit.log_likelihood == pytest.approx(scored.log_density.sum(), rel=1e-12)
    expected_probabilities = reference.predict_proba(values, lengths)
    np.testing.assert_allclose(np.stack(scored.probability), expected_probabilities, atol=1e-7)
    np.testing.assert_array_equal(scored.prediction, reference.predict(values, lengths))


@pytest.mark.parametrize("state_count", [2, 3])
@pytest.mark.parametrize(
    ("name", "family"), [("gaussian_geyser", em.Gaussian), ("poisson_earthquakes", em.Poisson)]
)
def test_fits_match_the_reference_results(name, family, state_count):
    table, results = load_reference(f"hmm_{name}")
    model = em.HiddenMarkov(family(results["column"]), state_count)
    expected = results["fits"][f"{state_count}_states"]
    for seed in range(3):
        assert em.fit(model, table, seed=seed).log_likelihood > expected["loglik"] - 1e-5

    fit = em.fit(model, table, start=rename_reference_params(expected["start"]))
    assert fit.log_likelihood == pytest.approx(expected["loglik"], abs=1e-5)
    assert fit.n_params == expected["n_params"]
    for field, values in rename_reference_params(expected["estimates"]).items():
        np.testing.assert_allclose(np.ravel(fit.params[field]), np.ravel(values), 1e-3, 1e-4)
    assert "".join(map(str, fit.predict(table))) == expected["viterbi_path"]
    assert np.isfinite(fit.standard_errors().transition).all()


def test_left_to_right_model_recovers_consecutive_stages():
    rng = np.random.default_rng(0)
    stages = np.concatenate([np.repeat([0, 1, 2], rng.integers(5, 30, 3)) for _ in range(40)])
    sequence_ids = np.cumsum(np.diff(stages, prepend=0) < 0)
    table = pd.DataFrame({"id": sequence_ids, "y": rng.normal(np.array([3, 0, 3])[stages])})
    fit = em.fit(em.HiddenMarkov(em.Gaussian(), 3, "id", allowed="left-to-right"), table)
    assert (fit.predict(table) == stages).mean() > 0.97
    assert not np.tril(fit.params.transition, -1).any()
    assert fit.n_params == 2 + 3 + 6


def test_forbidden_transition_in_given_parameters_is_named():
    params = generate_random_params(2, np.random.default_rng(0))
    model = em.HiddenMarkov(em.Gaussian(), 2, allowed="left-to-right")
    with pytest.raises(em.SettingError, match=r"transition\[1, 0\] is .* allowed= forbids"):
        em.Fit.given(model, params)


def test_dirichlet_prior_adds_pseudo_counts():
    table = pd.DataFrame({"y": [0.0, 0.1, -0.1, 100, 100.1, 99.9, 100.2]})
    fit = em.fit(em.HiddenMarkov(em.Gaussian(), 2, initial_prior=2, transition_prior=3), table)
    np.testing.assert_allclose(fit.params.transition, [[4 / 7, 3 / 7], [2 / 7, 5 / 7]], 1e-6)
    np.testing.assert_allclose(fit.params.initial, [2 / 3, 1 / 3], 1e-6)


def test_offset_as_large_as_a_timestamp_leaves_the_likelihood_unchanged():
    table, results = load_reference("hmm_gaussian_geyser")
    fit = em.fit(em.HiddenMarkov(em.Gaussian(), 2), table + 1.7e9)
    assert fit.log_likelihood == pytest.approx(results["fits"]["2_states"]["loglik"], abs=1e-4)


def test_categorical_fit_exceeds_the_likelihood_of_the_true_parameters():
    rng = np.random.default_rng(0)
    model = em.HiddenMarkov(em.Categorical("page", list("abcdefgh")), 3, "user", "time")
    truth = {
        "initial": [0.6, 0.3, 0.1],
        "transition": 0.7 * np.eye(3) + 0.1,
        "probabilities": rng.dirichlet(np.full(8, 0.5), 3),
    }
    true_fit = em.Fit.given(model, truth)
    clicks = true_fit.sample(200_000, length=8)
    assert em.fit(model, clicks).log_likelihood > true_fit.log_density(clicks).sum()


def test_forecast_applies_powers_of_the_transition_matrix():
    params = generate_random_params(3, np.random.default_rng(0))
    fit = em.Fit.given(em.HiddenMarkov(em.Gaussian("y"), 3, "id"), params)
    table = fit.sample(10_000, length=5000)
    forecast = fit.forecast(table, 3)
    expected_keys = [[sequence_id, step] for sequence_id in (0, 1) for step in (1, 2, 3)]
    assert forecast[["id", "ahead"]].to_numpy().tolist() == expected_keys
    expected = fit.predict_proba(table)[-1] @ np.linalg.matrix_power(params["transition"], 3)
    np.testing.assert_allclose(forecast.probability.iloc[-1], expected)
    np.testing.assert_allclose(forecast["mean"].iloc[-1], expected @ params["means"])


def test_forecast_omits_the_mean_if_one_family_has_none():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"y": rng.normal(size=60), "page": rng.choice(["a", "b"], 60)})
    fit = em.fit(em.HiddenMarkov([em.Gaussian("y"), em.Categorical("page")], 1), table)
    assert list(fit.forecast(table, 2).columns) == ["ahead", "probability"]
