"""The subcommands that compute rows from a saved model: `score`, `forecast` and `sample`."""

import logging
from argparse import Namespace
from collections.abc import Mapping

from numpy.typing import NDArray
from pyspark.sql import DataFrame, Observation, SparkSession
from pyspark.sql import functions as F

from spark_em.api.keyed import load_first_model, transform_by
from spark_em.api.result import Fit
from spark_em.cli.commands.inputs import load_fit, read_model_table, read_scoring_data
from spark_em.cli.commands.result import CommandResult
from spark_em.cli.tables.writing import RowOutput, open_row_output
from spark_em.core.capabilities import get_conditioning
from spark_em.core.errors import DataError, SettingError
from spark_em.core.messages import format_count
from spark_em.core.tables import Table
from spark_em.data.spark.columns import quote_column
from spark_em.execution.spark.session import tag_jobs
from spark_em.inference.scoring import build_scorer, compute_forecast_template
from spark_em.report.summary import format_table

logger = logging.getLogger("spark_em")

#: As many as `DataFrame.show` prints.
_DISPLAYED_ROW_COUNT = 20


def run_score(options: Namespace, spark: SparkSession) -> CommandResult:
    output = _open_output(options, spark)
    if options.by:
        return _score_by_key(options, spark, output)
    fit = load_fit(options.model, spark)
    frame = read_scoring_data(options, spark, fit, options.columns)
    scored = fit.transform(frame, columns=options.columns, prefix=options.prefix)
    assert isinstance(scored, DataFrame)
    if _needs_scalar_columns(output):
        scored = _expand_arrays(scored, _compute_score_template(fit, options.prefix))
    return _emit_rows(scored, output, "score")


def run_forecast(options: Namespace, spark: SparkSession) -> CommandResult:
    output = _open_output(options, spark)
    fit = load_fit(options.model, spark)
    rows = fit.forecast(read_scoring_data(options, spark, fit), options.steps)
    assert isinstance(rows, DataFrame)
    if _needs_scalar_columns(output):
        rows = _expand_arrays(rows, compute_forecast_template(fit.record, fit.record.layout))
    return _emit_rows(rows, output, "forecast")


def run_sample(options: Namespace, spark: SparkSession) -> CommandResult:
    output = _open_output(options, spark)
    fit = load_fit(options.model, spark)
    like = None
    if options.data:
        like = read_scoring_data(options, spark, fit)
    elif get_conditioning(fit.record.model).needs_template_rows:
        raise SettingError(
            "this model needs real rows for its predictors, limits or totals; "
            "give a table of them with --like"
        )
    rows = fit.sample(options.rows, options.seed, length=options.length, like=like, spark=spark)
    return _emit_rows(rows, output, "sample")


def format_first_rows(title: str, rows: DataFrame) -> str:
    return format_table(Table(title, rows.columns, rows.take(_DISPLAYED_ROW_COUNT)))


def _score_by_key(
    options: Namespace, spark: SparkSession, output: RowOutput | None
) -> CommandResult:
    models = read_model_table(options.model, spark, options.by)
    first_fit = load_first_model(models)
    frame = read_scoring_data(options, spark, first_fit, options.columns, options.by)
    scored = transform_by(models, frame, options.by, columns=options.columns, prefix=options.prefix)
    assert isinstance(scored, DataFrame)
    if _needs_scalar_columns(output):
        scored = _expand_arrays(scored, _compute_score_template(first_fit, options.prefix))
    if output is None:
        return _emit_rows(scored, output, "score")

    # Every new column is null in a row whose key has no model.
    new_name = next(name for name in scored.columns if name not in frame.columns)
    observation = Observation()
    null_count = F.count_if(quote_column(new_name).isNull()).alias("null_count")
    result = _emit_rows(scored.observe(observation, null_count), output, "score")
    unscored_count = observation.get["null_count"]
    is_mostly_unscored = unscored_count > result.metrics["rows"] / 2
    return CommandResult(
        text=f"{result.text}; {unscored_count:,} had no model",
        metrics={**result.metrics, "rows_without_a_model": unscored_count},
        warning="most rows' keys have no model" if is_mostly_unscored else None,
    )


def _open_output(options: Namespace, spark: SparkSession) -> RowOutput | None:
    if not options.output:
        return None
    return open_row_output(spark, options.output, options.command, options.overwrite)


def _needs_scalar_columns(output: RowOutput | None) -> bool:
    """Return whether the rows go to the terminal or to CSV, neither of which has arrays."""
    return output is None or output.is_csv


def _compute_score_template(fit: Fit, prefix: str) -> Mapping[str, NDArray]:
    """Return the output columns for no rows, which have the outputs' names and shapes."""
    scorer = build_scorer(fit.record, None, prefix)
    return scorer(fit.record.layout.create_empty_block())


def _expand_arrays(frame: DataFrame, template: Mapping[str, NDArray]) -> DataFrame:
    """Replace each array column of `template` by the columns `name_0`, `name_1`, and so on."""
    array_lengths = {
        name: values.shape[1]
        for name, values in template.items()
        if values.ndim > 1 and name in frame.columns
    }
    if not array_lengths:
        return frame
    elements = {
        f"{name}_{index}": quote_column(name)[index]
        for name, length in array_lengths.items()
        for index in range(length)
    }
    folded_names = {name.casefold() for name in frame.columns}
    if conflicts := [name for name in elements if name.casefold() in folded_names]:
        raise DataError(f'the data already has "{conflicts[0]}"; give the new columns a --prefix')
    return frame.withColumns(elements).drop(*map(quote_column, array_lengths))


def _emit_rows(rows: DataFrame, output: RowOutput | None, command: str) -> CommandResult:
    """Write `rows` to `output` or, without one, format the first rows for the terminal."""
    logger.info("computing the rows")
    with tag_jobs(rows.sparkSession, f"spark-em {command}"):
        if output is None:
            return CommandResult(format_first_rows("The first rows", rows))
        row_count = output.write_rows(rows)
    text = f"wrote {format_count(row_count, 'row')} to {output.path}"
    return CommandResult(text, {"rows": row_count})
