"""The dialect and the header of a CSV file, from its head: the first rows, read on the driver."""

import codecs
import csv
import functools
import io
import itertools
import re
import tempfile
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

lazy import duckdb

from spark_em.cli.tables.number_formats import Syntax, classify_values
from spark_em.core.errors import DataError
from spark_em.core.messages import format_names

#: The limits of the head. Larger ones detect rarer formats but read more of each file.
HEAD_BYTE_COUNT = 1 << 20
HEAD_ROW_COUNT = 2000
#: Many more lines than titles take, and few enough to sniff thousands of files.
_SNIFFED_LINE_COUNT = 100
#: Ragged rows and titles must not affect the dialect; the scan rejects the former.
_SNIFF_QUERY = """
    SELECT Delimiter, Escape FROM sniff_csv(
        ?, quote = '"', comment = '', all_varchar = true, ignore_errors = true, null_padding = true
    )
"""
_DELIMITERS = ",;\t|"
_MAX_QUOTED_VALUE_COUNT = 6

type Row = tuple[str, ...]


@dataclass(frozen=True)
class CsvOptions:
    """The command's CSV options. None means that the option was not given.

    Attributes:
        totals: "skip" or "keep", for rows whose first value is a word such as "Total".
        na: "missing" or "text", for a value such as "NA" in a column of text.
    """

    delimiter: str | None = None
    decimal_mark: str | None = None
    encoding: str = "utf-8"
    totals: str | None = None
    na: str | None = None


@dataclass(frozen=True)
class CsvDialect:
    """The layout of a file. Files with equal dialects can be read by one scan.

    Attributes:
        escape: The character before a quote mark inside a quoted value.
        blank_indices: The columns without a name or a value, as after a trailing delimiter.
        title_rows: The values that are not empty, of each row above the data that the scan must
            recognize by them. See `_list_title_rows`.
        has_leading_spaces: Whether a space follows every delimiter of the header, or any
            delimiter before a quote.
        has_multiline_values: Whether a quoted value contains a line break.
    """

    delimiter: str
    escape: str
    header: Row
    blank_indices: tuple[int, ...]
    title_rows: tuple[Row, ...]
    has_leading_spaces: bool
    has_mixed_line_endings: bool
    has_multiline_values: bool

    @property
    def skips_repeated_header(self) -> bool:
        """Concatenated files repeat the header, but a single word may be a category."""
        return len(self.header) > 1


def parse_head(
    data: bytes, file_name: str, options: CsvOptions, known_names: Collection[str]
) -> tuple[CsvDialect, list[Row]] | None:
    """Return the dialect and the first data rows of a file, or None if the file is blank.

    Args:
        known_names: The columns that the command names. A row that has them is the header.
    """
    text = _decode_head(data, file_name, options.encoding)
    if not text.strip(_DELIMITERS + ' "\r\n'):
        return None
    delimiter, escape = _sniff_dialect(text)
    delimiter = options.delimiter or delimiter
    records = _parse_records(text, delimiter, escape, file_name)
    header_index = _find_header_index(records, known_names, file_name)
    header = records[header_index]
    rows = [row for row in records[header_index + 1 :] if any(row)]
    if options.delimiter is None:
        _reject_second_delimiter([header, *rows], delimiter, file_name)

    unquoted_text = re.sub('"[^"]*"', '"', text)  # Each quoted value becomes a single quote mark.
    separator = re.escape(delimiter)
    spaced_header = f"{separator} +".join(f'"?{re.escape(name)}"? *' for name in header[:3])
    has_spaced_header = len(header) > 1 and re.search(spaced_header, text) is not None
    dialect = CsvDialect(
        delimiter=delimiter,
        escape=escape,
        header=header,
        blank_indices=tuple(
            index
            for index, name in enumerate(header)
            if not name and not any(any(row[index : index + 1]) for row in rows)
        ),
        title_rows=_list_title_rows(records[: header_index + 1]),
        has_leading_spaces=has_spaced_header or bool(re.search(f'{separator} +"', unquoted_text)),
        has_mixed_line_endings=len(set(re.findall(r"\r\n?|\n", unquoted_text))) > 1,
        has_multiline_values=any("\n" in value for row in records for value in row),
    )
    return dialect, [row for row in rows if not (dialect.skips_repeated_header and row == header)]


def _list_title_rows(leading_rows: Sequence[Row]) -> tuple[Row, ...]:
    """Return `CsvDialect.title_rows`, given the rows up to and including the header.

    The scan skips the first line by its position, so that is listed only if another title equals
    it. A header is listed only if it has one column; any other is skipped wherever it occurs.
    """
    header = leading_rows[-1]
    titles = {
        index: tuple(filter(None, row[: len(header)]))
        for index, row in enumerate(leading_rows)
        if any(row) and (row != header or len(header) == 1)
    }
    later_titles = {title for index, title in titles.items() if index}
    return tuple(title for title in titles.values() if title in later_titles)


def _decode_head(data: bytes, file_name: str, encoding: str) -> str:
    """Return the complete lines at the start of `data`, without a byte-order mark."""
    is_complete = len(data) < HEAD_BYTE_COUNT
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(data, is_complete)
    except UnicodeError:
        text = None
    # UTF-16 without a byte-order mark decodes as UTF-8, with NULs from its first line on.
    if text is None or "\0" in text.partition("\n")[0]:
        raise DataError(
            f'"{file_name}" is neither Parquet nor {encoding} text; save it as CSV in UTF-8, '
            "or give its --encoding (such as windows-1252 or utf-16)"
        )
    if (nul_index := text.find("\0")) >= 0:
        line_number = text.count("\n", 0, nul_index) + 1
        raise DataError(
            f'"{file_name}" has a NUL character in line {line_number}; remove it or, if the file '
            f"is not {encoding} text, give its --encoding"
        )
    if not is_complete:
        text = text.rpartition("\n")[0] or text
    return text.removeprefix("\ufeff")


