"""`em.detector_bins`: the input table of `em.EmissionTomography`."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike
from scipy import sparse
lazy from pyspark.ml.linalg import VectorUDT
lazy from pyspark.sql import DataFrame, SparkSession, types

from spark_em.core.errors import DataError
from spark_em.core.settings import to_float_array
from spark_em.data.results import build_sparse_vectors
lazy from spark_em.execution.spark.session import map_arrow

#: The nonzero entries in one Arrow batch: about 6 MB.
_BATCH_ENTRIES = 1 << 19
#: A matrix that fits on the driver gains little from more tasks than this.
_MAX_PARTITION_COUNT = 16


def detector_bins(
    system: ArrayLike | sparse.sparray,
    counts: ArrayLike,
    *,
    spark: SparkSession | None = None,
    **more: ArrayLike,
) -> pa.Table | DataFrame:
    """Build a table with a row for each bin: `system`, `counts`, and a column for each of `more`.

    Args:
        system: A matrix of (bins, pixels), dense or sparse.
        counts: One for each bin. An array of several axes is read in row-major order.
        spark: A session, to get a DataFrame with ML vectors instead of an Arrow table.
        more: Such as `background=` and `attenuation=`; a number for each bin, or one for all.
    """
    matrix = sparse.csr_array(system, copy=True)
    matrix.sum_duplicates()
    bin_count, pixel_count = matrix.shape
    columns = {}
    for name, value in {"counts": counts, **more}.items():
        values = to_float_array(name, value)
        if values.ndim and values.size != bin_count:
            raise DataError(
                f"{name} has {values.size:,} values, and the system has {bin_count:,} bins"
            )
        columns[name] = np.broadcast_to(values.ravel(), bin_count)

    batch_size = max(_BATCH_ENTRIES * bin_count // max(matrix.nnz, 1), 1)
    batches = []
    for start in range(0, bin_count, batch_size):
        rows = slice(start, start + batch_size)
        part = matrix[rows]
        vectors = build_sparse_vectors(pixel_count, part.indptr, part.indices, part.data)
        arrays = [pa.array(values[rows], from_pandas=True) for values in columns.values()]
        batches.append(pa.record_batch([vectors, *arrays], ["system", *columns]))
    return pa.Table.from_batches(batches) if spark is None else _create_frame(spark, batches)


def _create_frame(spark: SparkSession, batches: list[pa.RecordBatch]) -> DataFrame:
    arrow_schema = batches[0].schema
    spark_schema = types.StructType().add("system", VectorUDT())
    for name in arrow_schema.names[1:]:
        spark_schema.add(name, types.DoubleType())

    def deserialize_batches(serialized: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in serialized:
            for message in batch[0]:
                yield pa.ipc.read_record_batch(message.as_buffer(), arrow_schema)

    messages = [(bytearray(batch.serialize()),) for batch in batches]
    frame = spark.createDataFrame(messages, "message binary")
    # Without the shuffle, every task of every pass would carry its partition's rows.
    frame = frame.repartition(min(len(batches), _MAX_PARTITION_COUNT))
    return map_arrow(frame, deserialize_batches, spark_schema)
