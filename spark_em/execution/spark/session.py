"""Operations on the user's session, classic or Connect, that restore its state afterwards."""

import contextlib
import functools
import os
import re
import signal
import sys
import threading
import uuid
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import StructType

from spark_em.execution.spark.arrow_tasks import ArrowTask, run_padded_task
from spark_em.execution.spark.tasks import TASK_PADDING

_BATCH_BYTE_LIMIT_KEY = "spark.sql.execution.arrow.maxBytesPerBatch"
_BATCH_ROW_LIMIT_KEY = "spark.sql.execution.arrow.maxRecordsPerBatch"
_JOB_DESCRIPTION_KEY = "spark.job.description"
#: The byte limit at which Spark stops measuring batches: the largest 32-bit integer.
_NO_BYTE_LIMIT = str(2**31 - 1)
#: A batch of up to this size needs no byte limit to protect a worker's memory.
_MAX_UNMEASURED_BATCH_BYTES = 64 << 20
#: More than any cluster's cores, so that no partition of a range this long is empty.
_RANGE_LENGTH = 1 << 14
#: Two tasks for each core balance the load. Each further task adds about 20 ms to a pass.
_PARTITIONS_PER_CORE = 2


@dataclass
class _SettingOverride:
    """A session's own value of a setting, and the number of active contexts that replace it."""

    previous_value: str | None
    reference_count: int = 0


_overrides_lock = threading.Lock()
#: By the id of the session and the key of the setting.
_overrides: dict[tuple[int, str], _SettingOverride] = {}


def is_classic(spark: SparkSession) -> bool:
    """Return whether the session has a JVM beside the driver, unlike a Spark Connect session."""
    return ".connect." not in type(spark).__module__


def create_range_on_all_cores(spark: SparkSession) -> DataFrame:
    """Return a DataFrame with one task for each core, whose number a Connect client cannot get."""
    return spark.range(_RANGE_LENGTH)


def get_local_core_count(spark: SparkSession) -> int | None:
    """Return the number of cores of a local master; None for a cluster, whose size may change."""
    master = ""
    with contextlib.suppress(PySparkException):  # A hosted server may hide its configuration.
        master = str(spark.conf.get("spark.master"))
    if master.partition("[")[0] != "local":
        return None
    if is_classic(spark):
        return spark.sparkContext.defaultParallelism
    if thread_count := re.match(r"local\[(\d+)", master):
        return int(thread_count[1])
    counts = create_range_on_all_cores(spark).selectExpr("max(spark_partition_id()) + 1")
    return counts.collect()[0][0]


def choose_local_partition_count(spark: SparkSession) -> int | None:
    """Return the number of partitions that suits a local master, or None for a cluster."""
    core_count = get_local_core_count(spark)
    return _PARTITIONS_PER_CORE * core_count if core_count else None


@contextlib.contextmanager
def configure_python_workers(spark: SparkSession) -> Iterator[None]:
    """Enclose the definition of a UDF or a `mapInArrow`, which records the worker's interpreter."""
    # By default local workers start the PATH's `python3`, which may not have this package.
    if "PYSPARK_PYTHON" not in os.environ and is_classic(spark) and get_local_core_count(spark):
        spark.sparkContext.pythonExec = sys.executable
    with warnings.catch_warnings():
        # The rows pass only through Arrow, so the version of pandas does not matter.
        warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas")
        yield


def map_arrow(frame: DataFrame, function: ArrowTask, schema: StructType | str) -> DataFrame:
    """Return `frame.mapInArrow(function, schema)`, with less overhead for each task."""
    with configure_python_workers(frame.sparkSession):
        return frame.mapInArrow(functools.partial(run_padded_task, TASK_PADDING, function), schema)


@contextlib.contextmanager
def disable_batch_byte_limit(spark: SparkSession, values_per_row: int) -> Iterator[None]:
    """Disable the limit on an Arrow batch's bytes, if the limit on its rows keeps it small.

    Spark otherwise measures a batch after every row. That is half the cost of a load, and nine
    tenths for ML vectors.
    """
    batch_bytes = int(spark.conf.get(_BATCH_ROW_LIMIT_KEY) or 0) * 8 * values_per_row
    if not 0 < batch_bytes <= _MAX_UNMEASURED_BATCH_BYTES:
        yield
        return
    with override_setting(spark, _BATCH_BYTE_LIMIT_KEY, _NO_BYTE_LIMIT):
        yield


@contextlib.contextmanager
def override_setting(spark: SparkSession, key: str, value: str) -> Iterator[None]:
    """Set `key` to `value` inside the context. Fits in other threads share the override."""
    with _overrides_lock:
        if (id(spark), key) not in _overrides:
            previous_value = spark.conf.get(key, None)
            spark.conf.set(key, value)
            _overrides[id(spark), key] = _SettingOverride(previous_value)
        _overrides[id(spark), key].reference_count += 1
    try:
        yield
    finally:
        _release_override(spark, key)


