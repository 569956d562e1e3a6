"""Fitting and scoring with every model, through every interface, beside the fastest peer.

The arguments select sizes ("small", "large" and "awkward"), and workloads by a prefix of the name.
"""

import contextlib
import functools
import io
import json
import math
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from pyspark.ml import Transformer
from pyspark.sql import DataFrame, SparkSession

import spark_em as em
from benchmarks import workloads
from benchmarks.spark_setup import compute_rows, open_connect_session, open_local_session
from benchmarks.tables import print_header, print_row
from benchmarks.timing import time_call
from benchmarks.workloads import Workload
from spark_em import ml
from spark_em.cli.main import main as run_cli


class Suite(NamedTuple):
    title: str
    generate_workloads: Callable[[], Iterator[Workload]]


class Durations(NamedTuple):
    fit_seconds: float
    score_seconds: float


SUITES = {
    "small": Suite("2,000 rows", functools.partial(workloads.generate_model_workloads, 2000)),
    "large": Suite("500,000 rows", functools.partial(workloads.generate_model_workloads, 500_000)),
    "awkward": Suite("Awkward shapes", workloads.generate_extreme_workloads),
}
#: An unreported run of the small suite, so that no reported duration includes an import.
WARM_UP = "warm-up"
CLASSIC_COLUMNS = ["peer", "memory", "DataFrame", "spark_em.ml", "command"]


def select_workloads(arguments: list[str]) -> Iterator[tuple[str, Workload]]:
    """Yield each selected workload with its size, beginning with the warm-up."""
    sizes = [argument for argument in arguments if argument in SUITES] or list(SUITES)
    prefixes = tuple(argument for argument in arguments if argument not in SUITES)
    for size in [WARM_UP, *sizes]:
        suite = SUITES["small" if size == WARM_UP else size]
        for workload in suite.generate_workloads():
            if not prefixes or workload.name.startswith(prefixes):
                yield size, workload


def time_on_spark(
    fit_frame: Callable[[DataFrame], em.Fit | Transformer], frame: DataFrame
) -> Durations:
    fit_seconds, fit = time_call(lambda: fit_frame(frame))
    return Durations(fit_seconds, time_call(lambda: compute_rows(fit.transform(frame))).seconds)


def time_command(*arguments: object) -> float:
    """Time a command in this session. `start_up` measures what a new process adds."""
    argv = [*map(str, arguments), "--quiet"]
    with contextlib.redirect_stdout(io.StringIO()):
        seconds, exit_code = time_call(lambda: run_cli(argv))
    assert exit_code == 0, f"{argv} exited with code {exit_code}"
    return seconds


def time_commands(workload: Workload, data_path: Path) -> Durations:
    settings = dict(workload.settings)
    if "rules" in settings:
        rules_path = Path(f"{data_path} rules")
        rules_path.write_text(str(settings["rules"]))
        settings["rules"] = rules_path
    flags: list[object] = []
    for name, value in settings.items():
        flags.append(f"--{name}")
        flags += value if isinstance(value, list) else [value]
    model_path = f"{data_path} model"
    return Durations(
        time_command("fit", workload.model_class.kind, data_path, *flags, "--output", model_path),
        time_command("score", model_path, data_path, "--output", f"{data_path} scored"),
    )


def time_peer(workload: Workload, target: float) -> Durations:
    if workload.run_peer is None:
        return Durations(math.nan, math.nan)
    result = workload.run_peer(target)
    if result.score_rows is None:
        return Durations(result.fit_seconds, result.score_seconds)
    return Durations(result.fit_seconds, time_call(result.score_rows).seconds)


def select_scoring_method(fit: em.Fit) -> Callable[..., object]:
    if fit.model.outputs == ("log_density",):
        return fit.log_density
    return fit.predict_proba if "probability" in fit.model.outputs else fit.predict


def time_classic_interfaces(
    spark: SparkSession, workload: Workload, data_path: Path, is_warm_up: bool
) -> dict[str, Durations]:
    """Write the workload's rows to `data_path`, and return the durations by column name."""
    workload.write_rows(spark, data_path)
    rows = workload.build_local_rows()
    frame = workload.read_rows(spark, data_path)
    model = workload.build_model()
    estimator = getattr(ml, workload.model_class.__name__)(**workload.settings)
    fit_seconds, fit = time_call(lambda: em.fit(model, rows))
    score_rows = select_scoring_method(fit)
    durations = {
        "peer": time_peer(workload, fit.log_likelihood / len(rows)),
        "memory": Durations(fit_seconds, time_call(lambda: score_rows(rows)).seconds),
        "DataFrame": time_on_spark(functools.partial(em.fit, model), frame),
    }
    if not is_warm_up:
        durations["spark_em.ml"] = time_on_spark(estimator.fit, frame)
        durations["command"] = time_commands(workload, data_path)
    return durations


def time_connect(directory: str, arguments: list[str]) -> dict[str, Durations]:
    """Return the durations over Spark Connect, by the name of each input in `directory`."""
    durations = {}
    with open_connect_session("4g") as spark:
        for size, workload in select_workloads(arguments):
            name = f"{size} {workload.name}"
            frame = workload.read_rows(spark, Path(directory, name))
            fit_frame = functools.partial(em.fit, workload.build_model())
            durations[name] = time_on_spark(fit_frame, frame)
    return durations


def format_durations(durations: Durations) -> str:
    return "; ".join("–" if math.isnan(seconds) else f"{seconds:.3g}" for seconds in durations)


def main(arguments: list[str]) -> None:
    # By size, then by the names of the workload and its peer, then by column.
    results: dict[str, dict[tuple[str, str], dict[str, Durations]]] = {}
    with tempfile.TemporaryDirectory() as directory:
        with open_local_session("4g") as spark:
            for size, workload in select_workloads(arguments):
                data_path = Path(directory, f"{size} {workload.name}")
                durations = time_classic_interfaces(spark, workload, data_path, size == WARM_UP)
                texts = map(format_durations, durations.values())
                print(size, workload.name, *texts, sep=" | ", file=sys.stderr)
                results.setdefault(size, {})[workload.name, workload.peer_name] = durations
        # One process cannot have both a classic and a Connect session.
        command = [sys.executable, "-m", "benchmarks.every_model", "--connect", directory]
        connect_results = json.loads(subprocess.check_output([*command, *arguments]))

    for size, suite in SUITES.items():
        if size not in results:
            continue
        title = f"{suite.title}: seconds to fit; to score"
        print_header(title, ["", "", *CLASSIC_COLUMNS, "Connect"])
        for (name, peer_name), durations in results[size].items():
            row = [durations[column] for column in CLASSIC_COLUMNS]
            row.append(Durations(*connect_results[f"{size} {name}"]))
            print_row(name, peer_name, *map(format_durations, row))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[1:2] == ["--connect"]:
        print(json.dumps(time_connect(sys.argv[2], sys.argv[3:])))
    else:
        main(sys.argv[1:])
