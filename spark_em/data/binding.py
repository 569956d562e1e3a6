"""Binding a model's settings to a table: the bound model, and the layout of its columns."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from spark_em.core.blocks import Block
from spark_em.core.capabilities import get_component_count
from spark_em.core.errors import DataError, SettingError
from spark_em.core.fields import Category, Groups
from spark_em.core.layout import BlockCheck, Layout
from spark_em.core.level_matching import match_levels, sort_levels
from spark_em.core.messages import format_count, format_names
from spark_em.core.model import BoundModel, ModelSettings
from spark_em.core.validation import ValidationErrors
from spark_em.core.values import TEXT_TYPE, convert_values
from spark_em.data.local_source import LocalSource
from spark_em.data.source import Source, TableInput
from spark_em.data.table_schema import PlaceholderLevels, PlaceholderSchema, TableSchema
from spark_em.data.table_types import ColumnOrValues
from spark_em.data.tables import UNNAMED_COLUMN, to_source

#: Every task returns the statistics on every pass, and a Connect message holds at most 128 MB.
MAX_STATISTICS_BYTES = 100_000_000


@dataclass(frozen=True)
class Binding:
    """`model` is `settings` bound to `layout.fields`."""

    settings: ModelSettings
    model: BoundModel
    layout: Layout


def create_source(settings: ModelSettings, data: TableInput) -> Source:
    """Wrap `data`. If it is an array, its columns get the names that `settings` uses."""
    usage = settings.describe_columns()
    if usage.exact_names is not None:
        return to_source(data, usage.exact_names)
    is_categorical = bool(usage.find_categorical([UNNAMED_COLUMN]))
    if is_categorical and isinstance(data, np.ndarray | list) and np.ndim(data[:1]) == 2:
        # Each column has its own levels, so the array cannot be read as one column of vectors.
        return to_source(data, [str(index) for index in range(np.shape(data[:1])[1])])
    return to_source(data)


def list_input_columns(
    candidates: Sequence[ModelSettings],
    source: Source,
    options: Sequence[object] = (),
    excluded_columns: Sequence[str] = (),
) -> list[str]:
    """Return the columns that `candidates` may read, and those that any of `options` names."""
    names = {option for option in options if isinstance(option, str)}
    for settings in candidates:
        usage = settings.describe_columns()
        names.update(usage.names)
        if usage.includes_others:
            names |= set(source.names) - set(excluded_columns)
    return [name for name in source.names if name in names]


def bind_settings(
    settings: ModelSettings,
    source: Source,
    weights: ColumnOrValues | None = None,
    labels: ColumnOrValues | None = None,
    excluded_columns: Sequence[str] = (),
    placeholders: PlaceholderLevels | None = None,
) -> Binding:
    """Select a model's columns. It reads one of `excluded_columns` only if its settings name it."""
    [binding] = bind_candidates([settings], source, weights, labels, excluded_columns, placeholders)
    return binding


def bind_candidates(
    candidates: Sequence[ModelSettings],
    source: Source,
    weights: ColumnOrValues | None = None,
    labels: ColumnOrValues | None = None,
    excluded_columns: Sequence[str] = (),
    placeholders: PlaceholderLevels | None = None,
) -> list[Binding]:
    """Like `bind_settings` for each candidate, but each column's levels are read only once.

    With `placeholders`, no levels or labels are read.
    """
    weight_column = resolve_column(source, "weights", weights)
    label_column = resolve_column(source, "labels", labels)
    if weight_column is not None and source.describe_numeric(weight_column).length is not None:
        raise DataError(f'column "{weight_column}" holds vectors; weights must be single numbers')

    specs = [settings.describe_columns().sequences for settings in candidates]
    sequence_columns = [name for spec in specs if spec is not None for name in spec.columns]
    reserved = {weight_column, label_column, *excluded_columns, *sequence_columns}
    available_names = [name for name in source.names if name not in reserved]
    allows_sparse = specs[0] is None
    if placeholders is None:
        schema = TableSchema(source, available_names, allows_sparse)
    else:
        schema = PlaceholderSchema(source, available_names, allows_sparse, placeholders)

    bindings = []
    for settings, spec in zip(candidates, specs, strict=True):
        layout = Layout(settings.select_fields(schema), weight_column, sequences=spec)
        model = settings.bind(layout.fields)
        label_field = None
        if label_column is not None:
            label_field = _describe_labels(
                settings, model, source, label_column, placeholders is not None
            )
        _validate_statistics_size(settings, model, layout)
        checks: tuple[BlockCheck, ...] = (model.check,)
        if any(isinstance(field, Groups) for field in layout.fields):
            checks = (functools.partial(_check_group_ids, layout), *checks)
        layout = replace(layout, labels=label_field, checks=checks)
        bindings.append(Binding(settings, model, layout))
    return bindings


