"""A compact form in which ML vectors pass from Spark to Arrow.

Spark measures an Arrow batch after every row. For a struct that is slow, and for the null indices
of dense vectors it is quadratic: 3 µs per row in total. A lazy DataFrame cannot disable the
measurement, so it packs each vector into one array of numbers, which is ten times faster:

    null: []        dense: [-1, values…]        sparse: [size, indices…, values…]
"""

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, functions, types

from spark_em.core.arrays import Integers
from spark_em.core.ragged import compute_offsets
from spark_em.data.arrow_columns import DENSE_VECTOR, SPARSE_VECTOR, VECTOR_TYPE

#: The first element of a packed dense vector, where a sparse one has its size.
_DENSE_MARKER = -1


def is_vector_udt(data_type: types.DataType) -> bool:
    """Return whether the type is a `VectorUDT`, without importing `pyspark.ml`."""
    return type(data_type).__name__ == "VectorUDT"


def pack_vectors(name: str) -> Column:
    """Return the packed form of a column of ML vectors."""
    vector = functions.unwrap_udt(name)
    dense_header = functions.array(functions.lit(float(_DENSE_MARKER)))
    sparse_header = functions.concat(functions.array(vector["size"]), vector["indices"])
    dense = functions.concat(dense_header, vector["values"])
    sparse = functions.concat(sparse_header.cast("array<double>"), vector["values"])
    return (
        functions.when(vector["type"] == DENSE_VECTOR, dense)
        .when(vector["type"] == SPARSE_VECTOR, sparse)
        .otherwise(functions.array())
    )


def unpack_vectors(packed: pa.ListArray) -> pa.StructArray:
    """Return the vectors that `pack_vectors` packed, with the fields of `VECTOR_TYPE`."""
    offsets = packed.offsets.to_numpy()
    numbers = packed.values.to_numpy()
    starts = offsets[:-1]
    lengths = np.diff(offsets)
    is_valid = lengths > 0

    sizes = np.full(len(packed), _DENSE_MARKER, np.int32)
    sizes[is_valid] = numbers[starts[is_valid]]
    is_dense = sizes == _DENSE_MARKER

    index_counts = np.where(is_dense, 0, lengths // 2)
    index_offsets = _compute_list_offsets(index_counts)
    index_positions = np.repeat(starts + 1 - index_offsets[:-1], index_counts)
    index_positions = index_positions + np.arange(index_offsets[-1])
    indices = numbers[index_positions].astype(np.int32)

    is_value = np.zeros(len(numbers), bool)
    is_value[offsets[0] : offsets[-1]] = True
    is_value[starts[is_valid]] = False
    is_value[index_positions] = False
    value_counts = np.where(is_valid, lengths - 1 - index_counts, 0)

    children = [
        pa.array(np.where(is_dense, DENSE_VECTOR, SPARSE_VECTOR).astype(np.int8)),
        pa.array(sizes, mask=is_dense),
        pa.ListArray.from_arrays(index_offsets, indices, mask=pa.array(is_dense)),
        pa.ListArray.from_arrays(_compute_list_offsets(value_counts), numbers[is_value]),
    ]
    null_mask = None if is_valid.all() else pa.array(~is_valid)
    return pa.StructArray.from_arrays(children, VECTOR_TYPE.names, mask=null_mask)


def _compute_list_offsets(lengths: Integers) -> Integers:
    return compute_offsets(lengths).astype(np.int32)
