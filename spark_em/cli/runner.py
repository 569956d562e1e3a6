"""Execution of one subcommand: its Spark session, its errors and its metrics file."""

import contextlib
import logging
import warnings
from argparse import Namespace

from pyspark.sql import SparkSession

from spark_em.cli.commands.fitting import run_fit, run_select
from spark_em.cli.commands.result import CommandResult
from spark_em.cli.commands.rows import run_forecast, run_sample, run_score
from spark_em.cli.exit_codes import ExitCode, get_exit_code
from spark_em.cli.metrics import MetricsFile
from spark_em.cli.path_conflicts import reject_path_conflicts
from spark_em.cli.session import open_session
from spark_em.cli.spark_errors import translate_errors
from spark_em.core.errors import ConvergenceWarning, SetupError, SparkEmError
from spark_em.execution.spark.session import use_default_interrupt_handler

logger = logging.getLogger("spark_em")

_COMMANDS = {
    "fit": run_fit,
    "select": run_select,
    "score": run_score,
    "sample": run_sample,
    "forecast": run_forecast,
}


def run_command(options: Namespace) -> CommandResult:
    """Run `options.command`, and record its success or failure in the metrics file."""
    logger.info("starting Spark")
    with contextlib.ExitStack() as stack:
        try:
            spark = stack.enter_context(open_session(options.master, dict(options.conf)))
        except SetupError as error:
            with contextlib.suppress(SparkEmError):  # Without Spark, only a local path is writable.
                reject_path_conflicts(options, None)
                MetricsFile(options, None).write_status(ExitCode.FAILURE, str(error))
            raise
        return _run_in_session(options, spark)


def _run_in_session(options: Namespace, spark: SparkSession) -> CommandResult:
    with translate_errors():
        reject_path_conflicts(options, spark)
    metrics_file = MetricsFile(options, spark)
    # If the process is killed, the file must not still report the previous run's success.
    metrics_file.write_status(None, "running, or killed")
    try:
        with translate_errors(), use_default_interrupt_handler(), warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # The exit code reports it.
            result = _COMMANDS[options.command](options, spark)
    except BaseException as error:
        with contextlib.suppress(Exception):  # A failure to record must not replace `error`.
            metrics_file.write_status(get_exit_code(error), str(error) or "interrupted")
        raise
    metrics_file.write_status(result.exit_code, result.warning, result.metrics)
    return result
