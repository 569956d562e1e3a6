"""Categories, ids and copied columns stay as typed, and numbers are checked in every row."""

import datetime
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import spark_em as em
from spark_em.cli.session import open_session
from spark_em.cli.spark_errors import translate_errors
from spark_em.cli.tables.columns import ColumnRequest, ColumnType
from spark_em.cli.tables.csv_dialect import HEAD_ROW_COUNT, CsvOptions
from spark_em.cli.tables.number_formats import classify_values
from spark_em.cli.tables.reading import read_table
from spark_em.core.schema import ColumnUsage
from tests.cli.support import read_csv_directory, write_file

pytestmark = pytest.mark.classic
CODES = ["1234", "1.10", "1.1", "2e3", "2000", "12345678901234567890", "12345678901234567891"]


@pytest.fixture
def read_columns(spark, run_command):
    """Return a function that reads files as the command does, into a list for each column."""

    def read_lists(path, *names, categorical=(), fitted_levels=None, **options):
        usage = ColumnUsage((*names, *categorical), categorical=categorical)
        request = ColumnRequest(usage, fitted_levels=fitted_levels)
        with open_session(None, {}), translate_errors():
            frame = read_table(spark, str(path), request, CsvOptions(**options))
            rows = frame.collect()
        return {name: [row[index] for row in rows] for index, name in enumerate(frame.columns)}

    return read_lists


def test_codes_stay_text_in_csv_and_json(read_columns):
    csv_path = write_file("code\n" + "\n".join([*CODES, "01234", "NA"]))
    assert read_columns(csv_path, categorical=("code",)) == {"code": [*CODES, "01234", None]}
    json_path = write_file("".join(f'{{"code": {code}}}\n' for code in CODES), "data.jsonl")
    assert read_columns(json_path, categorical=("code",)) == {"code": CODES}


def test_json_numbers_that_are_copied_keep_their_text(read_columns):
    lines = [f'{{"code": {code}, "count": 3, "price": 0.1}}\n' for code in CODES]
    columns = read_columns(write_file("".join(lines), "data.jsonl"), fitted_levels={})
    assert columns == {"code": CODES, "count": [3] * 7, "price": [0.1] * 7}


def test_one_column_file_keeps_every_row(read_columns):
    grades = ["low", "high", "grade", "3", "low"] * 2
    path = write_file("grade\n" + "\n".join(grades))
    assert read_columns(path, categorical=("grade",)) == {"grade": grades}


def test_booleans_are_read_in_any_case(read_columns):
    path = write_file("x,member\nTRUE,True\nFALSE,false\nNA,\n")
    expected = [True, False, None]
    assert read_columns(path, "x", categorical=("member",)) == {"x": expected, "member": expected}


def test_iso_dates_and_times_are_parsed(read_columns):
    times = ["2024-01-01", "2024-01-01 00:00", "2024-01-01T01:00+01:00", "2024-01-01T00:00:00.0Z"]
    path = write_file("day,time\n" + "".join(f"2024-02-29,{time}\n" for time in times))
    columns = read_columns(path, "day", "time")
    assert columns["day"] == [datetime.date(2024, 2, 29)] * 4
    assert [time.timestamp() for time in columns["time"]] == [1_704_067_200] * 4


def test_dates_with_slashes_are_parsed_if_the_year_is_first(read_columns):
    columns = read_columns(write_file("day,time\n2024/02/29,2024/01/01 00:00\n"), "day", "time")
    assert columns["day"] == [datetime.date(2024, 2, 29)]
    assert columns["time"][0].timestamp() == 1_704_067_200


@pytest.mark.parametrize(
    ("value", "column_type"),
    [
        ("31/01/2024", ColumnType.DATE),
        ("1/31/24 9:30 AM", ColumnType.DATE),
        ("31.01.2024", ColumnType.DATE),
        ("2024/1/31", ColumnType.DATE),
        ("31-Jan-24", ColumnType.DATE),
        ("January 31, 2024", ColumnType.DATE),
        ("1.2.10", ColumnType.CATEGORY),
        ("May", ColumnType.CATEGORY),
        ("18-24", ColumnType.CATEGORY),
    ],
)
def test_dates_in_other_formats_are_not_taken_for_categories(value, column_type):
    request = ColumnRequest(ColumnUsage(("day",)))
    assert request.choose_type("day", classify_values([value])) is column_type


