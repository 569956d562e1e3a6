"""The command's inference of CSV dialects, and its rejection of ambiguous or malformed files."""

import gzip
import re

import pytest

import spark_em as em
from spark_em.cli.tables.csv_dialect import HEAD_ROW_COUNT
from tests.cli.support import FAITHFUL_LOG_LIKELIHOOD, build_fit_command, write_file
from tests.cli.support import FAITHFUL_TEXT as TEXT
from tests.support import assert_params_close, load_faithful

pytestmark = pytest.mark.classic
HEADER, BODY = TEXT.split("\n", 1)
GERMAN_TEXT = TEXT.replace(",", ";").replace(".", ",")
SPARSE_GERMAN_TEXT = GERMAN_TEXT.replace("\n", "\n\n;\n", 9)

DIALECTS = {
    "semicolons and decimal commas": GERMAN_TEXT,
    "tabs": TEXT.replace(",", "\t"),
    "byte-order mark and CRLF": "\ufeff" + TEXT.replace("\n", "\r\n"),
    "titles": "Old Faithful\nexported 2020, by hand, twice\n\n" + TEXT,
    "padded title and empty rows": f"Old Faithful;\n;\n{SPARSE_GERMAN_TEXT};\n",
    "letter case and spaces": TEXT.upper().replace(",", " , "),
    "quotes": "".join('"' + line.replace(",", '","') + '"\n' for line in TEXT.splitlines()),
    "mixed line endings": TEXT.replace("\n", "\r\n", 100),
    "trailing delimiters": TEXT.replace("\n", ",\n"),
    "multiline values": HEADER + ",note\n" + BODY.replace("\n", ',"a, ""b""\nc"\n'),
}

INVALID_FILES = {
    "no header": (BODY, "no header"),
    "Java literal": (TEXT + "1d,70\n", 'column "eruptions" holds "1d"'),
    "inconsistent decimal mark": (TEXT + '"1,5",70\n', '"1,5", which is not a number with the'),
    "brackets": (TEXT + "(1.5),70\n", '"(1.5)", which is not a number such as -1234.5'),
    "infinity": (TEXT + "-inf,70\n", 'column "eruptions" holds -inf in 1 row'),
    "long row": (TEXT + "3,70,1\n", "without exactly the header's 2 fields: 3,70,1"),
    "short row": (TEXT + "3\n", "without exactly the header's 2 fields: 3"),
    "ambiguous mark": ("a;b\n1.234;5\n2.500;6\n", '"1.234", which may have a decimal mark'),
    "text column": (TEXT.replace("\n", ",x\n"), 'column "x" holds string'),
    "index column": (load_faithful().to_csv(), "has no name and may be an index"),
    "duplicate name": (TEXT.replace("waiting", "eruptions"), '2 columns called "eruptions"'),
    "only a header": (HEADER, "the data has no rows"),
    "empty": ("", "is empty"),
}


@pytest.mark.parametrize("content", DIALECTS.values(), ids=DIALECTS)
def test_every_dialect_gives_the_same_model(run_command, content):
    data = write_file(content, "my [data].csv")
    options = ["--columns", "eruptions", "waiting", "--output", "model"]
    result = run_command(*build_fit_command(data, *options))
    assert result.exit_code == 0, result.stderr
    expected = em.fit(em.GaussianMixture(2), load_faithful())
    assert_params_close(em.load("model").params, expected.params, 0)


@pytest.mark.parametrize(("content", "message"), INVALID_FILES.values(), ids=INVALID_FILES)
def test_invalid_file_is_rejected_with_the_cause(run_command, tmp_path, content, message):
    result = run_command(*build_fit_command(write_file(content), "--quiet", "--output", "model"))
    assert result.exit_code == 2
    assert result.stdout == ""
    assert message in result.stderr
    assert len(result.stderr.splitlines()) == 1
    assert not (tmp_path / "model").exists()


def test_directory_is_matched_by_column_name_and_skips_no_file(run_command, tmp_path):
    table = load_faithful()
    write_file(gzip.compress(table[:100].to_csv(index=False).encode()), "parts/a.csv.gz")
    write_file(table[["waiting", "eruptions"]][100:].to_csv(index=False), "parts/b.csv")
    command = build_fit_command(tmp_path / "parts")
    assert f"log-likelihood {FAITHFUL_LOG_LIKELIHOOD}" in run_command(*command).stdout

    for name in ("_c.csv", "2024/c.csv", "_delta_log/0.json"):
        path = write_file(TEXT, f"parts/{name}")
        assert re.search(f"would skip .*{name}|Delta", run_command(*command).stderr)
        path.unlink()
    (tmp_path / "parts" / "_delta_log").rmdir()

    write_file("waiting,other\n1,2\n", "parts/c.csv")
    assert 'c.csv" has the columns "waiting", "other"' in run_command(*command).stderr


