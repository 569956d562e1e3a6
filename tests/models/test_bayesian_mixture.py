import numpy as np
import pytest
from scipy.special import multigammaln
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import BayesianGaussianMixture as SklearnMixture

import spark_em as em
from tests.support import assert_params_close, draw_mixture_rows, is_nondecreasing, run_plain_em

SKLEARN_WEIGHT_PRIORS = {
    "dirichlet": "dirichlet_distribution",
    "dirichlet-process": "dirichlet_process",
}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("weight_prior", SKLEARN_WEIGHT_PRIORS)
def test_iterations_match_scikit_learn_and_never_lower_the_bound(weight_prior):
    rows, labels, _ = draw_mixture_rows(distance=1.5)
    labels[::7] = 3

    class LabelInitializedMixture(SklearnMixture):
        def _initialize_parameters(self, X, random_state, xp=None):
            self._initialize(X, np.eye(4)[labels])

    reference = LabelInitializedMixture(
        n_components=4,
        weight_concentration_prior_type=SKLEARN_WEIGHT_PRIORS[weight_prior],
        reg_covar=0,
        max_iter=15,
        tol=0,
    ).fit(rows)
    expected = {
        "weights": reference.weights_,
        "means": reference.means_,
        "covariances": reference.covariances_,
    }
    model = em.BayesianGaussianMixture(4, weight_prior=weight_prior)
    fit = run_plain_em(model, rows, 15, start=labels)
    assert_params_close(fit.params, expected, 1e-10)
    assert is_nondecreasing(fit.history)


def test_bound_of_one_component_is_the_exact_marginal_likelihood():
    rows = draw_mixture_rows(50, k=1)[0]
    n, d = rows.shape
    # The prior's mean is the data's, so the posterior's scale is the prior's plus the scatter.
    prior_scale = np.cov(rows.T)
    prior_log_determinant = np.linalg.slogdet(prior_scale).logabsdet
    posterior_log_determinant = np.linalg.slogdet(n * prior_scale).logabsdet
    expected = multigammaln((d + n) / 2, d) - multigammaln(d / 2, d)
    expected += (d * prior_log_determinant - (d + n) * posterior_log_determinant) / 2
    expected -= d / 2 * (n * np.log(np.pi) + np.log(1 + n))
    fit = em.fit(em.BayesianGaussianMixture(1, weight_prior="dirichlet"), rows)
    assert fit.history[-1] == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("weight_prior", SKLEARN_WEIGHT_PRIORS)
@pytest.mark.parametrize("row_count", [1000, 100_000])
def test_unnecessary_components_are_left_empty(weight_prior, row_count):
    rows, labels, _ = draw_mixture_rows(row_count, distance=5.0)
    fit = em.fit(em.BayesianGaussianMixture(8, weight_prior=weight_prior), rows)
    assert (fit.params.weights > 0.01).tolist() == [True] * 3 + [False] * 5
    assert adjusted_rand_score(labels, fit.predict(rows)) > 0.97
    assert is_nondecreasing(fit.history)
