"""The command with the models that read categories, formulas, sequences and further files."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import spark_em as em
from tests.cli.support import read_csv_directory, write_file
from tests.models.cases import (
    CORRELATED,
    CUSTOMERS,
    ENGLISH_GRAMMAR,
    LIFETIMES,
    SEQUENCES,
    draw_factor_rows,
    draw_herd,
    draw_scan,
    draw_sentences,
)

pytestmark = pytest.mark.classic


@pytest.fixture
def create_model(run_command):
    """Return a function that runs `fit` or `select` into `model`, and returns the summary."""

    def run_estimation(*arguments):
        result = run_command(*arguments, "--output", "model")
        assert result.exit_code == 0, result.stderr
        return result.stdout

    return run_estimation


@pytest.fixture
def compute_rows(run_command):
    """Return a function that runs a command on `model`, and returns the rows that it wrote."""

    def run_row_command(command, *arguments):
        output_directory = f"{command}.csv"
        result = run_command(command, "model", *arguments, "--output", output_directory)
        assert result.exit_code == 0, result.stderr
        return read_csv_directory(output_directory)

    return run_row_command


def test_job_selects_among_low_rank_and_other_covariances(run_command, compute_rows):
    table = CUSTOMERS[CORRELATED]
    table.to_csv("data.csv", index=False)
    job = """
        command = "select"
        model = "gaussian-mixture"
        data = "data.csv"
        k = 2
        covariance = ["diag", "low-rank"]
        rank = "1-2"
        output = "model"
    """
    result = run_command("run", write_file(job, "job.toml"))
    assert result.exit_code == 0, result.stderr
    assert result.stdout.count("diag") == 1
    expected = em.fit(em.GaussianMixture(2, covariance="low-rank", rank=2), table)
    assert em.load("model").model == expected.model
    scores = compute_rows("score", "data.csv")
    assert scores.log_density.sum() == pytest.approx(expected.log_likelihood)


def test_mixture_of_families_is_selected_and_scored(create_model, compute_rows):
    sizes = np.array(["1", "2", "3+"])[CUSTOMERS.calls % 3]
    table = CUSTOMERS[["visits", "spend", "plan"]].assign(size=sizes)
    table.assign(plan=" " + table.plan).to_csv("data.csv", index=False, sep=";", decimal=",")
    families = ["poisson:visits", "gamma:spend", "categorical"]
    create_model("select", "mixture", "data.csv", "--k", "1-2", "--family", *families)
    log_likelihood = em.load("model").log_likelihood
    assert log_likelihood == pytest.approx(em.fit(em.Mixture(families, 2), table).log_likelihood)
    assert compute_rows("score", "data.csv").log_density.sum() == pytest.approx(log_likelihood)


def test_na_among_text_categories_needs_the_option(run_command, create_model):
    write_file("id,region\n" + "1,EU\n2,NA\n3,none\n4,\n" * 5)
    command = ["fit", "mixture", "data.csv", "--k", 1, "--family", "categorical:region"]
    result = run_command(*command)
    assert result.exit_code == 2
    assert '"region" holds "NA", which may be a missing value' in result.stderr
    create_model(*command, "--na", "missing")
    assert em.load("model").levels == {"region": ("EU", "none")}
    create_model(*command, "--na", "text")
    assert em.load("model").levels == {"region": ("EU", "NA", "none")}


def test_regression_predicts_and_samples_for_new_rows(run_command, create_model, compute_rows):
    LIFETIMES.to_csv("data.csv", index=False)
    LIFETIMES[["x", "group"]].head(9).to_csv("new.csv", index=False)
    options = ["--formula", "y ~ x + group", "--lower", 2, "--log"]
    assert "group[b]" in create_model("fit", "censored-regression", "data.csv", *options)
    expected = em.load("model").predict(LIFETIMES.head(9))
    np.testing.assert_allclose(compute_rows("score", "new.csv").prediction, expected)
    assert "--like" in run_command("sample", "model", "--rows", 50).stderr
    assert compute_rows("sample", "--rows", 50, "--like", "new.csv").y.min() == 2


def test_factor_scores_are_expanded_to_columns(create_model, compute_rows):
    pd.DataFrame(draw_factor_rows()).add_prefix("x").to_csv("data.csv", index=False)
    create_model("fit", "factor-analysis", "data.csv", "--factors", 2)
    assert list(compute_rows("score", "data.csv"))[7:] == ["log_density", "scores_0", "scores_1"]


def test_sequences_are_fitted_scored_forecast_and_sampled(create_model, compute_rows):
    dates = (pd.Timestamp("2027-01-01") + pd.to_timedelta(SEQUENCES.t, "D")).dt.date
    large_ids = SEQUENCES.id + 2**60  # As doubles, these would be equal.
    SEQUENCES.assign(id=large_ids, t=dates).to_csv("data.csv", index=False)
    data = ["data.csv", "--sequence", "id", "--order", "t"]

    create_model("fit", "hidden-markov", *data, "--family", "gaussian:x", "--states", 2)
    expected = em.fit(em.HiddenMarkov(em.Gaussian("x"), 2, "id", "t"), SEQUENCES)
    scored = compute_rows("score", "data.csv")
    assert scored.log_density.sum() == pytest.approx(expected.log_likelihood)

    local_level = ["--states", 1, "--columns", "a", "--transition", 1, "--observation", 1]
    create_model("fit", "state-space", *data, *local_level)
    forecast = compute_rows("forecast", "data.csv", "--steps", 3)
    assert forecast.groupby("id").mean_0.count().tolist() == [3] * SEQUENCES.id.nunique()
    assert compute_rows("sample", "--rows", 30, "--length", 10).id.nunique() == 3


def test_mixed_model_keeps_ids_as_text_and_reads_the_pedigree(create_model, compute_rows):
    records, pedigree = draw_herd()
    formula = "y ~ x + (1 | animal)"
    expected = em.fit(em.MixedModel(formula, True, pedigree), records)
    numeric_prefix = "00" + "9" * 17  # As doubles, the ids would be equal.
    for name, table in (("data.csv", records), ("pedigree.csv", pedigree)):
        table.replace("^a", numeric_prefix, regex=True).to_csv(name, index=False, na_rep="NA")
    write_file(Path("data.csv").read_text().replace(",", ", "))

    options = ["--formula", formula, "--reml", "--pedigree", "pedigree.csv"]
    assert "heritability" in create_model("fit", "mixed-model", "data.csv", *options)
    predictions = compute_rows("score", "data.csv").prediction
    np.testing.assert_allclose(predictions, expected.predict(records), rtol=0, atol=1e-4)


def test_grammar_is_fitted_to_lines_of_text(create_model, compute_rows):
    corpus = draw_sentences(80)
    write_file("\ufeff" + "\r\n\r\n".join(corpus), "corpus.txt")
    write_file(ENGLISH_GRAMMAR, "rules.pcfg")
    create_model("fit", "grammar", "corpus.txt", "--rules", "rules.pcfg")
    fit = em.load("model")
    expected = em.fit(em.Grammar(ENGLISH_GRAMMAR), corpus)
    assert fit.log_likelihood == pytest.approx(expected.log_likelihood)
    assert compute_rows("score", "corpus.txt").parse.tolist() == fit.predict(corpus).tolist()


def test_image_is_reconstructed_from_parquet(create_model, spark, tmp_path):
    system, columns = draw_scan()
    em.detector_bins(system, **columns, spark=spark).write.parquet(str(tmp_path / "bins"))
    options = ["--shape", 6, 6, "--background", "scatter", "--report", "report.html"]
    create_model("fit", "emission-tomography", "bins", *options)
    fit = em.load("model")
    expected = em.fit(fit.model, em.detector_bins(system, **columns))
    np.testing.assert_allclose(fit.params.image, expected.params.image, rtol=1e-4)
