"""The Spark sessions and the input files that spark-em and MLlib share."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import DataFrame, SparkSession
lazy from pyspark.ml.feature import VectorAssembler

from benchmarks.problems import SyntheticMixture
from cluster.local import run_connect_server


@contextlib.contextmanager
def open_session(master: str, properties: dict[str, str]) -> Iterator[SparkSession]:
    """Yield a classic session without a UI or progress bars."""
    warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas")
    properties = properties | {"spark.ui.enabled": "false", "spark.ui.showConsoleProgress": "false"}
    spark = SparkSession.builder.master(master).config(map=properties).getOrCreate()
    spark.sparkContext.setLogLevel("ERROR")
    try:
        yield spark
    finally:
        spark.stop()


def open_local_session(
    memory: str = "8g", core_count: int = 2
) -> contextlib.AbstractContextManager[SparkSession]:
    """Open a session with Spark's defaults. The default `memory` lets MLlib cache its rows."""
    return open_session(f"local[{core_count}]", {"spark.driver.memory": memory})


@contextlib.contextmanager
def open_connect_session(memory: str) -> Iterator[SparkSession]:
    """Yield a session of a new Connect server. A process cannot also have a classic session."""
    with run_connect_server({"spark.driver.memory": memory, "spark.ui.enabled": "false"}) as url:
        spark = SparkSession.builder.remote(url).getOrCreate()
        try:
            yield spark
        finally:
            spark.stop()


def write_parquet(
    mixture: SyntheticMixture, row_count: int, directory: Path, file_count: int = 2
) -> str:
    """Write rows drawn from `mixture` to a new directory, and return its path."""
    directory.mkdir()
    for index in range(file_count):
        rows = mixture.draw_rows(row_count // file_count, seed=index)
        columns = {f"x{c}": np.ascontiguousarray(values) for c, values in enumerate(rows.T)}
        pq.write_table(pa.table(columns), directory / f"{index}.parquet", use_dictionary=False)
    return str(directory)


def assemble_vectors(frame: DataFrame) -> DataFrame:
    """Return the columns of `frame` as the one vector column that MLlib needs."""
    assembler = VectorAssembler(inputCols=frame.columns, outputCol="features")
    return assembler.transform(frame).select("features")


def compute_rows(frame: DataFrame) -> None:
    """Compute every row of `frame`, and discard it."""
    frame.write.format("noop").mode("overwrite").save()
