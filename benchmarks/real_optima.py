"""Default Gaussian mixtures of 30 public tables, against mclust and against much longer searches.

Optima are compared by their log-likelihood less the part that is due to degenerate components.
mclust's fits are first continued to convergence, which can only raise them.
"""

import json
import subprocess
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import spark_em as em
from benchmarks.tables import print_header, print_row
from benchmarks.timing import time_call

#: The tables and mclust's fits take minutes to produce, and are kept here.
DIRECTORY = Path("output/real-tables")
PEER_START_COUNT = 200
LONG_START_COUNT = 1000
SEED_COUNT = 5
#: In nats.
TOLERANCE = 0.1


def load_cases() -> dict[str, dict]:
    index = DIRECTORY / "cases.json"
    if not index.exists():
        DIRECTORY.mkdir(parents=True, exist_ok=True)
        script = Path(__file__).with_name("real_tables.R")
        subprocess.check_call([".venv-r/bin/Rscript", script, DIRECTORY, str(PEER_START_COUNT)])
    return json.loads(index.read_text())


def compute_regular_value(fit: em.Fit) -> float:
    return fit.log_likelihood - fit.record.estimate.spurious_gain


def continue_peer_fit(model: em.GaussianMixture, rows: pd.DataFrame, params: dict | None) -> float:
    """Return the value of the optimum near `params`, which are None for a singular fit."""
    if params is None:
        return -np.inf
    width = rows.shape[1]
    start = {
        "weights": params["weights"],
        "means": np.reshape(params["means"], (-1, width)),
        "covariances": np.reshape(params["covariances"], (-1, width, width)),
    }
    return compute_regular_value(em.fit(model, rows, start=start))


def main() -> None:
    warnings.simplefilter("ignore", em.ConvergenceWarning)
    print_header(
        f"Nats below the best known optimum; default fits from {SEED_COUNT} seeds",
        [
            "table",
            "model",
            "mclust",
            f"mclust, {PEER_START_COUNT} starts",
            "worst seed",
            "seeds at the best",
            "seconds",
        ],
    )
    shortfalls = []
    for name, case in load_cases().items():
        rows = pd.read_csv(DIRECTORY / f"{name}.csv")
        model = em.GaussianMixture(case["k"], covariance=case["structure"])
        peer_default = continue_peer_fit(model, rows, case["default"])
        peer_best = max(
            peer_default, *(continue_peer_fit(model, rows, params) for params in case["random"])
        )
        long_fit = em.fit(model, rows, start_count=LONG_START_COUNT, seed=SEED_COUNT)
        timings = [
            time_call(lambda: em.fit(model, rows, seed=seed))  # noqa: B023
            for seed in range(SEED_COUNT)
        ]
        values = np.array([compute_regular_value(timing.result) for timing in timings])
        best = max(peer_best, compute_regular_value(long_fit), *values)
        shortfalls.append(np.subtract.outer([best, peer_best, peer_default], values))
        print_row(
            f"{name}, {len(rows):,} × {rows.shape[1]}",
            f"{case['structure']} {case['k']}",
            *(f"{best - value:.1f}" for value in (peer_default, peer_best, values.min())),
            int((best - values <= TOLERANCE).sum()),
            f"{max(timing.seconds for timing in timings):.2f}",
        )
    counts = (np.hstack(shortfalls) <= TOLERANCE).sum(axis=1)
    print_header(f"Of {len(shortfalls) * SEED_COUNT} fits", ["at least as good as", "fits"])
    references = ["the best known", f"mclust's best of {PEER_START_COUNT}", "mclust's default"]
    for reference, count in zip(references, counts, strict=True):
        print_row(reference, count)


if __name__ == "__main__":
    main()
