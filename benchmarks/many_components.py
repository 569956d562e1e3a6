"""Default fits of many diagonal components, beside scikit-learn's, on one thread.

python -m benchmarks.many_components [ROWS,D,K ...] [--kind KIND ...] [--peer-timeout SECONDS]
"""

import argparse
import multiprocessing
import os
import warnings
from concurrent.futures import ProcessPoolExecutor, wait
from typing import NamedTuple

os.environ["NUMBA_NUM_THREADS"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture

import spark_em as em
from benchmarks.tables import format_ratio, print_header, print_row
from benchmarks.timing import time_call


class Shape(NamedTuple):
    row_count: int
    d: int
    k: int


class Outcome(NamedTuple):
    seconds: float
    rand_index: float


SHAPES = [
    Shape(100_000, 100, 40),
    Shape(100_000, 768, 40),
    Shape(100_000, 128, 100),
    Shape(200_000, 128, 256),
    Shape(100_000, 128, 1000),
    Shape(50_000, 512, 4),
]
#: For each kind of data, the typical distance between two means, in standard deviations.
DISTANCES = {
    "separated": 12.0,
    "close": 8.0,
    "balanced": 12.0,
    "unequal-variances": 12.0,
    "unbalanced": 12.0,
}
#: The Rand index is computed on this many rows.
SCORED_ROW_COUNT = 50_000


def draw_clusters(shape: Shape, kind: str = "separated") -> tuple[np.ndarray, np.ndarray]:
    """Return rows and their labels. Unless `kind` says otherwise, weights are Dirichlet(3)."""
    row_count, d, k = shape
    rng = np.random.default_rng(0)
    means = rng.normal(size=(k, d)) * DISTANCES[kind] / np.sqrt(2 * d)
    weights = rng.dirichlet(np.full(k, 3.0))
    if kind in ("balanced", "unbalanced"):
        weights = np.ones(k) if kind == "balanced" else 1 / np.arange(1, k + 1)
    labels = rng.choice(k, row_count, p=weights / weights.sum())
    rows = rng.standard_normal((row_count, d))
    if kind == "unequal-variances":
        rows *= (2 ** (rng.uniform(-0.5, 0.5, (k, 1)) + rng.uniform(-0.5, 0.5, (k, d))))[labels]
    rows += means[labels]
    return rows, labels


def fit_ours(shape: Shape, kind: str) -> tuple[Outcome, int]:
    rows, labels = draw_clusters(shape, kind)
    model = em.GaussianMixture(shape.k, covariance="diag")
    seconds, fit = time_call(lambda: em.fit(model, rows))
    predictions = fit.predict(rows[:SCORED_ROW_COUNT])
    rand_index = adjusted_rand_score(labels[:SCORED_ROW_COUNT], predictions)
    return Outcome(seconds, rand_index), fit.record.estimate.pass_count


def fit_peer(shape: Shape, kind: str) -> Outcome:
    rows, labels = draw_clusters(shape, kind)
    model = GaussianMixture(shape.k, covariance_type="diag", random_state=0)
    with warnings.catch_warnings(action="ignore"):
        seconds, _ = time_call(lambda: model.fit(rows))
    predictions = model.predict(rows[:SCORED_ROW_COUNT])
    return Outcome(seconds, adjusted_rand_score(labels[:SCORED_ROW_COUNT], predictions))


def fit_peer_with_timeout(shape: Shape, kind: str, timeout: float) -> Outcome | None:
    """Fit in another process. The `timeout` in seconds includes its start and drawing the rows."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        future = pool.submit(fit_peer, shape, kind)
        if wait([future], timeout).done:
            return future.result()
        pool.kill_workers()
    return None


def report_case(shape: Shape, kind: str, peer_timeout: float) -> None:
    ours, pass_count = fit_ours(shape, kind)
    peer = fit_peer_with_timeout(shape, kind, peer_timeout) if peer_timeout else None
    peer_columns = [f"stopped at {peer_timeout:.0f}" if peer_timeout else "not run", "", ""]
    if peer is not None:
        peer_columns = [*peer, format_ratio(peer.seconds, ours.seconds)]
    name = f"{shape.row_count:,}, {shape.d}, {shape.k:,}"
    print_row(name, kind, ours.seconds, f"{ours.rand_index:.4f}", pass_count, *peer_columns)


def parse_shape(text: str) -> Shape:
    return Shape(*map(int, text.split(",")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", type=parse_shape, default=SHAPES, metavar="ROWS,D,K")
    parser.add_argument("--kind", nargs="+", choices=DISTANCES, default=["separated"])
    parser.add_argument("--peer-timeout", type=float, default=100, help="0 skips scikit-learn")
    arguments = parser.parse_args()

    for shape in (Shape(10_000, 64, 16), Shape(10_000, 512, 4)):  # Compiles the kernels.
        fit_ours(shape, "separated")
    print_header(
        "Default diagonal fits on one thread: seconds and adjusted Rand index",
        ["rows, d, k", "data", "spark-em", "index", "passes", "scikit-learn", "index", "speedup"],
    )
    for shape in arguments.shapes:
        for kind in arguments.kind:
            report_case(shape, kind, arguments.peer_timeout)


if __name__ == "__main__":
    main()
