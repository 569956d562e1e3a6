"""The bootstrap agrees with the observed information, and resamples duplicates independently."""

import numpy as np
import pytest

import spark_em as em
from tests.support import draw_mixture_rows, to_spark


def test_bootstrap_matches_observed_information_in_few_passes():
    rows = draw_mixture_rows(40_000, d=2)[0]  # The two agree only asymptotically.
    fit = em.fit(em.GaussianMixture(3), rows)
    bootstrap = fit.bootstrap(300)
    expected = fit.standard_errors()
    for name, errors in bootstrap.standard_errors().items():
        np.testing.assert_allclose(errors, expected[name], rtol=0.25)
    lower, upper = bootstrap.interval(0.95)
    np.testing.assert_allclose(upper.means - lower.means, 2 * 1.96 * expected.means, rtol=0.25)
    assert bootstrap.passes < 30


def test_identical_rows_are_resampled_independently_on_spark(spark):
    values = np.repeat([0.0, 1.0], 2000)
    fit = em.fit(em.GaussianMixture(1), to_spark(spark, values, 4))
    expected = 0.5 / np.sqrt(4000)
    assert fit.standard_errors().means.item() == pytest.approx(expected, rel=1e-4)
    assert fit.bootstrap(200).standard_errors().means.item() == pytest.approx(expected, rel=0.15)


def test_identical_blocks_are_resampled_independently():
    rows = np.tile(np.random.default_rng(0).normal(size=131_040), 4)
    errors = em.fit(em.GaussianMixture(1), rows).bootstrap(60).standard_errors()
    assert errors.means.item() == pytest.approx(1 / np.sqrt(len(rows)), rel=0.25)
