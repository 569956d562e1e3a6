"""A fit as text, and as a dict of metrics."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from spark_em.core.fit_record import FitRecord, StartCounts
from spark_em.core.messages import format_count
from spark_em.core.settings import Json
from spark_em.core.tables import Table

#: Significant digits of a number in a table, unless its row needs more.
_MIN_DIGITS = 5
#: Enough to identify any float64.
_MAX_DIGITS = 17
#: The significant digits shown of the difference between a row's largest and smallest number.
_RANGE_DIGITS = 3
#: Magnitudes in this range get no exponent. Above it, float64 cannot resolve the first decimal.
_MIN_FIXED_POINT = 1000
_MAX_FIXED_POINT = 1e15


class Text(str):
    """A string that a notebook or a REPL displays without quotes and escapes."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


class HeaderLine(NamedTuple):
    """A line above the tables. The HTML page highlights it if `is_warning`."""

    text: str
    is_warning: bool = False


def format_summary(record: FitRecord) -> Text:
    """Return the settings, the header lines and the tables of parameters."""
    header = [repr(record.settings), *(line.text for line in build_header_lines(record))]
    tables = map(format_table, record.describe_params())
    return Text("\n\n".join(["\n".join(header), *tables]))


def build_header_lines(record: FitRecord) -> list[HeaderLine]:
    """Return the lines that describe the data, the convergence and the goodness of fit."""
    if not record.data.row_count:
        return [HeaderLine("parameters as given, not fitted here")]
    estimate = record.estimate
    criteria = (
        f"log-likelihood {estimate.log_likelihood:.3f}, "
        f"{format_count(record.parameter_count, 'parameter')}, "
        f"AIC {record.aic:.3f}, BIC {record.bic:.3f}"
    )
    return [
        HeaderLine(_format_status(record), is_warning=not estimate.converged),
        HeaderLine(criteria),
        *map(HeaderLine, _list_notes(record)),
        *(
            HeaderLine(_remove_control_characters(finding.message), is_warning=True)
            for finding in estimate.findings
        ),
    ]


def _format_status(record: FitRecord) -> str:
    data = record.data
    rows = format_count(data.row_count, "row")
    if record.layout.weights is not None:
        rows += f" of total weight {data.total_weight:,.10g}"
    if data.previous_weight:
        rows += f", added to earlier ones of weight {data.previous_weight:,.10g}"
    pass_count = record.estimate.pass_count
    passes = "1 pass" if pass_count == 1 else f"{pass_count:,} passes"
    status = "converged in" if record.estimate.converged else "NOT CONVERGED after"
    return f"{rows}; {status} {passes}"


def _format_start_counts(counts: StartCounts) -> str:
    starts = format_count(counts.total, "start")
    if counts.successful:
        return f"{counts.successful:,} of {starts} reached this optimum"
    return f"local moves reached this optimum, which none of {starts} did"


def _list_notes(record: FitRecord) -> list[str]:
    """Return the lines on the search, missing values, fixed parameters, labels and weights."""
    notes = []
    if (start_counts := record.estimate.start_counts) and start_counts.total > 1:
        notes.append(_format_start_counts(start_counts))
    missing_counts = [
        f"{_remove_control_characters(name)} {count:,}"
        for name, count in _map_missing_counts(record).items()
        if count
    ]
    if missing_counts:
        notes.append(f"missing cells: {', '.join(missing_counts)}")
    if record.fixed_names:
        notes.append(f"fixed: {', '.join(record.fixed_names)}")
    if (labels := record.layout.labels) is not None:
        assignments = (f"{index} = {level}" for index, level in enumerate(labels.levels))
        notes.append(f"components by label: {', '.join(assignments)}")
    if record.data.weight_scale > 1:
        notes.append("AIC and BIC use the weights scaled to sum to the number of rows")
    if collapsed := record.estimate.collapsed_components:
        notes.append(f"collapsed components: {', '.join(map(str, collapsed))}")
    return notes


def _map_missing_counts(record: FitRecord) -> dict[str, int]:
    return dict(zip(record.layout.feature_names, record.data.missing_counts, strict=True))


def build_metrics(record: FitRecord, encoded_settings: Json) -> dict[str, Json]:
    """Return the metrics as JSON's types. `encoded_settings` is the stored form of the settings."""
    estimate = record.estimate
    start_counts = estimate.start_counts or StartCounts(0, 0)
    return {
        "model": record.settings.kind,
        "settings": encoded_settings,
        "rows": record.data.row_count,
        "weight": record.data.total_weight,
        "missing_cells": _map_missing_counts(record),
        "converged": bool(estimate.converged),
        "passes": estimate.pass_count,
        "starts": start_counts.total,
        "successful_starts": start_counts.successful,
        "log_likelihood": estimate.log_likelihood,
        "n_params": record.parameter_count,
        "aic": record.aic,
        "bic": record.bic,
        "collapsed": estimate.collapsed_components,
        "findings": [{"code": item.code, "message": item.message} for item in estimate.findings],
        "history": estimate.history.tolist(),
    }


def format_table(table: Table) -> str:
    """Return `table` in aligned columns: to the left if the first row holds text there."""
    table = table.truncate_rows()
    rows = [format_row(row) for row in (table.header, *table.rows)]
    widths = [
        max(len(row[index]) for row in rows if index < len(row))
        for index in range(max(map(len, rows)))
    ]
    first_row = table.rows[0] if table.rows else ()
    text_columns = {index for index, value in enumerate(first_row) if isinstance(value, str)}
    lines = [table.title]
    for row in rows:
        padded = [
            text.ljust(widths[index]) if index in text_columns else text.rjust(widths[index])
            for index, text in enumerate(row)
        ]
        lines.append(f"  {'  '.join(padded)}".rstrip())
    return "\n".join(lines)


def format_row(row: Sequence[object]) -> list[str]:
    """Return each value as text, with enough digits to distinguish the row's numbers."""
    digit_count = _count_required_digits(row)
    return [_format_value(value, digit_count) for value in row]


def _count_required_digits(row: Sequence[object]) -> int:
    numbers = [value for value in row if isinstance(value, float) and math.isfinite(value)]
    value_range = max(numbers) - min(numbers) if numbers else 0.0
    if not value_range > 0:
        return _MIN_DIGITS
    common_digit_count = math.ceil(math.log10(max(map(abs, numbers)) / value_range))
    return min(max(common_digit_count + _RANGE_DIGITS, _MIN_DIGITS), _MAX_DIGITS)


def _format_value(value: object, digit_count: int) -> str:
    if value is None:
        return ""
    if not isinstance(value, float):
        return _remove_control_characters(str(value))
    if _MIN_FIXED_POINT <= abs(value) < _MAX_FIXED_POINT:
        decimal_count = max(digit_count - 1 - int(math.log10(abs(value))), 1)
        return f"{value:.{decimal_count}f}"
    return f"{value:#.{digit_count}g}"


def _remove_control_characters(text: str) -> str:
    """Replace them by spaces: names come from users' files, and may hold terminal escapes."""
    return "".join(character if character.isprintable() else " " for character in text)
