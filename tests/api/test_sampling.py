import numpy as np
import pandas as pd
import pytest
from scipy import stats

import spark_em as em
from tests.models.cases import CASES, LIFETIMES


@pytest.mark.parametrize(
    ("transform", "distribution"),
    [
        (lambda uniforms: em.exponential_from_uniform(uniforms, 4), stats.expon(scale=0.25)),
        (em.laplace_from_uniform, stats.laplace()),
        (stats.weibull_min(1.5).ppf, stats.weibull_min(1.5)),
    ],
)
def test_inverse_transforms_pass_kolmogorov_smirnov(transform, distribution):
    assert (
        stats.kstest(em.inverse_transform(transform, 300_000, seed=1), distribution.cdf).pvalue
        > 1e-3
    )


def test_inverse_cdfs_match_their_closed_forms():
    uniforms = np.array([0.25, 0.875])
    np.testing.assert_allclose(em.exponential_from_uniform(uniforms, 2), -np.log(uniforms) / 2)
    np.testing.assert_allclose(em.laplace_from_uniform(uniforms), np.log([0.5, 4]))


def test_inverse_transform_on_spark_equals_that_in_memory(spark):
    frame = em.inverse_transform(lambda uniforms: uniforms**2, 270_000, 3, spark=spark)
    np.testing.assert_array_equal(
        np.ravel(frame.collect()), em.inverse_transform(np.square, 270_000, 3)
    )


def test_given_parameters_are_sampled_without_data():
    normal = {"weights": [1], "means": [[1, 2, 3]], "covariances": np.eye(3)}
    assert em.Fit.given(em.GaussianMixture(1), normal).sample(4).shape == (4, 3)
    items = em.Fit.given(em.ItemResponse("Rasch"), {"difficulty": [-9, 9]})
    np.testing.assert_allclose(items.sample(1000).mean(axis=0), [1, 0], atol=0.01)
    words = em.Mixture(em.Categorical("word", ["no", "yes"]), 1)
    assert set(em.Fit.given(words, {"weights": [1], "probabilities": [0, 1]}).sample(9)) == {"yes"}
    counts = em.Fit.given(
        em.Mixture(em.Multinomial(total=7), 1), {"weights": [1], "probabilities": [0.5, 0.5]}
    )
    assert set(counts.sample(9).sum(axis=1)) == {7}
    with pytest.raises(em.SettingError, match='lack "covariances"'):
        em.Fit.given(em.GaussianMixture(1), {"weights": [1], "means": [[1, 2]]})


def test_loaded_fit_resamples_predictors_from_like():
    fit = em.Fit.from_json(em.fit(*CASES["tobit"]).to_json())
    with pytest.raises(em.SettingError, match="like="):
        fit.sample(5)
    drawn = fit.sample(500, like=pd.DataFrame({"x": [-2.0, 3.0]}))
    assert (set(drawn.x), drawn.y.min(), drawn.y.max()) == ({-2, 3}, 2, 6)
    known = em.Fit.given(
        em.TruncatedRegression("y ~ group", 0),
        {"coefficients": [9, 0, 50], "sigma": 1},
        like=LIFETIMES,
    )
    assert known.sample(3000).groupby("group").y.mean().round().tolist() == [9, 9, 59]
