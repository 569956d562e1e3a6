"""Detection of a CSV file's dialect and header, which needs no Spark session."""

import csv
import io
import random

import pytest

import spark_em as em
from spark_em.cli.tables.csv_dialect import CsvOptions, parse_head


def parse_text(text, known_names=()):
    return parse_head(text.encode(), "data.csv", CsvOptions(), known_names)


@pytest.mark.parametrize("seed", range(60))
def test_rows_written_by_the_csv_module_are_recovered(seed):
    rng = random.Random(seed)
    delimiter = rng.choice(",;\t|")
    words = ["plain", "a;b;c;d;e;f", "x, y", 'say "hi"', "two\nlines", "a|b", "#1", "it's", ""]
    numbers = rng.choice([["1", "2.5", "-3.25"], ["1", "2,5", "-3,25"]])
    pools = [numbers, *rng.choices([numbers, words], k=rng.randint(1, 4))]
    header = tuple(f"c{index}" for index in range(len(pools)))
    rows = [tuple(map(rng.choice, pools)) for _ in range(rng.choice([5, 30, 300]))]
    buffer = io.StringIO()
    buffer.write(rng.choice(["", "", "Sales report\n\n", "Sales\nby region\n"]))
    csv.writer(buffer, delimiter=delimiter, lineterminator="\n").writerows([header, *rows])

    dialect, parsed_rows = parse_text(buffer.getvalue())
    assert (dialect.delimiter, dialect.header, parsed_rows) == (delimiter, header, rows)


@pytest.mark.parametrize(
    ("text", "known_names", "header", "row_count"),
    [
        ("grade\nlow\nhigh\n3\nlow\n", (), ("grade",), 4),
        ("grade\n\nlow\nhigh\nlow\n", (), ("grade",), 3),
        ("grade\ngrade\nlow\n", ("grade",), ("grade",), 2),
        ("x\n<5\n1\n2\n", (), ("x",), 3),
        ("Report\n\nx\n1\n2\n", (), ("x",), 2),
        ("Report\ngrade\nlow\n3\n", ("Grade",), ("grade",), 2),
        ("Report,,\n,,\na,b,c\n1,2,3\n", (), ("a", "b", "c"), 1),
        (",a,b\nx,y,z\n0,1,2\n", (), ("", "a", "b"), 2),
        ("id,2020,2021\na,1,2\n", ("2020", "2021"), ("id", "2020", "2021"), 1),
    ],
)
def test_header_is_found_and_no_row_is_dropped(text, known_names, header, row_count):
    dialect, rows = parse_text(text, known_names)
    assert (dialect.header, len(rows)) == (header, row_count)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mass, kg;size, cm\n1,5;2,5\n3,5;4,5\n", "may be separated by ',' or by ';'"),
        ("Report\n\ngrade\nlow\nhigh\n", 'may be "Report" or, below a title, "grade"'),
        ("a,b\nr,x,y\ns,z,w\n", "has 2 fields and most rows have 3"),
        ("a,b\n1,x\n2,y\0\n", "has a NUL character in line 3"),
        ("a\0,\0b\0\n\0", "is neither Parquet nor utf-8 text"),
        ("id,2020\na,1\n", "holds numbers"),
    ],
)
def test_ambiguous_head_is_rejected_with_the_cause(text, message):
    with pytest.raises(em.DataError, match=message):
        parse_text(text)
