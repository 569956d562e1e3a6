"""Print oneDAL's seconds for an iteration, and its final means, as JSON.

This runs in oneDAL's environment, on Python 3.12.
"""

import json
import sys
import time
from typing import NamedTuple

import daal4py

from benchmarks.problems import generate_mixture


class Measurement(NamedTuple):
    iteration_seconds: float
    iteration_count: int
    means: list[list[float]]


def main(d: int, k: int, distance: float, row_count: int, pass_count: int) -> None:
    daal4py.daalinit(1)
    mixture = generate_mixture(d, k, distance)
    rows = mixture.draw_rows(row_count)
    start = mixture.build_start()

    def time_fit() -> Measurement:
        solver = daal4py.em_gmm(
            k, maxIterations=pass_count, accuracyThreshold=0.0, regularizationFactor=0.0
        )
        start_time = time.perf_counter()
        result = solver.compute(
            rows, start["weights"][None], start["means"], list(start["covariances"])
        )
        seconds = time.perf_counter() - start_time
        iteration_count = result.nIterations.item()
        return Measurement(seconds / iteration_count, iteration_count, result.means.tolist())

    fastest = min(time_fit() for _ in range(3))
    print(json.dumps(fastest._asdict()))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
