"""Binomial and Bernoulli columns. The M step is the weighted proportion of successes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from spark_em.core.arrays import Array, Integers
from spark_em.core.blocks import Block
from spark_em.core.constraints import Probability
from spark_em.core.errors import DataError, SettingError
from spark_em.core.fields import Field
from spark_em.core.probabilities import (
    MIN_PROBABILITY,
    PSEUDO_COUNT,
    compute_log,
    divide_by_weights,
)
from spark_em.core.records import Params, Statistics
from spark_em.core.schema import ColumnUsage, Schema, build_column_usage
from spark_em.core.settings import assign_setting, declare_setting, validate_integer
from spark_em.core.space import ParameterSpace
from spark_em.core.tables import Table, build_component_table
from spark_em.core.validation import ValidationErrors
from spark_em.families.base import ColumnFamily, Features, GetProportions, PreparedFamily
from spark_em.families.capabilities import FiniteVariable
from spark_em.families.natural_form import NaturalFormFamily, NaturalParams
from spark_em.families.sort_keys import round_sort_keys
from spark_em.families.supports import find_invalid_counts
from spark_em.kernels.products import sum_log_factorials

#: The offset of Anscombe's variance-stabilizing arcsine transform.
_ANSCOMBE_OFFSET = 3 / 8
#: Smoothing assumes this many trials in a row, so that it leaves a well-estimated low rate alone.
_SMOOTHING_TRIAL_COUNT = 1000


@dataclass(frozen=True)
class Binomial(ColumnFamily):
    """Counts of successes, independent given the component. Parameters: `probabilities` (k, d).

    Args:
        columns: The numbers of successes.
        trials: A whole number, or the column that holds it, or one column for each of `columns`.
    """

    kind: ClassVar[str] = "binomial"

    trials: int | str | Sequence[str] = declare_setting(
        "a number, a column, or a column for each", None
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        assign_setting(self, "trials", _validate_trials(self.trials, len(self.columns or ())))

    @property
    def predictors(self) -> Sequence[str]:
        match self.trials:
            case int():
                return ()
            case str():
                return (self.trials,)
        return tuple(dict.fromkeys(self.trials))

    def describe_columns(self) -> ColumnUsage:
        return build_column_usage([*self.columns, *self.predictors] if self.columns else None)

    def select_fields(self, schema: Schema) -> tuple[Field, ...]:
        names = [name for name in self.columns or schema.names if name not in self.predictors]
        fields = tuple(map(schema.describe_numeric, [*names, *self.predictors]))
        scalar_fields = fields if isinstance(self.trials, tuple) else fields[len(names) :]
        for field in scalar_fields:
            if field.length is not None:
                raise DataError(
                    f'column "{field.name}" holds vectors, but trials={self.trials!r} needs '
                    "single numbers"
                )
        return fields

    def bind(self, fields: tuple[Field, ...]) -> PreparedBinomial:
        match self.trials:
            case int():
                return PreparedBinomial(self, fields, self.trials)
            case str():
                return PreparedBinomial(self, fields, [0])
        return PreparedBinomial(self, fields, list(map(self.predictors.index, self.trials)))


@dataclass(frozen=True)
class Bernoulli(ColumnFamily):
    """Columns of 0 and 1, or booleans. Parameters: `probabilities` (k, d) of a 1."""

    kind: ClassVar[str] = "bernoulli"

    def bind(self, fields: tuple[Field, ...]) -> PreparedBinomial:
        return PreparedBinomial(self, fields, 1)


@dataclass(frozen=True, eq=False)
class PreparedBinomial(NaturalFormFamily, PreparedFamily[Array]):
    """A row holds the d counts of successes, then any columns of trials.

    Attributes:
        trials: The number of trials; or indices among the columns of trials, one for all counts or
            one for each. With columns, T(x) is the successes and the failures.
    """

    trials: int | list[int]

    @property
    def _success_width(self) -> int:
        return self.width - len(self.settings.predictors)

    def build_space(self, component_count: int, get_proportions: GetProportions) -> ParameterSpace:
        shape = (component_count, self._success_width)
        return ParameterSpace({"probabilities": Probability(shape)})

    def check(self, block: Block, errors: ValidationErrors) -> None:
        successes, trials = self._split_values(block.values)
        if self.trials == 1:
            hint = "a Bernoulli value is 0 or 1; for other codes use Categorical"
        else:
            maximum = self.trials if isinstance(self.trials, int) else "its trials"
            hint = f"a binomial count is a whole number from 0 to {maximum}"
        is_invalid = find_invalid_counts(successes) | (successes > trials)
        errors.add_invalid_values(self.feature_names, successes, is_invalid, hint)

        if trial_names := self.settings.predictors:
            columns = block.values[len(successes) :]
            hint = "trials are a whole number, 0 or more"
            errors.add_invalid_values(trial_names, columns, find_invalid_counts(columns), hint)
            lacks_trials = np.isnan(trials) & ~np.isnan(successes)
            hint = "its trials are missing there"
            errors.add_invalid_values(self.feature_names, successes, lacks_trials, hint)

    def compute_natural_params(self, params: Params) -> NaturalParams:
        log_success = compute_log(params.probabilities)
        log_failure = compute_log(1 - params.probabilities)
        if isinstance(self.trials, int):
            return NaturalParams(self.trials * log_failure, log_success - log_failure)
        return NaturalParams(np.zeros(log_failure.shape), np.hstack([log_success, log_failure]))

    def compute_sufficient_statistics(self, values: Array) -> Array:
        if isinstance(self.trials, int):
            return values
        successes, trials = self._split_values(values)
        return np.vstack([successes, trials - successes])

    def compute_log_base_measure(self, values: Array) -> Array | None:
        if self.trials == 1:
            return None
        successes, trials = self._split_values(values)
        failures = trials - successes
        log_denominators = sum_log_factorials(successes) + sum_log_factorials(failures)
        # Unlike `trials`, the sum is NaN wherever the count is missing.
        return sum_log_factorials(successes + failures) - log_denominators

    def list_finite_variables(self, rows: Block) -> list[FiniteVariable]:
        successes, trials = self._split_values(rows.values)
        max_trials = np.broadcast_to(np.nan_to_num(trials), successes.shape).max(axis=1)
        return [FiniteVariable(2, int(count)) for count in max_trials]

    def count_outcomes(self, stats: Statistics) -> tuple[Array, Array]:
        """Return the expected numbers of successes and of failures, each (k, d)."""
        if isinstance(self.trials, int):
            return stats.sums, np.maximum(self.trials * stats.observed_counts - stats.sums, 0)
        d = self._success_width
        return stats.sums[:, :d], stats.sums[:, d:]

    def m_step(self, stats: Statistics, params: Params) -> dict[str, Array]:
        successes, failures = self.count_outcomes(stats)
        probabilities = divide_by_weights(successes, successes + failures, params.probabilities)
        return {"probabilities": np.clip(probabilities, MIN_PROBABILITY, 1 - MIN_PROBABILITY)}

    def compute_gradient(self, stats: Statistics, params: Params) -> dict[str, Array]:
        successes, failures = self.count_outcomes(stats)
        probabilities = np.clip(params.probabilities, MIN_PROBABILITY, 1 - MIN_PROBABILITY)
        return {"probabilities": successes / probabilities - failures / (1 - probabilities)}

    def estimate_initial_params(self, block: Block, weights: Array) -> dict[str, Array]:
        return {"probabilities": np.full((len(weights), self._success_width), 0.5)}

    def compute_features(self, block: Block) -> Features:
        successes, trials = self._split_values(block.values)
        proportions = (successes + _ANSCOMBE_OFFSET) / (trials + 2 * _ANSCOMBE_OFFSET)
        return Features(np.arcsin(np.sqrt(proportions)), np.ones(len(successes)))

    def smooth_params(self, params: Params, row_counts: Array) -> Params:
        floors = PSEUDO_COUNT / (row_counts[:, None] + 1)
        if self.trials != 1:
            floors *= 1 / _SMOOTHING_TRIAL_COUNT
        return params.replace(probabilities=np.clip(params.probabilities, floors, 1 - floors))

    def compute_sort_keys(self, params: Params) -> Array:
        return round_sort_keys(params.probabilities)

    def describe_params(self, params: Params) -> list[Table]:
        names = self.feature_names[: self._success_width]
        return [build_component_table("Probabilities", names, params.probabilities)]

    def draw(
        self, params: Params, component_indices: Integers, rows: Block, rng: np.random.Generator
    ) -> None:
        successes, trials = self._split_values(rows.values)
        probabilities = params.probabilities[component_indices].T
        draws = rng.binomial(np.nan_to_num(trials).astype(int), probabilities)
        successes[:] = np.where(np.isnan(trials), np.nan, draws)

    def compute_expected_values(self, params: Params, tile: Block, cache: Array) -> Array:
        _, trials = self._split_values(tile.values)
        means = params.probabilities[:, :, None] * trials
        padding = [(0, 0), (0, len(self.settings.predictors)), (0, 0)]
        return np.pad(means, padding, constant_values=np.nan)

    def _split_values(self, values: Array) -> tuple[Array, Array | int]:
        """Return a view of the successes (d, n), and trials that broadcast with them."""
        if isinstance(self.trials, int):
            return values, self.trials
        d = self._success_width
        return values[:d], values[d:][self.trials]


def _validate_trials(trials: object, column_count: int) -> int | str | tuple[str, ...]:
    if trials is None:
        raise SettingError("Binomial needs trials=, a number or the column that holds it")
    if isinstance(trials, str):
        return trials
    if not isinstance(trials, list | tuple):
        return validate_integer("trials", trials)
    if len(trials) != column_count:
        raise SettingError(
            f"trials must name one column for each of the {column_count} columns of successes; "
            f"got {len(trials)}"
        )
    return tuple(map(str, trials))