def test_dates_in_other_formats_are_rejected_unless_declared_categorical(read_columns):
    path = write_file("day,x\n01/02/2024,1\n")
    with pytest.raises(em.DataError, match='"01/02/2024", which is not a date such as 2024-01-31'):
        read_columns(path, "day")
    assert read_columns(path, categorical=("day",))["day"] == ["01/02/2024"]


def test_typographic_minus_and_full_width_digits_are_parsed(read_columns):
    path = write_file("x;y\n\u22121,5;\uff11\uff12\n\u22122e\u22121;\uff0d\uff13\n")
    assert read_columns(path, "x", "y") == {"x": [-1.5, -0.2], "y": [12, -3]}


def test_number_format_is_checked_in_every_row_of_every_file(read_columns):
    late_path = write_file("x;n\n" + "1000;1\n" * HEAD_ROW_COUNT + "1.100;1\n")
    with pytest.raises(em.DataError, match=r'"1\.100", which may have a decimal mark or'):
        read_columns(late_path, "x")
    write_file("x\tn\n1.234,5\t1\n", "parts/a.tsv")
    write_file("X\tn\n1.100\t1\n", "parts/b.tsv")
    with pytest.raises(em.DataError, match="give the --decimal mark"):
        read_columns("parts", "x")
    assert read_columns("parts", "x", decimal_mark=",")["x"] == [1234.5, 1100]


def test_row_of_totals_is_found_after_empty_values(read_columns):
    path = write_file("id,name,x\n1,a,1\n2,b,2\n,Total,3\n")
    with pytest.raises(em.DataError, match="--totals keep: ,Total,3"):
        read_columns(path, "x")
    assert read_columns(path, "x", totals="skip")["x"] == [1, 2]


@pytest.mark.parametrize("file_format", ["csv", "parquet", "jsonl"])
def test_names_match_in_any_case_across_partitions(read_columns, spark, file_format):
    for store, names in {"007": ["Spend", "Note"], "7": ["SPEND", "note"]}.items():
        path = Path(f"stores/year=2024/store={store}/0.{file_format}")
        path.parent.mkdir(parents=True)
        table = pd.DataFrame([[len(store) + 0.5, "a"]], columns=names)
        if file_format == "jsonl":
            table.to_json(path, orient="records", lines=True)
        else:
            getattr(table, f"to_{file_format}")(path, index=False)
    assert read_columns("stores", "spend", "year") == {
        "spend": [3.5, 1.5],
        "Note": ["a", "a"],
        "year": [2024, 2024],
        "store": ["007", "7"],
    }
    assert spark.conf.get("spark.sql.caseSensitive") == "false"


def test_score_of_a_row_does_not_depend_on_other_rows(run_command):
    table = pd.DataFrame({"code": ["01", "1", "1", "x"] * 5})
    em.fit(em.Mixture(em.Categorical("code"), 1), table).save("model")
    data = write_file("code,Code\n01,a\n1,b\n")
    result = run_command("score", "model", data, "--output", "out.csv")
    assert result.exit_code == 0, result.stderr
    scored = read_csv_directory("out.csv", dtype={"code": str})
    assert scored[["code", "Code"]].to_numpy().tolist() == [["01", "a"], ["1", "b"]]
    np.testing.assert_allclose(scored.log_density, np.log([0.25, 0.5]))


def test_microseconds_are_written_to_csv_and_json(run_command):
    times = pd.to_datetime(1_700_000_000_000_001 + np.arange(3), unit="us", utc=True)
    table = pd.DataFrame({"x": [0.0, 1.0, 3.0], "zoned": times, "naive": times.tz_localize(None)})
    table.to_parquet("rows.parquet")
    em.fit(em.GaussianMixture(1), table[["x"]]).save("model")
    for output in ("out.csv", "out.jsonl"):
        assert run_command("score", "model", "rows.parquet", "--output", output).exit_code == 0
    lines = "".join(map(Path.read_text, Path("out.jsonl").glob("part-*"))).splitlines()
    for scored in (read_csv_directory("out.csv"), pd.DataFrame(map(json.loads, lines))):
        for name in ("zoned", "naive"):
            assert pd.to_datetime(scored[name], utc=True).tolist() == times.tolist()
