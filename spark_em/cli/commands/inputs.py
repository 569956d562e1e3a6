"""Reading the models and the data that a subcommand's options name."""

import copy
import logging
from argparse import Namespace
from collections.abc import Sequence

from pyspark.sql import DataFrame, SparkSession

from spark_em.api.result import Fit, load
from spark_em.cli.model_options import FILE_METAVAR, TABLE_METAVAR, build_candidates
from spark_em.cli.tables.columns import ColumnRequest
from spark_em.cli.tables.csv_dialect import CsvOptions
from spark_em.cli.tables.reading import read_lines, read_table, read_text
from spark_em.core.fields import Coded
from spark_em.core.model import ModelSettings
from spark_em.core.schema import ColumnUsage
from spark_em.persistence.stores import open_store

logger = logging.getLogger("spark_em")

_TEXT_SUFFIXES = (".txt", ".txt.gz")


def read_candidates(options: Namespace, spark: SparkSession) -> list[ModelSettings]:
    """Return the models that `options` describe, with the files that their settings name."""

    def read_setting_table(path: str) -> object:
        return read_table(spark, path, ColumnRequest(), _get_csv_options(options)).toPandas()

    def read_setting_text(path: str) -> object:
        return read_text(spark, path)

    readers = {TABLE_METAVAR: read_setting_table, FILE_METAVAR: read_setting_text}
    return build_candidates(options, readers)


def load_fit(path: str, spark: SparkSession) -> Fit:
    return load(open_store(path, spark))


def read_model_table(path: str, spark: SparkSession, keys: Sequence[str]) -> DataFrame:
    """Read the table of models that `fit --by` wrote."""
    request = ColumnRequest(ColumnUsage(tuple(keys), text=tuple(keys)))
    return read_table(spark, path, request, CsvOptions())


def read_training_data(
    options: Namespace,
    spark: SparkSession,
    settings: ModelSettings,
    label_columns: Sequence[str] = (),
    keys: Sequence[str] = (),
) -> DataFrame:
    """Read `options.data` for a fit."""
    usage = settings.describe_columns()
    weight_columns = [options.weights] if options.weights else []
    usage = copy.replace(usage, names=(*usage.names, *weight_columns, *label_columns))
    return _read_data(options, spark, ColumnRequest(usage, label_columns), keys)


def read_scoring_data(
    options: Namespace,
    spark: SparkSession,
    fit: Fit,
    columns: Sequence[str] | None = None,
    keys: Sequence[str] = (),
) -> DataFrame:
    """Read `options.data` for `fit`. `columns` are the table's names for `fit.input_columns`."""
    names = tuple(columns or fit.input_columns or ())
    fields = fit.record.layout.fields
    fitted_names = dict.fromkeys(field.name for field in fields)
    table_names = dict(zip(fitted_names, names, strict=False))
    numeric_names = {field.name for field in fields if not isinstance(field, Coded)}
    levels = {
        table_names.get(name, name): levels
        for name, levels in fit.levels.items()
        if name not in numeric_names
    }
    usage = fit.model.describe_columns()
    usage = copy.replace(
        usage,
        names=names,
        includes_others=not names,
        text=tuple(table_names.get(name, name) for name in usage.text),
    )
    return _read_data(options, spark, ColumnRequest(usage, fitted_levels=levels), keys)


def _read_data(
    options: Namespace, spark: SparkSession, request: ColumnRequest, keys: Sequence[str]
) -> DataFrame:
    logger.info("reading %s", options.data)
    usage = request.usage
    if usage.line_column is not None and options.data.lower().endswith(_TEXT_SUFFIXES):
        return read_lines(spark, options.data).toDF(usage.line_column)

    sequence_columns = [] if usage.sequences is None else usage.sequences.columns
    usage = copy.replace(
        usage,
        names=(*usage.names, *usage.text, *keys, *sequence_columns),
        text=(*usage.text, *keys),
    )
    request = copy.replace(request, usage=usage)
    return read_table(spark, options.data, request, _get_csv_options(options))


def _get_csv_options(options: Namespace) -> CsvOptions:
    return CsvOptions(
        delimiter=options.delimiter,
        decimal_mark=options.decimal,
        encoding=options.encoding,
        totals=options.totals,
        na=options.na,
    )
