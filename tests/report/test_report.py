"""Text summaries, HTML pages and plots."""

import numpy as np
import pytest
from matplotlib import pyplot

import spark_em as em
from spark_em.report import plots
from tests.models.cases import CASES, CUSTOMERS, draw_factor_rows, draw_pupils
from tests.support import load_faithful, run_plain_em


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def test_summary_has_estimates_and_information_criteria():
    lines = em.fit(em.GaussianMixture(2), load_faithful()).summary().splitlines()
    assert lines[2] == "log-likelihood -1130.264, 11 parameters, AIC 2282.528, BIC 2322.192"
    rows = [line.split() for line in lines]
    assert ["weight", "0.35587", "0.64413"] in rows
    assert ["waiting", "54.479", "79.968"] in rows


def test_summary_distinguishes_means_with_large_offset():
    summary = em.fit(em.GaussianMixture(2), load_faithful() + 1.7e9).summary()
    assert "1700000002.04  1700000004.29" in summary


def test_column_names_are_escaped_in_summary_and_plot():
    rows = load_faithful().set_axis(["\x1b[2J", r"$\oops$"], axis=1)
    fit = em.fit(em.GaussianMixture(2), rows)
    assert "\x1b" not in fit.summary()
    fit.plot(columns=r"$\oops$").canvas.draw()


def test_notebook_tables_escape_column_names():
    rows = load_faithful().set_axis(["<script>", "waiting"], axis=1)
    selection = em.select([em.GaussianMixture(1), em.GaussianMixture(2)], rows)
    for html in (selection._repr_html_(), selection.best._repr_html_()):
        assert "<td>&lt;script&gt;</td><td>2.0364</td>" in html
        assert "<script" not in html
    assert "Candidates by bic" in selection._repr_html_()


def test_page_warning_depends_on_convergence_not_on_text():
    rows = load_faithful().set_axis(["NOT CONVERGED", "waiting"], axis=1)
    rows.iloc[0, 0] = np.nan  # The line on missing values then names the column.
    model = em.GaussianMixture(2)
    assert 'class="warning"' not in em.fit(model, rows).report()
    assert '<p class="warning">272 rows; NOT CONVERGED' in run_plain_em(model, rows, 1).report()


def test_outer_ellipse_contains_95_percent_of_component():
    rows = np.random.default_rng(0).multivariate_normal([0, 5], [[4, 1.5], [1.5, 1]], 20_000)
    fit = em.fit(em.GaussianMixture(1), rows)
    scatter_axes, history_axes = fit.plot().axes
    is_inside = scatter_axes.patches[1].get_path().contains_points(rows)
    assert is_inside.mean() == pytest.approx(0.95, abs=0.005)
    np.testing.assert_array_equal(history_axes.lines[0].get_ydata(), fit.history)


def test_density_curve_equals_mixture_density(tmp_path):
    em.fit(em.GaussianMixture(2, "waiting"), load_faithful()).save(tmp_path)
    fit = em.load(tmp_path)
    for data in (None, load_faithful()):
        grid, density = fit.plot(data).axes[0].lines[-1].get_data()
        np.testing.assert_allclose(density, np.exp(fit.log_density(grid)), rtol=1e-10)


def test_components_argument_selects_drawn_components():
    params = em.Params(weights=[0.25, 0.75], means=np.eye(2), covariances=[np.eye(2), np.eye(2)])
    _, (density_axes, ellipse_axes) = pyplot.subplots(1, 2)
    plots.draw_densities(density_axes, params, 0, np.empty(0), np.empty(0), components=[1])
    plots.draw_ellipses(ellipse_axes, params, [0, 1], np.eye(2), np.arange(2), components=[1])
    assert [line.get_label() for line in density_axes.lines] == ["1: 75%", "mixture"]
    assert [line.get_label() for line in ellipse_axes.lines] == ["1: 75%"]


def test_model_without_plots_shows_only_history():
    fit = em.fit(em.GeneticLinkage(), ["AB", "Ab", "aB", "ab"], weights=[125, 18, 20, 34])
    [axes] = fit.plot().axes
    np.testing.assert_array_equal(axes.lines[0].get_ydata(), fit.history)


def test_selection_plot_has_line_for_each_covariance_structure():
    candidates = [
        em.GaussianMixture(k, covariance=covariance)
        for covariance in ("tied", "full")
        for k in (1, 2, 3)
    ]
    selection = em.select(candidates, load_faithful())
    lines = {line.get_label(): line.get_ydata() for line in selection.plot().axes[0].lines}
    np.testing.assert_allclose(lines["full"], [fit.bic for fit in selection.fits[3:]])
    assert lines["chosen"] == pytest.approx(selection.best.bic)


def test_selection_plot_marks_degenerate_candidates():
    points = [
        plots.SelectionPoint(2, 10.0, "", is_degenerate=False),
        plots.SelectionPoint(3, 5.0, "", is_degenerate=True),
    ]
    [axes] = plots.build_selection_figure(points, "bic", "k").axes
    lines = {line.get_label(): line.get_xydata().tolist() for line in axes.lines}
    assert lines["degenerate"] == [[3, 5]]
    assert lines["chosen"] == [[2, 10]]


def test_selection_plot_uses_the_setting_that_varies():
    selection = em.select([em.FactorAnalysis(count) for count in (1, 2, 3)], draw_factor_rows())
    [axes] = selection.plot().axes
    assert axes.get_xlabel() == "factors"
    expected = [(fit.model.factors, fit.bic) for fit in selection.fits]
    np.testing.assert_allclose(axes.lines[0].get_xydata(), expected)

    formulas = ["y ~ 1", "y ~ x"]
    selection = em.select(
        [em.Mixture(em.Gaussian(["u", "v"], name), 2) for name in ("full", "diag")], CUSTOMERS
    )
    assert selection.plot().axes[0].get_xlabel() == "family"
    models = [em.MixedModel(f"{formula} + x:w + (1 | school)") for formula in formulas]
    [axes] = em.select(models, draw_pupils()).plot().axes
    assert axes.get_xlabel() == "formula"
    assert axes.get_xticklabels()[0].get_text().startswith("y ~ x")


def test_product_plot_shows_its_gaussian_columns_by_default():
    fit = em.fit(*CASES["product"])
    axes = fit.plot().axes[0]
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("u", "v")
    points = np.asarray(axes.collections[0].get_offsets())
    np.testing.assert_array_equal(np.sort(points, axis=0), np.sort(CUSTOMERS[["u", "v"]], axis=0))


def test_histograms_of_other_families_hold_the_frequencies_of_their_columns():
    names = ["plan", "visits"]
    panels = em.fit(*CASES["product"]).plot(columns=names).axes
    for axes, name in zip(panels[:2], names, strict=True):
        assert axes.get_xlabel() == name
        heights = np.sum([bars.datavalues for bars in axes.containers], axis=0)
        expected = CUSTOMERS[name].value_counts(normalize=True).sort_index()
        np.testing.assert_allclose(heights[heights > 0], expected)
    assert [label.get_text() for label in panels[0].get_xticklabels()] == ["basic", "plus", "pro"]
