"""The features for scheduled jobs: job files, metrics, reports, keys and overwriting."""

import json
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import spark_em as em
from spark_em.persistence import stores
from tests.cli.support import (
    FAITHFUL_LOG_LIKELIHOOD,
    FAITHFUL_PATH,
    FAITHFUL_TEXT,
    build_fit_command,
    read_csv_directory,
    write_file,
)
from tests.support import ROOT, load_faithful

pytestmark = pytest.mark.classic
FIT_COMMAND = build_fit_command()
FIT_JOB = f'command = "fit"\nmodel = "gaussian-mixture"\ndata = "{FAITHFUL_PATH}"\nk = 2\n'
NOT_REPLACEABLE = "is not solely the output of spark-em"


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags = set()
        self.texts = []
        self.urls = []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def read_json(path):
    """Parse standard JSON, in which NaN and Infinity are invalid."""
    return json.loads(Path(path).read_text(), parse_constant=pytest.fail)


def test_example_job_files_can_be_rerun(run_command, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for _ in range(2):
        for name in ("fit", "select", "score", "sample"):
            result = run_command("run", ROOT / "conf" / "jobs" / f"{name}.toml")
            assert result.exit_code == 0, result.stderr
    output_directory = tmp_path / "output"

    metrics = read_json(output_directory / "fit.json")
    assert metrics["exit_code"] == 0
    assert metrics["rows"] == 272
    assert metrics["converged"] is True
    # The warm start is already at the optimum.
    assert metrics["history"][0] == pytest.approx(-1130.26396018, abs=1e-7)

    assert em.load(output_directory / "best").model == em.GaussianMixture(3, covariance="tied")
    assert len(read_json(output_directory / "select.json")["candidates"]) == 10
    scored = read_csv_directory(output_directory / "scored.csv")
    assert scored.prediction.value_counts().to_dict() == {0: 97, 1: 175}
    expected_means = em.load(output_directory / "geyser").sample(100_000, seed=1).mean(axis=0)
    drawn = pd.read_parquet(output_directory / "drawn")
    assert drawn.mean().tolist() == pytest.approx(expected_means)
    assert not [path for path in output_directory.iterdir() if path.name.startswith(".")]


def test_flags_override_the_job_file_and_its_spark_table_is_applied(run_command, spark):
    write_file(FIT_JOB + 'columns = "waiting"\n[spark]\nsql.custom = true\n', "job.toml")
    result = run_command("run", "job.toml", "--k", 1)
    assert result.exit_code == 0
    assert "k=1, columns=('waiting',)" in result.stdout
    assert spark.conf.get("spark.sql.custom") == "true"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FIT_JOB + "max_pases = 3", 'unknown key "max_pases"; did you mean "max_passes"?'),
        (FIT_JOB + "rows = 3", 'unknown key "rows"'),
        (FIT_JOB + 'quiet = "no"', '"quiet" in "job.toml" must be true or false'),
        (FIT_JOB + "seed = [1, 2]", '"seed" in "job.toml" must be a number or text'),
        (FIT_JOB + "max_passes = 3\nmax-passes = 4", 'has the key "max_passes" twice'),
        (
            FIT_JOB.replace("gaussian-", "gauss-"),
            'model in "job.toml" must be one of "gaussian-mixture"',
        ),
        ('command = "score"\nmodel = "m"', 'needs the key "data"'),
        ("k = ", "cannot read the job file"),
    ],
)
def test_invalid_job_file_is_rejected(run_command, text, message):
    write_file(text, "job.toml")
    result = run_command("run", "job.toml")
    assert result.exit_code == 2
    assert message in result.stderr


def test_metrics_file_records_failures(run_command):
    command = [*FIT_COMMAND, "--metrics", "metrics.json"]
    assert run_command(*command, "--columns", "depth").exit_code == 2
    metrics = read_json("metrics.json")
    assert metrics["exit_code"] == 2
    assert 'no column "depth"' in metrics["error"]
    assert run_command(*command, "--max-passes", 1, "--algorithm", "plain").exit_code == 3
    assert read_json("metrics.json")["converged"] is False


def test_json_lines_are_read_and_written(run_command, tmp_path):
    text = load_faithful().to_json(orient="records", lines=True)
    write_file(text + '\n{"eruptions": "NA", "waiting": "70"}\n', "rows.jsonl")
    summary = run_command(*build_fit_command("rows.jsonl", "--output", "model")).stdout
    assert "273 rows" in summary
    assert "missing cells: eruptions 1" in summary

    assert run_command("sample", "model", "--rows", 5, "--output", "drawn.jsonl").exit_code == 0
    [part] = (tmp_path / "drawn.jsonl").glob("part-*")
    np.testing.assert_allclose(pd.read_json(part, lines=True), em.load("model").sample(5))

    write_file(text + '{"eruptions": 3, "wai', "rows.jsonl")
    result = run_command("score", "model", "rows.jsonl")
    assert result.exit_code == 2
    assert "is not JSON" in result.stderr


