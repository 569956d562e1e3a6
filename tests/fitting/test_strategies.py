"""Each model is evaluated by one strategy, which also tells whether its rows can be resampled."""

import numpy as np
import pandas as pd
import pytest

import spark_em as em
from tests.models.cases import draw_pupils


def draw_long_sequence(step_count=9000):
    rng = np.random.default_rng(0)
    states = (rng.random(step_count) < 0.02).cumsum() % 2
    return pd.DataFrame({"x": rng.normal(3 * states), "t": np.arange(step_count)})


def test_icl_scores_split_sequences_with_their_boundary_messages():
    table = draw_long_sequence()
    candidates = [em.HiddenMarkov(em.Gaussian("x"), states, order="t") for states in (1, 2)]
    selection = em.select(candidates, table, "icl")
    best = selection.best
    expected = best.bic - 2 * np.log(best.predict_proba(table).max(axis=1)).sum()
    assert selection.rows[0]["icl"] == pytest.approx(expected, rel=1e-10)


def test_split_sequences_cannot_be_resampled():
    fit = em.fit(em.HiddenMarkov(em.Gaussian("x"), 2, order="t"), draw_long_sequence())
    with pytest.raises(em.DataError, match="the bootstrap needs 20 sequences or more"):
        fit.bootstrap(2)


def test_reduced_model_cannot_be_fitted_online():
    with pytest.raises(em.SettingError, match="independent rows, and those of a MixedModel"):
        em.fit(em.MixedModel("y ~ x + (1 | school)"), draw_pupils(), algorithm=em.OnlineEM())
