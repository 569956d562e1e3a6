"""Fitting and scoring by the command, with its exit codes, errors and progress."""

import contextlib
import os
import pty
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from pyspark.sql import functions as F

import spark_em as em
from spark_em.cli.spark_errors import translate_errors
from spark_em.cli.tables.values import raise_data_error
from spark_em.execution.spark.session import map_arrow
from tests.cli.support import (
    FAITHFUL_LOG_LIKELIHOOD,
    FAITHFUL_PATH,
    FAITHFUL_TEXT,
    build_fit_command,
    read_csv_directory,
    write_file,
)
from tests.support import DATA, load_faithful

pytestmark = pytest.mark.classic
PROCESS_COMMAND = [sys.executable, "-m", "spark_em", *map(str, build_fit_command())]


def test_fit_and_score_read_and_write_csv_and_parquet(run_command, tmp_path):
    model_path = tmp_path / "model"
    parquet_path = tmp_path / "rows.parquet"
    output_path = tmp_path / "out"
    result = run_command(*build_fit_command(FAITHFUL_PATH, "--output", model_path))
    assert result.exit_code == 0
    assert f"log-likelihood {FAITHFUL_LOG_LIKELIHOOD}" in result.stdout
    assert "pass 1: objective" in result.stderr
    load_faithful().to_parquet(parquet_path)
    assert run_command(*build_fit_command(parquet_path, "--quiet")) == (0, result.stdout, "")

    expected = em.load(model_path).predict_proba(load_faithful())
    assert run_command("score", model_path, parquet_path, "--output", output_path).exit_code == 0
    np.testing.assert_allclose(np.stack(pd.read_parquet(output_path).probability), expected)
    assert run_command("score", model_path, FAITHFUL_PATH, "--output", "out.csv").exit_code == 0
    scored = read_csv_directory("out.csv")
    np.testing.assert_allclose(scored[["probability_0", "probability_1"]], expected)

    result = run_command("score", model_path, FAITHFUL_PATH, "--output", output_path)
    assert result.exit_code == 2
    assert "already exists" in result.stderr
    assert len(pd.read_parquet(output_path)) == 272


def test_options_are_passed_to_the_model_and_the_fit(run_command):
    counts = write_file("type,n\nAB,125\nAb,18\naB,20\nab,34\n")
    result = run_command("fit", "genetic-linkage", counts, "--column", "type", "--weights", "n")
    assert "0.62682" in result.stdout
    options = ["--start-labels", "init", "--covariance", "VEE", "--algorithm", "squarem"]
    assert "-1136.260" in run_command(*build_fit_command(DATA / "faithful.csv", *options)).stdout


def test_unconverged_fit_is_saved_and_exits_with_3(run_command):
    options = ["--algorithm", "plain", "--max-passes", 1, "--output", "model"]
    result = run_command(*build_fit_command(FAITHFUL_PATH, *options))
    assert result.exit_code == 3
    assert "NOT CONVERGED" in result.stdout
    assert "did not converge" in result.stderr
    assert run_command(*build_fit_command(FAITHFUL_PATH, "--start", "model")).exit_code == 0


def test_score_keeps_unused_columns_as_text_and_escapes_formulas(run_command):
    em.fit(em.GaussianMixture(2), load_faithful()).save("model")
    data = write_file("id,=note,eruptions,waiting\n007,=1+1,2,55\n-5,NA,4.5,80\n1e3, a b ,2,50\n")
    assert run_command("score", "model", data, "--output", "out.csv").exit_code == 0
    scored = read_csv_directory("out.csv", dtype=str, keep_default_na=False)
    assert scored[["id", "'=note", "prediction"]].to_numpy().tolist() == [
        ["007", "'=1+1", "0"],
        ["-5", "NA", "1"],
        ["1e3", " a b ", "0"],
    ]


def test_failed_score_leaves_no_output(run_command, tmp_path):
    em.fit(em.GaussianMixture(2), load_faithful()).save("model")
    result = run_command("score", "model", write_file(FAITHFUL_TEXT + "inf,1\n"), "--output", "out")
    assert result.exit_code == 2
    assert 'spark-em: column "eruptions" holds inf' in result.stderr
    assert not (tmp_path / "out").exists()


def test_unwritable_output_is_rejected_before_the_fit(run_command):
    output_path = write_file("unrelated") / "model"
    result = run_command(*build_fit_command(FAITHFUL_PATH, "--output", output_path))
    assert result.exit_code == 2
    assert "is a file" in result.stderr
    assert "loading" not in result.stderr


def test_reader_error_is_found_among_the_causes_of_a_spark_exception(spark):
    rows = spark.range(1).select(raise_data_error("invalid\nrow ", F.col("id").cast("string")))
    # Unlike `collect`, this wraps the error in two SparkExceptions.
    with pytest.raises(em.DataError, match=r"^invalid\nrow 0$"), translate_errors():
        list(rows.toLocalIterator())


def test_module_missing_on_workers_is_a_setup_error(spark):
    def import_missing_module(batches):
        raise ModuleNotFoundError("No module named 'numba.core'")

    rows = map_arrow(spark.range(1), import_missing_module, "id long")
    with pytest.raises(em.SetupError, match='Python has no "numba"'), translate_errors():
        rows.collect()


def test_missing_java_is_reported_without_a_traceback(tmp_path):
    metrics_path = tmp_path / "metrics.json"
    process = subprocess.run(
        [*PROCESS_COMMAND, "--metrics", metrics_path],
        env={"PATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 1
    assert "needs Java" in metrics_path.read_text()
    assert "Spark needs Java, and there is none on the PATH. Install Java 17" in process.stderr
    assert "Traceback" not in process.stderr


@pytest.mark.spark
def test_terminal_shows_a_status_line_instead_of_a_log():
    reader, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(
        PROCESS_COMMAND, stdout=subprocess.PIPE, stderr=terminal, env=environment
    ) as process:
        os.close(terminal)
        terminal_output = b""
        with contextlib.suppress(OSError):  # Linux signals a terminal's end of file by an error.
            while chunk := os.read(reader, 4096):
                terminal_output += chunk
        assert FAITHFUL_LOG_LIKELIHOOD.encode() in process.stdout.read()
    os.close(reader)
    erase_line = b"\x1b[2K"
    assert terminal_output.count(erase_line) > 10
    assert b"loading the rows" in terminal_output
    assert b"WARN " not in terminal_output
