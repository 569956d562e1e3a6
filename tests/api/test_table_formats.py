"""A logical table gives the same fit and scores in every library and with every physical type."""

import itertools

import polars as pl
import pyarrow as pa
import pytest

import spark_em as em
from spark_em.models.catalogue import MODELS
from tests.logical_tables import (
    assert_matches_reference,
    build_model,
    build_table,
    draw_variants,
)

LOCAL_FORMS = [pa.table, pa.Table.to_pandas, pl.from_arrow]

pytestmark = pytest.mark.parametrize("kind", MODELS)


def test_fit_in_one_local_form_scores_every_other(kind):
    form_pairs = list(itertools.product(LOCAL_FORMS, repeat=2))
    variants = draw_variants(kind, count=2 * len(form_pairs), seed=0)
    for (fit_form, score_form), variant in zip(itertools.cycle(form_pairs), variants):
        logical_type, fit_types, score_types = variant
        fit = em.fit(build_model(kind), fit_form(build_table(kind, logical_type, fit_types)))
        table = score_form(build_table(kind, logical_type, score_types))
        scored = em.Fit.from_json(fit.to_json()).transform(table, outputs="log_density")
        assert type(scored) is type(table)
        assert_matches_reference(kind, logical_type, fit, pa.table(scored).to_pandas())


def test_fits_on_spark_and_in_memory_score_each_other(kind, spark):
    """Under `--connect`, this runs over Spark Connect."""
    for index, variant in enumerate(draw_variants(kind, count=2, seed=1)):
        logical_type, fit_types, score_types = variant
        fit_table = build_table(kind, logical_type, fit_types)
        score_table = build_table(kind, logical_type, score_types)
        spark_fit = em.fit(build_model(kind), spark.createDataFrame(fit_table))
        scored = spark_fit.transform(LOCAL_FORMS[index + 1](score_table), outputs="log_density")
        assert_matches_reference(kind, logical_type, spark_fit, pa.table(scored).to_pandas())

        local_fit = em.fit(build_model(kind), fit_table)
        frame = local_fit.transform(spark.createDataFrame(score_table), outputs="log_density")
        scored = frame.select("row", "log_density").toPandas()
        assert_matches_reference(kind, logical_type, local_fit, scored)
