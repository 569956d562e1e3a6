"""One core against two, and a model of a pass's duration that is checked on held-out runs.

seconds = job + partitions × (driver + task / cores) + rows × row / cores
"""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

from benchmarks.problems import MODERATE, generate_mixture
from benchmarks.spark_setup import open_local_session, write_parquet
from benchmarks.tables import format_ratio, print_header, print_row
from benchmarks.timing import IterationTiming, time_mixture_iterations

MILLION = 1_000_000


class Case(NamedTuple):
    row_count: int
    partition_count: int
    core_count: int

    @property
    def cost_terms(self) -> list[float]:
        """The multipliers of the constants job, driver, task and row."""
        tasks_per_core = self.partition_count / self.core_count
        return [1, self.partition_count, tasks_per_core, self.row_count / self.core_count]

    @property
    def pass_count(self) -> int:
        """The number of passes to time: fewer where many tasks make each pass slow."""
        if self.partition_count > 100:
            return 3
        return 8 if self.partition_count > 2 else 30


TRAINING_CASES = [
    Case(millions * MILLION, partition_count, core_count)
    for core_count in (1, 2)
    for millions, partition_count in [(1, 2), (8, 2), (1, 64)]
]
HELD_OUT_CASES = [Case(4 * MILLION, 16, 1), Case(4 * MILLION, 16, 2), Case(2 * MILLION, 250, 2)]
EXTRAPOLATED_CASES = [Case(1000 * MILLION, 1000, core_count) for core_count in (2, 100, 1000)]


def time_cases(
    cases: Sequence[Case], core_count: int, directory: str
) -> dict[Case, IterationTiming]:
    """Time the `cases` that have `core_count` cores, in one session."""
    mixture = generate_mixture(8, 8, MODERATE)
    timings = {}
    with open_local_session(core_count=core_count) as spark:
        # These make one partition for each file.
        spark.conf.set("spark.sql.files.openCostInBytes", "1g")
        spark.conf.set("spark.sql.files.maxPartitionBytes", "1g")
        for case in cases:
            if case.core_count != core_count:
                continue
            path = Path(directory, f"{case.row_count}-{case.partition_count}")
            if not path.exists():
                write_parquet(mixture, case.row_count, path, case.partition_count)
            frame = spark.read.parquet(str(path))
            timings[case] = time_mixture_iterations(
                mixture, frame, case.pass_count, distributed=True
            )
    return timings


def estimate_constants(timings: Mapping[Case, IterationTiming]) -> np.ndarray:
    """Return the nonnegative constants with the least squared relative error."""
    design = np.array(
        [np.divide(case.cost_terms, timings[case].iteration_seconds) for case in TRAINING_CASES]
    )
    scales = design.max(axis=0)
    return nnls(design / scales, np.ones(len(design)))[0] / scales


def main() -> None:
    timings: dict[Case, IterationTiming] = {}
    with tempfile.TemporaryDirectory() as directory:
        for core_count in (1, 2):
            timings |= time_cases(TRAINING_CASES + HELD_OUT_CASES, core_count, directory)

    one_core = timings[Case(8 * MILLION, 2, 1)]
    two_cores = timings[Case(8 * MILLION, 2, 2)]
    print_header("One core and two (8M × 8, k 8), seconds", ["", "one", "two", "speed-up"])
    for name, serial_seconds, parallel_seconds in [
        ("load", one_core.load_seconds, two_cores.load_seconds),
        ("iteration", one_core.iteration_seconds, two_cores.iteration_seconds),
    ]:
        speedup = format_ratio(serial_seconds, parallel_seconds)
        print_row(name, serial_seconds, parallel_seconds, speedup)

    constants = estimate_constants(timings)
    print_header(
        "The model's constants (8 columns, k 8)", ["job, ms", "driver, ms", "task, ms", "row, ns"]
    )
    print_row(*(constants * [1e3, 1e3, 1e3, 1e9]))

    print_header("One iteration, seconds", ["rows", "partitions", "cores", "model", "measured"])
    for case in HELD_OUT_CASES + EXTRAPOLATED_CASES:
        measured = timings[case].iteration_seconds if case in timings else "not run"
        print_row(*(f"{count:,}" for count in case), float(constants @ case.cost_terms), measured)


if __name__ == "__main__":
    main()
