"""Old Faithful in a new process, imports included; and the first run, with nothing compiled."""

import os
import subprocess
import sys
import tempfile

from benchmarks.tables import print_header, print_row
from benchmarks.timing import time_call

READ_CODE = """
import numpy as np
x = np.loadtxt("examples/data/faithful.csv", delimiter=",", skiprows=1)
"""
FIT_CODE = f"""{READ_CODE}
import spark_em as em
em.fit(em.GaussianMixture(2), x)
"""
PEER_CODE = f"""{READ_CODE}
from sklearn.mixture import GaussianMixture
GaussianMixture(2).fit(x)
"""


def time_process(code: str, repeat_count: int, **variables: str) -> float:
    environment = os.environ | variables
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [sys.executable, "-c", code]
    timing = time_call(lambda: subprocess.run(command, env=environment, check=True), repeat_count)
    return timing.seconds


def main() -> None:
    with tempfile.TemporaryDirectory() as cache_directory:
        cold_seconds = time_process(FIT_CODE, 1, NUMBA_CACHE_DIR=cache_directory)
        warm_seconds = time_process(FIT_CODE, 7, NUMBA_CACHE_DIR=cache_directory)
    peer_seconds = time_process(PEER_CODE, 7)
    print_header(
        "Old Faithful in a new process, seconds", ["scikit-learn", "spark-em", "ratio", "first run"]
    )
    print_row(peer_seconds, warm_seconds, warm_seconds / peer_seconds, cold_seconds)


if __name__ == "__main__":
    main()
