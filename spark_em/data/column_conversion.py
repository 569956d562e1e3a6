"""One column of pandas, Polars, NumPy or Python values as an Arrow column."""

import datetime
import sys

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
lazy import pandas as pd
lazy import polars as pl

from spark_em.core.errors import DataError
from spark_em.data.results import wrap_array

#: The widest type that holds integers exactly.
_LARGE_INTEGER_TYPE = pa.decimal256(76, 0)
#: The most digits of a Polars decimal.
_MAX_POLARS_PRECISION = 38


def convert_column(values: object, name: str) -> pa.Array | pa.ChunkedArray:
    """Return the column `name`, or raise a DataError if its values have no common type."""
    try:
        return _convert_values(values)
    except (pa.ArrowException, OverflowError) as error:
        raise DataError(f'column "{name}" cannot be read: {error}') from None


def fill_masked_values(values: NDArray) -> NDArray:
    """Return an array of floats with NaN for the masked elements. float32 remains float32."""
    is_float32 = values.dtype.type is np.float32
    return np.ma.filled(values if is_float32 else values.astype(float), np.nan)


def _convert_values(values: object) -> pa.Array | pa.ChunkedArray:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if "polars" in sys.modules and isinstance(values, pl.Series):
        return _convert_polars_series(values)
    if isinstance(values, np.ndarray) and values.dtype.kind in "fiu" and values.ndim <= 2:
        if np.ma.is_masked(values):
            values = fill_masked_values(values)
        return wrap_array(values.astype(values.dtype.newbyteorder("="), copy=False))
    # Without the type object, pandas would round large integers beside a null.
    return _convert_series(pd.Series(values, dtype=None if hasattr(values, "dtype") else object))


def _convert_polars_series(series: pl.Series) -> pa.Array | pa.ChunkedArray:
    if series.dtype == pl.Object:
        return _convert_values(series.to_list())
    if series.dtype in (pl.Int128, pl.UInt128):  # Arrow has no such integers.
        series = series.cast(pl.Decimal(_MAX_POLARS_PRECISION, 0))
    return pa.chunked_array(series)


def _convert_series(series: pd.Series) -> pa.Array | pa.ChunkedArray:
    if isinstance(series.dtype, pd.CategoricalDtype):
        if isinstance(series.cat.categories, pd.IntervalIndex):  # The result of `pd.cut`.
            series = series.cat.rename_categories(str)
    elif series.dtype == object:
        return _convert_objects(series.tolist())
    return pa.array(series, from_pandas=True)


def _convert_objects(values: list[object]) -> pa.Array | pa.ChunkedArray:
    classes = set(map(type, values))
    if any(hasattr(cls, "toArray") for cls in classes):
        # Spark's `toPandas` leaves ML vectors as objects.
        values = [value.toArray() if hasattr(value, "toArray") else value for value in values]
    elif any(issubclass(cls, datetime.datetime | np.datetime64) for cls in classes):
        # Arrow would drop nanoseconds, and the time of day if the first value is a date.
        times = pd.Series([pd.Timestamp(v) if type(v) is datetime.date else v for v in values])
        return pa.array(times, from_pandas=True)
    try:
        return pa.array(values, from_pandas=True)
    except OverflowError:
        return pa.array(values, _LARGE_INTEGER_TYPE, from_pandas=True)
