import numpy as np
import pandas as pd
import pytest

import spark_em as em
from tests.support import run_plain_em, to_spark

CLASSES = ["AB", "Ab", "aB", "ab"]
COUNTS = [125, 18, 20, 34]
TABLE = pd.DataFrame({"phenotype": CLASSES, "count": COUNTS})


def test_plain_em_matches_published_iteration():
    theta = 0.5
    for step_count in range(1, 8):
        latent_count = 125 * theta / (2 + theta)
        theta = (latent_count + 34) / (latent_count + 72)
        fit = run_plain_em(em.GeneticLinkage(), TABLE, step_count, weights="count")
        assert fit.params.theta == pytest.approx(theta, rel=1e-14)


def test_theta_converges_to_published_value():
    fit = em.fit(em.GeneticLinkage(), TABLE, weights="count")
    theta = fit.params.theta
    assert f"{theta:.8f}" == "0.62682150"
    probabilities = np.array([2 + theta, 1 - theta, 1 - theta, theta]) / 4
    assert fit.log_likelihood == pytest.approx(COUNTS @ np.log(probabilities), rel=1e-14)
    information = 125 / (2 + theta) ** 2 + 38 / (1 - theta) ** 2 + 34 / theta**2
    assert fit.standard_errors().theta == pytest.approx(information**-0.5, rel=1e-6)


def test_unweighted_rows_on_spark_give_published_value(spark):
    rows = to_spark(spark, {"phenotype": np.repeat(CLASSES, COUNTS)}, partitions=7)
    fit = em.fit(em.GeneticLinkage(), rows, distributed=True)
    assert f"{fit.params.theta:.8f}" == "0.62682150"
    total = sum(row.log_density for row in fit.transform(rows).collect())
    assert total == pytest.approx(fit.log_likelihood)


def test_classes_may_be_numbers():
    fit = em.fit(em.GeneticLinkage(classes=[1, 2, 3, 4]), np.repeat([1.0, 2, 3, 4], COUNTS))
    assert fit.params.theta == pytest.approx(0.6268215, abs=1e-7)


@pytest.mark.parametrize(
    ("counts", "theta"), [([10, 0, 0, 5], 1.0), ([0, 4, 4, 0], 0.0), ([9, 0, 0, 0], 1.0)]
)
def test_fit_converges_to_boundary_estimate(counts, theta):
    assert em.fit(em.GeneticLinkage(), CLASSES, weights=counts).params.theta == pytest.approx(theta)


@pytest.mark.parametrize(
    ("value", "message"), [("AA", '"AA" in 1 row; the values allowed'), (None, "null in 1 row")]
)
def test_unknown_class_raises_data_error(value, message):
    with pytest.raises(em.DataError, match=f'column "phenotype" holds {message}'):
        em.fit(em.GeneticLinkage(), pd.DataFrame({"phenotype": [*CLASSES, value]}))
