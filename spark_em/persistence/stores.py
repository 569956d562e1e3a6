"""A directory of small files, on this machine or on any filesystem that Spark can write."""

import contextlib
import os
import re
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import IO

lazy from pyspark.sql import SparkSession

from spark_em.core.errors import StorageError
lazy from spark_em.persistence import spark_stores

#: A scheme has at least two characters, so a Windows drive letter does not match.
_URL_PREFIX = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")
_FILE_URL_PREFIX = re.compile(r"file:(//(localhost)?(?=/))?")
_PROBE_FILE_NAME = ".spark-em-probe"


class Store(ABC):
    """A directory of files that are read and written in one call. Methods raise OSError.

    A file that Spark Connect wrote is a directory with one part file; every store can read it.
    """

    def __init__(self, path: str) -> None:
        self.path = path

    @abstractmethod
    def list_names(self) -> list[str]:
        """Return the names in the directory, or an empty list if it does not exist."""

    @abstractmethod
    def read_file(self, name: str) -> bytes:
        """Return the content of a file."""

    @abstractmethod
    def write_file(self, name: str, data: bytes) -> None:
        """Write a file atomically, and create the directory if necessary."""

    @abstractmethod
    def delete_file(self, name: str) -> None:
        """Delete a file if it exists."""

    def check_writable(self, byte_count: int) -> None:
        """Raise now the error that a later write of `byte_count` bytes would raise."""
        self.write_file(_PROBE_FILE_NAME, bytes(byte_count))
        self.delete_file(_PROBE_FILE_NAME)

    @contextlib.contextmanager
    def translate_errors(self, action: str) -> Iterator[None]:
        """Convert an OSError to a StorageError that names `action`, such as "write to"."""
        try:
            yield
        except OSError as error:
            raise StorageError(f'cannot {action} "{self.path}": {error}') from None


type Location = str | os.PathLike[str] | Store


class LocalStore(Store):
    """A directory on this machine."""

    @property
    def _directory(self) -> Path:
        return Path(self.path).expanduser()

    def list_names(self) -> list[str]:
        if not self._directory.exists():
            return []
        return [path.name for path in self._directory.iterdir()]

    def read_file(self, name: str) -> bytes:
        path = self._directory / name
        if path.is_dir():
            return b"".join(part.read_bytes() for part in path.glob("part-*"))
        return path.read_bytes()

    def write_file(self, name: str, data: bytes) -> None:
        self._directory.mkdir(parents=True, exist_ok=True)
        temporary_path = self._directory / create_temporary_name(name)
        try:
            with temporary_path.open("xb") as file:
                _write_and_sync(file, data)
            temporary_path.replace(self._directory / name)
        finally:
            temporary_path.unlink(missing_ok=True)

    def delete_file(self, name: str) -> None:
        path = self._directory / name
        if path.is_dir():
            for part in path.iterdir():
                part.unlink()
            path.rmdir()
        else:
            path.unlink(missing_ok=True)

    def check_writable(self, byte_count: int) -> None:
        """Write in the nearest existing ancestor, so that a failed fit creates no directory."""
        candidates = (self._directory, *self._directory.absolute().parents)
        ancestor = next(path for path in candidates if path.exists())
        if not ancestor.is_dir():
            raise NotADirectoryError(f'"{ancestor}" is a file, not a directory')
        with tempfile.TemporaryFile(dir=ancestor) as file:
            _write_and_sync(file, bytes(byte_count))


def open_store(location: Location, spark: SparkSession | None = None) -> Store:
    """Return the store at a path or URL.

    A path without a scheme is on this machine or, given `spark`, on its default filesystem. A URL
    other than `file:` is opened through `spark`, which defaults to the active session.
    """
    if isinstance(location, Store):
        return location
    path = os.fspath(location)
    if spark is not None:
        return spark_stores.open_spark_store(spark, path)
    if prefix := _FILE_URL_PREFIX.match(path):
        return LocalStore(path[prefix.end() :])
    if _URL_PREFIX.match(path):
        session = _get_active_session(path)
        return spark_stores.open_spark_store(session, path)
    return LocalStore(path)


def split_path(path: str) -> tuple[str, str]:
    """Return the parent directory and the last component of a path or URL."""
    directory, separator, name = path.rstrip("/").rpartition("/")
    return directory or separator or ".", name


def create_temporary_name(name: str) -> str:
    """Return a hidden, unique name under which the file `name` is written before its rename."""
    return f".{name}.{os.urandom(6).hex()}"


def _write_and_sync(file: IO[bytes], data: bytes) -> None:
    file.write(data)
    file.flush()
    os.fsync(file.fileno())


def _get_active_session(url: str) -> SparkSession:
    if "pyspark.sql" in sys.modules:  # Otherwise no session exists, and the import is wasted.
        with contextlib.suppress(RuntimeError):
            return SparkSession.active()
    raise StorageError(f'"{url}" is a URL, which is accessed through Spark; start a SparkSession')
