"""Recognition of values in text: numbers with their marks, booleans, dates and missing values.

The patterns are valid in both Python and Java, so the driver and Spark apply the same rules.
"""

import re
from collections.abc import Iterable
from enum import Flag, auto
from typing import NamedTuple

#: The distance in Unicode from an ASCII character to its full-width form.
_FULL_WIDTH_OFFSET = 0xFEE0
#: Lowercase spellings of a missing value in a numeric column.
MISSING_MARKERS = ("", "na", "n/a", "#n/a", "nan", "null", "none")
BOOLEAN_LITERALS = ("false", "true")
#: ISO 8601, also with slashes. With the year first, the order is not ambiguous.
DATE_PATTERN = "[0-9]{4}[-/][0-9]{2}[-/][0-9]{2}"
#: A date and a time of day, without an offset.
LOCAL_TIME_PATTERN = DATE_PATTERN + "[Tt ][0-9]{2}:[0-9]{2}(:[0-9]{2}([.][0-9]+)?)?"
OFFSET_PATTERN = "([Zz]|[+-][0-9]{2}(:?[0-9]{2})?)"
#: The typographic minus sign and the full-width forms, with the ASCII characters they stand for.
NUMBER_CHARACTER_VARIANTS = {"\u2212": "-"} | {
    chr(ord(character) + _FULL_WIDTH_OFFSET): character for character in "0123456789+-.,"
}
_MONTH_PATTERN = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[.]?"
_OTHER_DATE_PATTERNS = (
    "[0-9]{1,2}[-/.][0-9]{1,2}[-/.][0-9]{4}",  # 31.01.2024 or 1/31/2024.
    "[0-9]{1,2}/[0-9]{1,2}/[0-9]{2}",  # 1/31/24. With other separators it may well be a code.
    "[0-9]{4}[-/.][0-9]{1,2}[-/.][0-9]{1,2}",  # 2024/1/31.
    f"[0-9]{{1,2}}[- ]{_MONTH_PATTERN}[- ]([0-9]{{2}}){{1,2}}",  # 31 jan 2024 or 31-jan-24.
    f"{_MONTH_PATTERN} [0-9]{{1,2}},? [0-9]{{4}}",  # january 31, 2024.
)
_OTHER_DATE = re.compile(f"({'|'.join(_OTHER_DATE_PATTERNS)})(,? [0-9]{{1,2}}:[0-9]{{2}}.*)?")
_DECIMAL_MARKS = ".,"
#: Period, comma, apostrophe, space, no-break space and narrow no-break space.
_THOUSANDS_SEPARATORS = ".,' \u00a0\u202f"
#: Nonzero digits do not affect a value's syntax, so masking them leaves few values to classify.
_DIGIT_MASK = str.maketrans("23456789", "11111111")
_TO_ASCII = str.maketrans(NUMBER_CHARACTER_VARIANTS)


class Syntax(Flag):
    """The forms that occur among some values. A missing value has none."""

    TEXT = auto()
    BOOLEAN = auto()
    #: ISO 8601, without and with a time of day.
    DATE = auto()
    TIMESTAMP = auto()
    #: Text that looks like a date in another format, such as 01/02/2024. It is never parsed.
    OTHER_DATE = auto()
    #: The marker "none", which is a level in a categorical column.
    NONE = auto()
    #: An integer that a double holds exactly, without leading zeros; also as in "3.0".
    INTEGER = auto()
    #: An integer of 16 digits or more.
    LONG_INTEGER = auto()
    OTHER_NUMBER = auto()
    #: A number that is valid only with a decimal point, or only with a decimal comma.
    DECIMAL_POINT = auto()
    DECIMAL_COMMA = auto()
    #: A number that certainly has a thousands separator.
    GROUPED = auto()

    NUMBER = INTEGER | LONG_INTEGER | OTHER_NUMBER


