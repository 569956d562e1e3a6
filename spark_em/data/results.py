"""NumPy results as Arrow columns."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from spark_em.core.arrays import Array
from spark_em.data.arrow_columns import DENSE_VECTOR, SPARSE_VECTOR, VECTOR_TYPE, is_vector_type

#: The offsets of an Arrow list are 32-bit signed integers.
_MAX_LIST_VALUES = 2**31 - 1


def wrap_array(values: NDArray) -> pa.Array:
    """Return (n,) numbers, or (n, m) as fixed-size lists, without a copy if they are contiguous.

    NaN does not become null.
    """
    flat = np.ascontiguousarray(values).reshape(-1)
    buffers = [None, pa.py_buffer(flat)]
    numbers = pa.Array.from_buffers(pa.from_numpy_dtype(flat.dtype), len(flat), buffers)
    if values.ndim == 1:
        return numbers
    list_type = pa.list_(numbers.type, values.shape[1])
    return pa.Array.from_buffers(list_type, len(values), [None], children=[numbers])


def to_arrow_column(values: NDArray, existing_type: pa.DataType | None = None) -> pa.Array:
    """Return (n,) as numbers or text, and (n, m) as lists.

    If `existing_type`, that of the column to be replaced, is an ML vector, so is the result.
    """
    if existing_type is not None and is_vector_type(existing_type):
        return _build_dense_vectors(values, existing_type)
    if values.dtype == object:
        return pa.array(values, pa.string())
    return wrap_array(values) if values.ndim == 1 else _build_lists(values)


def set_columns(table: pa.Table, columns: Mapping[str, NDArray]) -> pa.Table:
    """Return the table with `columns` added, or replacing those of the same names."""
    for name, values in columns.items():
        index = table.schema.get_field_index(name)
        if index < 0:
            table = table.append_column(name, to_arrow_column(values))
        else:
            column = to_arrow_column(values, table.schema.field(index).type)
            table = table.set_column(index, name, column)
    return table


def build_sparse_vectors(
    length: int, offsets: NDArray, indices: NDArray, values: NDArray
) -> pa.Array:
    """Return the rows of a compressed sparse row matrix with `length` columns as ML vectors."""
    row_count = len(offsets) - 1
    list_offsets = pa.array(offsets, pa.int32())
    children = [
        wrap_array(np.full(row_count, SPARSE_VECTOR, np.int8)),
        wrap_array(np.full(row_count, length, np.int32)),
        pa.ListArray.from_arrays(list_offsets, wrap_array(indices.astype(np.int32, copy=False))),
        pa.ListArray.from_arrays(list_offsets, wrap_array(values.astype(float, copy=False))),
    ]
    return pa.StructArray.from_arrays(children, VECTOR_TYPE.names).cast(VECTOR_TYPE)


def _build_dense_vectors(values: Array, vector_type: pa.DataType) -> pa.Array:
    row_count = len(values)
    children = [
        wrap_array(np.full(row_count, DENSE_VECTOR, np.int8)),
        pa.nulls(row_count, vector_type.field("size").type),
        pa.nulls(row_count, vector_type.field("indices").type),
        _build_lists(values).cast(vector_type.field("values").type),
    ]
    return pa.StructArray.from_arrays(children, fields=list(vector_type))


def _build_lists(values: NDArray) -> pa.Array:
    offsets = np.arange(len(values) + 1) * values.shape[1]
    elements = wrap_array(values.ravel())
    if values.size > _MAX_LIST_VALUES:
        return pa.LargeListArray.from_arrays(wrap_array(offsets), elements)
    return pa.ListArray.from_arrays(wrap_array(offsets.astype(np.int32)), elements)
