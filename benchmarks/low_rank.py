"""Low-rank covariances on wide rows, on one thread: an iteration and a default fit.

The peers are spark-em's and scikit-learn's full covariances. `--quick` runs one small shape.
"""

import os
import sys
import warnings

os.environ["NUMBA_NUM_THREADS"] = "1"
os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"

from typing import NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture

import spark_em as em
from benchmarks.tables import print_header, print_row
from benchmarks.timing import time_call, time_iterations

COMPONENT_COUNT = 8
RANK = 8
MISSING_FRACTION = 0.1
PASS_COUNT = 5
#: (rows, columns).
SHAPES = [(50_000, 100), (10_000, 1000), (4000, 10_000)]
QUICK_SHAPES = [(800, 30)]
#: Eight full covariances of more columns exceed the limit on statistics.
MAX_FULL_WIDTH = 1000
#: With missing values, full covariances factorize a matrix for each row and component.
MAX_INCOMPLETE_FULL_WIDTH = 100

LOW_RANK = em.GaussianMixture(COMPONENT_COUNT, covariance="low-rank", rank=RANK)
FULL = em.GaussianMixture(COMPONENT_COUNT)


class Problem(NamedTuple):
    """Rows of a mixture of factor analysers, the same with values missing, and their components."""

    rows: np.ndarray
    incomplete_rows: np.ndarray
    labels: np.ndarray

    @property
    def name(self) -> str:
        return "{:,} × {:,}".format(*self.rows.shape)


def draw_problem(row_count: int, width: int) -> Problem:
    rng = np.random.default_rng(0)
    labels = rng.integers(COMPONENT_COUNT, size=row_count)
    rows = np.empty((row_count, width))
    for component in range(COMPONENT_COUNT):
        count = np.count_nonzero(labels == component)
        signal = rng.normal(size=(count, RANK)) @ rng.normal(size=(RANK, width))
        noise = rng.normal(size=(count, width)) * rng.uniform(0.5, 1.5, width)
        rows[labels == component] = rng.normal(size=width) + signal + noise
    return Problem(rows, np.where(rng.random(rows.shape) < MISSING_FRACTION, np.nan, rows), labels)


def measure_iteration(model: em.GaussianMixture, rows: np.ndarray, labels: np.ndarray) -> float:
    """Return an iteration's microseconds for each row, from a start near the true partition."""
    # With some wrong labels, EM does not converge before it has been timed.
    start = np.where(np.arange(len(labels)) % 10 == 0, 0, labels)
    return time_iterations(model, rows, start, PASS_COUNT).iteration_seconds / len(rows) * 1e6


def measure_sklearn_iteration(rows: np.ndarray) -> float:
    """Return the same for scikit-learn's full covariances, as the difference of two fits."""

    def time_fit(iteration_count: int) -> float:
        model = GaussianMixture(
            COMPONENT_COUNT, tol=0, max_iter=iteration_count, init_params="random", random_state=0
        )
        return time_call(lambda: model.fit(rows)).seconds

    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return (time_fit(3) - time_fit(1)) / 2 / len(rows) * 1e6


def report_iterations(problems: list[Problem]) -> None:
    print_header(
        f"One iteration, k {COMPONENT_COUNT}, rank {RANK}, microseconds a row",
        ["rows × d", "low-rank", "10% missing", "full", "10% missing", "scikit-learn, full"],
    )
    for problem in problems:
        rows, incomplete_rows, labels = problem
        has_full = rows.shape[1] <= MAX_FULL_WIDTH
        has_incomplete_full = rows.shape[1] <= MAX_INCOMPLETE_FULL_WIDTH
        print_row(
            problem.name,
            measure_iteration(LOW_RANK, rows, labels),
            measure_iteration(LOW_RANK, incomplete_rows, labels),
            measure_iteration(FULL, rows, labels) if has_full else "",
            measure_iteration(FULL, incomplete_rows, labels) if has_incomplete_full else "",
            measure_sklearn_iteration(rows) if has_full else "",
        )


def measure_fit(rows: np.ndarray, labels: np.ndarray) -> str:
    seconds, fit = time_call(lambda: em.fit(LOW_RANK, rows))
    return f"{seconds:.1f}; {adjusted_rand_score(labels, fit.predict(rows)):.2f}"


def measure_sklearn_fit(rows: np.ndarray, labels: np.ndarray) -> str:
    model = GaussianMixture(COMPONENT_COUNT, random_state=0)
    seconds, predictions = time_call(lambda: model.fit_predict(rows))
    return f"{seconds:.1f}; {adjusted_rand_score(labels, predictions):.2f}"


def report_fits(problems: list[Problem]) -> None:
    print_header(
        "A default fit: seconds; adjusted Rand index",
        ["rows × d", "low-rank", "10% missing", "scikit-learn, full"],
    )
    for problem in problems:
        rows, incomplete_rows, labels = problem
        print_row(
            problem.name,
            measure_fit(rows, labels),
            measure_fit(incomplete_rows, labels),
            measure_sklearn_fit(rows, labels) if rows.shape[1] <= MAX_FULL_WIDTH else "",
        )


def main() -> None:
    em.fit(LOW_RANK, draw_problem(*QUICK_SHAPES[0]).incomplete_rows)  # Compiles the kernels.
    shapes = QUICK_SHAPES if "--quick" in sys.argv else SHAPES
    problems = [draw_problem(*shape) for shape in shapes]
    report_iterations(problems)
    report_fits(problems)


if __name__ == "__main__":
    main()
