"""A command's outputs. Each constructor checks that its location is writable."""

import re

from pyspark.sql import DataFrame, DataFrameWriter, Observation, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import AtomicType, DecimalType, StringType, UserDefinedType

from spark_em.cli.tables.reading import TABLE_PREFIX
from spark_em.core.errors import SettingError, StorageError
from spark_em.data.spark.columns import quote_column
from spark_em.persistence.hadoop import HadoopFileSystem
from spark_em.persistence.stores import open_store, split_path

#: The size of the test write to each output. It exceeds most models and reports, and is quick.
PROBE_BYTE_COUNT = 1 << 20
#: The names of the files that Spark, or this module, writes in an output directory.
_GENERATED_FILE = re.compile(
    r"\.?(part-.*|_SUCCESS|_committed_.*|_started_.*|_spark-em-.*)(\.crc)?"
)
_FORMATS_BY_SUFFIX = {"csv": "csv", "json": "json", "jsonl": "json"}
#: Spark's default formats keep only milliseconds.
_TIME_OPTIONS = {
    "timestampFormat": "yyyy-MM-dd'T'HH:mm:ss.SSSSSSXXX",
    "timestampNTZFormat": "yyyy-MM-dd'T'HH:mm:ss.SSSSSS",
}
_WRITER_OPTIONS: dict[str, dict[str, str | bool]] = {
    "csv": {
        "header": True,
        "escape": '"',
        "ignoreLeadingWhiteSpace": False,
        "ignoreTrailingWhiteSpace": False,
        **_TIME_OPTIONS,
    },
    "json": {"ignoreNullFields": False, **_TIME_OPTIONS},
    "parquet": {},
}
#: The start of text that a spreadsheet would evaluate. A signed number is not a formula.
_FORMULA_START_PATTERN = r"^(?=[=@\t\r]|[+-](?![0-9.,]*([eE][+-]?[0-9]+)?$))"


class FileOutput:
    """One small file, which replaces any earlier one."""

    def __init__(self, spark: SparkSession | None, path: str, suffix: str) -> None:
        if not path.lower().endswith(suffix):
            raise SettingError(f'"{path}" must end in {suffix}')
        directory, self._name = split_path(path)
        self._store = open_store(directory, spark)
        with self._store.translate_errors("write to"):
            self._store.check_writable(PROBE_BYTE_COUNT)

    def write_text(self, text: str) -> None:
        with self._store.translate_errors("write to"):
            self._store.write_file(self._name, text.encode())


class TableOutput:
    """A new table in the catalog."""

    is_csv = False

    def __init__(self, spark: SparkSession, path: str) -> None:
        self.path = path
        self._table_name = path.removeprefix(TABLE_PREFIX)
        if spark.catalog.tableExists(self._table_name):
            raise StorageError(f'"{path}" already exists, and a table is never replaced')

    def write_rows(self, frame: DataFrame) -> int:
        """Write `frame`, and return its number of rows."""
        observation = Observation()
        _create_counting_writer(frame, observation).saveAsTable(self._table_name)
        return observation.get["row_count"]


class DirectoryOutput:
    """A directory of CSV, JSON lines or Parquet files that appears only when it is complete.

    It holds a marker file that names the command. With `overwrite`, that command may replace it.
    """

    def __init__(self, spark: SparkSession, path: str, command: str, overwrite: bool) -> None:
        self.path = path.rstrip("/")
        self._format = _FORMATS_BY_SUFFIX.get(self.path.lower().rpartition(".")[2], "parquet")
        self._command = command
        self._marker_name = f"_spark-em-{command}"  # Readers skip names that begin with "_".
        self._overwrite = overwrite
        self._filesystem = HadoopFileSystem(spark)
        self._parent_store = open_store(split_path(path)[0], spark)
        with self._parent_store.translate_errors("write to"):
            self._check_replaceable()
            self._parent_store.check_writable(PROBE_BYTE_COUNT)

    @property
    def is_csv(self) -> bool:
        return self._format == "csv"

    def write_rows(self, frame: DataFrame) -> int:
        """Write `frame`, and return its number of rows."""
        if self.is_csv:
            frame = _format_for_csv(frame)
        parent, name = split_path(self.path)
        temporary_path = f"{parent}/.{name}.spark-em-draft"
        backup_path = f"{parent}/.{name}.spark-em-old"
        observation = Observation()
        writer = _create_counting_writer(frame, observation).options(
            **_WRITER_OPTIONS[self._format]
        )
        try:
            writer.mode("overwrite").save(temporary_path, self._format)
            with self._parent_store.translate_errors("write to"):
                self._commit_directory(temporary_path, backup_path)
        finally:
            self._filesystem.delete_path(temporary_path)
        return observation.get["row_count"]

    def _check_replaceable(self) -> None:
        if not self._filesystem.exists(self.path):
            return
        names = self._filesystem.list_names(self.path)
        if self._marker_name not in names or not all(map(_GENERATED_FILE.fullmatch, names)):
            raise FileExistsError(
                f'"{self.path}" already exists, and is not solely the output of '
                f"spark-em {self._command}"
            )
        if not self._overwrite:
            raise FileExistsError(f'"{self.path}" already exists; give --overwrite to replace it')

    def _commit_directory(self, temporary_path: str, backup_path: str) -> None:
        """Rename `temporary_path` to the output, and restore the previous output on failure."""
        filesystem = self._filesystem
        filesystem.create_file(f"{temporary_path}/{self._marker_name}", b"")
        self._check_replaceable()  # The directory may have changed while the job ran.
        try:
            if filesystem.exists(self.path):
                filesystem.delete_path(backup_path)
                filesystem.rename_path(self.path, backup_path)
            filesystem.rename_path(temporary_path, self.path)
        finally:
            if filesystem.exists(backup_path) and not filesystem.exists(self.path):
                filesystem.rename_path(backup_path, self.path)
        filesystem.delete_path(backup_path)


type RowOutput = TableOutput | DirectoryOutput


def open_row_output(spark: SparkSession, path: str, command: str, overwrite: bool) -> RowOutput:
    """Return the output at `table:NAME`, or at a directory whose suffix selects the format."""
    if path.startswith(TABLE_PREFIX):
        return TableOutput(spark, path)
    return DirectoryOutput(spark, path, command, overwrite)


def _create_counting_writer(frame: DataFrame, observation: Observation) -> DataFrameWriter:
    return frame.observe(observation, F.count(F.lit(1)).alias("row_count")).write


def _format_for_csv(frame: DataFrame) -> DataFrame:
    """Prefix spreadsheet formulas with an apostrophe, and convert nested values to text."""
    columns = []
    for field in frame.schema:
        column = quote_column(field.name)
        if isinstance(field.dataType, StringType):
            column = F.regexp_replace(column, _FORMULA_START_PATTERN, "'")
        elif isinstance(field.dataType, UserDefinedType | DecimalType):
            column = column.cast("string")  # The writer would format a decimal zero as 0E-10.
        elif not isinstance(field.dataType, AtomicType):
            column = F.to_json(column, _TIME_OPTIONS)
        columns.append(column.alias(re.sub(_FORMULA_START_PATTERN, "'", field.name)))
    return frame.select(*columns)
