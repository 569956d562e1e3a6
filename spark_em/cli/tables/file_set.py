"""The files that a path or a glob pattern selects."""

import functools
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import unquote

from pyspark.sql import DataFrameReader, SparkSession

from spark_em.core.errors import DataError, StorageError
from spark_em.persistence.hadoop import HadoopFileSystem, escape_glob

GLOB_CHARACTER = re.compile(r"[*?\[{]")
_HIDDEN_DATA_FILE = re.compile(r"_.*\.(csv|tsv|parquet|jsonl)(\.gz)?", re.IGNORECASE)
#: The metadata directories of Delta and Hudi tables.
_TABLE_LOG_NAMES = frozenset({"_delta_log", ".hoodie"})
_PARTITION_DIRECTORY = re.compile(r"/([^/=]+)=([^/]*)(?=/)")
#: Spark's `binaryFile` source has this many columns before the partition columns.
_BINARY_FILE_COLUMN_COUNT = 4
_NULL_PARTITION_VALUE = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class FileSet:
    """The files at `path`.

    Attributes:
        pattern: `path` as a glob pattern.
        sizes: The size in bytes of each nonempty file, sorted by URL.
    """

    spark: SparkSession
    path: str
    pattern: str
    is_directory: bool
    sizes: Mapping[str, int]

    @functools.cached_property
    def partition_values(self) -> dict[str, set[str]]:
        """The values of each column that directories such as `store=007` add."""
        reader = self.spark.read.format("binaryFile")
        names = reader.load(self.pattern).columns[_BINARY_FILE_COLUMN_COUNT:]
        values = defaultdict(set)
        for url in self.sizes:
            for name, value in _PARTITION_DIRECTORY.findall(url):
                values[unquote(name)].add(unquote(value.replace(_NULL_PARTITION_VALUE, "")))
        return {name: values[name] for name in names}

    def create_reader(self) -> DataFrameReader:
        """Return a reader that adds the partition columns to any subset of the files."""
        reader = self.spark.read
        return reader.option("basePath", self.path) if self.is_directory else reader

    def list_patterns(self, urls: Sequence[str]) -> list[str]:
        """Return glob patterns for `urls`, which are some or all of the files."""
        return [self.pattern] if len(urls) == len(self.sizes) else list(map(escape_glob, urls))


def find_files(spark: SparkSession, path: str) -> FileSet:
    """Return the files of a file, a directory or a glob pattern. Raise if there are none."""
    filesystem = HadoopFileSystem(spark)
    pattern = resolve_pattern(filesystem, path)
    sizes = _list_file_sizes(spark.read, pattern)
    is_directory = filesystem.is_directory(path)
    if is_directory:
        _reject_skipped_files(spark, path, sizes)
    if not sizes:
        raise DataError(f'"{path}" is empty, or is skipped by Spark as it begins with "_" or "."')
    return FileSet(spark, path, pattern, is_directory, sizes)


def resolve_pattern(filesystem: HadoopFileSystem, path: str) -> str:
    """Return `path` as a glob pattern. A path that exists is literal, whatever its characters."""
    try:
        exists = filesystem.exists(path)
    except OSError as error:
        raise StorageError(f'cannot read "{path}": {error}') from None
    if exists:
        return escape_glob(path)
    if not GLOB_CHARACTER.search(path):
        raise StorageError(f'there is no file or directory "{path}"')
    return path


def _list_file_sizes(reader: DataFrameReader, pattern: str) -> dict[str, int]:
    """Return the size in bytes of each nonempty file that Spark would read, sorted by URL."""
    files = reader.format("binaryFile").load(pattern).where("length > 0")
    return dict(sorted((row.path, row.length) for row in files.select("path", "length").collect()))


def _reject_skipped_files(spark: SparkSession, directory: str, files: Collection[str]) -> None:
    """Raise a DataError unless `files`, which Spark would read, are the data in `directory`."""
    names = HadoopFileSystem(spark).list_names(directory)
    if not _TABLE_LOG_NAMES.isdisjoint(names):
        raise DataError(
            f'"{directory}" is a Delta or Hudi table, with outdated files; use table:NAME'
        )
    recursive_reader = spark.read.option("recursiveFileLookup", True)
    all_files = _list_file_sizes(recursive_reader, escape_glob(directory))
    skipped = [name for name in names if _HIDDEN_DATA_FILE.fullmatch(name)]
    skipped += [file for file in all_files if file not in files]
    if skipped:
        raise DataError(
            f'Spark would skip "{skipped[0]}" in "{directory}", as it is in a subdirectory or '
            'begins with "_"; move or rename it, or give a pattern for the files'
        )
