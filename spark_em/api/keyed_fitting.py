"""`em.fit(…, by=…)`: the settings are bound to each key's own rows, and fitted to them."""

import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from spark_em.api.planning import PlanOptions, build_plan
from spark_em.api.result import Fit, fit_plans
from spark_em.core.capabilities import GroupSettings, compute_public_estimates
from spark_em.core.errors import DataError, SparkEmError
from spark_em.core.layout import Layout
from spark_em.core.messages import format_names
from spark_em.core.model import ModelSettings
from spark_em.core.records import Params
from spark_em.core.settings import Json
from spark_em.data.binding import list_input_columns, resolve_column
from spark_em.data.keyed import KeySlices, group_slices
from spark_em.data.source import Source, build_no_rows_error
from spark_em.data.table_schema import PlaceholderLevels, TableSchema
from spark_em.data.table_types import UserTable
from spark_em.data.tables import ArrowSource, to_source
from spark_em.fitting.plan import Plan

#: A key's rows are fitted in one worker's memory; this is 512 MB of them.
MAX_KEY_VALUES = 1 << 26
#: The text of the models in one output batch. As Python lists they take a few times as much.
_BATCH_TEXT_LENGTH = 1 << 20
#: A trial binding reads about this many rows of a key, as the width of a row is not yet known.
_MAX_TRIAL_ROW_COUNT = 1 << 20
_METRIC_COLUMNS = {
    "error": pa.string(),
    "rows": pa.int64(),
    "converged": pa.bool_(),
    "passes": pa.int64(),
    "log_likelihood": pa.float64(),
    "bic": pa.float64(),
}
#: The result of binding one key: a pickled `_ModelShape`, or a pickled `SparkEmError`.
_TRIAL_SCHEMA = pa.schema({"<shape>": pa.binary(), "<error>": pa.binary()})


class _ModelShape(NamedTuple):
    """What all keys share: the output columns that follow the keys, and the values in a row."""

    schema: pa.Schema
    width: int


def fit_by_key(
    settings: ModelSettings, source: Source, keys: Sequence[str], options: PlanOptions
) -> UserTable:
    """Return a table with one row for each key: its metrics, parameters and saved model."""
    for key in keys:
        source.require_column(key)
    detached = _detach_options(source, options)
    values = (detached["weights"], detached["labels"], detached["start"])
    columns = list_input_columns([settings], source, values, keys)
    originals = (options["weights"], options["labels"], options["start"])
    for value, original in zip(values, originals, strict=True):
        if isinstance(value, str) and not isinstance(original, str):
            columns.append(value)  # An array, which is now an attached column.
    binder = _KeyBinder(settings, tuple(keys), detached)
    shape = _find_model_shape(binder, source, columns)
    if reserved := [key for key in keys if key.lower() in shape.schema.names]:
        raise DataError(
            f"the table of models has its own column {format_names(reserved)}; rename the key"
        )
    return source.aggregate_by_key(keys, columns, _KeyFitter(binder, shape).fit_keys, shape.schema)


def _detach_options(source: Source, options: PlanOptions) -> PlanOptions:
    """Return options that a task can receive: arrays become columns, and a start loses its data."""
    detached = options.copy()
    detached["weights"] = resolve_column(source, "weights", options["weights"])
    detached["labels"] = resolve_column(source, "labels", options["labels"])
    start = options["start"]
    if isinstance(start, Fit):
        detached["start"] = Fit(start.record)
    elif isinstance(start, Mapping):
        detached["start"] = dict(start)
    elif options["labels"] is None:
        detached["start"] = resolve_column(source, "labels", start)
    fixed = options["fixed"]
    if not isinstance(fixed, str | None):
        detached["fixed"] = dict(fixed) if isinstance(fixed, Mapping) else list(fixed)
    return detached


@dataclass(frozen=True)
class _KeyBinder:
    settings: ModelSettings
    keys: tuple[str, ...]
    options: PlanOptions

    def bind_rows(self, source: Source) -> tuple[Plan, Layout]:
        settings = self.settings
        if isinstance(settings, GroupSettings):
            schema = TableSchema(source, source.names, allows_sparse=False)
            settings = settings.drop_unrelated_groups(schema)
        return build_plan(settings, source, excluded_columns=self.keys, **self.options)

    def try_keys(self, slices: KeySlices) -> Iterator[pa.Table]:
        """Yield rows of `_TRIAL_SCHEMA`: for the first key, and the first that can be bound."""
        is_bound = False
        for index, parts in enumerate(group_slices(slices)):
            if is_bound:
                continue  # A task must read all its input.
            rows, _ = _collect_rows(parts, _MAX_TRIAL_ROW_COUNT)
            try:
                shape = _describe_shape(*self.bind_rows(ArrowSource(rows)))
            except SparkEmError as error:
                trial = {"<error>": pickle.dumps(error)}
            else:
                trial = {"<shape>": pickle.dumps(shape)}
                is_bound = True
            if is_bound or index == 0:
                yield _build_output([(_get_key(rows, self.keys), trial)], _TRIAL_SCHEMA)


