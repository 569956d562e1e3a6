"""Comparison of a response with its limits at the precision of their columns."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from spark_em.core.arrays import Array
from spark_em.core.fields import Field, Numeric


def snap_to_limits(table: pa.Table, values_by_field: Mapping[Field, Array]) -> None:
    """Set each response that equals a limit, in the narrower of their two types, to that limit.

    A float32 column holds 0.3 as 0.30000001, which as a float64 is above the limit 0.3.
    """
    columns = [
        (field, values, _get_float_type(table.schema.field(field.name).type))
        for field, values in values_by_field.items()
        if isinstance(field, Numeric) and (field.limits is not None or field.null_infinity_sign)
    ]
    limit_columns = [(values, dtype) for field, values, dtype in columns if field.limits is None]
    for field, responses, response_type in columns:
        if field.limits is None:
            continue
        constants = [(np.array(limit), response_type) for limit in field.limits]
        for limits, limit_type in constants + limit_columns:
            dtype = min(response_type, limit_type, key=lambda candidate: candidate.itemsize)
            if dtype != np.float64:
                with np.errstate(over="ignore"):
                    is_at_limit = responses.astype(dtype) == limits.astype(dtype)
                np.copyto(responses, limits, where=is_at_limit)


def _get_float_type(data_type: pa.DataType) -> np.dtype:
    return np.dtype(data_type.to_pandas_dtype() if pa.types.is_floating(data_type) else np.float64)
