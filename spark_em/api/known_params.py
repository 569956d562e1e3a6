"""`Fit.given`: a model whose parameters are known, not fitted."""

from collections.abc import Mapping, Sequence
from typing import NoReturn

import numpy as np
from numpy.typing import ArrayLike

from spark_em.core.errors import DataError, SettingError, ShapeError
from spark_em.core.fields import Numeric
from spark_em.core.fit_record import FitRecord, build_unfitted_record
from spark_em.core.layout import Layout
from spark_em.core.messages import format_names
from spark_em.core.model import ModelSettings
from spark_em.core.records import Params
from spark_em.core.schema import Schema
from spark_em.core.space import to_space
from spark_em.data.binding import Binding, bind_settings, create_source
from spark_em.data.local_source import LocalSource
from spark_em.data.table_types import UserTable
from spark_em.data.tables import UNNAMED_COLUMN


class _AssumedSchema(Schema):
    """The schema without a table: every column is numeric, and a vector if it has a `length`."""

    def __init__(self, names: Sequence[str], length: int | None) -> None:
        self.names = names
        self._length = length

    def is_numeric(self, name: str) -> bool:
        return True

    def describe_numeric(self, name: str) -> Numeric:
        return Numeric(name, self._length)

    def describe_counts(self, name: str) -> Numeric:
        return self.describe_numeric(name)

    def describe_categories(self, names: Sequence[str]) -> NoReturn:
        raise SettingError(f"the levels of {format_names(names)} are not known; give rows as like=")

    def describe_groups(self, names: Sequence[str]) -> NoReturn:
        self.describe_categories(names)

    def describe_words(self, name: str) -> NoReturn:
        self.describe_categories([name])


def build_known_record(
    settings: ModelSettings, values: Mapping[str, ArrayLike], table: UserTable | None
) -> FitRecord:
    """Bind `settings` to the columns of `table` or, without one, to the shapes of `values`."""
    if table is None:
        return _bind_to_shapes(settings, values)
    source = create_source(settings, table)
    names = settings.describe_columns().exact_names
    if isinstance(source, LocalSource):
        for name in set(names or ()) - set(source.names):  # A table of predictors has no response.
            source.attach_column(name, np.full(source.row_count, np.nan))
    has_column_names = source.has_column_names or names is not None
    return _build_record(bind_settings(settings, source), values, has_column_names)


def _bind_to_shapes(settings: ModelSettings, values: Mapping[str, ArrayLike]) -> FitRecord:
    """Try each dimension of the parameters as the length of a single column of vectors."""
    usage = settings.describe_columns()
    ordering = usage.sequences.columns if usage.sequences else []
    names = [name for name in usage.exact_names or () if name not in ordering]
    lengths: list[int | None] = [None]
    if len(names) < 2:
        lengths += sorted({size for value in values.values() for size in np.shape(value)} - {1})

    errors: list[DataError | SettingError] = []
    for length in lengths:
        try:
            fields = settings.select_fields(_AssumedSchema(names or [UNNAMED_COLUMN], length))
            layout = Layout(fields, sequences=usage.sequences)
            binding = Binding(settings, settings.bind(fields), layout)
            return _build_record(binding, values, usage.exact_names is not None)
        except (DataError, SettingError) as error:
            errors.append(error)
    # A wrong length causes a ShapeError, so any other error is more informative.
    raise next((error for error in errors if not isinstance(error, ShapeError)), errors[-1])


def _build_record(
    binding: Binding, values: Mapping[str, ArrayLike], has_column_names: bool
) -> FitRecord:
    space = to_space(binding.model.constraints(binding.layout.width))
    validated = space.validate_params(values, exact=True)
    if missing := [name for name in space if name not in validated]:
        raise SettingError(f"the parameters lack {format_names(missing)}")
    params = Params(**{name: validated[name] for name in space})
    return build_unfitted_record(
        binding.settings, binding.model, binding.layout, params, has_column_names
    )
