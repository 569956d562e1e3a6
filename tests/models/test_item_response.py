import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit

import spark_em as em
from tests.models.cases import CASES, draw_item_responses


def integrate_posteriors(params, rows):
    """Return each row's outputs, by quadrature on a fine grid."""
    grid, spacing = np.linspace(-9, 9, 1801, retstep=True)
    item_count = rows.shape[1]
    intercepts = np.nan_to_num(params.intercept.reshape(item_count, -1), nan=-np.inf)
    guessing = params.get("guessing", np.zeros(item_count))[:, None]
    logistic = expit(grid[:, None, None] * params.discrimination[:, None] + intercepts)
    grade_probabilities = -np.diff(guessing + (1 - guessing) * logistic, prepend=1, append=0)

    grades = np.nan_to_num(rows).astype(int)
    answer_probabilities = grade_probabilities[:, np.arange(item_count), grades]
    likelihoods = np.where(np.isnan(rows), 1, answer_probabilities).prod(axis=2).T
    joint = likelihoods * stats.norm.pdf(grid) * spacing
    marginals = joint.sum(axis=1)
    means = joint @ grid / marginals
    return {
        "log_density": np.log(marginals),
        "ability": means,
        "ability_error": np.sqrt(joint @ grid**2 / marginals - means**2),
    }


@pytest.mark.parametrize(
    ("model", "rows"),
    [
        CASES["2PL"],
        CASES["3PL"],
        CASES["graded"],
        (em.ItemResponse(), draw_item_responses(600, 120)[0]),
    ],
    ids=["2PL", "3PL", "graded", "120 items"],
)
def test_scores_match_the_posterior_integrals(model, rows):
    fit = em.fit(model, rows)
    scored = fit.transform(pd.DataFrame(rows[:40]))
    for name, expected in integrate_posteriors(fit.params, rows[:40]).items():
        np.testing.assert_allclose(scored[name], expected, atol=1e-4)


def test_reversed_item_has_a_negative_discrimination():
    rows, abilities = draw_item_responses(3000)
    rows[:, 2] = 1 - rows[:, 2]
    fit = em.fit(em.ItemResponse(), rows)
    assert np.sign(fit.params.discrimination).tolist() == [1, 1, -1, 1, 1, 1, 1]
    assert np.corrcoef(fit.predict(rows), abilities)[0, 1] > 0.75


def test_3pl_recovers_the_guessing_probability():
    fit = em.fit(em.ItemResponse("3PL"), draw_item_responses(60_000, 12, guessing=0.3)[0])
    z_scores = (fit.params.guessing - 0.3) / fit.standard_errors().guessing
    assert np.abs(z_scores).max() < 3.5


def test_graded_model_with_two_grades_equals_the_2pl():
    rows = draw_item_responses()[0]
    graded = em.fit(em.ItemResponse("graded"), rows + 3)
    binary = em.fit(em.ItemResponse("2PL"), rows)
    np.testing.assert_allclose(graded.params.difficulty[:, 0], binary.params.difficulty, atol=1e-5)


@pytest.mark.parametrize("form", ["1PL", "2PL"])
def test_item_with_two_failures_in_a_large_table_has_the_observed_failure_rate(form):
    rows = draw_item_responses(300_000, 24)[0]
    rows[:2, 0] = 0
    rows[2:, 0] = 1
    fit = em.fit(em.ItemResponse(form), rows)
    failure_probability = np.exp(fit.log_density([[0] + [np.nan] * 23]))
    assert failure_probability * len(rows) == pytest.approx(2, rel=0.2)


@pytest.mark.parametrize(
    ("form", "first_column", "message"),
    [
        ("2PL", 1, 'everyone passes item "0"'),
        ("Rasch", 0, 'everyone fails item "0"'),
        ("graded", 4, 'everyone gives the same answer to item "0"'),
        ("2PL", 2, '"0" holds 2 in 800 rows; an answer is 0 or 1'),
        ("graded", "agree", 'the grades of item "0".*numbers.*agree'),
        (
            "2PL",
            draw_item_responses()[0][:, 1],
            'discrimination of "0", "1" has no finite estimate',
        ),
    ],
)
def test_error_names_the_item_that_cannot_be_fitted(form, first_column, message):
    table = pd.DataFrame(draw_item_responses()[0])
    table[0] = first_column
    with pytest.raises(em.SparkEmError, match=message):
        em.fit(em.ItemResponse(form), table)
