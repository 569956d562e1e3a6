"""Time and memory for up to 50M steps on Spark, as many sequences and as one."""

import tempfile

from pyspark.sql import SparkSession
from pyspark.sql import functions as F

import spark_em as em
from benchmarks.model_problems import generate_hmm_params, generate_state_space_params
from benchmarks.process_memory import WorkerHeapMonitor, read_driver_peak
from benchmarks.spark_setup import open_local_session
from benchmarks.tables import print_header, print_row
from benchmarks.timing import time_iterations

SEQUENCE_LENGTH = 50
STATE_SPACE = em.StateSpace(4, ["a", "b"], "id", "t", initial_covariance="free")
STATE_SPACE_PARAMS = generate_state_space_params(4, 2)
MODELS = {
    "HMM, 3 states": (em.HiddenMarkov(em.Gaussian("a"), 3, "id", "t"), generate_hmm_params(3)),
    "State space, 4 × 2": (STATE_SPACE, STATE_SPACE_PARAMS),
}


def report_models(spark: SparkSession, step_count: int, path: str) -> None:
    true_model = em.Fit.given(STATE_SPACE, STATE_SPACE_PARAMS)
    true_model.sample(step_count, length=SEQUENCE_LENGTH, spark=spark).write.parquet(path)
    sequences = spark.read.parquet(path)
    global_time = F.col("id") * SEQUENCE_LENGTH + F.col("t")
    frames = {
        f"sequences of {SEQUENCE_LENGTH}": sequences,
        "one sequence": sequences.withColumns({"t": global_time, "id": F.lit(0)}),
    }
    for model_name, (model, params) in MODELS.items():
        for frame_name, frame in frames.items():
            with WorkerHeapMonitor() as monitor:
                timing = time_iterations(model, frame, params, 4, distributed=True)
            print_row(
                model_name,
                f"{step_count:,}",
                frame_name,
                timing.load_seconds,
                timing.iteration_seconds,
                read_driver_peak(),
                monitor.peak,
            )


def main() -> None:
    print_header(
        "Sequences from Parquet on local[2], with a heap of 1 GB",
        ["model", "steps", "as", "load, s", "iteration, s", "driver, MB", "largest worker, MB"],
    )
    with open_local_session("1g") as spark:
        for step_count in (5_000_000, 50_000_000):
            with tempfile.TemporaryDirectory() as directory:
                report_models(spark, step_count, f"{directory}/rows")


if __name__ == "__main__":
    main()
