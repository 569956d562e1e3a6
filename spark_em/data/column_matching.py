"""Finding the columns of a fit in another table, to score its rows or to update the fit."""

from collections.abc import Sequence
from dataclasses import replace

from spark_em.core.capabilities import get_conditioning
from spark_em.core.errors import DataError
from spark_em.core.fields import Coded, Field, Numeric
from spark_em.core.fit_record import FitRecord
from spark_em.core.layout import Layout
from spark_em.core.messages import format_count, format_names
from spark_em.core.settings import validate_names
from spark_em.data.source import Source, TableInput
from spark_em.data.table_types import ColumnNames
from spark_em.data.tables import to_source


def match_columns(
    record: FitRecord,
    data: TableInput,
    columns: ColumnNames | None = None,
    predictors_only: bool = False,
) -> tuple[Source, Layout]:
    """Return `data` as a source, and the layout that encodes it as the fitted rows were.

    Columns are matched by name, or by position if either table has no column names.

    Args:
        columns: The columns of `data` to match by position, whatever their names.
        predictors_only: Whether `data` may lack all columns but the model's predictors.
    """
    matcher = _ColumnMatcher(record)
    if columns is None:
        source = to_source(data, matcher.get_array_column_names())
        layout = matcher.match_default_columns(source, predictors_only)
    else:
        names = validate_names("columns", columns)
        source = to_source(data, names)
        layout = matcher.match_by_position(source, names)
    return source, replace(layout, checks=(record.model.check,), sequences=matcher.usage.sequences)


class _ColumnMatcher:
    """Matches the fields of one fit.

    Attributes:
        names: The fitted columns, each once.
        is_plain_numeric: Whether the model reads only a row of numbers, all treated alike. These
            may then be divided among columns in any way; otherwise columns match one to one.
    """

    def __init__(self, record: FitRecord) -> None:
        self.layout = record.layout
        self.usage = record.settings.describe_columns()
        self.has_column_names = record.data.has_column_names
        self.predictors = get_conditioning(record.model).predictors
        self.names = list(dict.fromkeys(field.name for field in self.layout.fields))
        self.sequence_columns = self.usage.sequences.columns if self.usage.sequences else []
        self.is_plain_numeric = not self.predictors and all(
            isinstance(field, Numeric) and not field.null_infinity_sign
            for field in self.layout.fields
        )

    def get_array_column_names(self) -> Sequence[str] | None:
        """Return the names for an array's columns, or None to read it as one column."""
        if self.sequence_columns:
            return self.usage.exact_names
        are_indices = all(name.isdigit() for name in self.names)
        needs_separate_columns = not self.is_plain_numeric and len(self.names) > 1
        return self.names if are_indices or needs_separate_columns else None

    def match_default_columns(self, source: Source, predictors_only: bool) -> Layout:
        """Match the fitted columns by name if that is possible, and otherwise all by position."""
        both_have_names = source.has_column_names and self.has_column_names
        if not both_have_names and not set(self.names) <= set(source.names):
            names = [name for name in source.names if name not in self.sequence_columns]
            return self.match_by_position(source, names)

        required_names = self.predictors if predictors_only else self.names
        absent = frozenset(self.names) - set(source.names) - set(required_names)
        fields = [field for field in self.layout.fields if field.name not in absent]
        if source.has_column_names and all(_has_field_type(source, field) for field in fields):
            return Layout(self.layout.fields, absent=absent)
        return self.match_by_position(source, self.names)

    def match_by_position(self, source: Source, names: Sequence[str]) -> Layout:
        """Match the source's columns `names`, in order."""
        if not self.is_plain_numeric:
            return self._match_one_to_one(source, names)
        if source.has_column_names and len(names) == 1 and source.has_vectors(names[0]):
            # The length is checked during scoring. Reading a row now would start a Spark job.
            return Layout((Numeric(names[0], self.layout.width),))
        return self._match_numeric_values(source, names)

    def _match_numeric_values(self, source: Source, names: Sequence[str]) -> Layout:
        """Accept any numeric columns that have the fitted number of values in total."""
        layout = Layout(tuple(source.describe_numeric(name) for name in names))
        _validate_value_count(source, self.layout.feature_names, layout.width)
        _validate_field_types(source, layout)
        return layout

    def _match_one_to_one(self, source: Source, names: Sequence[str]) -> Layout:
        """Rename the fitted fields, which keep their types and levels."""
        _validate_value_count(source, self.names, len(names))
        new_names = dict(zip(self.names, names, strict=True))
        fields = [replace(field, name=new_names[field.name]) for field in self.layout.fields]
        layout = Layout(tuple(fields))
        _validate_field_types(source, layout)
        return layout


def _validate_value_count(source: Source, expected_names: Sequence[str], actual_count: int) -> None:
    if actual_count == len(expected_names):
        return
    hint = "say which with columns=" if source.has_column_names else "the shape is (rows, columns)"
    raise DataError(
        f"the model needs {format_count(len(expected_names), 'value')} a row "
        f"({format_names(expected_names)}), but these rows have {actual_count}; {hint}"
    )


def _validate_field_types(source: Source, layout: Layout) -> None:
    mismatches = [field.name for field in layout.fields if not _has_field_type(source, field)]
    if mismatches:
        raise DataError(
            f'column "{mismatches[0]}" must hold single numbers or vectors, as it did in the fit'
        )


def _has_field_type(source: Source, field: Field) -> bool:
    """Return whether a column has vectors exactly if the field does. This reads no valid rows.

    Raises:
        DataError: If the column does not exist, or should be numeric and is not.
    """
    has_vectors = source.has_vectors(field.name)
    if isinstance(field, Coded):
        return True
    if isinstance(field, Numeric) and field.is_time and source.has_times(field.name):
        return True
    if not has_vectors:
        source.describe_numeric(field.name)
    return has_vectors == (field.length is not None)
