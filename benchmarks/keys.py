"""One model for each of 10,000 keys of 200 rows, against `applyInPandas` with scikit-learn."""

import os
import sys
import tempfile

import numpy as np
import pandas as pd
from pyspark.sql import DataFrame
from sklearn.mixture import GaussianMixture as PeerMixture

import spark_em as em
from benchmarks.problems import MODERATE, generate_mixture
from benchmarks.spark_setup import open_local_session
from benchmarks.tables import format_ratio, print_header, print_row
from benchmarks.timing import Timing, time_call

KEY_COUNT = 10_000
ROWS_PER_KEY = 200
COMPONENT_COUNT = 2
#: The peer's defaults, and then the settings that bring it closer to our likelihood.
PEER_SETTINGS: dict[str, dict[str, float]] = {
    "defaults": {},
    "tol=1e-06": {"tol": 1e-6, "max_iter": 1000},
    "tol=1e-06, n_init=10": {"tol": 1e-6, "max_iter": 1000, "n_init": 10},
}
#: With several starts, the peer is timed on one key in this many, and its time is scaled up.
MULTISTART_SUBSAMPLING = 10
#: Log-likelihoods that differ by more nats than this count as different optima.
MIN_DIFFERENCE = 0.01


def draw_keyed_rows() -> pd.DataFrame:
    """Return shuffled rows, from a different mixture for each key."""
    groups = [
        generate_mixture(2, COMPONENT_COUNT, MODERATE, seed=key).draw_rows(ROWS_PER_KEY, seed=key)
        for key in range(KEY_COUNT)
    ]
    rows = pd.DataFrame(np.vstack(groups), columns=["x", "y"])
    rows["key"] = np.arange(KEY_COUNT).repeat(ROWS_PER_KEY)
    return rows.sample(frac=1, random_state=0)


def fit_peer_by_key(frame: DataFrame, settings: dict[str, float]) -> DataFrame:
    def fit_group(group: pd.DataFrame) -> pd.DataFrame:
        rows = group[["x", "y"]].to_numpy()
        peer = PeerMixture(COMPONENT_COUNT, random_state=0, **settings).fit(rows)
        return pd.DataFrame({"key": group.key[:1], "log_likelihood": peer.score(rows) * len(rows)})

    return frame.groupBy("key").applyInPandas(fit_group, "key long, log_likelihood double")


def collect_log_likelihoods(models: DataFrame) -> Timing[np.ndarray]:
    """Run the fits of `models`, and return their log-likelihoods in the order of the keys."""
    seconds, rows = time_call(models.select("key", "log_likelihood").collect)
    return Timing(seconds, np.array(sorted(rows))[:, 1])


def main() -> None:
    os.environ["PYSPARK_PYTHON"] = sys.executable
    model = em.GaussianMixture(COMPONENT_COUNT)
    with open_local_session() as spark, tempfile.TemporaryDirectory() as directory:
        path = f"{directory}/rows.parquet"
        draw_keyed_rows().to_parquet(path, index=False)
        frame = spark.read.parquet(path)
        collect_log_likelihoods(em.fit(model, frame.where("key < 100"), by="key"))  # Warm-up.
        seconds, log_likelihoods = collect_log_likelihoods(em.fit(model, frame, by="key"))
        print_header(
            f"{KEY_COUNT:,} keys of {ROWS_PER_KEY} rows, 2 columns, k {COMPONENT_COUNT}, local[2]",
            ["", "seconds", f"keys over {MIN_DIFFERENCE} nats below ours", "above", "our speed-up"],
        )
        print_row("spark-em", seconds, "", "", "")
        for name, settings in PEER_SETTINGS.items():
            subsampling = MULTISTART_SUBSAMPLING if "n_init" in settings else 1
            key_count = KEY_COUNT // subsampling
            peer_models = fit_peer_by_key(frame.where(f"key < {key_count}"), settings)
            measured_seconds, peer_log_likelihoods = collect_log_likelihoods(peer_models)
            peer_seconds = subsampling * measured_seconds
            differences = peer_log_likelihoods - log_likelihoods[:key_count]
            print_row(
                f"scikit-learn, {name}",
                peer_seconds,
                f"{np.mean(differences < -MIN_DIFFERENCE):.1%}",
                f"{np.mean(differences > MIN_DIFFERENCE):.1%}",
                format_ratio(peer_seconds, seconds),
            )


if __name__ == "__main__":
    main()
