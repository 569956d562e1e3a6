"""The types of the tables and columns that users pass. Naming one imports no library."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike
lazy import pandas as pd
lazy import polars as pl
lazy import pyarrow as pa
lazy from pyspark.sql import DataFrame
lazy from scipy.sparse import sparray, spmatrix


class ArrowStream(Protocol):
    """A table of any library that has the Arrow stream interface."""

    def __arrow_c_stream__(self, requested_schema: object = None) -> object: ...


#: The values of one row, or the columns of a table, by name.
type Record = Mapping[str, object]
#: A table in this process. A sequence holds the rows, as for `np.asarray`.
type LocalTable = (
    pd.DataFrame
    | pd.Series
    | pl.DataFrame
    | ArrowStream
    | Record
    | pa.Table
    | pa.RecordBatch
    | np.ndarray
    | sparray
    | spmatrix
    | Sequence[object]
)
#: A table in this process or on Spark.
type UserTable = LocalTable | DataFrame
#: One column or several, by name or, in an array, by index.
type ColumnNames = str | int | Iterable[str | int]
#: The name of a column or, for a local table, one value for each row.
type ColumnOrValues = str | ArrayLike
