"""A logical table gives the same fit and scores from CSV and Parquet as in memory."""

import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest

import spark_em as em
from spark_em.models.catalogue import MODELS
from tests.logical_tables import (
    assert_matches_reference,
    build_table,
    draw_variants,
    list_options,
)

pytestmark = pytest.mark.classic


def write_table(table, stem, file_format):
    """Write Parquet if the table has arrays, which CSV cannot hold."""
    if file_format == "csv" and not any(map(pa.types.is_nested, table.schema.types)):
        pyarrow.csv.write_csv(table, f"{stem}.csv")
        return f"{stem}.csv"
    pyarrow.parquet.write_table(table, f"{stem}.parquet")
    return f"{stem}.parquet"


@pytest.mark.parametrize("kind", MODELS)
def test_fit_from_one_file_format_scores_the_other_and_arrow(kind, run_command):
    format_pairs = [("csv", "parquet"), ("parquet", "csv")]
    # Alternate the pairing, so that both logical types are fitted from both formats.
    if list(MODELS).index(kind) % 2:
        format_pairs.reverse()
    variants = draw_variants(kind, count=2, seed=2)
    for (fit_format, score_format), variant in zip(format_pairs, variants, strict=True):
        logical_type, fit_types, score_types = variant
        score_table = build_table(kind, logical_type, score_types)
        fit_path = write_table(build_table(kind, logical_type, fit_types), "fit", fit_format)
        score_path = write_table(score_table, "score", score_format)

        result = run_command("fit", kind, fit_path, *list_options(kind), "--output", "model")
        assert result.exit_code == 0, (variant, result.stderr)
        result = run_command("score", "model", score_path, "--output", "scored", "--overwrite")
        assert result.exit_code == 0, (variant, result.stderr)

        fit = em.load("model")
        scored = pd.read_parquet("scored", columns=["row", "log_density"]).astype({"row": int})
        assert_matches_reference(kind, logical_type, fit, scored)
        assert_matches_reference(kind, logical_type, fit, fit.transform(score_table).to_pandas())


@pytest.mark.parametrize("time_zone", [None, "Asia/Tokyo"])
def test_nanosecond_timestamps_in_parquet_keep_their_order_and_digits(
    time_zone, run_command, spark
):
    table = build_table("hidden-markov", "integer")
    ticks = 1_700_000_000_000_000_001 + table["time"].to_numpy()
    times = pa.array(ticks, pa.timestamp("ns", time_zone))
    path = write_table(table.drop_columns("time").append_column("time", times), "fit", "parquet")
    spark.conf.set("spark.sql.session.timeZone", "America/New_York")
    try:
        options = list_options("hidden-markov")
        assert run_command("fit", "hidden-markov", path, *options, "--output", "model")[0] == 0
        assert run_command("score", "model", path, "--output", "scored")[0] == 0
    finally:
        spark.conf.unset("spark.sql.session.timeZone")
    scored = pd.read_parquet("scored").sort_values("row")
    assert_matches_reference("hidden-markov", "integer", em.load("model"), scored)
    assert pd.to_datetime(scored.time).astype("int64").tolist() == ticks.tolist()


def test_nanosecond_timestamp_in_a_formula_is_a_number(run_command):
    table = build_table("mixed-model", "date", ("nanoseconds", "nanoseconds"))
    path = write_table(table, "fit", "parquet")
    options = ["--formula", "y ~ x + id", "--lower", 0, "--output", "model"]
    assert run_command("fit", "censored-regression", path, *options).exit_code == 0
    expected = em.fit(em.CensoredRegression("y ~ x + id", lower=0), table)
    assert em.load("model").terms == ["Intercept", "x", "id"]
    assert em.load("model").log_likelihood == pytest.approx(expected.log_likelihood)
