"""The properties that every model must have."""

import pickle
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from scipy.stats import poisson

import spark_em as em
from spark_em.core.model import BoundModel, PreparedModel, ReducedModel
from spark_em.data.binding import bind_settings, create_source
from spark_em.fitting.loading import load_data
from spark_em.fitting.plan import Plan
from spark_em.models.catalogue import MODELS
from tests.models.cases import CASES, CUSTOMERS, GAUSSIAN_CASES, SEQUENCE_CASES, SPECIAL_CASES
from tests.support import assert_params_close, run_plain_em

ALL_CASES = CASES | SEQUENCE_CASES | SPECIAL_CASES
INDEPENDENT_ROW_CASES = {
    name: (model, rows)
    for name, (model, rows) in ALL_CASES.items()
    if not isinstance(model, em.MixedModel)
}
NON_GAUSSIAN_CASES = {name: case for name, case in ALL_CASES.items() if name not in GAUSSIAN_CASES}
#: In these the rows are too few, the model is misspecified, or a prior affects the estimate.
NON_ASYMPTOTIC_NAMES = {
    "sparse counts",
    "censored",
    "markov with laplace emissions",
    "3PL",
    "tomography",
    *(name for name in ALL_CASES if "with missing values" in name),
}
BOOTSTRAP_CASES = {
    name: case
    for name, case in NON_GAUSSIAN_CASES.items()
    if name in INDEPENDENT_ROW_CASES and name not in NON_ASYMPTOTIC_NAMES
}


def parametrize_cases(cases):
    return pytest.mark.parametrize(("model", "rows"), list(cases.values()), ids=list(cases))


def take_rows(rows, indices):
    return rows.iloc[indices] if isinstance(rows, pd.DataFrame) else rows[indices]


def test_cases_cover_every_model():
    assert {type(model) for model, _ in ALL_CASES.values()} == set(MODELS.values())


def test_model_has_at_most_15_public_members():
    public_names = [name for name in dir(em.Model) if not name.startswith("_")]
    assert len(public_names) <= 15, public_names


@parametrize_cases(ALL_CASES)
def test_bound_and_prepared_models_are_not_settings(model, rows):
    source = create_source(model, rows)
    binding = bind_settings(model, source)
    with load_data(source, binding.layout, "test") as summary:
        prepared = Plan(model, binding.model).build_problem(summary).model
    assert not isinstance(model, BoundModel)
    assert isinstance(binding.model, BoundModel)
    assert isinstance(prepared, PreparedModel)
    assert isinstance(binding.model, ReducedModel) == isinstance(model, em.MixedModel)
    for state in (binding.model, prepared):
        assert type(state) is not type(model)
        # A bound grammar is `fit.model`, because `fit.model.text` needs its words.
        assert isinstance(state, em.ModelSettings) == isinstance(model, em.Grammar)


@parametrize_cases(ALL_CASES)
def test_check_model_passes(model, rows):
    min_check_count = 3 if isinstance(model, em.MixedModel) else 6
    assert len(em.check_model(model, rows)) >= min_check_count


@parametrize_cases(CASES)
def test_weights_equal_repeated_rows(model, rows):
    counts = np.random.default_rng(0).integers(0, 4, rows.shape[0])
    weighted = em.fit(model, rows, weights=counts)
    repeated = em.fit(model, take_rows(rows, np.repeat(np.arange(len(counts)), counts)))
    assert_params_close(weighted.params, repeated.params, 1e-10)
    assert weighted.bic == pytest.approx(repeated.bic, rel=1e-12)


@parametrize_cases(INDEPENDENT_ROW_CASES)
def test_log_likelihood_matches_reported_parameters(model, rows):
    for fit in (em.fit(model, rows), run_plain_em(model, rows, 2)):
        assert fit.log_likelihood == pytest.approx(fit.log_density(rows).sum(), rel=1e-12)


@parametrize_cases(GAUSSIAN_CASES)
def test_refit_to_simulated_rows_recovers_parameters(model, rows):
    fit = em.fit(model, rows)
    refit = em.fit(model, fit.sample(100_000, seed=1), start=fit)
    expected = {name: value for name, value in fit.params.items() if name != "counts"}
    assert_params_close(refit.params, expected, 0.05)


