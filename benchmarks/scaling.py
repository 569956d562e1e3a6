"""Ten times the rows on Spark, with a JVM heap of 1 GB: time, and the memory of each process."""

import functools
import tempfile
from pathlib import Path

import spark_em as em
from benchmarks.problems import MODERATE, generate_mixture
from benchmarks.process_memory import WorkerHeapMonitor, read_driver_peak, reset_driver_peak
from benchmarks.spark_setup import open_local_session, write_parquet
from benchmarks.tables import print_header, print_row
from benchmarks.timing import time_call, time_mixture_iterations

ROW_COUNTS = (4_000_000, 40_000_000)
ROWS_PER_FILE = 2_000_000


def main() -> None:
    mixture = generate_mixture(8, 8, MODERATE)
    model = em.GaussianMixture(8)
    with open_local_session("1g") as spark, tempfile.TemporaryDirectory() as directory:
        paths = [
            write_parquet(mixture, count, Path(directory, f"{count}"), count // ROWS_PER_FILE)
            for count in ROW_COUNTS
        ]
        for _ in range(2):  # Warm-up.
            em.fit(model, spark.read.parquet(paths[0]))
        print_header(
            "Ten times the rows (8 columns, k 8) on local[2]",
            [
                "rows",
                "load, s",
                "iteration, s",
                "default fit, s",
                "driver's peak, MB",
                "worker's heap, MB",
            ],
        )
        for row_count, path in zip(ROW_COUNTS, paths, strict=True):
            frame = spark.read.parquet(path)
            reset_driver_peak()
            with WorkerHeapMonitor() as monitor:
                timing = time_mixture_iterations(mixture, frame, 6)
                fit_seconds = time_call(functools.partial(em.fit, model, frame)).seconds
            print_row(
                f"{row_count:,}",
                timing.load_seconds,
                timing.iteration_seconds,
                fit_seconds,
                read_driver_peak(),
                monitor.peak,
            )


if __name__ == "__main__":
    main()
