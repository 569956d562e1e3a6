"""The memory of a fit, and the CPU time of a pass, for the same values as float32 and float64."""

import os
import time
import tracemalloc
from typing import NamedTuple

os.environ["NUMBA_NUM_THREADS"] = "1"
os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np

import spark_em as em
from benchmarks.problems import SEPARATED, generate_mixture
from benchmarks.tables import print_header, print_row
from benchmarks.timing import observe_passes, time_iterations

#: (rows, d, k, covariance).
CASES = [(200_000, 128, 8, "diag"), (200_000, 128, 64, "diag"), (2_000_000, 8, 8, "full")]
PASS_COUNT = 6
#: The two types alternate this many times, so that a drift in the machine's speed affects both.
ROUND_COUNT = 3


class Problem(NamedTuple):
    model: em.GaussianMixture
    rows: np.ndarray
    start: dict[str, np.ndarray]


def measure_pass_seconds(problem: Problem) -> tuple[float, em.Fit]:
    """Return the median CPU time of an iteration, and the fit."""
    pass_times: list[float] = []
    with observe_passes(lambda _: pass_times.append(time.process_time())):
        fit = time_iterations(*problem, PASS_COUNT).fit
    return float(np.median(np.diff(pass_times))), fit


def measure_peak_megabytes(problem: Problem) -> float:
    """Return the peak of the memory that Python and NumPy allocate in a fit, without its input."""
    tracemalloc.start()
    try:
        time_iterations(*problem, pass_count=2)
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def report_case(row_count: int, d: int, k: int, covariance: str) -> None:
    mixture = generate_mixture(d, k, SEPARATED)
    start = mixture.build_start()
    if covariance == "diag":
        start["covariances"] = start["covariances"].diagonal(axis1=1, axis2=2)
    rows = mixture.draw_rows(row_count).astype(np.float32)
    model = em.GaussianMixture(k, covariance=covariance)
    problems = [Problem(model, rows.astype(np.float64), start), Problem(model, rows, start)]

    seconds = np.empty((ROUND_COUNT, len(problems)))
    log_likelihoods = set()
    for round_index, problem_index in np.ndindex(seconds.shape):
        seconds[round_index, problem_index], fit = measure_pass_seconds(problems[problem_index])
        log_likelihoods.add(fit.log_likelihood)
    assert len(log_likelihoods) == 1, log_likelihoods
    peaks = map(measure_peak_megabytes, problems)
    print_row(f"{row_count:,}, {d}, {k}", covariance, *peaks, *1e3 * seconds.min(axis=0))


if __name__ == "__main__":
    print_header(
        "float32 input in memory, one thread: peak MB beyond the input, and CPU ms an iteration",
        ["rows, d, k", "covariance", "MB, float64", "MB, float32", "ms, float64", "ms, float32"],
    )
    for case in CASES:
        report_case(*case)
