"""The command's Spark session."""

import contextlib
import os
import shutil
import sys
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path

from py4j.protocol import Py4JError
from pyspark import SparkContext
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from spark_em.core.errors import SetupError

_JAVA_HINT = (
    "Install Java 17 or 21 (for example `apt install openjdk-17-jre-headless` or "
    "`brew install openjdk@17`), and put it on the PATH or set JAVA_HOME"
)
CASE_SENSITIVE_KEY = "spark.sql.caseSensitive"
_DEFAULT_PROPERTIES = {
    # With pruning, a CSV row with too few fields passes if it has the columns that are read.
    "spark.sql.csv.parser.columnPruning.enabled": "false",
    # Allows every encoding that Java knows, such as windows-1252.
    "spark.sql.legacy.javaCharsets": "true",
    # Other programs read Spark's default type, INT96, as a time without a zone.
    # Without it, Spark refuses Parquet's nanosecond timestamps, which pandas and Polars write.
    "spark.sql.timestampNanosTypes.enabled": "true",
    "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MICROS",
}


@contextlib.contextmanager
def open_session(master: str | None, user_properties: Mapping[str, str]) -> Iterator[SparkSession]:
    """Yield a classic session, and stop it afterwards unless it was already running.

    Under spark-submit, the submitted properties apply. Otherwise Spark's log is suppressed and the
    master defaults to `local[*]`. `user_properties` override all others.
    """
    if "SPARK_REMOTE" in os.environ:
        raise SetupError("the command cannot use Spark Connect; unset SPARK_REMOTE, or use em.fit")
    warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas")
    was_running = SparkContext._active_spark_context is not None
    is_submitted = "PYSPARK_GATEWAY_PORT" in os.environ
    properties = dict(_DEFAULT_PROPERTIES)
    if not was_running and not is_submitted:
        master = master or user_properties.get("spark.master", "local[*]")
        properties |= _prepare_jvm_launch(is_local=master.startswith("local"))
    if master is not None:
        properties["spark.master"] = master
    spark = _create_session({**properties, **user_properties})
    try:
        # A table with columns such as x and X changes this property until the command ends.
        with override_properties(spark, {CASE_SENSITIVE_KEY: spark.conf.get(CASE_SENSITIVE_KEY)}):
            yield spark
    finally:
        if not was_running:
            with contextlib.suppress(Exception):  # Ctrl-C also ends spark-submit's JVM.
                spark.stop()


@contextlib.contextmanager
def override_properties(
    spark: SparkSession, properties: Mapping[str, str | None]
) -> Iterator[None]:
    """Set SQL `properties` in the block, and then restore their previous values."""
    previous_values = {key: spark.conf.get(key) for key in properties}
    try:
        _set_properties(spark, properties)
        yield
    finally:
        with contextlib.suppress(Exception):  # Ctrl-C may have ended the JVM.
            _set_properties(spark, previous_values)


def _set_properties(spark: SparkSession, properties: Mapping[str, str | None]) -> None:
    for key, value in properties.items():
        if value is not None:
            spark.conf.set(key, value)


def _prepare_jvm_launch(is_local: bool) -> dict[str, str]:
    """Set the environment for a JVM that this process starts, and return its Spark properties."""
    _require_java()
    # Spark's launch script also uses this Python, to find SPARK_HOME.
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    log_configuration = Path(__file__).with_name("log4j2.properties").as_uri()
    os.environ.setdefault("SPARK_SUBMIT_OPTS", f"-Dlog4j.configurationFile={log_configuration}")
    properties = {"spark.ui.showConsoleProgress": "false"}
    if is_local:
        os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
        properties["spark.ui.enabled"] = "false"
    return properties


def _require_java() -> None:
    java_home = os.environ.get("JAVA_HOME")
    search_path = str(Path(java_home, "bin")) if java_home else None
    if shutil.which("java", path=search_path) is None:
        location = f'in JAVA_HOME, "{java_home}"' if java_home else "on the PATH"
        raise SetupError(f"Spark needs Java, and there is none {location}. {_JAVA_HINT}")


def _create_session(properties: Mapping[str, str]) -> SparkSession:
    try:
        return SparkSession.builder.appName("spark-em").config(map={**properties}).getOrCreate()
    except RuntimeError as error:
        raise SetupError(f"Spark did not start: {error}\n{_JAVA_HINT}") from None
    except (Py4JError, PySparkException) as error:
        message = str(error).partition("\t")[0]  # The Java stack trace begins at the first tab.
        raise SetupError(f"Spark did not start: {message}") from None
