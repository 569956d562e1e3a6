"""One E and M step in memory, on one thread: against oneDAL, and with missing values."""

import json
import os
import subprocess
from pathlib import Path

os.environ["NUMBA_NUM_THREADS"] = "1"
os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np

from benchmarks.problems import MODERATE, OVERLAPPING, SEPARATED, SyntheticMixture, generate_mixture
from benchmarks.tables import format_ratio, print_header, print_row
from benchmarks.timing import time_mixture_iterations

ONEDAL_ENVIRONMENT = Path(".venv-onedal").absolute()
#: (d, k): columns and components.
SHAPES = [(1, 3), (2, 4), (8, 8), (16, 16), (32, 32), (64, 16), (128, 8)]
UNTUNED_SHAPES = [(3, 5), (5, 40), (11, 2), (23, 7)]
PASS_COUNT = 8


def measure_row_nanoseconds(mixture: SyntheticMixture, rows: np.ndarray) -> float:
    """Return an iteration's nanoseconds for each row, in the fastest of three fits."""
    timings = [time_mixture_iterations(mixture, rows, PASS_COUNT) for _ in range(3)]
    return min(timing.iteration_seconds for timing in timings) / len(rows) * 1e9


def compare_with_onedal(d: int, k: int, distance: float) -> tuple[float, float]:
    """Return oneDAL's nanoseconds for each row and ours, after checking that the means agree."""
    row_count = int(np.clip(1e8 / (k * d * d), 1e5, 2e6))  # Similar work for every shape.
    mixture = generate_mixture(d, k, distance)
    rows = mixture.draw_rows(row_count)
    arguments = json.dumps([d, k, distance, row_count, PASS_COUNT])
    output = subprocess.check_output(
        [ONEDAL_ENVIRONMENT / "bin/python", "-m", "benchmarks.onedal", arguments],
        env=os.environ | {"LD_LIBRARY_PATH": str(ONEDAL_ENVIRONMENT / "lib")},
    )
    peer = json.loads(output)
    fit = time_mixture_iterations(mixture, rows, max(peer["iteration_count"], 2)).fit
    np.testing.assert_allclose(fit.params.means, peer["means"], atol=1e-6)
    return peer["iteration_seconds"] / row_count * 1e9, measure_row_nanoseconds(mixture, rows)


def report_complete_rows() -> None:
    print_header(
        "One iteration in memory, one thread, nanoseconds a row",
        ["d, k", "oneDAL", "overlapping", "speed-up", "oneDAL", "separated", "speed-up"],
    )
    for d, k in SHAPES + UNTUNED_SHAPES:
        values: list[float | str] = []
        for distance in (OVERLAPPING, SEPARATED):
            peer_nanoseconds, nanoseconds = compare_with_onedal(d, k, distance)
            values += [peer_nanoseconds, nanoseconds, format_ratio(peer_nanoseconds, nanoseconds)]
        print_row(f"{d}, {k}", *values)


def report_missing_values() -> None:
    print_header(
        "One iteration with missing cells, one thread, nanoseconds a row",
        ["d, k", "patterns", "complete", "10% missing", "cost"],
    )
    cases = [(8, 8, 1_000_000), (8, 3, 1_000_000), (30, 8, 200_000), (100, 1, 50_000)]
    for d, k, row_count in cases:
        mixture = generate_mixture(d, k, MODERATE)
        rows = mixture.draw_rows(row_count)
        is_missing = np.random.default_rng(0).random(rows.shape) < 0.1
        complete_time = measure_row_nanoseconds(mixture, rows)
        incomplete_time = measure_row_nanoseconds(mixture, np.where(is_missing, np.nan, rows))
        pattern_count = len(np.unique(np.packbits(is_missing, axis=1), axis=0))
        print_row(
            f"{d}, {k}",
            f"{pattern_count:,}",
            complete_time,
            incomplete_time,
            format_ratio(incomplete_time, complete_time),
        )


if __name__ == "__main__":
    report_complete_rows()
    report_missing_values()
