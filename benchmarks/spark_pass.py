"""One pass, loading and scoring on `local[2]`, against MLlib."""

import tempfile
from pathlib import Path
from typing import NamedTuple

from pyspark.ml import Transformer
from pyspark.ml.clustering import GaussianMixture as MllibMixture
from pyspark.ml.clustering import GaussianMixtureModel as MllibModel
from pyspark.sql import DataFrame

import spark_em as em
from benchmarks.problems import MODERATE, SyntheticMixture, generate_mixture
from benchmarks.spark_setup import assemble_vectors, compute_rows, open_local_session, write_parquet
from benchmarks.tables import format_ratio, print_header, print_row
from benchmarks.timing import Timing, time_call, time_mixture_iterations

PASS_COUNT = 20


class Case(NamedTuple):
    """Rows of d columns from k components."""

    row_count: int
    d: int
    k: int

    @property
    def name(self) -> str:
        return f"{self.row_count // 10**6}M × {self.d}, k {self.k}"

    @property
    def mixture(self) -> SyntheticMixture:
        return generate_mixture(self.d, self.k, MODERATE)


class Durations(NamedTuple):
    """The seconds for one case, on scalar columns or on a vector column."""

    mllib_iteration: float
    iteration: float
    first_load: float
    column_load: float
    vector_load: float
    mllib_transform: float
    column_transform: float
    vector_transform: float


CASES = [Case(8_000_000, 2, 4), Case(4_000_000, 8, 8), Case(1_000_000, 32, 16)]


def time_mllib_iteration(vectors: DataFrame, k: int) -> Timing[MllibModel]:
    """Time an iteration by the difference of a long and a short fit, which excludes start-up."""

    def time_fit(iteration_count: int) -> Timing[MllibModel]:
        estimator = MllibMixture(k=k, maxIter=iteration_count, tol=0.0, seed=1)
        return time_call(lambda: estimator.fit(vectors))

    time_fit(1)  # Warm-up.
    short_seconds = time_fit(1).seconds
    long_seconds, model = time_fit(6)
    return Timing((long_seconds - short_seconds) / (model.summary.numIter - 1), model)


def time_transform(model: em.Fit | Transformer, frame: DataFrame) -> float:
    return time_call(lambda: compute_rows(model.transform(frame)), 3).seconds


def time_case(case: Case, frame: DataFrame) -> Durations:
    vectors = assemble_vectors(frame)
    first_timing = time_mixture_iterations(case.mixture, frame, PASS_COUNT)
    column_timing = time_mixture_iterations(case.mixture, frame, PASS_COUNT)
    vector_timing = time_mixture_iterations(case.mixture, vectors, PASS_COUNT)
    mllib_seconds, mllib_model = time_mllib_iteration(vectors, case.k)
    return Durations(
        mllib_iteration=mllib_seconds,
        iteration=column_timing.iteration_seconds,
        first_load=first_timing.load_seconds,
        column_load=column_timing.load_seconds,
        vector_load=vector_timing.load_seconds,
        mllib_transform=time_transform(mllib_model, vectors),
        column_transform=time_transform(column_timing.fit, frame),
        vector_transform=time_transform(vector_timing.fit, vectors),
    )


def main() -> None:
    results = {}
    with open_local_session() as spark, tempfile.TemporaryDirectory() as directory:
        for case in CASES:
            path = write_parquet(case.mixture, case.row_count, Path(directory, f"{case.d}"))
            results[case.name] = time_case(case, spark.read.parquet(path))

    print_header(
        "One iteration on local[2], seconds", ["rows × columns", "MLlib", "spark-em", "speed-up"]
    )
    for name, seconds in results.items():
        speedup = format_ratio(seconds.mllib_iteration, seconds.iteration)
        print_row(name, seconds.mllib_iteration, seconds.iteration, speedup)
    print_header(
        "Loading from Parquet, encoding and sampling, seconds",
        ["rows × columns", "one MLlib iteration", "columns, first fit", "columns", "vectors"],
    )
    for name, seconds in results.items():
        print_row(
            name,
            seconds.mllib_iteration,
            seconds.first_load,
            seconds.column_load,
            seconds.vector_load,
        )
    print_header(
        "transform from Parquet to the no-op sink, seconds",
        ["rows × columns", "MLlib", "columns", "speed-up", "vectors", "speed-up"],
    )
    for name, seconds in results.items():
        print_row(
            name,
            seconds.mllib_transform,
            seconds.column_transform,
            format_ratio(seconds.mllib_transform, seconds.column_transform),
            seconds.vector_transform,
            format_ratio(seconds.mllib_transform, seconds.vector_transform),
        )


if __name__ == "__main__":
    main()
