"""α-EM, conjugate gradients and the online algorithms reach the optimum of plain EM."""

import pytest

import spark_em as em
from tests.models.cases import CASES, SEQUENCE_CASES, SPECIAL_CASES
from tests.support import assert_params_close, draw_mixture_rows, is_nondecreasing, run_plain_em

pytestmark = pytest.mark.filterwarnings("ignore::spark_em.ConvergenceWarning")

ALL_CASES = CASES | SEQUENCE_CASES | SPECIAL_CASES
ACCELERATED_VARIANTS = [em.AlphaEM(), em.ConjugateGradient()]
VARIANTS = [*ACCELERATED_VARIANTS, em.OnlineEM(4), em.OrderedSubsets(4, 2)]
CASE_NAMES = [
    "VVV with missing values",
    "poisson",
    "student",
    "censored",
    "2PL",
    "alleles",
    "markov",
    "tomography",
    "grammar",
    "prior",
]


@pytest.mark.parametrize("algorithm", VARIANTS, ids=repr)
@pytest.mark.parametrize("name", CASE_NAMES)
def test_variant_reaches_optimum_of_plain_em(name, algorithm):
    model, rows = ALL_CASES[name]
    # From a more distant start, an online algorithm may reach another local optimum.
    first_start = em.fit(model, rows[:300]) if name == "prior" else None
    start = run_plain_em(model, rows, 3, start=first_start)
    expected = em.fit(model, rows, start=start, algorithm=em.PlainEM(), max_passes=3000)
    fit = em.fit(model, rows, start=start, algorithm=algorithm)
    assert fit.converged
    assert fit.history[-1] == pytest.approx(expected.history[-1], abs=1e-4)
    assert is_nondecreasing(fit.history[algorithm.warm_up_passes :])


@pytest.mark.parametrize("algorithm", ACCELERATED_VARIANTS, ids=repr)
def test_variant_needs_fewer_passes_where_em_is_slow(algorithm):
    rows, _, start = draw_mixture_rows(3000, 2, 3, distance=1.5)
    model = em.GaussianMixture(3)
    plain_fit = em.fit(model, rows, start=start, algorithm=em.PlainEM(), max_passes=5000)
    fit = em.fit(model, rows, start=start, algorithm=algorithm, max_passes=5000)
    assert fit.log_likelihood == pytest.approx(plain_fit.log_likelihood, abs=1e-4)
    assert fit.passes < plain_fit.passes / 2


def test_alpha_of_minus_one_equals_plain_em():
    model, rows = CASES["student"]
    start = run_plain_em(model, rows, 1)
    fit = em.fit(model, rows, start=start, algorithm=em.AlphaEM(-1), max_passes=4, tol=0)
    assert fit.params == run_plain_em(model, rows, 4, start=start).params


@pytest.mark.parametrize("algorithm", VARIANTS, ids=repr)
def test_variant_resumes_bit_identically(algorithm, tmp_path):
    model, rows = CASES["VVV"]
    options = {"algorithm": algorithm, "start": run_plain_em(model, rows, 1)}
    for max_passes in (1, 2, 4):
        em.fit(model, rows, max_passes=max_passes, checkpoint=tmp_path, **options)
    resumed = em.fit(model, rows, checkpoint=tmp_path, **options)
    assert resumed.params == em.fit(model, rows, **options).params


def test_online_sweeps_reach_sampling_error_in_any_row_order():
    rows, labels, _ = draw_mixture_rows(100_000, 3, 3, distance=2.0)
    model = em.GaussianMixture(3)
    fit = em.fit(model, rows, algorithm=em.OnlineEM(), max_passes=5)
    sorted_fit = em.fit(model, rows[labels.argsort()], algorithm=em.OnlineEM(), max_passes=5)
    assert_params_close(sorted_fit.params, fit.params, 1e-9)
    # The true parameters are about n_params / 2 nats below the optimum.
    assert fit.log_likelihood > em.fit(model, rows).log_likelihood - fit.n_params
