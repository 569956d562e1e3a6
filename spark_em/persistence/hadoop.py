"""File operations through Hadoop's API."""

import contextlib
import re
from collections.abc import Iterator

from py4j.java_gateway import JavaObject, JVMView
from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

#: The largest length of a Java array.
_MAX_READ_BYTES = 2**31 - 1


class HadoopFileSystem:
    """Every filesystem that a classic session can access. Methods raise OSError."""

    def __init__(self, spark: SparkSession) -> None:
        jvm: JVMView = spark.sparkContext._jvm
        self._apache = jvm.org.apache
        # Unlike the context's configuration, the session's includes values from `spark.conf.set`.
        self._configuration = spark._jsparkSession.sessionState().newHadoopConf()

    def resolve_local_path(self, path: str) -> str | None:
        """Return the absolute path on this machine, or None if `path` is on another filesystem.

        A relative path is resolved against the working directory of the JVM, not that of Python.
        """
        with self._resolve_path(path) as (filesystem, java_path):
            uri = filesystem.makeQualified(java_path).toUri()
            return uri.getPath() if uri.getScheme() == "file" else None

    def qualify_path(self, path: str) -> tuple[str, str]:
        """Return the scheme and host of `path`, without any port, and its absolute path."""
        with self._resolve_path(path) as (filesystem, java_path):
            uri = filesystem.makeQualified(java_path).toUri()
            host = (uri.getAuthority() or "").partition(":")[0]
            return f"{uri.getScheme()}://{host}".lower(), uri.getPath()

    def exists(self, path: str) -> bool:
        with self._resolve_path(path) as (filesystem, java_path):
            return filesystem.exists(java_path)

    def is_directory(self, path: str) -> bool:
        with self._resolve_path(path) as (filesystem, java_path):
            return filesystem.isDirectory(java_path)

    def list_names(self, directory: str) -> list[str]:
        """Return the names in `directory`, or an empty list if it does not exist."""
        with self._resolve_path(directory) as (filesystem, java_path):
            if not filesystem.exists(java_path):
                return []
            return [status.getPath().getName() for status in filesystem.listStatus(java_path)]

    def delete_path(self, path: str, recursive: bool = True) -> None:
        with self._resolve_path(path) as (filesystem, java_path):
            filesystem.delete(java_path, recursive)

    def rename_path(self, source: str, target: str) -> None:
        """Rename `source` to `target`, which must not exist."""
        with self._resolve_path(source) as (filesystem, source_path):
            # If `target` were a directory, Hadoop would move `source` into it and report success.
            target_path = self._apache.hadoop.fs.Path(target)
            if filesystem.exists(target_path) or not filesystem.rename(source_path, target_path):
                raise OSError(f'"{source}" could not be renamed to "{target}"')

    def create_file(self, path: str, data: bytes) -> None:
        """Write `data` to `path`, which must not exist."""
        with (
            self._resolve_path(path) as (filesystem, java_path),
            contextlib.closing(filesystem.create(java_path, False)) as stream,
        ):
            stream.write(bytearray(data))

    def read_bytes(self, path: str, max_byte_count: int = _MAX_READ_BYTES) -> bytes:
        """Return the first `max_byte_count` bytes of a file, after any decompression."""
        with (
            self._resolve_path(path) as (filesystem, java_path),
            contextlib.closing(filesystem.open(java_path)) as raw_stream,
        ):
            codecs = self._apache.hadoop.io.compress.CompressionCodecFactory(self._configuration)
            codec = codecs.getCodec(java_path)
            stream = raw_stream if codec is None else codec.createInputStream(raw_stream)
            bounded = self._apache.commons.io.input.BoundedInputStream(stream, max_byte_count)
            return bytes(self._apache.commons.io.IOUtils.toByteArray(bounded))

    @contextlib.contextmanager
    def _resolve_path(self, path: str) -> Iterator[tuple[JavaObject, JavaObject]]:
        """Yield Hadoop's `FileSystem` and `Path` for `path`, and translate the block's errors."""
        with translate_spark_errors():
            java_path = self._apache.hadoop.fs.Path(path)
            yield java_path.getFileSystem(self._configuration), java_path


@contextlib.contextmanager
def translate_spark_errors() -> Iterator[None]:
    """Convert an exception from Spark or the JVM to an OSError with its first line."""
    try:
        yield
    except Py4JJavaError as error:
        raise OSError(error.java_exception.toString().partition("\n")[0]) from error
    except PySparkException as error:
        raise OSError(str(error).partition("\n")[0]) from error


def escape_glob(path: str) -> str:
    """Escape the glob characters in `path`, since Spark's readers take every path as a pattern."""
    return re.sub(r"([*?\[\]{}\\])", r"\\\1", path)
