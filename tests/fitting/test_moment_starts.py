"""`start="moments"` is close to the true parameters, and says where it does not apply."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.optimize import linear_sum_assignment

import spark_em as em
from tests.support import assert_params_close, draw_mixture_rows, run_plain_em, to_spark

pytestmark = pytest.mark.filterwarnings("ignore::spark_em.ConvergenceWarning")


def build_spherical_mixture():
    params = {
        "weights": [0.2, 0.3, 0.5],
        "means": 50 + 2 * np.random.default_rng(1).normal(size=(3, 6)),
        "covariances": np.array([0.5, 1, 2])[:, None, None] * np.eye(6),
    }
    return em.Fit.given(em.GaussianMixture(3, covariance="spherical"), params)


def build_multinomial_mixture():
    probabilities = np.random.default_rng(1).dirichlet(np.full(60, 0.3), 3)
    params = {"weights": [0.2, 0.3, 0.5], "probabilities": probabilities}
    return em.Fit.given(em.Mixture(em.Multinomial(total=8), 3), params)


def build_hidden_markov():
    emission_counts = np.array([[6, 2, 1, 1, 0], [0, 1, 6, 2, 1], [1, 1, 0, 2, 6]])
    params = {
        "initial": [1 / 3] * 3,
        "transition": [[0.7, 0.3, 0], [0.1, 0.6, 0.3], [0.2, 0.1, 0.7]],
        "probabilities": emission_counts[:, None] / 10,
    }
    return em.Fit.given(em.HiddenMarkov(em.Categorical("x", range(5)), 3, "id", "t"), params)


@pytest.mark.parametrize(
    ("build_true_fit", "parameter", "sequence_length"),
    [
        (build_spherical_mixture, "means", None),
        (build_multinomial_mixture, "probabilities", None),
        (build_hidden_markov, "probabilities", 100),
    ],
)
def test_moment_start_is_near_true_params_and_reaches_optimum(
    build_true_fit, parameter, sequence_length
):
    true_fit = build_true_fit()
    rows = true_fit.sample(200_000, length=sequence_length)
    expected = true_fit.params[parameter].reshape(3, -1)
    first_step = run_plain_em(true_fit.model, rows, 1, start="moments")
    distances = np.abs(first_step.params[parameter].reshape(3, 1, -1) - expected).max(axis=2)
    assert distances[linear_sum_assignment(distances)].max() < 0.02 * np.ptp(expected)
    fit = em.fit(true_fit.model, rows, start="moments")
    optimum = em.fit(true_fit.model, rows, start=true_fit)
    assert first_step.history[0] > optimum.log_likelihood - 0.01 * 200_000
    assert fit.log_likelihood > optimum.log_likelihood - 0.1


def test_moments_are_summed_over_partitions(spark):
    true_fit = build_spherical_mixture()
    rows = true_fit.sample(5000)
    frame = to_spark(spark, rows, 3)
    fit = run_plain_em(true_fit.model, frame, 1, start="moments", distributed=True)
    expected = run_plain_em(true_fit.model, rows, 1, start="moments")
    assert_params_close(fit.params, expected.params, 1e-8)
    assert fit.passes == 3


@pytest.mark.parametrize(
    ("model", "rows", "message"),
    [
        (em.GaussianMixture(2), np.eye(4), "is for spherical"),
        (
            em.GaussianMixture(3, covariance="spherical"),
            np.array([[1.0, 0], [2, 2], [3, 3], [4, 4]]),
            "than there are columns, 2",
        ),
        (em.Mixture(em.Multinomial(), 2), sparse.identity(40), "a total of 3 or more"),
    ],
)
def test_unsupported_moment_start_is_rejected(model, rows, message):
    with pytest.raises(em.SparkEmError, match=message):
        em.fit(model, rows, start="moments")


def test_column_named_moments_is_read_as_labels():
    rows, labels, _ = draw_mixture_rows()
    table = pd.DataFrame(rows).assign(moments=labels)
    assert em.fit(em.GaussianMixture(3), table, start="moments").labels == ("0", "1", "2")
