import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot

import spark_em as em
from tests.support import draw_mixture_rows

PRODUCT = em.Mixture([em.Poisson("visits"), em.Gaussian(["u", "v"]), em.Gaussian("w")], 2)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


@pytest.fixture(scope="module")
def product_fit():
    rng = np.random.default_rng(0)
    clusters = rng.integers(0, 2, 400)
    table = pd.DataFrame(
        {
            "visits": rng.poisson(2 + 6 * clusters),
            "u": rng.normal(100 + 8 * clusters),
            "v": rng.normal(-50 - 8 * clusters),
            "w": rng.normal(1000 + 8 * clusters),
        }
    )
    return em.fit(PRODUCT, table)


def test_ellipses_of_a_product_use_the_columns_of_its_gaussian_part(product_fit):
    axes = product_fit.plot(columns=["v", "u"]).axes[0]
    centers = [line.get_xydata()[0] for line in axes.lines]
    np.testing.assert_allclose(centers, product_fit.params.gaussian_means[:, ::-1])
    points = axes.collections[0].get_offsets()
    np.testing.assert_allclose(points.mean(axis=0), [-54, 104], atol=1)
    assert axes.get_xlabel() == "v"
    assert axes.get_ylabel() == "u"


def test_densities_of_a_product_use_the_part_that_has_the_column(product_fit):
    axes = product_fit.plot(columns="w").axes[0]
    modes = [line.get_xdata()[line.get_ydata().argmax()] for line in axes.lines[:2]]
    np.testing.assert_allclose(modes, product_fit.params.gaussian2_means[:, 0])


@pytest.mark.parametrize("columns", [["visits"], ["visits", "u"], ["u", "w"]])
def test_columns_outside_one_gaussian_part_get_one_panel_each(product_fit, columns):
    labels = [axes.get_xlabel() for axes in product_fit.plot(columns=columns).axes]
    assert labels == [*columns, "pass"]


def test_variational_mixture_omits_its_empty_components():
    rows = draw_mixture_rows(1000, distance=8.0)[0]
    fit = em.fit(em.BayesianGaussianMixture(6), rows)
    assert len(fit.plot().axes[0].lines) == 3
