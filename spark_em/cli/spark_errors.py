"""Conversion of Spark's exceptions to short spark-em errors, which determine the exit code."""

import contextlib
import re
from collections.abc import Iterator

from py4j.protocol import Py4JError, Py4JJavaError
from pyspark.errors import AnalysisException, PySparkException
from pyspark.errors.exceptions.captured import CapturedException, convert_exception

from spark_em.core.errors import DataError, SetupError, SparkEmError, StorageError

#: Spark's error condition for `raise_error`, by which the table readers reject a value or a row.
_RAISE_ERROR_CONDITION = "USER_RAISED_EXCEPTION"
#: Keeps the message of an unrecognized failure, which may include a query plan, to one screen.
_MAX_MESSAGE_LENGTH = 2000

_MISSING_MODULE_LINE = re.compile(r"ModuleNotFoundError: No module named '(?P<module>\w+)")
_INPUT_ERROR_LINE = re.compile(
    rf"{re.escape(DataError.__module__)}\.({DataError.__name__}|{StorageError.__name__}): "
    r"(?P<message>[^\n]+)"
)


@contextlib.contextmanager
def translate_errors() -> Iterator[None]:
    """Convert an exception from Spark, the JVM or a filesystem to a SparkEmError."""
    try:
        yield
    except (PySparkException, Py4JError) as error:
        raise _convert_spark_error(error) from None
    except OSError as error:
        raise StorageError(str(error)) from None


def _convert_spark_error(error: PySparkException | Py4JError) -> SparkEmError:
    for cause in _iterate_java_causes(error):
        if cause.getCondition() == _RAISE_ERROR_CONDITION:
            parameters = cause.getMessageParameters() or {}
            return DataError(parameters["errorMessage"])
    text = str(error)
    if worker_error := _parse_worker_traceback(text):
        return worker_error
    # The frames of a Java stack trace begin with a tab.
    message = "\n".join(line for line in text.splitlines() if not line.startswith("\t"))
    error_class = DataError if isinstance(error, AnalysisException) else SetupError
    return error_class(f"Spark failed: {message[:_MAX_MESSAGE_LENGTH]}")


def _iterate_java_causes(error: PySparkException | Py4JError) -> Iterator[CapturedException]:
    """Yield the Java exception behind `error`, if there is one, and then each of its causes."""
    cause = convert_exception(error.java_exception) if isinstance(error, Py4JJavaError) else error
    while isinstance(cause, CapturedException):
        yield cause
        cause = cause._cause


def _parse_worker_traceback(text: str) -> SparkEmError | None:
    """Return the error for a Python exception raised in a task, or None if it is unrecognized.

    Spark sends the driver only the formatted traceback of such an exception, so its class and
    message must be parsed from `text`. No other function of the command inspects message text.
    """
    if match := _MISSING_MODULE_LINE.search(text):
        return SetupError(
            f'the workers\' Python has no "{match["module"]}"; install spark-em there, or install '
            "its dependencies and ship it with --py-files spark_em.zip"
        )
    if match := _INPUT_ERROR_LINE.search(text):
        return DataError(match["message"])
    return None
