"""Complete fits in memory with default settings: their passes, and time against scikit-learn."""

import functools
import itertools
import time
import warnings
from typing import NamedTuple

import numpy as np
from sklearn.mixture import GaussianMixture as PeerMixture
from threadpoolctl import threadpool_limits

import spark_em as em
from benchmarks.problems import MODERATE, OVERLAPPING, SEPARATED, TOUCHING, generate_mixture
from benchmarks.tables import format_ratio, print_header, print_row
from benchmarks.timing import time_call

ROW_COUNT = 1_000_000
#: A fit within this many nats a row of a target has reached it.
TOLERANCE = 1e-6
# Limits for the slow baselines. A run that hits one is printed as "over" it.
MAX_PLAIN_PASSES = 500
MAX_PEER_ITERATIONS = 100
DISTANCES = {
    "overlapping": OVERLAPPING,
    "touching": TOUCHING,
    "moderate": MODERATE,
    "separated": SEPARATED,
}
#: (d, k): columns and components.
SHAPES = [(1, 3), (2, 4), (4, 6), (8, 8), (16, 5)]


class PeerRun(NamedTuple):
    seconds: float
    iteration_count: int
    has_reached_target: bool


def count_passes_to(target: float, history: np.ndarray) -> int | None:
    return next((number for number, value in enumerate(history, 1) if value >= target), None)


def report_pass_counts() -> None:
    print_header(
        "Full passes over 1M rows",
        [
            "d, k",
            "clusters",
            "to 1e-6",
            "until it stops",
            "left, nats a row",
            "seconds",
            "plain EM to 1e-6",
        ],
    )
    pass_counts = []
    for (d, k), (name, distance) in itertools.product(SHAPES, DISTANCES.items()):
        mixture = generate_mixture(d, k, distance, seed=1)
        run_fit = functools.partial(em.fit, em.GaussianMixture(k), mixture.draw_rows(ROW_COUNT))
        seconds, fit = time_call(run_fit)
        plain_fit = run_fit(algorithm=em.PlainEM(), max_passes=MAX_PLAIN_PASSES, tol=1e-9)
        # The optimum comes from far stricter runs, from our result and from near the truth.
        strict_fits = [
            run_fit(start=start, tol=1e-11, max_passes=400)
            for start in (fit, mixture.build_start())
        ]
        optimum = max(reference.log_likelihood for reference in [plain_fit, *strict_fits])
        target = optimum - TOLERANCE * ROW_COUNT

        passes_to_target = count_passes_to(target, fit.history)
        if passes_to_target is not None:
            passes_to_target += fit.passes - len(fit.history)  # The history omits some passes.
        pass_counts.append((passes_to_target or np.inf, fit.passes))
        remaining_gain = max(optimum - fit.log_likelihood, 0) / ROW_COUNT
        print_row(
            f"{d}, {k}",
            name,
            passes_to_target or "never",
            fit.passes,
            f"{remaining_gain:.0e}",
            seconds,
            count_passes_to(target, plain_fit.history) or f"over {plain_fit.passes}",
        )
    print_row("median", "", *np.median(pass_counts, axis=0), "", "", "")


def run_peer_until(target: float, rows: np.ndarray, k: int) -> PeerRun:
    """Time one scikit-learn fit until its mean log-likelihood reaches `target`."""

    class TargetReached(Exception):
        pass

    class MonitoredMixture(PeerMixture):
        iteration_count = 0

        def _compute_lower_bound(self, log_resp: np.ndarray, log_prob_norm: float) -> float:
            self.iteration_count += 1
            if log_prob_norm >= target:
                raise TargetReached
            return log_prob_norm

    peer = MonitoredMixture(k, tol=0, max_iter=MAX_PEER_ITERATIONS, random_state=0)
    has_reached_target = False
    start_time = time.perf_counter()
    try:
        peer.fit(rows)
    except TargetReached:
        has_reached_target = True
    return PeerRun(time.perf_counter() - start_time, peer.iteration_count, has_reached_target)


def report_large_fits() -> None:
    print_header(
        "1M rows in memory, to the same likelihood, seconds",
        ["d, k", "clusters", "scikit-learn", "its iterations", "spark-em", "speed-up"],
    )
    for (d, k), name in itertools.product([(2, 4), (8, 8)], ["moderate", "separated"]):
        rows = generate_mixture(d, k, DISTANCES[name], seed=2).draw_rows(ROW_COUNT)
        seconds, fit = time_call(functools.partial(em.fit, em.GaussianMixture(k), rows), 3)
        peer = run_peer_until(fit.log_likelihood / ROW_COUNT - TOLERANCE, rows, k)
        prefix = "" if peer.has_reached_target else "over "
        print_row(
            f"{d}, {k}",
            name,
            peer.seconds,
            f"{prefix}{peer.iteration_count}",
            seconds,
            prefix + format_ratio(peer.seconds, seconds),
        )


def report_small_fits() -> None:
    print_header(
        "A few hundred rows, warm, milliseconds",
        ["data", "scikit-learn, n_init=10", "spark-em", "speed-up", "our log-likelihood less its"],
    )
    faithful = np.loadtxt("examples/data/faithful.csv", delimiter=",", skiprows=1)
    iris = np.loadtxt("tests/data/iris.csv", delimiter=",", skiprows=1, usecols=range(4))
    cases = [("Old Faithful", faithful, 2), ("Old Faithful", faithful, 3), ("iris", iris, 3)]
    for d, k, name in [(2, 4, "overlapping"), (3, 3, "moderate"), (6, 5, "separated")]:
        rows = generate_mixture(d, k, DISTANCES[name]).draw_rows(500)
        cases.append((f"500 × {d}, {name}", rows, k))
    for name, rows, k in cases:
        peer = PeerMixture(k, n_init=10, random_state=0)
        fit_peer = functools.partial(peer.fit, rows)
        peer_seconds = time_call(fit_peer, 9).seconds
        with threadpool_limits(1):  # On small data, its threads can cost more than they save.
            peer_seconds = min(peer_seconds, time_call(fit_peer, 9).seconds)
        seconds, fit = time_call(functools.partial(em.fit, em.GaussianMixture(k), rows), 9)
        difference = fit.log_likelihood - peer.score(rows) * len(rows)
        print_row(
            f"{name}, k {k}",
            1e3 * peer_seconds,
            1e3 * seconds,
            format_ratio(peer_seconds, seconds),
            f"{difference:+.2f}",
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    report_small_fits()
    report_large_fits()
    report_pass_counts()