@functools.cache
def _connect_sniffer() -> duckdb.DuckDBPyConnection:
    return duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "threads": 1,
        }
    )


def _sniff_dialect(text: str) -> tuple[str, str]:
    """Return the delimiter and the escape character that DuckDB detects."""
    lines = list(itertools.islice(io.StringIO(text, newline=None), _SNIFFED_LINE_COUNT))
    while len(lines) > _SNIFFED_LINE_COUNT // 2 and "".join(lines).count('"') % 2:
        lines.pop()  # The sample must not end inside a quoted value.
    sample = "".join(lines)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "head.csv")
        path.write_text(sample, "utf-8")
        try:
            [(delimiter, escape)] = _connect_sniffer().execute(_SNIFF_QUERY, [str(path)]).fetchall()
        except duckdb.InvalidInputException:
            return ",", '"'  # The quotes are malformed, and the scan reports the row.
    # For one column, DuckDB returns any delimiter that does not occur.
    return delimiter if delimiter in sample else ",", "\\" if escape == "\\" else '"'


def _parse_records(text: str, delimiter: str, escape: str, file_name: str) -> list[Row]:
    """Return the first rows, blank ones included, with their values trimmed."""
    reader = csv.reader(
        io.StringIO(text, newline=""),
        delimiter=delimiter,
        escapechar=None if escape == '"' else escape,
        skipinitialspace=True,
    )
    try:
        rows = list(itertools.islice(reader, HEAD_ROW_COUNT))
    except csv.Error as error:
        raise DataError(
            f'"{file_name}" cannot be read as CSV at line {reader.line_num}: {error}'
        ) from None
    return [tuple(value.strip() for value in row) for row in rows]


def _reject_second_delimiter(rows: Sequence[Row], delimiter: str, file_name: str) -> None:
    """Raise a DataError if another delimiter also splits all `rows` into equally many fields."""
    for other in _DELIMITERS[1:] if delimiter == "," else "":
        counts = {"".join(row).count(other) for row in rows}
        if len(counts) == 1 and counts != {0}:
            raise DataError(
                f'the columns of "{file_name}" may be separated by {delimiter!r} or by {other!r}; '
                "give the --delimiter"
            )


def _find_header_index(records: Sequence[Row], known_names: Collection[str], file_name: str) -> int:
    """Return the index of the header: a full-width row above the first row with a number.

    DuckDB's choice is not usable: it takes a title for the header, or skips all rows above a
    ragged one.
    """
    indices = [index for index, row in enumerate(records) if any(row)]
    if not indices:
        raise DataError(f'"{file_name}" has no header in its first {HEAD_ROW_COUNT:,} lines')
    width = Counter(len(records[index]) for index in indices).most_common(1)[0][0]
    full_indices = [index for index in indices if len(records[index]) == width]
    candidates = list(
        itertools.takewhile(lambda index: not _has_number(records[index]), full_indices)
    )
    folded_names = {name.casefold() for name in known_names}
    for index in full_indices[: len(candidates) + 1] if folded_names else ():
        if folded_names <= {value.casefold() for value in records[index]}:
            return index

    first_row = records[indices[0]]
    # Without any number, a short header cannot be told from a title.
    has_short_header = candidates == full_indices and len(first_row) == width - 1 > 1
    if not candidates or has_short_header:
        problem = f"has {len(first_row)} fields and most rows have {width}"
        raise DataError(
            f'"{file_name}" has no header that fits its rows: the first row '
            f"({format_names(first_row, _MAX_QUOTED_VALUE_COUNT)}) "
            f"{'holds numbers' if len(first_row) == width else problem}. Add a row of column "
            "names, name the --columns if their names are numbers, or give the --delimiter"
        )
    if width == 1:
        return _find_single_header_index(records, candidates, file_name)

    # A title has fewer values than the header, which may lack one name (that of an index column).
    # Of the rows that have enough values, the first is the header and the others are data.
    used_width = max(sum(map(bool, records[index])) for index in full_indices)
    sufficient_count = min(max(used_width - 1, 2), used_width)
    return max(candidates, key=lambda index: min(sum(map(bool, records[index])), sufficient_count))


def _find_single_header_index(
    records: Sequence[Row], candidates: Sequence[int], file_name: str
) -> int:
    """Return the header of one column: the first row, unless a blank line sets off titles."""
    first_index = candidates[0]
    values = [row for row in records[first_index:] if any(row)]
    later_indices = [
        index
        for index in candidates[1:]
        if not any(records[index - 1]) and classify_values(records[index]) == Syntax.TEXT
    ]
    # A header does not recur, as a category after a missing value does.
    if not later_indices or values.count(records[later_indices[0]]) > 1:
        return first_index
    index = later_indices[0]
    if Syntax.TEXT in classify_values(itertools.chain(*records[index + 1 :])):
        raise DataError(
            f'the header of "{file_name}" may be "{records[first_index][0]}" or, below a title, '
            f'"{records[index][0]}"; name the column'
        )
    return index


def _has_number(row: Row) -> bool:
    return bool(classify_values(row) & Syntax.NUMBER)
