"""Default fits from Parquet on `local[2]`: against MLlib, and to select k."""

import tempfile
from pathlib import Path

from pyspark.ml.clustering import GaussianMixture as MllibMixture

import spark_em as em
from benchmarks.problems import MODERATE, generate_mixture
from benchmarks.spark_setup import assemble_vectors, open_local_session, write_parquet
from benchmarks.tables import format_ratio, print_header, print_row
from benchmarks.timing import time_call

ROW_COUNT = 2_000_000


def main() -> None:
    mixture = generate_mixture(8, 8, MODERATE, seed=3)
    candidates = [em.GaussianMixture(k) for k in range(1, 13)]
    with open_local_session() as spark, tempfile.TemporaryDirectory() as directory:
        path = write_parquet(mixture, ROW_COUNT, Path(directory, "rows"))

        def fit_mixture(k: int = 8) -> em.Fit:
            return em.fit(em.GaussianMixture(k), spark.read.parquet(path))

        cold_seconds = time_call(fit_mixture).seconds
        warm_seconds, fit = time_call(fit_mixture, 3)
        largest_seconds = time_call(lambda: fit_mixture(12)).seconds
        selection_seconds, selection = time_call(
            lambda: em.select(candidates, spark.read.parquet(path))
        )
        peer_seconds, peer = time_call(
            lambda: MllibMixture(k=8, seed=1).fit(assemble_vectors(spark.read.parquet(path)))
        )
        peer_iteration_count = peer.summary.numIter
        peer_log_likelihood = peer.summary.logLikelihood / ROW_COUNT

    print_header(
        "Default fit from Parquet, 2M × 8, k 8, local[2]",
        ["", "seconds", "passes", "log-likelihood a row", "speed-up"],
    )
    print_row("MLlib", peer_seconds, peer_iteration_count, f"{peer_log_likelihood:.6f}", "")
    for name, seconds in [
        ("spark-em, the session's first job", cold_seconds),
        ("spark-em, later", warm_seconds),
    ]:
        speedup = format_ratio(peer_seconds, seconds)
        print_row(name, seconds, fit.passes, f"{fit.log_likelihood / ROW_COUNT:.6f}", speedup)
    print_header(
        "Selecting k on the same rows, seconds", ["k = 12 alone", "k = 1 to 12", "cost", "chosen"]
    )
    cost = format_ratio(selection_seconds, largest_seconds)
    print_row(largest_seconds, selection_seconds, cost, selection.best.model.k)


if __name__ == "__main__":
    main()
