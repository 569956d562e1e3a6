"""500 passes, and 100M rows, on the standalone cluster with executors of 512 MB."""

import os
import tempfile
from pathlib import Path

import numpy as np
from pyspark.sql import SparkSession

import spark_em as em
from benchmarks import process_memory
from benchmarks.problems import MODERATE, generate_mixture
from benchmarks.spark_setup import open_session
from benchmarks.tables import print_header, print_row
from benchmarks.timing import observe_passes, time_call, time_mixture_iterations
from cluster.local import build_environment, run_standalone_cluster

MIXTURE = generate_mixture(8, 8, MODERATE)
ROW_COUNT = 100_000_000
#: The passes after which the driver is measured. The last ends the fit.
REPORTED_PASSES = (50, 250, 500)


def report_driver_growth(spark: SparkSession, true_model: em.Fit, directory: Path) -> None:
    print_header(
        "The driver over 500 passes, with a checkpoint",
        ["pass", "Python, MB", "JVM heap in use, MB", "files", "their size, KB"],
    )
    java_lang = spark._jvm.java.lang

    def print_driver_size(pass_number: int) -> None:
        if pass_number not in REPORTED_PASSES:
            return
        java_lang.System.gc()
        runtime = java_lang.Runtime.getRuntime()
        python_size = process_memory.read_driver_size()
        file_sizes = [path.stat().st_size for path in directory.rglob("*") if path.is_file()]
        heap_size = (runtime.totalMemory() - runtime.freeMemory()) / 2**20
        print_row(pass_number, python_size, heap_size, len(file_sizes), sum(file_sizes) / 2**10)

    frame = true_model.sample(60_000, spark=spark)
    with observe_passes(print_driver_size):
        time_mixture_iterations(
            MIXTURE,
            frame,
            REPORTED_PASSES[-1],
            distributed=True,
            checkpoint=directory / "checkpoint",
        )


def report_large_fit(spark: SparkSession, true_model: em.Fit) -> None:
    print_header(
        "A default fit on two executors of 512 MB",
        [
            "rows",
            "blocks, MB",
            "seconds",
            "passes",
            "largest error of a mean",
            "driver's peak, MB",
            "worker's heap, MB",
        ],
    )
    process_memory.reset_driver_peak()
    with process_memory.WorkerHeapMonitor() as monitor:
        seconds, fit = time_call(
            lambda: em.fit(em.GaussianMixture(8), true_model.sample(ROW_COUNT, spark=spark))
        )
    # Each true mean is compared with the nearest fitted mean.
    errors = np.abs(fit.params.means[:, None] - true_model.params.means).max(axis=2).min(axis=0)
    print_row(
        f"{ROW_COUNT:,}",
        ROW_COUNT * MIXTURE.means[0].nbytes / 2**20,
        seconds,
        fit.passes,
        errors.max(),
        process_memory.read_driver_peak(),
        monitor.peak,
    )


def main() -> None:
    with run_standalone_cluster() as cluster, tempfile.TemporaryDirectory() as directory:
        os.environ.update(build_environment())
        properties = {"spark.executor.memory": "512m", "spark.local.dir": directory}
        with open_session(cluster.url, properties) as spark:
            rows = MIXTURE.draw_rows(100_000)
            true_model = em.fit(em.GaussianMixture(8), rows, start=MIXTURE.build_start())
            report_driver_growth(spark, true_model, Path(directory))
            report_large_fit(spark, true_model)


if __name__ == "__main__":
    main()
