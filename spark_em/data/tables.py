"""The sources for Arrow, pandas, NumPy and SciPy, and the choice of a source for any table."""

import contextlib
import functools
import sys
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
lazy import pandas as pd
lazy import polars as pl
lazy from pyspark.sql import DataFrame
lazy from scipy.sparse import issparse, sparray, spmatrix

from spark_em.core.errors import DataError
from spark_em.core.layout import Layout
from spark_em.core.messages import format_count
from spark_em.data.arrow_columns import normalize_column
from spark_em.data.column_conversion import convert_column, fill_masked_values
from spark_em.data.declared_orders import DeclaredOrder, read_dictionary_order, read_metadata_order
from spark_em.data.dict_tables import DictSource, RecordSource
from spark_em.data.local_source import ArrowColumn, LocalSource
from spark_em.data.polars_tables import PolarsSource
from spark_em.data.results import build_sparse_vectors, set_columns
from spark_em.data.source import Columns, RowFunction, Source, TableInput, build_not_numeric_error
lazy from spark_em.data.spark.source import SparkSource

#: The name of the single column that an array is read as, if nothing names its columns.
UNNAMED_COLUMN = "x"
#: The attributes by which the tables and rows of other libraries give their columns' names.
_NAME_ATTRIBUTES = (
    "columns",
    "column_names",
    "colnames",
    "names",
    "schema",
    "keys",
    "_fields",
    "asDict",
    "__dataframe__",
)


def to_source(data: TableInput, names: Sequence[str] | None = None) -> Source:
    """Wrap any supported table. `names` are for the columns of an array, which has none."""
    if isinstance(data, Source):
        return data
    # A library that has not been imported cannot have created `data`, so none is imported here.
    if "pyspark" in sys.modules and isinstance(data, DataFrame):
        return SparkSource(data)
    if "pandas" in sys.modules and isinstance(data, pd.DataFrame | pd.Series):
        return PandasSource(pd.DataFrame(data))
    if "polars" in sys.modules and isinstance(data, pl.DataFrame):
        return PolarsSource(data)
    if "polars" in sys.modules and isinstance(data, pl.Series) and data.name:
        return PolarsSource(data.to_frame())
    if "scipy.sparse" in sys.modules and issparse(data):
        return SparseSource(data, names)
    if isinstance(data, pa.Table):
        return ArrowSource(data)
    if isinstance(data, pa.RecordBatch):
        return ArrowSource(pa.Table.from_batches([data]))
    if hasattr(data, "__arrow_c_stream__"):
        return _read_stream(pa.chunked_array(data), names)
    if isinstance(data, Mapping):
        return DictSource(data)
    if isinstance(data, Sequence) and data and isinstance(data[0], Mapping):
        return RecordSource(data)
    _reject_named_columns(data)
    return ArraySource(_to_array(data, names), names)


def _read_stream(rows: pa.ChunkedArray, names: Sequence[str] | None) -> Source:
    """Wrap the contents of an Arrow stream: a table, or one column without a name."""
    if pa.types.is_struct(rows.type):
        return ArrowSource(pa.Table.from_arrays(rows.flatten(), schema=pa.schema(rows.type)))
    return ArraySource(_to_array(normalize_column(rows), names), names)


def _reject_named_columns(data: object) -> None:
    """Raise a DataError if `data` or its first row has names, which an array would discard."""
    first_rows = [data[0]] if isinstance(data, Sequence) and data else []
    for value in (data, *first_rows):
        is_structured = isinstance(value, np.ndarray | np.void) and value.dtype.names
        if is_structured or any(hasattr(type(value), name) for name in _NAME_ATTRIBUTES):
            raise DataError(
                f"{type(value).__module__}.{type(value).__name__} has named columns, but cannot "
                "be read by name; convert the data to a Spark, pandas or Polars DataFrame, an "
                "Arrow table or a dict of columns"
            )


class ArrowSource(LocalSource):
    def __init__(self, table: pa.Table) -> None:
        super().__init__(table.num_rows)
        self._table = table

    @functools.cached_property
    def names(self) -> Sequence[str]:
        return self._table.schema.names

    def _convert_column(self, name: str) -> ArrowColumn:
        return self._table.column(name)

    def get_declared_order(self, name: str) -> DeclaredOrder | None:
        order = super().get_declared_order(name)
        if order is None and (index := self._table.schema.get_field_index(name)) >= 0:
            return read_metadata_order(self._table.field(index))
        return order

    def _to_user_type(self, table: pa.Table) -> pa.Table:
        return table

    def _append_columns(self, columns: pa.Table) -> pa.Table:
        names = [*self.names, *columns.schema.names]
        return pa.table([*self._table.columns, *columns.columns], names)

    def with_columns(self, layout: Layout, function: RowFunction, template: Columns) -> pa.Table:
        return set_columns(self._table, self.compute_columns(layout, function, template))