def _find_model_shape(binder: _KeyBinder, source: Source, columns: Sequence[str]) -> _ModelShape:
    """Bind to placeholder levels, which reads no levels and raises the errors of all keys.

    Settings that depend on the levels, such as a reference level or a start, reject the
    placeholders. The keys are then tried until one can be bound.
    """
    placeholders = PlaceholderLevels()
    try:
        plan, layout = build_plan(
            binder.settings,
            source,
            excluded_columns=binder.keys,
            placeholders=placeholders,
            **binder.options,
        )
    except SparkEmError:
        if not placeholders.is_used:
            raise
    else:
        return _describe_shape(plan, layout)

    trials = to_source(
        source.aggregate_by_key(binder.keys, columns, binder.try_keys, _TRIAL_SCHEMA)
    )
    for name in _TRIAL_SCHEMA.names:
        if isinstance(message := trials.get_first_value(name), bytes | bytearray):
            result: _ModelShape | SparkEmError = pickle.loads(message)
            if isinstance(result, SparkEmError):
                raise result
            return result
    raise build_no_rows_error()


def _describe_shape(plan: Plan, layout: Layout) -> _ModelShape:
    constraints = plan.model.constraints(layout.width)
    ones = Params(**{name: np.ones(value.shape) for name, value in constraints.items()})
    columns = dict(_METRIC_COLUMNS)
    for name, value in compute_public_estimates(plan.model, ones, layout.width).items():
        columns[name] = pa.float64()
        for _ in range(value.ndim):
            columns[name] = pa.list_(columns[name])
    return _ModelShape(pa.schema(columns | {"model": pa.string()}), layout.width)


@dataclass(frozen=True)
class _KeyFitter:
    binder: _KeyBinder
    shape: _ModelShape

    def fit_keys(self, slices: KeySlices) -> Iterator[pa.Table]:
        max_row_count = MAX_KEY_VALUES // self.shape.width
        pending = []
        text_length = 0
        for parts in group_slices(slices):
            rows, row_count = _collect_rows(parts, max_row_count)
            if row_count > max_row_count:
                limit = f"a key is limited to {max_row_count:,} rows; fit this one separately"
                result: dict[str, Json] = {"error": limit}
            else:
                result = self._fit_rows(rows)
            pending.append((_get_key(rows, self.binder.keys), result | {"rows": row_count}))
            text_length += len(str(result.get("model") or result["error"]))
            if text_length >= _BATCH_TEXT_LENGTH:
                yield _build_output(pending, self.shape.schema)
                pending = []
                text_length = 0
        if pending:
            yield _build_output(pending, self.shape.schema)

    def _fit_rows(self, rows: pa.Table) -> dict[str, Json]:
        source = ArrowSource(rows)
        try:
            plan, layout = self.binder.bind_rows(source)
            [fit] = fit_plans([plan], source, layout)
        except Exception as error:  # One key's failure must not stop the others.
            is_expected = isinstance(error, SparkEmError)
            return {"error": str(error) if is_expected else f"{type(error).__name__}: {error}"}
        params = {name: value.tolist() for name, value in fit.params.items()}
        return fit.metrics() | params | {"model": fit.to_json()}


def _collect_rows(parts: Iterator[pa.Table], max_row_count: int) -> tuple[pa.Table, int]:
    """Return a key's rows, which are incomplete above `max_row_count`, and their full count."""
    retained = []
    row_count = 0
    for part in parts:
        if row_count <= max_row_count:
            retained.append(part)
        row_count += len(part)
    return pa.concat_tables(retained), row_count


def _get_key(rows: pa.Table, keys: Sequence[str]) -> pa.Table:
    return rows.select(keys).take([0])  # A slice would keep the whole batch alive.


def _build_output(
    results: Sequence[tuple[pa.Table, Mapping[str, object]]], schema: pa.Schema
) -> pa.Table:
    """Return a row for each pair of a key and its values for the columns of `schema`."""
    keys = pa.concat_tables([key for key, _ in results]).combine_chunks()
    values = pa.Table.from_pylist([row for _, row in results], schema)
    return pa.table([*keys.columns, *values.columns], [*keys.schema.names, *schema.names])
