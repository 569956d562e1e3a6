"""Compares an updated fit with the fit to all rows."""

import numpy as np
import pandas as pd
import pytest

import spark_em as em
from tests.models.cases import (
    ENGLISH_GRAMMAR,
    draw_customers,
    draw_lifetimes,
    draw_sentences,
    draw_sequences,
)
from tests.support import draw_mixture_rows

GAUSSIAN = em.GaussianMixture(3)
ROWS, LABELS, _ = draw_mixture_rows(20_000, distance=2.0)
SEQUENCES = pd.concat(draw_sequences(seed).eval(f"id = id + {100 * seed}") for seed in range(8))
PROBLEMS = {
    "gaussian": (GAUSSIAN, pd.DataFrame(ROWS)),
    "mixed families": (
        em.Mixture([em.Poisson("visits"), em.Categorical("plan"), em.Gamma("spend")], 2),
        draw_customers(5000, missing=0.1)[0],
    ),
    "censored": (em.CensoredRegression("y ~ x + group", upper=5, log=True), draw_lifetimes(5000)),
    "markov": (em.HiddenMarkov(em.Gaussian("x"), 2, "id", "t"), SEQUENCES),
    "grammar": (em.Grammar(ENGLISH_GRAMMAR), pd.DataFrame({"sentence": draw_sentences(2000)})),
}


def compute_likelihood_deficit(fit, rows):
    return em.fit(fit.model, rows, start=fit).log_likelihood - fit.log_density(rows).sum()


@pytest.mark.parametrize(("model", "rows"), PROBLEMS.values(), ids=PROBLEMS)
def test_updates_match_the_full_fit_within_sampling_error(model, rows):
    first, *rest = (part for _, part in rows.groupby(np.asarray(rows.get("id", rows.index)) % 5))
    fit = em.fit(model, first)
    initial_deficit = compute_likelihood_deficit(fit, rows)
    for part in rest:
        fit = fit.update(part)
    assert compute_likelihood_deficit(fit, rows) < min(0.05 * fit.n_params, initial_deficit / 20)
    assert fit.record.data.previous_weight + fit.n_observations == len(rows)
    assert fit.log_likelihood == pytest.approx(fit.log_density(rest[-1]).sum())


def test_single_cluster_and_single_row_batches_have_proportional_effect():
    is_new = (np.arange(len(ROWS)) >= 10_000) & (LABELS == 0)
    fit = em.fit(GAUSSIAN, ROWS[:10_000])
    assert (
        compute_likelihood_deficit(
            fit.update(ROWS[is_new]), np.vstack([ROWS[:10_000], ROWS[is_new]])
        )
        < 1.5
    )
    single_row_update = fit.update([[ROWS[-1, 0], np.nan, np.nan]])
    np.testing.assert_allclose(single_row_update.params.means, fit.params.means, atol=3e-3)


def test_keep_downweights_previous_rows_across_saves():
    model = em.GaussianMixture(1)
    rows = ROWS[:1000, 0]
    fit = em.Fit.from_json(em.fit(model, rows).update(rows + 10, keep=0.25).to_json())
    assert fit.params.means[0, 0] == pytest.approx(rows.mean() + 8, abs=0.01)
    assert fit.update(rows).params.means[0, 0] == pytest.approx(rows.mean() + 1e4 / 2250, abs=0.03)
    with pytest.raises(em.SettingError, match="no longer has all its rows"):
        fit.standard_errors(rows)


@pytest.mark.classic
def test_updater_counts_a_replayed_batch_once(spark, tmp_path):
    table = pd.DataFrame(ROWS).add_prefix("x")
    (tmp_path / "in").mkdir()
    for part in (1, 2, 3):
        table[5000 * part :][:5000].to_parquet(tmp_path / "in" / f"{part}.parquet")
    first = em.fit(GAUSSIAN, table[:5000])

    def run_stream():
        reader = spark.readStream.schema("x0 double, x1 double, x2 double")
        rows = reader.option("maxFilesPerTrigger", 1).parquet(str(tmp_path / "in"))
        updater = em.Updater(first, tmp_path / "model")
        writer = rows.writeStream.foreachBatch(updater)
        writer = writer.option("checkpointLocation", str(tmp_path / "progress"))
        writer.trigger(availableNow=True).start().awaitTermination()
        return updater.fit

    fit = run_stream()
    assert (fit.record.data.previous_weight, fit.record.data.batch_id) == (15_000, 2)
    assert compute_likelihood_deficit(fit, table) < 1.5
    for commit_file in ("2", ".2.crc"):
        (tmp_path / "progress" / "commits" / commit_file).unlink()
    assert run_stream().to_json() == fit.to_json()
    assert (tmp_path / "progress" / "commits" / "2").exists()


def test_update_weights_a_mostly_missing_column_by_its_observed_count(tmp_path):
    rng = np.random.default_rng(0)
    model = em.GaussianMixture(1, covariance="diag")
    rows = rng.normal(size=(1000, 2))
    rows[20:900, 1] = np.nan
    rows[900:, 1] += 3
    em.fit(model, rows[:800]).update(rows[800:900]).save(tmp_path)
    updater = em.Updater(em.load(tmp_path), tmp_path)
    updater(rows[900:], 0)
    np.testing.assert_allclose(updater.fit.params.means[0], np.nanmean(rows, axis=0), atol=0.03)


def test_fit_with_aliased_terms_is_a_start_for_rows_that_identify_them():
    rows = draw_lifetimes().assign(z=np.random.default_rng(1).normal(size=500))
    model = em.CensoredRegression("y ~ x + z", upper=5)
    aliased_rows = rows.assign(z=2 * rows.x)
    start = em.fit(model, aliased_rows)
    assert em.fit(model, aliased_rows, start=start).terms == start.terms == ["Intercept", "x"]
    actual = em.fit(model, rows, start=start).params.coefficients
    np.testing.assert_allclose(actual, em.fit(model, rows).params.coefficients, atol=1e-5)