def _release_override(spark: SparkSession, key: str) -> None:
    with _overrides_lock:
        override = _overrides[id(spark), key]
        override.reference_count -= 1
        if override.reference_count:
            return
        del _overrides[id(spark), key]
        if override.previous_value is None:
            spark.conf.unset(key)
        else:
            spark.conf.set(key, override.previous_value)


@contextlib.contextmanager
def freeze_plan(frame: DataFrame) -> Iterator[DataFrame]:
    """Return an equal DataFrame that is analyzed only once, as every classic one is.

    A Connect server analyzes a plan again for each query. That gives `rand()` and `uuid()` new
    seeds, so the query misses the plan's cache. A temporary view stores the analyzed plan.
    """
    spark = frame.sparkSession
    if is_classic(spark):
        yield frame
        return
    view_name = f"spark_em_{uuid.uuid4().hex}"
    frame.createTempView(view_name)
    try:
        yield spark.table(view_name)
    finally:
        call_ignoring_errors(spark.catalog.dropTempView, view_name)


@contextlib.contextmanager
def tag_jobs(spark: SparkSession, description: str, timeout: float | None = None) -> Iterator[None]:
    """Describe this thread's jobs in the Spark UI, and cancel them on an interrupt.

    They are also cancelled after `timeout` seconds, if that is given.
    """
    # A tag, unlike a job group, does not replace the user's own grouping.
    tag = f"spark-em-{uuid.uuid4().hex[:12]}"
    cancel_jobs: Callable[[str], object]
    with contextlib.ExitStack() as stack:
        if is_classic(spark):
            context = spark.sparkContext
            stack.enter_context(_append_job_description(spark, description))
            stack.enter_context(use_default_interrupt_handler())
            context.addJobTag(tag)
            stack.callback(call_ignoring_errors, context.removeJobTag, tag)
            cancel_jobs = context.cancelJobsWithTag
        else:
            spark.addTag(tag)
            stack.callback(call_ignoring_errors, spark.removeTag, tag)
            cancel_jobs = spark.interruptTag
        if timeout is not None:
            timer = threading.Timer(timeout, call_ignoring_errors, [cancel_jobs, tag])
            timer.start()
            stack.callback(timer.cancel)
        outer_error = sys.exception()
        try:
            yield
        except BaseException as error:
            if (interrupt := find_interrupt(error, outer_error)) is None:
                raise
            call_ignoring_errors(cancel_jobs, tag)
            if is_classic(spark):
                call_ignoring_errors(_reactivate_session, spark)
            raise interrupt from None


def find_interrupt(
    error: BaseException | None, outer_error: BaseException | None
) -> BaseException | None:
    """Return the interrupt that `error` is or replaces, as a failure of pyspark's cleanup can.

    The search ends at `outer_error`, which the caller was already handling.
    """
    while error is not None and error is not outer_error:
        if isinstance(error, KeyboardInterrupt | SystemExit):
            return error
        error = error.__context__
    return None


@contextlib.contextmanager
def _append_job_description(spark: SparkSession, description: str) -> Iterator[None]:
    context = spark.sparkContext
    previous = context.getLocalProperty(_JOB_DESCRIPTION_KEY)
    try:
        combined = f"{previous}: {description}" if previous else description
        context.setLocalProperty(_JOB_DESCRIPTION_KEY, combined)
        yield
    finally:
        call_ignoring_errors(context.setLocalProperty, _JOB_DESCRIPTION_KEY, previous)


def _reactivate_session(spark: SparkSession) -> None:
    """Set the active session again: an interrupt moves Py4J to a new JVM thread, which has none."""
    assert spark._jvm is not None
    spark._jvm.org.apache.spark.sql.SparkSession.setActiveSession(spark._jsparkSession)


@contextlib.contextmanager
def use_default_interrupt_handler() -> Iterator[None]:
    """Replace pyspark's Ctrl-C handler, which cancels nothing while the driver waits for a job.

    That handler calls the JVM on the connection that it has interrupted, and raises a Py4JError.
    """
    handler = signal.getsignal(signal.SIGINT)
    is_pyspark_handler = getattr(handler, "__module__", "").startswith("pyspark.")
    if not is_pyspark_handler or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


def call_ignoring_errors(function: Callable[..., object], *arguments: object) -> None:
    """Run a cleanup step, whose failure must not mask the Spark error that preceded it."""
    with contextlib.suppress(Exception):
        function(*arguments)
