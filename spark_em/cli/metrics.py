"""The JSON file of `--metrics`."""

import json
import time
from argparse import Namespace
from collections.abc import Mapping

from pyspark.sql import SparkSession

from spark_em.cli.exit_codes import ExitCode
from spark_em.cli.tables.writing import FileOutput
from spark_em.core.settings import Json


class MetricsFile:
    """Records the status of a run. Without the option `--metrics`, it writes nothing."""

    def __init__(self, options: Namespace, spark: SparkSession | None) -> None:
        self._output = FileOutput(spark, options.metrics, ".json") if options.metrics else None
        self._command = options.command
        self._start_time = time.monotonic()

    def write_status(
        self,
        exit_code: ExitCode | None,
        error: str | None,
        metrics: Mapping[str, Json] | None = None,
    ) -> None:
        """Replace the file's content. `exit_code` is None while the command runs."""
        if self._output is None:
            return
        content = {
            "command": self._command,
            "exit_code": exit_code,
            "error": error,
            "seconds": round(time.monotonic() - self._start_time, 3),
            **(metrics or {}),
        }
        self._output.write_text(json.dumps(content, indent=2) + "\n")