@pytest.mark.parametrize("encoding", ["windows-1252", "utf-16"])
def test_encoding_other_than_utf8_needs_the_option(run_command, encoding):
    command = build_fit_command(write_file(TEXT.replace("waiting", "durée").encode(encoding)))
    assert "give its --encoding" in run_command(*command).stderr
    summary = run_command(*command, "--encoding", encoding).stdout
    assert FAITHFUL_LOG_LIKELIHOOD in summary
    assert "durée" in summary


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (["1,234.5", "2,000", "7.25"], []),
        (["1.234,5", "2.000", "7,25"], []),
        (["1\u00a0234,5", "2\u00a0000", "7,25"], []),
        (["1'234.5", "2'000", "7.25"], []),
        (["1234,5", "2.000", "7,25"], ["--decimal", ","]),
    ],
)
def test_unambiguous_thousands_separators_are_parsed(run_command, values, options):
    data = write_file("id;x\n" + "".join(f"a;{value}\n" for value in values))
    run_command(*build_fit_command(data, "--columns", "x", "--output", "model", *options, k=1))
    assert em.load("model").params.means.item() == pytest.approx(3241.75 / 3)


def test_row_of_totals_needs_the_option(run_command):
    command = build_fit_command(write_file("id,x\na,1\nb,2\nTotal,3\n"), "--columns", "x", k=1)
    expected_error = "may be a sum of other rows; give --totals skip, or --totals keep: Total,3"
    assert expected_error in run_command(*command).stderr
    assert "2 rows" in run_command(*command, "--totals", "skip").stdout
    assert "3 rows" in run_command(*command, "--totals", "keep").stdout


LONG_BODY = "".join(f"city {index},{index % 7}\n" for index in range(HEAD_ROW_COUNT + 100))
FILES_WITH_A_TITLE_AS_DATA = {
    "in the head": "Sales,\nOslo,\ncity,x\nRome,1\nOslo,\nBern,2\n",
    "beyond the head": f"Sales,\nOslo,\ncity,x\n{LONG_BODY}Oslo,\n",
    "unpadded title": "Sales\nOslo\ncity,x\nRome,1\nBern,2\nNice,4\nOslo,\n",
    "after an empty line": f"\nOslo,\ncity,x\n{LONG_BODY}Oslo,\n",
}


@pytest.mark.parametrize(
    "content", FILES_WITH_A_TITLE_AS_DATA.values(), ids=FILES_WITH_A_TITLE_AS_DATA
)
def test_data_row_that_equals_a_title_is_rejected(run_command, tmp_path, content):
    write_file(content.rpartition("Oslo,\n")[0], "parts/a.csv")
    write_file(content, "parts/b c.csv")
    result = run_command(*build_fit_command(tmp_path / "parts", "--columns", "x", k=1))
    assert result.exit_code == 2
    assert 'b c.csv" has the row "Oslo" both above and below its header' in result.stderr


def test_category_that_equals_a_header_below_a_title_is_rejected(run_command):
    data = write_file("Report\n\ngrade\nlow\ngrade\nhigh\n")
    result = run_command("fit", "mixture", data, "--k", 1, "--family", "categorical:grade")
    assert 'has the row "grade" both as its header and below it' in result.stderr


@pytest.mark.parametrize(
    ("content", "row_count"),
    [
        (f"Oslo,\nSales,\ncity,x\n{LONG_BODY}Oslo,\ncity , x\n", HEAD_ROW_COUNT + 101),
        ("\n-,\nSales,\n-,\n,\n,,Draft\ncity,x\na,1\n,\nb,2\nc,4\nd,5\n", 4),
        (",city,x\n0,a,1\ncity,x,2\n,city,x\n1,b,4\n", 3),
    ],
    ids=["row equals the first line", "repeated titles", "repeated header without a name"],
)
def test_only_titles_and_headers_are_skipped(run_command, content, row_count):
    result = run_command(*build_fit_command(write_file(content), "--columns", "x", k=1))
    assert f"\n{row_count:,} rows;" in result.stdout, result.stderr


def test_categories_without_rows_are_reported_as_no_rows(run_command):
    data = write_file("city,x\n")
    result = run_command("fit", "mixture", data, "--k", 1, "--family", "categorical:city")
    assert "the data has no rows" in result.stderr


def test_missing_values_are_counted(run_command):
    data = write_file(TEXT + "NA,70\n3.5,\n2.0,n/a\n")
    summary = run_command(*build_fit_command(data)).stdout
    assert "275 rows" in summary
    assert "missing cells: eruptions 1, waiting 2" in summary


@pytest.mark.parametrize("later_value", ["z", 'z"'])
def test_unclosed_quote_is_rejected(run_command, later_value):
    data = write_file(f'a,b,c\n1,2,x\n3,4,"about\n5,6,y\n7,8,{later_value}\n9,1,w\n')
    result = run_command(*build_fit_command(data, "--columns", "a", "b"))
    assert "a quote that is not closed" in result.stderr


def test_truncated_gzip_file_exits_with_2(run_command):
    data = write_file(gzip.compress(TEXT.encode())[:200], "truncated.csv.gz")
    result = run_command(*build_fit_command(data))
    assert result.exit_code == 2
    assert "Unexpected end of input" in result.stderr
