"""The check that no output of a command overwrites one of its inputs or another output."""

import contextlib
import fnmatch
import glob
import itertools
import os
import re
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from pyspark.errors import AnalysisException
from pyspark.sql import SparkSession

from spark_em.cli.model_options import list_setting_paths
from spark_em.cli.tables.file_set import GLOB_CHARACTER
from spark_em.cli.tables.reading import TABLE_PREFIX
from spark_em.core.errors import SettingError, StorageError
from spark_em.persistence.hadoop import HadoopFileSystem
from spark_em.persistence.stores import LocalStore, open_store

_OUTPUT_OPTIONS = ("output", "metrics", "report", "checkpoint")
_ESTIMATION_COMMANDS = ("fit", "select")
_INNERMOST_BRACES = re.compile(r"\{([^{}]*)\}")
_LOCAL_FILESYSTEM = "file://"


class _Location(NamedTuple):
    """An absolute path without symbolic links.

    Attributes:
        filesystem: Its scheme and host.
        is_pattern: Whether `parts` are glob patterns.
    """

    filesystem: str
    parts: tuple[str, ...]
    is_pattern: bool = False

    def find_relation(self, output: _Location) -> str | None:
        """Return how `output` relates to this location, or None if they are disjoint."""
        compare_parts = fnmatch.fnmatchcase if self.is_pattern else str.__eq__
        matches = map(compare_parts, output.parts, self.parts, strict=False)
        if self.filesystem != output.filesystem or not all(matches):
            return None
        if len(output.parts) == len(self.parts):
            return "matches" if self.is_pattern else "is"
        return "is inside" if len(output.parts) > len(self.parts) else "contains"


def reject_path_conflicts(options: Namespace, spark: SparkSession | None) -> None:
    """Raise a SettingError if an output is, or is inside, an input or another output.

    A directory of rows must not contain an input either, since it is replaced as a whole. Without
    `spark`, only local paths are compared.
    """
    resolver = _LocationResolver(spark)
    outputs = [
        (name, f'--{name} "{path}"', location)
        for name in _OUTPUT_OPTIONS
        if (path := getattr(options, name, None))
        for location in resolver.resolve_output(path)
    ]
    if not outputs:
        return
    for (_, label, output), (_, other_label, other) in itertools.permutations(outputs, 2):
        if (relation := other.find_relation(output)) in ("is", "is inside"):
            raise SettingError(f"{label} {relation} {other_label}; give each output its own path")

    writes_rows = options.command not in _ESTIMATION_COMMANDS or getattr(options, "by", None)
    for input_label, location in _list_inputs(options, resolver):
        for name, label, output in outputs:
            relation = location.find_relation(output)
            is_replaced = name == "output" and writes_rows
            if relation is not None and (relation != "contains" or is_replaced):
                raise SettingError(f"{label} {relation} {input_label}; give another --{name}")


def _list_inputs(
    options: Namespace, resolver: _LocationResolver
) -> Iterator[tuple[str, _Location]]:
    """Yield the description and each location of each input."""
    paths = [("the data", options.data)]
    if options.command in _ESTIMATION_COMMANDS:
        paths += list_setting_paths(options)
        paths.append(("the model of --start", getattr(options, "start", None)))
    else:
        paths.append(("the model", options.model))
    for description, path in paths:
        for location in resolver.resolve_input(path) if path else ():
            yield f'{description} "{path}"', location
    if options.job is not None:
        yield f'the job file "{options.job}"', _resolve_local_path(options.job)


class _LocationResolver:
    """Resolves paths as Spark does. An invalid path has no location, and fails when it is used."""

    def __init__(self, spark: SparkSession | None) -> None:
        self._spark = spark

    def resolve_output(self, path: str) -> list[_Location]:
        if path.startswith(TABLE_PREFIX):
            return []  # The catalog chooses an unused location for a new table.
        return self._resolve_path(path)

    def resolve_input(self, path: str) -> list[_Location]:
        """Return the locations of an input, and the targets of the symbolic links in it."""
        if path.startswith(TABLE_PREFIX):
            urls = self._list_table_urls(path.removeprefix(TABLE_PREFIX))
            locations = [location for url in urls for location in self._resolve_path(url)]
        else:
            locations = self._resolve_path(path)
        if GLOB_CHARACTER.search(path):
            locations += [
                location._replace(is_pattern=True)
                for pattern in _expand_braces(path)
                for location in self._resolve_path(pattern.replace("[^", "[!"))
            ]
        return [*locations, *itertools.chain.from_iterable(map(_find_link_targets, locations))]

    def _resolve_path(self, path: str) -> list[_Location]:
        with contextlib.suppress(StorageError, OSError):
            store = open_store(path, self._spark)
            if isinstance(store, LocalStore):
                return [_resolve_local_path(store.path)]
            if self._spark is not None:
                filesystem, absolute_path = HadoopFileSystem(self._spark).qualify_path(path)
                return [_Location(filesystem, tuple(filter(None, absolute_path.split("/"))))]
        return []

    def _list_table_urls(self, name: str) -> list[str]:
        """Return the directory of a table or, for a view, its files."""
        if self._spark is None:
            return []
        with contextlib.suppress(AnalysisException):
            rows = self._spark.sql("DESCRIBE EXTENDED IDENTIFIER(:name)", {"name": name}).collect()
            urls = [row.data_type for row in rows if row.col_name == "Location"]
            # A column of that name would come first, and has a type instead of a URL.
            if urls and "/" in urls[-1]:
                return urls[-1:]
            return list(map(unquote, self._spark.table(name).inputFiles()))
        return []


def _resolve_local_path(path: str | Path) -> _Location:
    real_path = Path(os.path.realpath(Path(path).expanduser()))
    return _Location(_LOCAL_FILESYSTEM, real_path.parts)


def _find_link_targets(location: _Location) -> Iterator[_Location]:
    """Yield the files and directories that a local directory or pattern reaches through links."""
    if location.filesystem != _LOCAL_FILESYSTEM:
        return
    path = Path(*location.parts)
    matches = glob.glob(str(path)) if location.is_pattern else [path]  # noqa: PTH207
    for match in map(Path, matches):
        if location.is_pattern:
            yield _resolve_local_path(match)
        for directory, _, names in match.walk():  # It lists a link to a directory as a file.
            links = filter(Path.is_symlink, (directory / name for name in names))
            yield from map(_resolve_local_path, links)


def _expand_braces(pattern: str) -> list[str]:
    """Return the patterns that Hadoop's `{a,b}` stands for."""
    match = _INNERMOST_BRACES.search(pattern)
    if match is None:
        return [pattern]
    return [
        expanded
        for alternative in match[1].split(",")
        for expanded in _expand_braces(pattern.replace(match[0], alternative, 1))
    ]