def test_catalog_tables_are_read_and_written(run_command, spark):
    em.fit(em.GaussianMixture(2), load_faithful()).save("model")
    score_command = ["score", "model", FAITHFUL_PATH, "--output", "table:scored"]
    assert "wrote 272 rows" in run_command(*score_command).stdout
    fit_command = build_fit_command("table:scored", "--columns", "Eruptions", "Waiting")
    assert FAITHFUL_LOG_LIKELIHOOD in run_command(*fit_command).stdout
    assert "already exists" in run_command(*score_command).stderr
    spark.sql("drop table scored")
    assert 'no table "scored"' in run_command("score", "model", "table:scored").stderr


def test_by_fits_and_scores_a_model_for_each_key(run_command):
    table = load_faithful()
    sites = [table.assign(site="007"), table.assign(site="7"), table[:1].assign(site="x")]
    pd.concat(sites).to_csv("sites.csv", index=False)
    result = run_command(*build_fit_command("sites.csv", "--by", "site", "--output", "models"))
    assert result.exit_code == 0
    assert "3 keys, 1 failed" in result.stdout
    assert "1 distinct row" in result.stdout

    result = run_command("score", "models", "sites.csv", "--by", "site", "--output", "scored")
    assert "wrote 545 rows to scored; 1 had no model" in result.stdout
    result = run_command(*FIT_COMMAND, "--by", "waiting", "--output", "scored")
    assert NOT_REPLACEABLE in result.stderr
    totals = pd.read_parquet("scored").groupby("site").log_density.sum(min_count=1)
    np.testing.assert_allclose(totals[["007", "7", "x"]], [-1130.264, -1130.264, np.nan], atol=1e-3)


def test_overwrite_keeps_unrelated_files_and_the_previous_output_on_failure(run_command):
    def run_score(data, output):
        return run_command("score", "model", data, "--output", output, "--overwrite")

    em.fit(em.GaussianMixture(2), load_faithful()).save("model")
    em.load("model").save("other")
    assert NOT_REPLACEABLE in run_score(FAITHFUL_PATH, "other").stderr
    assert run_command("score", "model", FAITHFUL_PATH, "--output", "out").exit_code == 0
    assert run_score(write_file(FAITHFUL_TEXT + "inf,1\n"), "out").exit_code == 2
    assert len(pd.read_parquet("out")) == 272
    write_file("unrelated", "out/notes.txt")
    assert NOT_REPLACEABLE in run_score(FAITHFUL_PATH, "out").stderr


@pytest.mark.parametrize(
    "option", ["--output=m", "--report=r.html", "--metrics=m.json", "--checkpoint=c"]
)
def test_full_disk_is_detected_before_the_fit(run_command, tmp_path, option, monkeypatch):
    def raise_disk_full(file, data):
        raise OSError("No space left on device")

    monkeypatch.setattr(stores, "_write_and_sync", raise_disk_full)
    result = run_command(*FIT_COMMAND, option)
    assert result.exit_code == 2
    assert "No space left" in result.stderr
    assert "loading" not in result.stderr
    assert not list(tmp_path.iterdir())


def test_special_characters_in_names_are_preserved_and_escaped_in_the_report(run_command):
    names = ['<script>alert("x")</script> $a_$', "durée `min`.s"]
    weight_column = "n.o &amp;"
    table = load_faithful().set_axis(names, axis=1).assign(**{weight_column: 1})
    table.to_csv("rows.csv", index=False)
    options = ["--k", "1-2", "--weights", weight_column, "--output", "model", "--report", "r.html"]
    result = run_command("select", "gaussian-mixture", "rows.csv", *options)
    assert FAITHFUL_LOG_LIKELIHOOD in result.stdout

    page = ParsedPage(Path("r.html").read_text("utf-8"))
    assert set(names) <= set(page.texts)
    assert "script" not in page.tags
    assert [url.partition(",")[0] for url in page.urls] == ["data:image/png;base64"] * 2

    for command in (["score", "model", "rows.csv"], ["sample", "model", "--rows", 3]):
        output_directory = f"{command[0]}.csv"
        assert run_command(*command, "--output", output_directory).exit_code == 0
        assert list(read_csv_directory(output_directory))[:2] == names


def test_checkpoint_of_an_unconverged_run_does_not_block_the_next_run(run_command):
    options = ["--output", "model", "--checkpoint", "checkpoint", "--warm-start"]
    command = [*FIT_COMMAND, *options, "--algorithm", "plain"]
    assert run_command(*command, "--max-passes", 1).exit_code == 3
    assert run_command(*command, "--max-passes", 100).exit_code == 0