@parametrize_cases(ALL_CASES)
def test_fit_is_unchanged_by_saving_and_pickling(model, rows, tmp_path):
    fit = em.fit(model, rows)
    fit.save(tmp_path)
    for restored in (em.load(tmp_path), pickle.loads(pickle.dumps(fit))):
        assert restored.model == fit.model
        assert restored.params == fit.params
        assert restored.summary() == fit.summary()
        np.testing.assert_array_equal(restored.history, fit.history)
        np.testing.assert_array_equal(restored.log_density(rows), fit.log_density(rows))


@parametrize_cases(NON_GAUSSIAN_CASES)
def test_fit_with_fixed_parameter_reaches_constrained_optimum(model, rows):
    fit = em.fit(model, rows)
    unconverged_params = run_plain_em(model, rows, 1).params
    for name, free_count in fit.record.space.count_free_parameters().items():
        if not free_count:
            continue
        fixed_value = (unconverged_params[name] + 9 * fit.params[name]) / 10
        constrained = em.fit(model, rows, start=fit, fixed={name: fixed_value})
        continued = run_plain_em(model, rows, 5, start=constrained, fixed=name)
        assert continued.history[-1] == pytest.approx(constrained.history[-1], abs=1e-5), name
        assert constrained.history[-1] <= fit.history[-1] + 1e-5


@parametrize_cases(BOOTSTRAP_CASES)
def test_standard_errors_agree_with_bootstrap(model, rows):
    fit = em.fit(model, rows)
    standard_errors = fit.standard_errors()
    bootstrap_errors = fit.bootstrap(60).standard_errors()
    assert standard_errors.keys() == fit.params.keys() - {"unparsed"}
    for name, values in standard_errors.items():
        is_free = np.asarray(values) > 0
        if is_free.any():
            ratios = np.asarray(bootstrap_errors[name])[is_free] / np.asarray(values)[is_free]
            assert 0.6 < np.median(ratios) < 1.6, name


@dataclass(frozen=True)
class FaultyPoisson(em.Model):
    """One Poisson distribution, with the defect that `fault` names."""

    fault: str | None = None

    def constraints(self, width):
        return {"rate": em.Positive()}

    def starts(self, sample, rng, initial_params):
        mean = np.average(sample.rows.values[0], weights=sample.rows.weights)
        yield em.Params(rate=1.1 * mean)

    def e_step(self, params, block):
        weights = np.ones(len(block)) if self.fault == "weights" else block.weights
        offset = 1 if self.fault == "additivity" else 0
        return em.Statistics(
            log_likelihood=weights @ poisson.logpmf(block.values[0], params.rate),
            total_weight=weights.sum(),
            total=weights @ block.values[0] + offset,
        )

    def m_step(self, stats, params):
        factor = 1.5 if self.fault == "m_step" else 1
        return em.Params(rate=factor * stats.total / stats.total_weight)

    def gradient(self, stats, params):
        factor = 1.1 if self.fault == "gradient" else 1
        return em.Params(rate=factor * (stats.total / params.rate - stats.total_weight))

    def score(self, params, block, outputs):
        rate = params.rate + 1 if self.fault == "score" else params.rate
        return {"log_density": poisson.logpmf(block.values[0], rate)}

    def draw(self, params, rows, rng):
        factor = 1.05 if self.fault == "draw" else 1
        rows.values[0] = rng.poisson(factor * params.rate, len(rows))


def test_check_model_accepts_model_without_fault():
    assert len(em.check_model(FaultyPoisson(), CUSTOMERS[["visits"]])) == 7


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("additivity", "statistics add"),
        ("weights", "a weight counts"),
        ("score", "log densities"),
        ("m_step", "never lowers"),
        ("gradient", "the gradient"),
        ("draw", "drew"),
    ],
)
def test_check_model_detects_fault(fault, message):
    with pytest.raises(em.ContractError, match=f"that .*{message}"):
        em.check_model(FaultyPoisson(fault), CUSTOMERS[["visits"]])


def test_step_defined_on_a_settings_class_is_rejected():
    with pytest.raises(TypeError, match="e_step would never be called"):
        type("Custom", (em.GeneticLinkage,), {"e_step": lambda self, params, block: None})
