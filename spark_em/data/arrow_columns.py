"""The types of Arrow column that hold numbers, and their conversion to NumPy."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from spark_em.core.arrays import Integers, Mask

#: How Spark sends and receives a `pyspark.ml.linalg.Vector`.
VECTOR_TYPE = pa.struct(
    [
        pa.field("type", pa.int8(), nullable=False),
        pa.field("size", pa.int32()),
        pa.field("indices", pa.list_(pa.field("element", pa.int32(), nullable=False))),
        pa.field("values", pa.list_(pa.field("element", pa.float64(), nullable=False))),
    ]
)
#: The values of a vector's field `type`. A dense vector's `size` and `indices` are null.
SPARSE_VECTOR = 0
DENSE_VECTOR = 1

_VECTOR_FIELD_NAMES = VECTOR_TYPE.names


def is_number_type(data_type: pa.DataType) -> bool:
    """Return whether the type is a single number or a boolean."""
    return (
        pa.types.is_floating(data_type)
        or pa.types.is_integer(data_type)
        or pa.types.is_boolean(data_type)
        or pa.types.is_decimal(data_type)
    )


def is_variable_list_type(data_type: pa.DataType) -> bool:
    return pa.types.is_list(data_type) or pa.types.is_large_list(data_type)


def is_array_type(data_type: pa.DataType) -> bool:
    """Return whether the type is a list of numbers."""
    is_list = is_variable_list_type(data_type) or pa.types.is_fixed_size_list(data_type)
    return is_list and is_number_type(data_type.value_type)


def holds_float32(data_type: pa.DataType) -> bool:
    """Return whether the type is a float of at most 32 bits, or a list of them."""
    number_type = data_type.value_type if is_array_type(data_type) else data_type
    return pa.types.is_float32(number_type) or pa.types.is_float16(number_type)


def is_vector_type(data_type: pa.DataType) -> bool:
    """Return whether the type has the fields of `VECTOR_TYPE`."""
    return pa.types.is_struct(data_type) and data_type.names == _VECTOR_FIELD_NAMES


def to_numbers(array: pa.Array) -> NDArray:
    """Return the array's numbers, with NaN for null."""
    if pa.types.is_decimal(array.type):
        array = array.cast(pa.string())  # A direct cast can be off by a unit in the last place.
    if not (pa.types.is_floating(array.type) or pa.types.is_integer(array.type)):
        array = array.cast(pa.float64())
    return array.to_numpy(zero_copy_only=False)


def is_time_type(data_type: pa.DataType) -> bool:
    """Return whether the type is a date, a timestamp or a duration."""
    return (
        pa.types.is_date(data_type)
        or pa.types.is_timestamp(data_type)
        or pa.types.is_duration(data_type)
    )


def to_days(array: pa.Array) -> NDArray:
    """Return durations in days, and times in days since 1970-01-01 UTC, with NaN for null."""
    values = array.to_numpy(zero_copy_only=False)
    durations = values if pa.types.is_duration(array.type) else values - np.datetime64(0, "D")
    # Whole days and the remainder convert separately, so the result is the same in every unit.
    day = np.timedelta64(1, "D")
    whole_days = durations.astype(day.dtype)
    return whole_days / day + (durations - whole_days) / day


def compute_validity_mask(array: pa.Array) -> Mask:
    """Return whether each element is not null."""
    if not array.null_count:
        return np.ones(len(array), bool)
    return array.is_valid().to_numpy(zero_copy_only=False)


def compute_list_lengths(lists: pa.Array) -> Integers:
    """Return the length of each list. The length of a null is unspecified."""
    if pa.types.is_fixed_size_list(lists.type):
        return np.full(len(lists), lists.type.list_size)
    return np.diff(lists.offsets.to_numpy())


def decode_dictionary(column: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Return the values of a dictionary-encoded column, and any other column as it is."""
    return column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column


def normalize_column(column: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Return the same values in a type for which Arrow has compute functions."""
    data_type = _normalize_type(column.type)
    return column if data_type == column.type else column.cast(data_type)


def _normalize_type(data_type: pa.DataType) -> pa.DataType:
    if pa.types.is_string_view(data_type):
        return pa.large_string()
    if pa.types.is_binary_view(data_type):
        return pa.large_binary()
    if pa.types.is_decimal32(data_type) or pa.types.is_decimal64(data_type):
        return pa.decimal128(data_type.precision, data_type.scale)
    if pa.types.is_dictionary(data_type):
        value_type = _normalize_type(data_type.value_type)
        return pa.dictionary(data_type.index_type, value_type, data_type.ordered)
    if is_variable_list_type(data_type):
        value_type = _normalize_type(data_type.value_type)
        return data_type if value_type == data_type.value_type else pa.large_list(value_type)
    return data_type
