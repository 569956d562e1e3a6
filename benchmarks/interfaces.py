"""The overhead of `spark_em.ml` and of Spark Connect, on the cases of `spark_pass`."""

import functools
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pyspark.sql import DataFrame, SparkSession

import spark_em as em
from benchmarks.spark_pass import CASES, time_mllib_iteration, time_transform
from benchmarks.spark_setup import (
    assemble_vectors,
    open_connect_session,
    open_local_session,
    write_parquet,
)
from benchmarks.tables import format_ratio, print_header, print_row
from benchmarks.timing import time_call, time_mixture_iterations
from spark_em.ml import GaussianMixture


class VectorDurations(NamedTuple):
    """Seconds on a vector column."""

    mllib_iteration: float
    function_fit: float
    estimator_fit: float
    mllib_transform: float
    estimator_transform: float


def time_case_iterations(spark: SparkSession, directory: str) -> list[float]:
    """Return each case's seconds for an iteration, in the faster of two fits."""
    durations = []
    for case in CASES:
        frame = spark.read.parquet(f"{directory}/{case.d}")
        timings = [time_mixture_iterations(case.mixture, frame, 20) for _ in range(2)]
        durations.append(min(timing.iteration_seconds for timing in timings))
    return durations


def time_vector_interfaces(vectors: DataFrame, k: int) -> VectorDurations:
    fit_function = functools.partial(em.fit, em.GaussianMixture(k), vectors)
    fit_estimator = functools.partial(GaussianMixture(k=k).fit, vectors)
    model = fit_estimator()
    # The two alternate, so that a drift in the machine's speed affects both.
    rounds = [(time_call(fit_function).seconds, time_call(fit_estimator).seconds) for _ in range(3)]
    function_seconds, estimator_seconds = np.median(rounds, axis=0)
    mllib_seconds, mllib_model = time_mllib_iteration(vectors, k)
    return VectorDurations(
        mllib_iteration=mllib_seconds,
        function_fit=function_seconds,
        estimator_fit=estimator_seconds,
        mllib_transform=time_transform(mllib_model, vectors),
        estimator_transform=time_transform(model, vectors),
    )


def main(directory: str) -> None:
    for case in CASES:
        write_parquet(case.mixture, case.row_count, Path(directory, f"{case.d}"))
    # One process cannot have both a classic and a Connect session.
    command = [sys.executable, "-m", "benchmarks.interfaces", directory]
    connect_durations = json.loads(subprocess.check_output(command))
    vector_durations = []
    with open_local_session() as spark:
        classic_durations = time_case_iterations(spark, directory)
        for case in CASES:
            vectors = assemble_vectors(spark.read.parquet(f"{directory}/{case.d}"))
            vector_durations.append(time_vector_interfaces(vectors, case.k))

    print_header(
        "One iteration over Spark Connect, local[2], seconds",
        ["rows × columns", "classic", "Connect", "cost", "MLlib", "speed-up of Connect"],
    )
    for case, classic_seconds, connect_seconds, durations in zip(
        CASES, classic_durations, connect_durations, vector_durations, strict=True
    ):
        print_row(
            case.name,
            classic_seconds,
            connect_seconds,
            format_ratio(connect_seconds, classic_seconds),
            durations.mllib_iteration,
            format_ratio(durations.mllib_iteration, connect_seconds),
        )
    print_header(
        "spark_em.ml on a vector column, seconds",
        ["rows × columns", "em.fit", "estimator", "cost", "MLlib's transform", "ours", "speed-up"],
    )
    for case, durations in zip(CASES, vector_durations, strict=True):
        print_row(
            case.name,
            durations.function_fit,
            durations.estimator_fit,
            f"{durations.estimator_fit / durations.function_fit - 1:+.0%}",
            durations.mllib_transform,
            durations.estimator_transform,
            format_ratio(durations.mllib_transform, durations.estimator_transform),
        )


if __name__ == "__main__":
    if sys.argv[1:]:
        with open_connect_session("8g") as connect_session:
            print(json.dumps(time_case_iterations(connect_session, sys.argv[1])))
    else:
        with tempfile.TemporaryDirectory() as temporary_directory:
            main(temporary_directory)
