"""`em.check_model`: the properties that every model must have, tested on some of its data."""

import functools
import warnings
from collections.abc import Callable

import numpy as np
lazy from scipy.stats import chi2

from spark_em.api.fitting import fit
from spark_em.api.result import Fit
from spark_em.core.blocks import Block, concatenate_blocks
from spark_em.core.errors import ContractError, ConvergenceWarning
from spark_em.core.model import BoundModel, ModelSettings
from spark_em.core.records import Params, Statistics
from spark_em.data.binding import bind_settings, create_source, list_input_columns
from spark_em.data.table_types import LocalTable
from spark_em.fitting.loading import load_data
from spark_em.fitting.plan import Plan
from spark_em.fitting.strategies import select_strategy
from spark_em.models.catalogue import MODELS
from spark_em.optimizers.plain import PlainEM
from spark_em.optimizers.problem import Point, Problem

#: Relative tolerances for sums that differ only in their order of summation.
_STATISTICS_TOLERANCE = 1e-9
_LIKELIHOOD_TOLERANCE = 1e-10
_MONOTONICITY_TOLERANCE = 1e-11
#: Enough for a wrong M step to show, and quick for any model.
_PLAIN_EM_PASSES = 25
#: The step of the central difference as a fraction of the EM step, and its relative tolerance.
_DIFFERENCE_STEP = 1e-4
#: The absolute tolerance of that difference, in rounding errors of the objective.
_DIFFERENCE_ROUNDING_ERRORS = 200
#: A bias of a few percent of a row's standard deviation is significant with so many rows.
_DRAWN_ROW_COUNT = 20_000
_DRAWN_SEQUENCE_LENGTH = 50
#: The probability that a correct model fails the test of its draws.
_SIGNIFICANCE_LEVEL = 1e-6


def check_model(model: ModelSettings, data: LocalTable) -> list[str]:
    """Test a model against the engine's contract, on a small table in memory.

    Returns:
        The properties that were checked.

    Raises:
        ContractError: It names the property that does not hold.
    """
    source = create_source(model, data)
    with source.pin_rows(list_input_columns([model], source), keep_partitions=False):
        binding = bind_settings(model, source)
        with load_data(source, binding.layout, "check") as summary:
            problem = Plan(model, binding.model).build_problem(summary)
    rows = summary.sample.rows
    params = next(problem.model.starts(summary.sample, np.random.default_rng(0), {}))
    point = _evaluate_point(problem, params, rows)
    has_independent_rows = select_strategy(binding.model).has_independent_rows
    can_draw = type(binding.model).draw is not BoundModel.draw
    fit_once = functools.cache(lambda: fit(model, data))

    checks: dict[str, Callable[[], bool]] = {}
    if has_independent_rows:
        checks |= {
            "statistics add over any split of the rows": lambda: _is_additive(point, rows),
            "a weight counts as repeated rows": lambda: _has_frequency_weights(point, rows),
            "log densities add up to the log-likelihood": lambda: _has_matching_scores(point, rows),
        }
    checks["plain EM never lowers the objective"] = lambda: _is_monotone(model, data)
    checks["it is the same after saving"] = lambda: _survives_round_trip(fit_once())
    if problem.has_gradient:
        checks["the gradient is the slope of the objective"] = lambda: _has_correct_gradient(
            point, rows
        )
    if can_draw and has_independent_rows:
        checks["it recovers the parameters that it drew from"] = lambda: _recovers_params(
            fit_once()
        )

    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        for description, is_satisfied in checks.items():
            if not is_satisfied():
                raise ContractError(f"it does not hold for {model!r} that {description}")
    return list(checks)


def _evaluate_point(problem: Problem, params: Params, rows: Block) -> Point:
    return Point(problem, params, problem.model.e_step(params, rows))


def _are_statistics_close(actual: Statistics, expected: Statistics) -> bool:
    return all(
        np.allclose(
            actual[name],
            value,
            rtol=_STATISTICS_TOLERANCE,
            atol=_STATISTICS_TOLERANCE * (1 + np.abs(value).max()),
        )
        for name, value in expected.items()
    )


def _is_additive(point: Point, rows: Block) -> bool:
    subsets = np.split(np.random.default_rng(0).permutation(len(rows)), [1, 3])
    model = point.problem.model
    first, *rest = (model.e_step(point.params, rows[subset]) for subset in subsets if len(subset))
    return _are_statistics_close(sum(rest, first), point.stats)


def _has_frequency_weights(point: Point, rows: Block) -> bool:
    duplicated = np.arange(0, len(rows), 2)
    weights = rows.weights.copy()
    weights[duplicated] *= 2
    model = point.problem.model
    weighted = model.e_step(point.params, rows.with_weights(weights))
    repeated = model.e_step(point.params, concatenate_blocks([rows, rows[duplicated]]))
    return _are_statistics_close(weighted, repeated)


def _has_matching_scores(point: Point, rows: Block) -> bool:
    model = point.problem.likelihood_model
    log_densities = model.score(point.params, rows, ["log_density"])["log_density"]
    total = log_densities @ rows.flatten_steps().weights
    expected = model.e_step(point.params, rows).log_likelihood
    return bool(np.isclose(total, expected, rtol=_LIKELIHOOD_TOLERANCE))


def _is_monotone(model: ModelSettings, data: LocalTable) -> bool:
    result = fit(model, data, algorithm=PlainEM(), max_passes=_PLAIN_EM_PASSES, tol=0, seed=1)
    tolerances = _MONOTONICITY_TOLERANCE * (1 + np.abs(result.history[1:]))
    return bool((np.diff(result.history) >= -tolerances).all())


def _survives_round_trip(result: Fit) -> bool:
    text = result.to_json()
    settings_class = MODELS.get(result.model.kind, type(result.model))
    return Fit.from_json(text, settings_class).to_json() == text


def _has_correct_gradient(point: Point, rows: Block) -> bool:
    """Compare with a central difference along each parameter's part of the EM step."""
    problem = point.problem
    params = point.params
    for name in params:
        direction = params.replace(**{name: point.em_update[name]}).flatten() - point.vector
        upper, lower = (
            _evaluate_point(problem, problem.move_params(params, step * direction) or params, rows)
            for step in (_DIFFERENCE_STEP, -_DIFFERENCE_STEP)
        )
        predicted = point.gradient @ (upper.vector - lower.vector) * problem.weight
        actual = upper.objective - lower.objective
        rounding = _DIFFERENCE_ROUNDING_ERRORS * point.rounding_error
        if not np.isclose(predicted, actual, rtol=_DIFFERENCE_STEP, atol=rounding):
            return False
    return True


def _recovers_params(truth: Fit) -> bool:
    """Run a likelihood-ratio test of the parameters on rows that were drawn from them."""
    sequences = truth.record.layout.sequences
    has_ids = sequences is not None and sequences.id_column is not None
    length = _DRAWN_SEQUENCE_LENGTH if has_ids else None
    rows = truth.sample(_DRAWN_ROW_COUNT, seed=1, length=length)
    gain = fit(truth.model, rows, start=truth).log_likelihood - truth.log_density(rows).sum()
    return bool(2 * gain < chi2.isf(_SIGNIFICANCE_LEVEL, truth.n_params))
