"""Stores on the filesystems that a Spark session can access."""

import posixpath

from pyspark.errors import AnalysisException
from pyspark.sql import SparkSession
from pyspark.sql import functions as F

from spark_em.execution.spark.session import is_classic
from spark_em.persistence.hadoop import HadoopFileSystem, escape_glob, translate_spark_errors
from spark_em.persistence.stores import LocalStore, Store, create_temporary_name


class HadoopStore(Store):
    """A directory that a classic session accesses through Hadoop's API."""

    def __init__(self, spark: SparkSession, path: str) -> None:
        super().__init__(path)
        self._filesystem = HadoopFileSystem(spark)

    def list_names(self) -> list[str]:
        return self._filesystem.list_names(self.path)

    def read_file(self, name: str) -> bytes:
        filesystem = self._filesystem
        path = f"{self.path}/{name}"
        if not filesystem.is_directory(path):
            return filesystem.read_bytes(path)
        parts = [part for part in filesystem.list_names(path) if part.startswith("part-")]
        return b"".join(filesystem.read_bytes(f"{path}/{part}") for part in parts)

    def write_file(self, name: str, data: bytes) -> None:
        path = f"{self.path}/{name}"
        temporary_path = f"{self.path}/{create_temporary_name(name)}"
        try:
            self._filesystem.create_file(temporary_path, data)
            self._filesystem.delete_path(path, recursive=False)
            self._filesystem.rename_path(temporary_path, path)
        finally:
            self._filesystem.delete_path(temporary_path, recursive=False)

    def delete_file(self, name: str) -> None:
        self._filesystem.delete_path(f"{self.path}/{name}")


class ConnectStore(Store):
    """A directory that a Spark Connect client accesses by reading and writing DataFrames.

    Each file is a directory with one part file. A client cannot delete, so `delete_file` empties
    the file and `list_names` omits empty files.
    """

    def __init__(self, spark: SparkSession, path: str) -> None:
        super().__init__(path)
        self._spark = spark

    def list_names(self) -> list[str]:
        reader = self._spark.read.format("binaryFile").option("recursiveFileLookup", True)
        with translate_spark_errors():
            try:
                files = reader.load(escape_glob(self.path)).where("length > 0")
                urls = [row.path for row in files.select("path").collect()]
            except AnalysisException as error:
                if error.getCondition() == "PATH_NOT_FOUND":
                    return []
                raise
        # The URLs are fully qualified and `self.path` may not be, so match its last component.
        directory_name = posixpath.basename(posixpath.normpath(self.path))
        relative_paths = [url.rpartition(f"/{directory_name}/")[2] for url in urls]
        return sorted({path.partition("/")[0] for path in relative_paths})

    def read_file(self, name: str) -> bytes:
        with translate_spark_errors():
            parts = self._spark.read.format("binaryFile").load(escape_glob(f"{self.path}/{name}"))
            return b"".join(row.content for row in parts.select("content").collect())

    def write_file(self, name: str, data: bytes) -> None:
        # Spark's text writer appends a newline to each row.
        self._write_rows(name, row_count=1, text=data.decode().removesuffix("\n"))

    def delete_file(self, name: str) -> None:
        self._write_rows(name, row_count=0, text="")

    def _write_rows(self, name: str, row_count: int, text: str) -> None:
        rows = self._spark.range(0, row_count, numPartitions=1).select(F.lit(text).alias("text"))
        with translate_spark_errors():
            rows.write.mode("overwrite").text(f"{self.path}/{name}", compression="none")


def open_spark_store(spark: SparkSession, path: str) -> Store:
    """Return the store at `path`, which is resolved as `spark` would resolve it."""
    if not is_classic(spark):
        return ConnectStore(spark, path)
    store = HadoopStore(spark, path)
    with store.translate_errors("access"):
        local_path = HadoopFileSystem(spark).resolve_local_path(path)
    return store if local_path is None else LocalStore(local_path)
