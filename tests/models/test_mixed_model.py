"""Mixed models against lme4's published fits and against dense algebra."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize

import spark_em as em
from spark_em.kernels import elimination
from tests.models.cases import draw_herd, draw_pupils
from tests.support import is_nondecreasing, load_reference, run_plain_em, to_spark

SLOPE_FORMULA = "y ~ x + (x | school)"
UNCORRELATED_FORMULA = "y ~ x + (x || school)"
NESTED_FORMULA = "y ~ x + (1 | school/class)"
CROSSED_FORMULA = "y ~ x + (1 | year) + (x + w | school)"
COMBINED_FORMULA = "y ~ x + (x | school:class) + (1 | school) + (0 + w | school) + (w | year)"
FORMULAS = [SLOPE_FORMULA, UNCORRELATED_FORMULA, NESTED_FORMULA, CROSSED_FORMULA, COMBINED_FORMULA]


class DenseSolution(NamedTuple):
    """`effects` (BLUPs) and `effect_errors` have an array for each random term."""

    log_likelihood: float
    coefficients: np.ndarray
    coefficient_covariance: np.ndarray
    effects: list[np.ndarray]
    effect_errors: list[np.ndarray]


def solve_dense_model(y, x, terms, residual_variance, reml):
    """Solve y = x β + Σ z b + noise, for `terms` of (z, g) with b ~ N(0, g)."""
    covariance = residual_variance * np.eye(len(y)) + sum(z @ g @ z.T for z, g in terms)
    precision = np.linalg.inv(covariance)
    coefficient_covariance = np.linalg.inv(x.T @ precision @ x)
    projection = precision - precision @ x @ coefficient_covariance @ x.T @ precision
    deviance = len(y) * np.log(2 * np.pi) + np.linalg.slogdet(covariance)[1] + y @ projection @ y
    if reml:
        deviance -= np.linalg.slogdet(2 * np.pi * coefficient_covariance)[1]
    error_covariances = [g - g @ z.T @ projection @ z @ g for z, g in terms]
    return DenseSolution(
        log_likelihood=-deviance / 2,
        coefficients=coefficient_covariance @ x.T @ precision @ y,
        coefficient_covariance=coefficient_covariance,
        effects=[g @ z.T @ projection @ y for z, g in terms],
        effect_errors=[np.sqrt(np.abs(matrix.diagonal())) for matrix in error_covariances],
    )


def build_dense_terms(fit, table):
    """Return the design matrix and the covariance of all effects, for each random term."""
    terms = []
    for title, effects in fit.tables.items():
        if title.startswith("Effects of "):
            name = title.removeprefix("Effects of ")
            labels = table[name.split(":")].astype(str).agg(":".join, axis=1).to_numpy()
            is_member = labels[:, None] == effects[name].to_numpy()
            predictors = table.assign(Intercept=1.0)[effects.columns[1:]].to_numpy()
            z = np.where(is_member[:, :, None], predictors[:, None, :], 0.0).reshape(len(table), -1)
            terms.append((z, np.kron(np.eye(len(effects)), fit.params[f"covariance_{name}"])))
    return terms


def compute_relationship_matrix(pedigree):
    """Apply the tabular method to a pedigree in which parents precede their offspring."""
    count = len(pedigree)
    indices = {individual: index for index, individual in enumerate(pedigree.id)}
    matrix = np.zeros((count + 1, count + 1))  # The last index is the unknown parent.
    for index, (sire, dam) in enumerate(zip(pedigree.sire, pedigree.dam, strict=True)):
        sire_index = indices.get(sire, count)
        dam_index = indices.get(dam, count)
        matrix[index, :index] = (matrix[sire_index, :index] + matrix[dam_index, :index]) / 2
        matrix[:index, index] = matrix[index, :index]
        matrix[index, index] = 1 + matrix[sire_index, dam_index] / 2
    return pd.DataFrame(matrix[:count, :count], pedigree.id, pedigree.id)


@pytest.mark.parametrize("method", ["ML", "REML"])
@pytest.mark.parametrize("name", ["dyestuff", "dyestuff2", "penicillin", "sleepstudy"])
def test_fit_matches_lme4(name, method):
    table, reference = load_reference(f"lmm_{name}")
    fit = em.fit(em.MixedModel(reference["formula"], reml=method == "REML"), table)
    expected = reference["fits"][method]
    assert fit.log_likelihood == pytest.approx(expected["loglik"], abs=1e-6)
    assert fit.n_params == expected["n_params"]
    estimates = expected["estimates"]
    errors = fit.standard_errors()
    np.testing.assert_allclose(fit.params.coefficients, estimates["fixed"], 1e-6)
    np.testing.assert_allclose(fit.params.residual_variance, estimates["residual_variance"], 1e-4)
    np.testing.assert_allclose(errors.coefficients, expected["standard_errors"]["fixed"], 1e-4)
    for group, covariance in estimates["random_covariances"].items():
        np.testing.assert_allclose(fit.params[f"covariance_{group}"], covariance, 1e-3)
        effects = fit.tables[f"Effects of {group}"].set_index(group)
        blups = expected["blups"][group]
        np.testing.assert_allclose(effects.loc[blups["levels"]], blups["values"], 1e-3, 1e-4)


@pytest.mark.parametrize("formula", FORMULAS)
@settings(max_examples=4, deadline=None, derandomize=True)
@given(seed=st.integers(0, 1000), reml=st.booleans())
def test_fit_matches_dense_algebra_and_is_a_local_maximum(formula, seed, reml):
    table = draw_pupils(300, seed)
    fit = em.fit(em.MixedModel(formula, reml), table)
    y = table.y.to_numpy()
    x = np.c_[np.ones(len(table)), table.x]
    terms = build_dense_terms(fit, table)
    expected = solve_dense_model(y, x, terms, fit.params.residual_variance, reml)
    assert fit.log_likelihood == pytest.approx(expected.log_likelihood, abs=1e-8)
    np.testing.assert_allclose(fit.params.coefficients, expected.coefficients, 1e-8)

    errors = fit.standard_errors()
    expected_errors = np.sqrt(expected.coefficient_covariance.diagonal())
    np.testing.assert_allclose(errors.coefficients, expected_errors, 1e-8)
    names = [name for name in fit.params if name.startswith("effects")]
    for name, effects, effect_errors in zip(
        names, expected.effects, expected.effect_errors, strict=True
    ):
        np.testing.assert_allclose(fit.params[name].ravel(), effects, atol=1e-7)
        np.testing.assert_allclose(errors[name].ravel(), effect_errors, atol=1e-6)

    random_part = sum(z @ effects for (z, _), effects in zip(terms, expected.effects, strict=True))
    expected_predictions = x @ expected.coefficients + random_part
    np.testing.assert_allclose(fit.predict(table), expected_predictions, atol=1e-6)

    for index, (z, g) in enumerate(terms):
        for perturbed_covariance in (0.98 * g, 1.02 * g, g + 1e-3 * np.eye(len(g))):
            perturbed_terms = [*terms[:index], (z, perturbed_covariance), *terms[index + 1 :]]
            perturbed = solve_dense_model(y, x, perturbed_terms, fit.params.residual_variance, reml)
            assert perturbed.log_likelihood < expected.log_likelihood + 1e-6


@pytest.mark.parametrize("reml", [False, True])
@pytest.mark.parametrize("formula", FORMULAS)
def test_px_em_step_never_lowers_likelihood(formula, reml):
    assert is_nondecreasing(run_plain_em(em.MixedModel(formula, reml), draw_pupils(), 30).history)


def test_variance_errors_match_closed_form_of_balanced_design():
    table, _ = load_reference("lmm_dyestuff")
    fit = em.fit(em.MixedModel("Yield ~ (1 | Batch)", reml=True), table)
    within_mean_square = fit.params.residual_variance
    between_mean_square = within_mean_square + 5 * fit.params.covariance_Batch[0, 0]
    errors = fit.standard_errors()
    assert errors.residual_variance == pytest.approx(within_mean_square * np.sqrt(2 / 24), 1e-4)
    expected = np.sqrt(2 * between_mean_square**2 / 5 + 2 * within_mean_square**2 / 24) / 5
    assert errors.covariance_Batch[0, 0] == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize("reml", [False, True])
@pytest.mark.parametrize("setting", ["pedigree", "relationship"])
def test_heritability_and_breeding_values_match_dense_algebra_with_inbreeding(setting, reml):
    records, pedigree = draw_herd()
    relationship = compute_relationship_matrix(pedigree)
    assert relationship.to_numpy().diagonal().max() > 1.1
    reordered = {
        "pedigree": pedigree.sample(frac=1, random_state=0),
        "relationship": relationship.iloc[::-1],
    }
    model = em.MixedModel("y ~ x + (1 | animal)", reml, **{setting: reordered[setting]})
    fit = em.fit(model, records)
    y = records.y.to_numpy()
    x = np.c_[np.ones(len(records)), records.x]
    z = (records.animal.to_numpy()[:, None] == pedigree.id.to_numpy()).astype(float)

    def solve_at(log_variances):
        genetic_variance, residual_variance = np.exp(log_variances)
        terms = [(z, genetic_variance * relationship.to_numpy())]
        return solve_dense_model(y, x, terms, residual_variance, reml)

    optimum = minimize(
        lambda point: -solve_at(point).log_likelihood, [0, 0], method="Nelder-Mead", tol=1e-7
    )
    variances = np.exp(optimum.x)
    assert fit.log_likelihood == pytest.approx(-optimum.fun, abs=1e-6)
    assert fit.params.heritability == pytest.approx(variances[0] / variances.sum(), abs=1e-4)
    breeding_values = fit.tables["Effects of animal"].set_index("animal").Intercept
    [expected_values] = solve_at(optimum.x).effects
    np.testing.assert_allclose(breeding_values[pedigree.id], expected_values, atol=1e-4)
    assert 0 < fit.standard_errors().heritability < 0.3
    loaded = em.Fit.from_json(fit.to_json())
    assert loaded.model == fit.model
    assert loaded.params == fit.params


def test_singular_relationship_matrix_is_fitted():
    rng = np.random.default_rng(0)
    markers = rng.normal(size=(120, 40)) / np.sqrt(40)
    y = markers @ rng.normal(size=40) + rng.normal(size=120)
    model = em.MixedModel("y ~ (1 | id)", relationship=pd.DataFrame(markers @ markers.T))
    fit = em.fit(model, pd.DataFrame({"id": range(120), "y": y}))
    terms = [(markers, fit.params.covariance_id[0, 0] * np.eye(40))]
    expected = solve_dense_model(y, np.ones((120, 1)), terms, fit.params.residual_variance, False)
    assert fit.log_likelihood == pytest.approx(expected.log_likelihood, abs=1e-3)


def test_weights_equal_repeated_rows_and_missing_responses_are_ignored():
    table = draw_pupils()
    model = em.MixedModel(CROSSED_FORMULA, reml=True)
    counts = np.random.default_rng(0).integers(0, 3, len(table))
    repeated = table.loc[table.index.repeat(counts)]
    padded = pd.concat([repeated, table.assign(y=np.nan)])
    fits = [em.fit(model, table, weights=counts), em.fit(model, repeated), em.fit(model, padded)]
    assert np.ptp([fit.log_likelihood for fit in fits]) < 1e-6


def test_fit_is_invariant_to_offsets_and_units():
    table = draw_pupils()
    model = em.MixedModel(SLOPE_FORMULA)
    rescaled = table.assign(x=1.7e9 + 1e7 * table.x, y=1e9 + table.y)
    expected = em.fit(model, table)
    fit = em.fit(model, rescaled)
    assert fit.log_likelihood == pytest.approx(expected.log_likelihood, abs=1e-4)
    np.testing.assert_allclose(fit.predict(rescaled) - 1e9, expected.predict(table), atol=1e-3)


def test_start_with_zero_variance_reaches_optimum():
    table, reference = load_reference("lmm_dyestuff")
    boundary_table, _ = load_reference("lmm_dyestuff2")
    model = em.MixedModel(reference["formula"])
    fit = em.fit(model, table, start=em.fit(model, boundary_table))
    assert fit.log_likelihood == pytest.approx(reference["fits"]["ML"]["loglik"], abs=1e-6)


def test_new_groups_have_zero_effects_and_are_counted():
    fit = em.fit(em.MixedModel(NESTED_FORMULA), draw_pupils())
    rows = pd.DataFrame({"x": 1.0, "school": [3, 3, 999], "class": ["a", "new", "a"]})
    scored = fit.transform(rows)
    assert scored.new_groups.tolist() == [0, 1, 2]
    effects = np.array(scored.effects.tolist())
    assert (effects != 0).tolist() == [[True, True], [True, False], [False, False]]
    expected = fit.params.coefficients.sum() + effects.sum(axis=1)
    np.testing.assert_allclose(scored.prediction, expected)


def test_selection_compares_reml_fits_only_with_equal_fixed_terms():
    table = draw_pupils()
    intercept_model = em.MixedModel("y ~ x + (1 | school)", reml=True)
    slope_model = em.MixedModel(SLOPE_FORMULA, reml=True)
    assert em.select([intercept_model, slope_model], table).best.model == slope_model
    with pytest.raises(em.SettingError, match="REML fits of the same fixed terms"):
        em.select([slope_model, em.MixedModel("y ~ (x | school)", reml=True)], table)


def test_groups_across_blocks_and_partitions_match_local_fit_on_spark(spark):
    table = draw_pupils(150_000, schools=2000)
    model = em.MixedModel(COMBINED_FORMULA, reml=True)
    expected = em.fit(model, table)
    fit = em.fit(model, to_spark(spark, table, 3), distributed=True)
    assert fit.log_likelihood == pytest.approx(expected.log_likelihood, abs=1e-3)
    np.testing.assert_allclose(fit.predict(table), expected.predict(table), atol=1e-3)


def test_too_many_crossed_effects_raise_data_error(monkeypatch):
    monkeypatch.setattr(elimination, "MAX_DENSE_UNKNOWNS", 5)
    with pytest.raises(em.DataError, match="too many or too densely coupled"):
        em.fit(em.MixedModel("y ~ (1 | year) + (1 | school)"), draw_pupils())


@pytest.mark.parametrize(
    ("formula", "column_overrides", "message"),
    [
        ("y ~ x", {}, "needs a random term"),
        ("y ~ x * (1 | school)", {}, "must be like"),
        ("y ~ y + (1 | school)", {}, r'"y ~ y \+ \(1 \| school\)" has "y" on both sides'),
        ("y ~ (1 | log(school))", {}, "only names of columns"),
        ("y ~ (1 | school) + (x | school)", {}, 'the effect "Intercept" twice'),
        ("y ~ (1 | nobody)", {}, 'no column "nobody"'),
        ("y ~ (1 | school)", {"school": 1}, "a single group"),
        ("y ~ (1 | school)", {"school": lambda t: t.index}, "its variance and the residual's"),
        ("y ~ (w | school)", {"w": 2.0}, "are collinear"),
        ("y ~ (1 | school)", {"school": lambda t: t.school.mask(t.index < 2)}, "null in 2 rows"),
        ("y ~ x + (1 | school)", {"y": lambda t: 2 * t.x}, "exactly"),
        ("y ~ x + (1 | school)", {"y": lambda t: t.x + np.sin(t.school)}, "almost exactly"),
    ],
)
def test_invalid_formula_or_data_raises_error(formula, column_overrides, message):
    with pytest.raises(em.SparkEmError, match=message):
        em.fit(em.MixedModel(formula), draw_pupils().assign(**column_overrides))


@pytest.mark.parametrize(
    ("pedigree", "message"),
    [
        ([(1, 2, 0), (2, 1, 0)], "is its own ancestor"),
        ([(1, 2, 3), (1, 2, 4)], 'gives "1" two different pairs'),
        ([(1, "x", "x")], '"x" is both parents of "1"'),
        ([(1, 2)], "three columns"),
        ({"sire": [1], "calf": [2], "cow": [3]}, "three columns"),
        ({"id": [], "sire": [], "dam": []}, "has no rows"),
        ([(1, None, None)], 'column "school" holds "0", "10"'),
    ],
)
def test_invalid_pedigree_raises_error(pedigree, message):
    with pytest.raises(em.SparkEmError, match=message):
        em.fit(em.MixedModel("y ~ (1 | school)", pedigree=pedigree), draw_pupils())


def test_pedigree_columns_are_matched_by_name():
    _, pedigree = draw_herd()
    reordered = pedigree[["dam", "id", "sire"]].rename(columns={"id": "lamb"})
    renamed = pedigree.set_axis(["Animal", "Father ID", "mother_id"], axis=1)
    extended = renamed.assign(born=2020).iloc[:, ::-1]
    padded = " " + pedigree
    expected = em.MixedModel("y ~ (1 | animal)", pedigree=pedigree)
    for variant in (reordered, extended, padded):
        assert em.MixedModel("y ~ (1 | animal)", pedigree=variant) == expected


@pytest.mark.parametrize("unknown", ["", "nan", "-1", "-999.0", "0.0", "Unknown"])
def test_parent_ids_formatted_as_floats_match_integer_ids(unknown):
    integer_rows = [(1, None, None), (2, 1, None), (3, 2, 9)]
    float_rows = [("1", unknown, unknown), ("2", "1.0", unknown), ("3", "2.0", "9.0")]
    expected = em.MixedModel("y ~ (1 | a)", pedigree=integer_rows)
    assert em.MixedModel("y ~ (1 | a)", pedigree=float_rows) == expected


def test_operations_that_need_independent_rows_raise_setting_error():
    table = draw_pupils()
    fit = em.fit(em.MixedModel(SLOPE_FORMULA), table)
    for operation in (
        fit.bootstrap,
        lambda: fit.update(table),
        lambda: em.select([fit.model], table, "holdout"),
        lambda: em.fit(fit.model, table, algorithm=em.OnlineEM()),
    ):
        with pytest.raises(em.SettingError, match="independent rows"):
            operation()
