"""The subcommands that estimate models: `fit` and `select`."""

import importlib
import logging
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from pyspark.sql import DataFrame, SparkSession

from spark_em.api.fitting import FitArguments, fit
from spark_em.api.result import Fit, load
from spark_em.api.selection import select
from spark_em.cli.commands.inputs import load_fit, read_candidates, read_training_data
from spark_em.cli.commands.result import CommandResult
from spark_em.cli.commands.rows import format_first_rows
from spark_em.cli.tables.writing import PROBE_BYTE_COUNT, FileOutput, RowOutput, open_row_output
from spark_em.core.errors import DataError, SettingError
from spark_em.core.messages import format_count
from spark_em.core.model import ModelSettings
from spark_em.core.settings import Json
from spark_em.data.spark.columns import quote_column
from spark_em.execution.spark.session import tag_jobs
from spark_em.optimizers.catalogue import create_algorithm
from spark_em.persistence.checkpoints import release_checkpoint
from spark_em.persistence.models import MODEL_FORMAT
from spark_em.persistence.stores import Store, open_store

logger = logging.getLogger("spark_em")


class _ModelOutputs:
    """The locations of `--output`, `--checkpoint` and `--report`; each is None if not given."""

    def __init__(self, options: Namespace, spark: SparkSession) -> None:
        self.model_store: Store | None = None
        self.checkpoint_store: Store | None = None
        self._report_file: FileOutput | None = None
        if options.output:
            self.model_store = open_store(options.output, spark)
            with self.model_store.translate_errors("save the model to"):
                self.model_store.check_writable(PROBE_BYTE_COUNT)
        if options.checkpoint:
            self.checkpoint_store = open_store(options.checkpoint, spark)
        if options.report:
            self._report_file = FileOutput(spark, options.report, ".html")
            # This raises before the fit if matplotlib is not installed.
            importlib.import_module("spark_em.report.plots")

    def load_previous_fit(self) -> Fit | None:
        """Return the model in `--output`, or None if there is none yet."""
        if self.model_store is None:
            raise SettingError("--warm-start needs an --output, from whose model it starts")
        return load(self.model_store) if MODEL_FORMAT.list_files(self.model_store) else None

    def save_fit(self, result: Fit, render_report: Callable[[], str]) -> None:
        if self.model_store is not None:
            result.save(self.model_store)
            logger.info("saved the model to %s", self.model_store.path)
        if self.checkpoint_store is not None:
            release_checkpoint(self.checkpoint_store)
        if self._report_file is not None:
            self._report_file.write_text(render_report())


def run_fit(options: Namespace, spark: SparkSession) -> CommandResult:
    [settings] = read_candidates(options, spark)
    arguments = _build_fit_arguments(options, spark)
    if options.by:
        return _fit_by_key(options, spark, settings, arguments)
    outputs = _ModelOutputs(options, spark)
    arguments["checkpoint"] = outputs.checkpoint_store
    if options.warm_start:
        arguments["start"] = outputs.load_previous_fit()
    frame = read_training_data(options, spark, settings, _list_label_columns(options))
    result = fit(settings, frame, **arguments)
    outputs.save_fit(result, result.report)
    return _build_command_result(result, result.summary(), {})


def run_select(options: Namespace, spark: SparkSession) -> CommandResult:
    candidates = read_candidates(options, spark)
    outputs = _ModelOutputs(options, spark)
    frame = read_training_data(options, spark, candidates[0])
    selection = select(
        candidates,
        frame,
        criterion=options.criterion,
        weights=options.weights,
        holdout=options.holdout,
        max_passes=options.max_passes,
        seed=options.seed,
        start_count=options.start_count,
        checkpoint=outputs.checkpoint_store,
        distributed=options.distributed,
    )
    outputs.save_fit(selection.best, selection.report)
    text = f"{selection.summary()}\n\n{selection.best.summary()}"
    return _build_command_result(selection.best, text, {"candidates": selection.rows})


def _build_fit_arguments(options: Namespace, spark: SparkSession) -> FitArguments:
    return FitArguments(
        weights=options.weights,
        labels=options.labels,
        start=_resolve_start(options, spark),
        fixed=options.fixed,
        algorithm=create_algorithm(options.algorithm),
        max_passes=options.max_passes,
        tol=options.tol,
        seed=options.seed,
        start_count=options.start_count,
        distributed=options.distributed,
    )


def _resolve_start(options: Namespace, spark: SparkSession) -> Fit | str | None:
    if options.start:
        return load_fit(options.start, spark)
    return "moments" if options.start_moments else options.start_labels


def _list_label_columns(options: Namespace) -> list[str]:
    return [name for name in (options.labels, options.start_labels) if name]


def _build_command_result(
    result: Fit, text: str, extra_metrics: Mapping[str, Json]
) -> CommandResult:
    warning = None if result.converged else "the fit did not converge; raise --max-passes"
    return CommandResult(text, {**result.metrics(), **extra_metrics}, warning)


def _fit_by_key(
    options: Namespace, spark: SparkSession, settings: ModelSettings, arguments: FitArguments
) -> CommandResult:
    if options.report or options.checkpoint or options.warm_start or not options.output:
        raise SettingError(
            "--by needs an --output, and takes no --report, --checkpoint or --warm-start"
        )
    output = open_row_output(spark, options.output, "fit", overwrite=True)
    if output.is_csv:
        raise SettingError("CSV would not keep the keys and models exactly; use another --output")
    frame = read_training_data(options, spark, settings, _list_label_columns(options), options.by)
    keys: list[str] = options.by
    with tag_jobs(spark, f"spark-em fit {settings!r} for each key"):
        models = fit(settings, frame, by=keys, **arguments)
        assert isinstance(models, DataFrame)
        models.persist()
        try:
            return _write_model_table(models, output, keys)
        finally:
            models.unpersist()


def _write_model_table(models: DataFrame, output: RowOutput, keys: Sequence[str]) -> CommandResult:
    # The column `converged` is null for a key that could not be fitted.
    status_rows = models.groupBy("converged").count().collect()
    counts = Counter({row["converged"]: row["count"] for row in status_rows})
    key_count = counts.total()
    failed_count = counts[None]
    unconverged_count = counts[False]
    if failed_count == key_count:
        first_failure = models.select("error").first()
        cause = "there are no rows" if first_failure is None else first_failure["error"]
        raise DataError(f"no key could be fitted: {cause}")
    output.write_rows(models)

    text = f"wrote {output.path}: {format_count(key_count, 'key')}, {failed_count:,} failed"
    if failed_count:
        failures = models.where("error is not null").select(*map(quote_column, keys), "error")
        text += f"\n\n{format_first_rows('Keys that failed', failures)}"
    warning = None
    if failed_count > key_count / 2:
        warning = "most keys could not be fitted"
    elif unconverged_count:
        warning = f"{format_count(unconverged_count, 'key')} did not converge"
    metrics = {"keys": key_count, "failed": failed_count, "unconverged": unconverged_count}
    return CommandResult(text, metrics, warning)