class NumberFormat(NamedTuple):
    """How a file writes numbers.

    Attributes:
        ambiguous_marks: The marks for which a number such as 1.234 or 1,234 is an error.
    """

    decimal_mark: str
    ambiguous_marks: str

    @property
    def thousands_separators(self) -> str:
        return _THOUSANDS_SEPARATORS.replace(self.decimal_mark, "")

    @property
    def plain_pattern(self) -> str:
        """A number without thousands separators. Java's own parser would read `1d` as 1."""
        mark = f"[{self.decimal_mark}]"
        mantissa = f"([0-9]+({mark}[0-9]*)?|{mark}[0-9]+)"
        return f"[+-]?({mantissa}([eE][+-]?[0-9]+)?|(?i:inf|infinity))"

    @property
    def grouped_pattern(self) -> str:
        groups = f"([{self.thousands_separators}])[0-9]{{3}}(\\1[0-9]{{3}})*"
        return f"[+-]?[1-9][0-9]{{0,2}}{groups}([{self.decimal_mark}][0-9]+)?"

    @property
    def ambiguous_pattern(self) -> str:
        mark = f"[{self.ambiguous_marks}]" if self.ambiguous_marks else "(?!)"
        return f"[+-]?[1-9][0-9]{{0,2}}{mark}[0-9]{{3}}"


_FORMATS_BY_SYNTAX = {
    Syntax.DECIMAL_POINT: NumberFormat(".", ""),
    Syntax.DECIMAL_COMMA: NumberFormat(",", ""),
}
_AMBIGUOUS_NUMBER = re.compile(NumberFormat(".", _DECIMAL_MARKS).ambiguous_pattern)
_INTEGER = re.compile(r"-?(0|[1-9][0-9]{0,14})([.,]0)?")
_LONG_INTEGER = re.compile(r"-?[1-9][0-9]{15,}")


def classify_values(values: Iterable[str]) -> Syntax:
    """Return the forms that occur in `values`."""
    syntax = Syntax(0)
    for value in {value.translate(_DIGIT_MASK) for value in values}:
        syntax |= _classify_value(value.translate(_TO_ASCII).strip().lower())
    return syntax


def infer_number_format(
    syntax: Syntax, decimal_mark: str | None, expects_comma: bool = False
) -> NumberFormat:
    """Return the format of a file whose first numbers have `syntax`.

    Args:
        decimal_mark: The value of `--decimal`, if it was given.
        expects_comma: Whether semicolons or other files suggest decimal commas. A period is then
            not assumed to be the decimal mark.
    """
    if decimal_mark is not None:
        return NumberFormat(decimal_mark, "")
    for mark_syntax, number_format in _FORMATS_BY_SYNTAX.items():
        if mark_syntax in syntax:
            other_mark = _DECIMAL_MARKS.replace(number_format.decimal_mark, "")
            ambiguous_marks = "" if Syntax.GROUPED in syntax else other_mark
            return NumberFormat(number_format.decimal_mark, ambiguous_marks)
    return NumberFormat(".", _DECIMAL_MARKS if expects_comma else ",")


def _classify_value(value: str) -> Syntax:
    if value in MISSING_MARKERS:
        return Syntax.NONE if value == "none" else Syntax(0)
    if value in BOOLEAN_LITERALS:
        return Syntax.BOOLEAN
    if re.fullmatch(DATE_PATTERN, value):
        return Syntax.DATE
    if re.fullmatch(f"{LOCAL_TIME_PATTERN}{OFFSET_PATTERN}?", value):
        return Syntax.TIMESTAMP
    if _AMBIGUOUS_NUMBER.fullmatch(value):
        return Syntax.OTHER_NUMBER

    readings = []
    for mark_syntax, number_format in _FORMATS_BY_SYNTAX.items():
        if re.fullmatch(number_format.plain_pattern, value):
            readings.append(mark_syntax)
        elif re.fullmatch(number_format.grouped_pattern, value):
            readings.append(mark_syntax | Syntax.GROUPED)
    if not readings:
        return Syntax.OTHER_DATE if _OTHER_DATE.fullmatch(value) else Syntax.TEXT
    format_syntax = readings[0] if len(readings) == 1 else Syntax(0)
    if _INTEGER.fullmatch(value):
        return format_syntax | Syntax.INTEGER
    if _LONG_INTEGER.fullmatch(value):
        return Syntax.LONG_INTEGER
    return format_syntax | Syntax.OTHER_NUMBER
