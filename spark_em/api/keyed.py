"""`em.transform_by`: each row is scored with the model of its key."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from spark_em.api.result import Fit
from spark_em.core.errors import DataError
from spark_em.core.fields import Category
from spark_em.core.fit_record import FitRecord
from spark_em.core.layout import Layout
from spark_em.core.messages import format_names
from spark_em.core.settings import validate_names
from spark_em.data.keyed import (
    MODEL_COLUMN,
    KeySlices,
    LevelReader,
    format_level_column,
    group_slices,
    list_match_columns,
)
from spark_em.data.results import to_arrow_column
from spark_em.data.source import TableInput
from spark_em.data.table_types import ColumnNames, UserTable
from spark_em.data.tables import ArrowSource, to_source
from spark_em.inference.scoring import plan_scoring, reject_existing_outputs

#: Scored rows are emitted in batches of about Spark's default size, not one for each key.
_BATCH_ROW_COUNT = 8192


def load_first_model(models: TableInput) -> Fit:
    """Return the model of the first key that has one."""
    source = to_source(models)
    if (text := source.get_first_value("model")) is None:
        error = source.get_first_value("error")
        raise DataError(f"no key has a model; the first failed with: {error}")
    return Fit.from_json(str(text))


def transform_by(
    models: TableInput,
    data: TableInput,
    by: str | Sequence[str],
    *,
    columns: ColumnNames | None = None,
    outputs: str | Sequence[str] | None = None,
    prefix: str = "",
) -> UserTable:
    """Score each row with its key's model. The rows of a key without a model get nulls.

    Args:
        models: The result of `em.fit(…, by=…)`, or that table read back from storage.
        data: A table in the same location, on Spark or in memory. On Spark, the rows are returned
            grouped by key.
        by: The key columns.
        columns, outputs, prefix: As for `Fit.transform`.
    """
    keys = validate_names("by", by)
    model_source = to_source(models)
    source = to_source(data)
    source.require_same_location(model_source)
    first_model = load_first_model(model_source)
    plan = plan_scoring(first_model.record, source, columns, outputs, prefix)
    reject_existing_outputs(plan)
    schema = pa.schema(
        {name: to_arrow_column(values).type for name, values in plan.template.items()}
    )
    has_sequences = plan.layout.sequences is not None
    scorer = _KeyScorer(
        first_model.columns, keys, columns, plan.scorer.outputs, prefix, schema, has_sequences
    )
    return plan.source.transform_by_key(
        model_source,
        keys,
        plan.layout.columns,
        scorer.score_keys,
        schema,
        _build_level_readers(plan.layout),
    )


def _build_level_readers(layout: Layout) -> dict[str, LevelReader]:
    """Return a reader for each categorical column, and one of no levels for the sequence ids."""
    readers: dict[str, LevelReader] = {}
    if layout.sequences is not None and layout.sequences.id_column is not None:
        readers[layout.sequences.id_column] = lambda saved_model: ()
    for index, field in enumerate(layout.fields):
        if isinstance(field, Category) and field.name not in layout.absent:
            readers[field.name] = functools.partial(_read_levels, index)
    return readers


def _read_levels(field_index: int, saved_model: str) -> Sequence[str]:
    field = Fit.from_json(saved_model).record.layout.fields[field_index]
    return field.levels if isinstance(field, Category) else ()


def _separate_levels(rows: pa.Table) -> tuple[pa.Table, pa.Table]:
    """Return the user's columns, and the same with levels in place of the collated strings."""
    names = rows.schema.names
    name_set = set(names)
    collated = [name for name in names if format_level_column(name) in name_set]
    user_rows = rows.drop_columns(list(map(format_level_column, collated)))
    inputs = user_rows
    for name in collated:
        inputs = inputs.set_column(names.index(name), name, rows[format_level_column(name)])
    return user_rows, inputs


@dataclass(frozen=True)
class _KeyScorer:
    """Scores each key's rows with the layout, and so the levels, of its own model.

    Attributes:
        feature_names: The columns that every key's model must have been fitted to.
        schema: The output columns.
    """

    feature_names: list[str]
    keys: tuple[str, ...]
    columns: ColumnNames | None
    outputs: tuple[str, ...]
    prefix: str
    schema: pa.Schema
    has_sequences: bool

    def score_keys(self, slices: KeySlices) -> Iterator[pa.Table]:
        pending: list[pa.Table] = []
        row_count = 0
        for table in itertools.chain.from_iterable(map(self._score_key, group_slices(slices))):
            pending.append(table)
            row_count += len(table)
            if row_count >= _BATCH_ROW_COUNT:
                yield pa.concat_tables(pending).combine_chunks()
                pending = []
                row_count = 0
        if pending:
            yield pa.concat_tables(pending).combine_chunks()

    def _score_key(self, parts: Iterator[pa.Table]) -> Iterator[pa.Table]:
        """Score one key's rows. The row that holds its model, if there is one, comes first."""
        record = None
        match_columns = list_match_columns(len(self.keys))
        if self.has_sequences:
            parts = iter([pa.concat_tables(parts)])
        for part in parts:
            model_count = len(part) - part[MODEL_COLUMN].null_count
            if model_count > 1 or (model_count and record is not None):
                [key] = part.select(match_columns).rename_columns([*self.keys])[:1].to_pylist()
                raise DataError(f"there is more than one model for {key}")
            if model_count:
                record = self._load_record(part[MODEL_COLUMN][0].as_py())
            rows = part.slice(model_count).drop_columns([MODEL_COLUMN, *match_columns])
            if len(rows):
                rows, inputs = _separate_levels(rows)
                outputs = self._compute_outputs(record, inputs)
                yield pa.table([*rows.columns, *outputs], [*rows.schema.names, *self.schema.names])

    def _load_record(self, saved_model: str) -> FitRecord:
        record = Fit.from_json(saved_model).record
        if record.layout.feature_names != self.feature_names:
            raise DataError(
                f"one model is of {format_names(self.feature_names)} and another of "
                f"{format_names(record.layout.feature_names)}"
            )
        return record

    def _compute_outputs(self, record: FitRecord | None, rows: pa.Table) -> list[pa.Array]:
        if record is None:
            return [pa.nulls(len(rows), column_type) for column_type in self.schema.types]
        source = ArrowSource(rows)
        plan = plan_scoring(record, source, self.columns, self.outputs, self.prefix)
        results = source.compute_columns(plan.layout, plan.scorer, plan.template)
        return [to_arrow_column(values) for values in results.values()]
