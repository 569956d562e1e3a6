"""The budgeted search: the best optima of real data, `start_count`, and the starts it reports."""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_wine
from sklearn.metrics import adjusted_rand_score

import spark_em as em
from spark_em.families.covariance_structures import CODES
from tests.support import DATA, draw_mixture_rows, load_faithful, load_reference

WINE = load_wine().data


@pytest.mark.parametrize("seed", range(3))
def test_default_fit_finds_the_species_of_crabs(seed):
    table, reference = load_reference("gmm_crabs")
    fit = em.fit(em.GaussianMixture(2), table, seed=seed)
    assert fit.log_likelihood == pytest.approx(reference["loglik"], abs=0.01)
    assert adjusted_rand_score(np.arange(200) // 100, fit.predict(table)) == 1


@pytest.mark.parametrize(
    ("rows", "covariance", "k", "expected"),
    [
        # The best of 50 to 200 starts of mclust 6.1.1, or of a start at the true classes.
        (WINE, "EEE", 3, -3170.582),
        (WINE, "VVI", 3, -3294.262),
        (WINE, "VVV", 3, -2781.244),
    ],
    ids=["wine EEE", "wine VVI", "wine VVV"],
)
def test_default_fit_reaches_best_known_optimum(rows, covariance, k, expected):
    fit = em.fit(em.GaussianMixture(k, covariance=covariance), rows)
    assert fit.log_likelihood > expected - 0.01
    assert not fit.findings


def test_latent_classes_reach_best_known_optimum():
    table, reference = load_reference("latent_class_bfi")
    fit = em.fit(em.Mixture(em.Categorical(), 6), table)
    assert fit.log_likelihood > reference["loglik"] - 0.1


def test_slowly_collapsing_run_does_not_displace_a_regular_optimum():
    counts = pd.read_csv(DATA / "rounded_diamond_tables.csv")
    fit = em.fit(em.GaussianMixture(5), np.repeat(counts["table"], counts["count"]))
    assert fit.log_likelihood > -10913.89  # The best regular optimum of 30 random starts.
    assert not fit.findings


def test_selection_among_many_structures_beats_mclust():
    candidates = [em.GaussianMixture(k, covariance=code) for k in range(1, 6) for code in CODES]
    selection = em.select(candidates, WINE)
    assert selection.best.bic <= 6849.39  # Mclust's choice: VVE with three components.
    assert selection.best.converged
    assert max(fit.passes for fit in selection.fits) < 200


def test_selection_finds_every_cluster_after_screening():
    rows, _, _ = draw_mixture_rows(900, d=2, k=6, distance=40.0, seed=3)
    candidates = [
        em.GaussianMixture(k, covariance=code) for k in range(1, 10) for code in CODES[:4]
    ]
    candidates += [em.GaussianMixture(k) for k in range(1, 10)]
    assert len(em.select(candidates, rows).best.params.weights) == 6


@pytest.mark.parametrize("start_count", [1, 2, 7, 100])
@pytest.mark.parametrize("algorithm", [None, em.DeterministicAnnealing(steps=3)], ids=repr)
def test_start_count_is_exact_and_is_saved(start_count, algorithm):
    model = em.GaussianMixture(2)
    fit = em.fit(model, load_faithful(), start_count=start_count, algorithm=algorithm)
    metrics = em.Fit.from_json(fit.to_json()).metrics()
    assert metrics["starts"] == start_count
    assert 1 <= metrics["successful_starts"] <= start_count
    assert fit.log_likelihood == pytest.approx(-1130.264, abs=1e-3)


def test_summary_counts_successful_starts():
    fit = em.fit(em.GaussianMixture(2), load_faithful(), start_count=20)
    count = fit.metrics()["successful_starts"]
    assert f"{count} of 20 starts reached this optimum" in fit.summary()
    assert "starts" not in em.fit(em.GaussianMixture(2), load_faithful(), start=fit).summary()


def test_start_count_gives_a_key_the_same_fit_as_its_rows_alone():
    table, _ = load_reference("gmm_crabs")
    expected = em.fit(em.GaussianMixture(2), table, start_count=100)
    models = em.fit(em.GaussianMixture(2), table.assign(key=1), by="key", start_count=100)
    assert em.Fit.from_json(models.model[0]).params == expected.params


def test_start_count_applies_to_each_candidate():
    candidates = [em.GaussianMixture(k) for k in (2, 3)]
    selection = em.select(candidates, load_faithful(), start_count=9)
    assert [fit.metrics()["starts"] for fit in selection.fits] == [9, 9]


@pytest.mark.parametrize("start_count", [0, -3, 2.5, "many", True, 10**9])
def test_invalid_start_count_is_rejected(start_count):
    with pytest.raises(em.SettingError, match="start_count"):
        em.fit(em.GaussianMixture(2), load_faithful(), start_count=start_count)


def test_start_count_is_rejected_with_a_complete_start():
    fit = em.fit(em.GaussianMixture(2), load_faithful())
    with pytest.raises(em.SettingError, match="start_count=5 needs a search"):
        em.fit(em.GaussianMixture(2), load_faithful(), start=fit, start_count=5)