def _check_group_ids(layout: Layout, block: Block, errors: ValidationErrors) -> None:
    """Record the ids that are not levels. Scoring accepts new groups, but training must not."""
    for field, codes in layout.split_values(block.values).items():
        if isinstance(field, Groups) and (row_count := np.count_nonzero(codes < 0)):
            hint = (
                "the rows changed after the groups were read; write them to storage, and fit that"
            )
            errors.add_error(field.name, hint, row_count, "an unknown id")


def estimate_statistics_bytes(model: BoundModel, layout: Layout) -> int:
    """Return the approximate size of an E step's result, which is that of the parameters."""
    constraints = model.constraints(layout.width).values()
    return 8 * sum(math.prod(constraint.shape) for constraint in constraints)


def _validate_statistics_size(settings: ModelSettings, model: BoundModel, layout: Layout) -> None:
    size = estimate_statistics_bytes(model, layout)
    if size > MAX_STATISTICS_BYTES:
        raise DataError(
            f"{settings!r} on {format_count(layout.width, 'column')} has {size / 1e6:,.0f} MB of "
            f"statistics, and the limit is {MAX_STATISTICS_BYTES / 1e6:.0f} MB; use fewer "
            "components or columns, or diagonal or low-rank covariances"
        )


def resolve_column(source: Source, option: str, value: ColumnOrValues | None) -> str | None:
    """Return the name of the column that `option` gives. Values are attached as a new column."""
    if value is None or isinstance(value, str):
        return value
    if not isinstance(source, LocalSource):
        raise SettingError(f"for a Spark DataFrame, {option} must be the name of a column")
    name = format_attached_name(option)
    source.attach_column(name, value)
    return name


def format_attached_name(option: str) -> str:
    """Return the name of the column that holds the values given for `option`."""
    return f"<{option}>"


def restore_option_columns(
    layout: Layout, source: Source, weights: ColumnOrValues | None, labels: ColumnOrValues | None
) -> Layout:
    """Return a fitted `layout` for its rows in `source`. A fit does not store attached values."""
    label_field = layout.labels
    label_column = _restore_column(
        source, "labels", labels, label_field.name if label_field else None
    )
    if label_field is not None and label_column is not None:
        label_field = replace(label_field, name=label_column)
    weight_column = _restore_column(source, "weights", weights, layout.weights)
    return replace(layout, weights=weight_column, labels=label_field)


def _restore_column(
    source: Source, option: str, value: ColumnOrValues | None, fitted_column: str | None
) -> str | None:
    if value is None:
        if fitted_column == format_attached_name(option):
            raise SettingError(
                f"the model was fitted with an array of {option}; pass it again as {option}="
            )
        return fitted_column
    if fitted_column is None:
        raise SettingError(f"{option}= was given, but the model was fitted without {option}")
    return resolve_column(source, option, value)


def _describe_labels(
    settings: ModelSettings, model: BoundModel, source: Source, name: str, is_placeholder: bool
) -> Category:
    """Return the field of labels: 0 to k - 1 are component indices, and others are sorted."""
    component_count = get_component_count(model)
    if component_count is None:
        raise SettingError(f"{type(settings).__name__} has no components for labels to name")
    if source.has_vectors(name):
        raise DataError(f'column "{name}" holds vectors, not labels')
    if is_placeholder:
        return Category(name, tuple(map(str, range(component_count))))

    # One more value shows that there are too many, and another may be NaN.
    values = source.read_distinct_values(name, component_count + 2)
    value_type = source.get_value_type(name)
    text = convert_values(values, value_type).drop_null()
    levels = sort_levels(text.to_pylist())
    if not levels:
        raise DataError(f'column "{name}" has no labels: it is missing in every row')
    if len(levels) > component_count:
        examples = format_names(levels[: component_count + 1])
        raise DataError(f'column "{name}" has more than k={component_count} labels: {examples}')

    indices = tuple(map(str, range(component_count)))
    if (match_levels(text, Category(name, indices, value_type=TEXT_TYPE)) >= 0).all():
        levels = indices
    elif order := source.get_declared_order(name):
        levels = order.sort_levels(levels)
    return Category(name, levels, value_type=value_type)
