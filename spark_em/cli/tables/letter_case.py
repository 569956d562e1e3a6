"""Matching of column names in any letter case, between a model and files and among files."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import NumericType

from spark_em.cli.session import CASE_SENSITIVE_KEY, override_properties
from spark_em.data.spark.columns import quote_column


def match_letter_case(names: Sequence[str], known_names: Iterable[str]) -> list[str]:
    """Return `names`, each spelled as the one of `known_names` from which only its case differs."""
    known_set = set(known_names)
    spellings = {name.casefold(): name for name in sorted(known_set.difference(names))}
    return [name if name in known_set else spellings.get(name.casefold(), name) for name in names]


def rename_columns(frame: DataFrame, known_names: Iterable[str]) -> DataFrame:
    names = match_letter_case(frame.columns, known_names)
    return frame if names == frame.columns else frame.toDF(*names)


def find_case_variants(names: Iterable[str]) -> set[str]:
    """Return the names that differ from another only by letter case."""
    distinct_names = set(names)
    counts = Counter(name.casefold() for name in distinct_names)
    return {name for name in distinct_names if counts[name.casefold()] > 1}


def distinguish_case_variants(frame: DataFrame) -> DataFrame:
    """Make the rest of the command case-sensitive, only if `frame` has columns such as x and X."""
    if find_case_variants(frame.columns):
        frame.sparkSession.conf.set(CASE_SENSITIVE_KEY, "true")
    return frame


def load_by_spelling(
    spark: SparkSession, load_files: Callable[[Sequence[str]], DataFrame], files: Sequence[str]
) -> list[tuple[Sequence[str], DataFrame]]:
    """Bisect `files` into groups that spell each column in one way, and load each group.

    Spark can merge the schemas of `Spend` and `spend` only as two columns, each partly null.
    """

    def load_case_sensitively(group: Sequence[str]) -> DataFrame:
        with override_properties(spark, {CASE_SENSITIVE_KEY: "true"}):
            return load_files(group)

    frame = load_case_sensitively(files)
    variants = find_case_variants(frame.columns)
    if not variants or variants <= set(load_case_sensitively(files[:1]).columns):
        return [(files, distinguish_case_variants(frame))]
    middle = len(files) // 2
    return [
        *load_by_spelling(spark, load_files, files[:middle]),
        *load_by_spelling(spark, load_files, files[middle:]),
    ]


def union_frames(frames: Sequence[DataFrame]) -> DataFrame:
    """Concatenate `frames` by name. A column has the spelling of the first frame that has it."""
    return functools.reduce(_append_frame, frames)


def _append_frame(first: DataFrame, second: DataFrame) -> DataFrame:
    second = rename_columns(second, first.columns)
    first_types = {field.name: field.dataType for field in first.schema}
    text_columns = {}
    for field in second.schema:
        data_types = {field.dataType, first_types.get(field.name, field.dataType)}
        if len(data_types) > 1 and not all(isinstance(item, NumericType) for item in data_types):
            # Spark would convert the text instead, and turn "007" into 7.
            text_columns[field.name] = quote_column(field.name).cast("string")
    return first.withColumns(text_columns).unionByName(
        second.withColumns(text_columns), allowMissingColumns=True
    )
