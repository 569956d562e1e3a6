"""Everything that is known about a fit, as plain values."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from spark_em.core.arrays import Array
from spark_em.core.capabilities import SummaryTables
from spark_em.core.design_state import DesignState
from spark_em.core.findings import Finding
from spark_em.core.layout import Layout
from spark_em.core.model import BoundModel, ModelSettings
from spark_em.core.records import Params
from spark_em.core.space import FixedValueSpace, to_space
from spark_em.core.tables import Table


class StartCounts(NamedTuple):
    """The number of starts in a search, and how many it followed to the returned optimum."""

    total: int
    successful: int


@dataclass(frozen=True)
class Estimate:
    """The result of the optimization.

    Attributes:
        history: The best run's objective after each of its passes.
        collapsed_components, spurious_gain: See `capabilities.Degeneracy`.
        inferred_settings: See `capabilities.InferredSettings`.
        design_states: See `capabilities.Conditioning`.
        findings: See `capabilities.Diagnosis`.
        start_counts: None if there was no search.
    """

    params: Params
    log_likelihood: float
    converged: bool
    pass_count: int
    history: Array
    collapsed_components: list[int]
    spurious_gain: float
    inferred_settings: Mapping[str, object] = field(default_factory=dict)
    findings: tuple[Finding, ...] = ()
    design_states: Mapping[str, DesignState] = field(default_factory=dict)
    start_counts: StartCounts | None = None


@dataclass(frozen=True)
class TrainingData:
    """The rows that were fitted. After an update, the first four attributes describe the new rows.

    Attributes:
        missing_counts: For each value of a row, the number of rows in which it is missing.
        has_column_names: False for an array, whose columns are matched by position.
        previous_weight: The total weight of the rows before the last update.
        previous_missing_fractions: For each value, the fraction of those rows that lacked it.
        batch_id: The id of the last batch of a stream.
    """

    row_count: int
    total_weight: float
    checksum: int
    missing_counts: list[int]
    has_column_names: bool
    is_supervised: bool = False
    previous_weight: float = 0.0
    previous_missing_fractions: tuple[float, ...] = ()
    batch_id: int | None = None

    @property
    def sample_size(self) -> float:
        return compute_sample_size(self.row_count, self.total_weight)

    @property
    def weight_scale(self) -> float:
        """The factor, 1 or more, that makes the weights sum to `sample_size`."""
        return self.sample_size / self.total_weight


def compute_sample_size(row_count: int, total_weight: float) -> float:
    """Return the number of observations. Weights with a mean below 1 are relative, not counts."""
    return max(total_weight, row_count)


def compute_parameter_penalty(criterion: str, parameter_count: int, sample_size: float) -> float:
    """Return the term that "aic", or else "bic" and "icl", add to -2 log-likelihood."""
    return (2.0 if criterion == "aic" else math.log(sample_size)) * parameter_count


@dataclass(frozen=True)
class FitRecord:
    """All that a saved model holds. `model` is `settings` bound to `layout.fields`."""

    settings: ModelSettings
    model: BoundModel
    layout: Layout
    estimate: Estimate
    data: TrainingData
    fixed_names: tuple[str, ...] = ()

    @property
    def space(self) -> FixedValueSpace:
        fixed = {name: self.estimate.params[name] for name in self.fixed_names}
        return FixedValueSpace(to_space(self.model.constraints(self.layout.width)), fixed)

    @property
    def optimized_params(self) -> Params:
        """The parameters without the fields that `Finalization` added."""
        space = self.space
        params = self.estimate.params
        return Params(**{name: value for name, value in params.items() if name in space})

    @property
    def parameter_count(self) -> int:
        return sum(self.space.count_free_parameters().values())

    @property
    def aic(self) -> float:
        return self._compute_criterion("aic")

    @property
    def bic(self) -> float:
        return self._compute_criterion("bic")

    def _compute_criterion(self, criterion: str) -> float:
        penalty = compute_parameter_penalty(criterion, self.parameter_count, self.data.sample_size)
        return penalty - 2 * self.data.weight_scale * self.estimate.log_likelihood

    def describe_params(self) -> list[Table]:
        """Return the tables of the summary."""
        params = self.estimate.params
        if isinstance(self.model, SummaryTables):
            return self.model.describe_params(params, self.layout.feature_names)
        rows = [(name, *np.ravel(value)) for name, value in params.items()]
        return [Table("Parameters", ["", "estimate"], rows)]


def build_unfitted_record(
    settings: ModelSettings,
    model: BoundModel,
    layout: Layout,
    params: Params,
    has_column_names: bool = True,
) -> FitRecord:
    """Return the record of validated `params` that were not estimated by spark-em."""
    estimate = Estimate(
        params,
        log_likelihood=math.nan,
        converged=True,
        pass_count=0,
        history=np.empty(0),
        collapsed_components=[],
        spurious_gain=0.0,
    )
    data = TrainingData(
        row_count=0,
        total_weight=1.0,
        checksum=0,
        missing_counts=[0] * layout.width,
        has_column_names=has_column_names,
    )
    return FitRecord(settings, model, layout, estimate, data)
