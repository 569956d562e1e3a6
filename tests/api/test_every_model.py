"""Features that the engine provides for every model, through every interface."""

import numpy as np
import pandas as pd
import pytest
from pyspark.ml import Pipeline, PipelineModel

import spark_em as em
from spark_em import ml
from spark_em.core.model import ReducedModel
from spark_em.ml.params import to_camel_case
from spark_em.persistence.settings import encode_settings
from tests.models.cases import CASES, SEQUENCE_CASES, SPECIAL_CASES
from tests.support import assert_params_close, run_plain_em, to_spark

NAMES = [
    "product with missing values",
    "alleles",
    "censored logs",
    "truncated",
    "factors with missing values",
    "graded",
]
pytestmark = pytest.mark.parametrize(
    "name", [*NAMES, "markov", "two sensors", "mixed", "animal", "grammar"]
)


def get_case(name):
    model, rows = (CASES | SEQUENCE_CASES | SPECIAL_CASES)[name]
    if isinstance(rows, pd.DataFrame):
        return model, rows.reset_index(drop=True)
    return model, pd.DataFrame(rows).add_prefix("x")


def test_fit_scores_and_draws_on_spark_equal_those_in_memory(name, spark):
    model, table = get_case(name)
    frame = to_spark(spark, table, 3)
    local = run_plain_em(model, table, 2)
    fit = run_plain_em(model, frame, 2, distributed=True)
    assert_params_close(fit.params, local.params, 1e-6)
    for output, values in zip(
        model.outputs,
        zip(*fit.transform(frame).select(*model.outputs).collect(), strict=True),
        strict=True,
    ):
        expected = np.array(fit.transform(table)[output].tolist())
        values = np.sort(values, axis=0)
        expected = np.sort(expected, axis=0)
        if output == "parse":
            np.testing.assert_array_equal(values, expected)
        else:
            np.testing.assert_allclose(values, expected, 1e-9, 1e-12)
    drawn = pd.DataFrame(fit.sample(50, seed=1, spark=spark).collect())
    assert drawn.to_numpy().tolist() == pd.DataFrame(fit.sample(50, seed=1)).to_numpy().tolist()


@pytest.mark.classic
def test_estimator_scores_from_a_saved_pipeline(name, spark, tmp_path):
    model, table = get_case(name)
    frame = to_spark(spark, table)
    settings = encode_settings(model)
    if model.describe_columns().includes_others:
        settings |= {"columns": list(table)} if "columns" in settings else {"column": "x0"}
    params = {to_camel_case(key): value for key, value in settings.items()}
    estimator = getattr(ml, type(model).__name__)(**params)
    Pipeline(stages=[estimator.setLogDensityCol("fit")]).fit(frame).save(str(tmp_path / "saved"))
    scored = PipelineModel.load(str(tmp_path / "saved")).transform(frame)
    assert len(scored.columns) == table.shape[1] + len(model.outputs)
    total = sum(row.fit for row in scored.collect())
    assert total == pytest.approx(em.fit(model, table).log_density(table).sum(), abs=1e-3)


@pytest.mark.filterwarnings("ignore::spark_em.ConvergenceWarning")
def test_resumed_fit_is_bit_identical(name, tmp_path):
    model, table = get_case(name)
    em.fit(model, table, max_passes=1, checkpoint=tmp_path)
    assert em.fit(model, table, checkpoint=tmp_path).params == em.fit(model, table).params


def test_keyed_fit_scores_each_key_with_its_model(name):
    model, table = get_case(name)
    keyed = table.assign(key=np.asarray(table.get("id", table.index)) % 2)
    models = em.fit(model, keyed, by="key")
    scored = em.transform_by(models, keyed, "key").groupby("key").log_density.sum()
    is_reduced = isinstance(em.Fit.from_json(models.model[0]).record.model, ReducedModel)
    if is_reduced:  # Its log densities do not sum to its log-likelihood.
        parts = [table[keyed.key == key] for key in models.key]
        totals = [em.fit(model, part).log_density(part).sum() for part in parts]
        np.testing.assert_allclose(scored[models.key], totals, 1e-6)
    else:
        np.testing.assert_allclose(scored[models.key], models.log_likelihood, 1e-10)


def test_report_includes_the_log_likelihood(name):
    assert "log-likelihood" in em.fit(*get_case(name)).report()
