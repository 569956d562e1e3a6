"""Default fits at the stated limits: their time, and the longest wait for a line of progress.

python -m benchmarks.limits [CASE ...] [--verbose]
"""

import argparse
import logging
import time
from typing import NamedTuple

import numpy as np
from sklearn.metrics import adjusted_rand_score

import spark_em as em
from benchmarks.many_components import Shape, draw_clusters
from benchmarks.tables import print_header, print_row
from spark_em.core.model import ModelSettings
from spark_em.data.table_types import UserTable


class Case(NamedTuple):
    description: str
    model: ModelSettings
    data: UserTable
    labels: np.ndarray


def build_component_case() -> Case:
    rows, labels = draw_clusters(Shape(160_000, 64, 4096), "balanced")
    model = em.GaussianMixture(4096, covariance="diag")
    return Case("k = 4,096, diagonal; 160,000 × 64, equal weights", model, rows, labels)


def build_column_case() -> Case:
    rows, labels = draw_clusters(Shape(12_000, 2490, 2), "balanced")
    return Case("d = 2,490, full, k = 2; 12,000 rows", em.GaussianMixture(2), rows, labels)


def build_state_case() -> Case:
    """Draw a chain that stays in a state for ten steps on average, and then jumps to any."""
    rng = np.random.default_rng(0)
    step_count = 20_000
    visit_indices = np.cumsum(rng.random(step_count) < 0.1)
    labels = rng.integers(256, size=step_count)[visit_indices]
    rows = rng.normal(4 * rng.normal(size=(256, 8))[labels])
    model = em.HiddenMarkov(em.Gaussian(covariance="diag"), 256)
    return Case("256 states, diagonal; 20,000 × 8", model, rows, labels)


CASES = {
    "components": build_component_case,
    "columns": build_column_case,
    "states": build_state_case,
}


class ProgressRecorder(logging.Handler):
    """Records the time of each line of progress."""

    def __init__(self, is_verbose: bool) -> None:
        super().__init__()
        self.times = [time.perf_counter()]
        self._is_verbose = is_verbose

    def emit(self, record: logging.LogRecord) -> None:
        self.times.append(time.perf_counter())
        if self._is_verbose:
            print(f"{self.times[-1] - self.times[0]:7.1f} s  {record.getMessage()}", flush=True)


def report_case(case: Case, is_verbose: bool) -> None:
    logger = logging.getLogger("spark_em")
    logger.setLevel(logging.INFO)
    recorder = ProgressRecorder(is_verbose)
    logger.addHandler(recorder)
    fit = em.fit(case.model, case.data)
    times = np.append(recorder.times, time.perf_counter())
    logger.removeHandler(recorder)
    rand_index = adjusted_rand_score(case.labels, fit.predict(case.data))
    pass_count = fit.record.estimate.pass_count
    print_row(case.description, np.ptp(times), np.diff(times).max(), pass_count, rand_index)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=CASES, metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--verbose", action="store_true", help="print the progress log")
    arguments = parser.parse_args()
    print_header(
        "Default fits at the limits, on one thread",
        ["case", "seconds", "longest silence", "passes", "adjusted Rand index"],
    )
    for name in arguments.cases or CASES:
        report_case(CASES[name](), arguments.verbose)


if __name__ == "__main__":
    main()