class PandasSource(LocalSource):
    def __init__(self, frame: pd.DataFrame) -> None:
        super().__init__(len(frame))
        self._frame = frame

    @functools.cached_property
    def names(self) -> Sequence[str]:
        return [str(label) for label in self._frame.columns.tolist()]

    def _convert_column(self, name: str) -> ArrowColumn:
        label = self._frame.columns[self.names.index(name)]
        return convert_column(self._frame[label], name)

    def get_declared_order(self, name: str) -> DeclaredOrder | None:
        """An unordered categorical has an order too, unless that is pandas' default, sorted."""
        column = self._get_column(name)
        if isinstance(column, pa.DictionaryArray) and not column.type.ordered:
            is_sorted = pd.Index(column.dictionary.to_pandas()).is_monotonic_increasing
            return None if is_sorted else read_dictionary_order(column)
        return super().get_declared_order(name)

    def _to_user_type(self, table: pa.Table) -> pd.DataFrame:
        frame = table.to_pandas()
        for index, column in enumerate(table.columns):
            if column.null_count and _exceeds_float_precision(column):
                frame.isetitem(index, column.to_pandas(integer_object_nulls=True))
        return frame

    def _append_columns(self, columns: pa.Table) -> pd.DataFrame:
        return pd.concat([self._frame, columns.to_pandas().set_axis(self._frame.index)], axis=1)

    def with_columns(
        self, layout: Layout, function: RowFunction, template: Columns
    ) -> pd.DataFrame:
        frame = self._frame.copy(deep=False)  # pandas copies on write.
        labels = dict(zip(self.names, self._frame.columns.tolist(), strict=True))
        for name, values in self.compute_columns(layout, function, template).items():
            column = values if values.ndim == 1 else np.fromiter(values, object, len(values))
            frame[labels.get(name, name)] = column
        return frame


class _MatrixSource(LocalSource):
    """A matrix, whose columns have no names. New tables are pandas DataFrames."""

    has_column_names = False

    def _to_user_type(self, table: pa.Table) -> pd.DataFrame:
        return table.to_pandas()

    def _append_columns(self, columns: pa.Table) -> NDArray:
        raise DataError("an array has no named columns to add to")

    def with_columns(self, layout: Layout, function: RowFunction, template: Columns) -> NDArray:
        results = self.compute_columns(layout, function, template)
        if not set(results) <= set(self.names):
            raise DataError("an array has no named columns to add to; use predict or predict_proba")
        return self._replace_columns(results)

    def _replace_columns(self, columns: Columns) -> NDArray:
        """Return an array with `columns` replaced. By default the matrix is one column."""
        [name] = self.names
        return columns[name]


class ArraySource(_MatrixSource):
    """An (n,) or (n, d) array, read as one column unless `names` selects or names its columns."""

    def __init__(self, array: NDArray, names: Sequence[str] | None = None) -> None:
        super().__init__(len(array))
        self._array = array
        width = 1 if array.ndim == 1 else array.shape[1]
        self._column_indices = {} if names is None else _assign_column_indices(names, width)

    @property
    def names(self) -> Sequence[str]:
        return list(self._column_indices) or [UNNAMED_COLUMN]

    def _convert_column(self, name: str) -> ArrowColumn:
        values = self._array
        if self._column_indices and values.ndim == 2:
            values = values[:, self._column_indices[name]]
        if values.dtype.kind in "fiu":
            return convert_column(values, name)
        if values.ndim == 2 and values.shape[1] > 1:
            example = values[0, 0] if values.size else None
            raise build_not_numeric_error(name, values.dtype, example)
        return convert_column(values.ravel(), name)

    def _replace_columns(self, columns: Columns) -> NDArray:
        if not self._column_indices:
            return super()._replace_columns(columns)
        array = self._array.astype(np.float64)
        matrix = array.reshape(len(array), -1)
        for name, values in columns.items():
            matrix[:, self._column_indices[name]] = values
        return array


class SparseSource(_MatrixSource):
    """A SciPy sparse matrix, read as one column of sparse vectors."""

    def __init__(self, matrix: sparray | spmatrix, names: Sequence[str] | None = None) -> None:
        super().__init__(matrix.shape[0])
        self._name = names[0] if names and len(names) == 1 else UNNAMED_COLUMN
        self._matrix = matrix.tocsr()
        if not self._matrix.has_canonical_format:
            self._matrix = self._matrix.copy()
            self._matrix.sum_duplicates()

    @property
    def names(self) -> Sequence[str]:
        return [self._name]

    def _convert_column(self, name: str) -> ArrowColumn:
        matrix = self._matrix
        return build_sparse_vectors(matrix.shape[1], matrix.indptr, matrix.indices, matrix.data)


def _exceeds_float_precision(column: pa.ChunkedArray) -> bool:
    """Return whether the column has integers that pandas would round to hold a null."""
    if not pa.types.is_integer(column.type):
        return False
    return bool((np.abs(column.to_numpy()) >= 2**53).any())


def _assign_column_indices(names: Sequence[str], width: int) -> dict[str, int]:
    """Read `names` as indices if all are valid ones, and otherwise as one name for each column."""
    if all(name.isdigit() and int(name) < width for name in names):
        return {name: int(name) for name in names}
    if len(names) != width:
        raise DataError(f"the array has {format_count(width, 'column')}, not {len(names)}")
    return {name: index for index, name in enumerate(names)}


def _to_array(rows: object, names: Sequence[str] | None) -> NDArray:
    """Return an array of one or two dimensions, with NaN for masked elements."""
    try:
        if isinstance(rows, np.ma.MaskedArray):
            rows = fill_masked_values(rows)
        array = np.asarray(rows)
    except ValueError:
        raise DataError("the rows are not all of the same length") from None
    if array.ndim not in (1, 2):
        shape_text = f" of shape {array.shape}" if array.ndim else ""
        raise DataError(
            "the data must be a DataFrame, an Arrow table, a dict, or an array of shape "
            f"(rows, columns); got {type(rows).__name__}{shape_text}"
        )
    # Separate columns may be categories, whose text must not become numbers.
    has_text = names and array.dtype == object and str in set(map(type, array.flat))
    if array.dtype.kind in "bO" and array.ndim == 2 and not has_text:
        with contextlib.suppress(TypeError, ValueError):
            return array.astype(np.float64)
    return array
