"""The functions that score, forecast or impute a block, in memory and on executors alike."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from spark_em.core.blocks import Block
from spark_em.core.capabilities import Imputation, get_conditioning
from spark_em.core.errors import DataError, SettingError
from spark_em.core.fields import Numeric
from spark_em.core.fit_record import FitRecord
from spark_em.core.layout import Layout
from spark_em.core.messages import format_names
from spark_em.core.model import BoundModel
from spark_em.core.records import Params
from spark_em.core.segments import LinkedModel, link_for_outputs, link_segments
from spark_em.core.sequence_model import NO_BOUNDARIES, Boundaries, SequenceModel
from spark_em.data.column_matching import match_columns
from spark_em.data.source import Source, TableInput
from spark_em.data.table_types import ColumnNames
from spark_em.execution.backend import Backend


@dataclass(frozen=True)
class Scorer:
    """Computes the model's `outputs` for a block, as columns named with `prefix`.

    Attributes:
        has_classes: Whether the model has the output `probability`, requested or not.
    """

    model: BoundModel | LinkedModel
    params: Params
    outputs: tuple[str, ...]
    prefix: str = ""
    has_classes: bool = False

    is_random = False

    def count_classes(self, layout: Layout) -> dict[str, int]:
        if not self.has_classes:
            return {}
        results = self.model.score(self.params, layout.create_empty_block(), ("probability",))
        return {self.prefix + "prediction": results["probability"].shape[1]}

    def link_segments(self, backend: Backend) -> Self:
        assert isinstance(self.model, SequenceModel)
        linked = link_for_outputs(backend.aggregate, self.model, self.params, self.outputs)
        return replace(self, model=linked)

    def __call__(self, block: Block) -> dict[str, NDArray]:
        if not block.has_missing_patterns:
            results = self.model.score(self.params, block, self.outputs)
        else:
            order = block.compute_pattern_order()
            results = self.model.score(self.params, block[order], self.outputs)
            for values in results.values():
                values[order] = values.copy()
        return {self.prefix + name: results[name] for name in self.outputs}


def build_scorer(
    record: FitRecord, outputs: str | Sequence[str] | None, prefix: str = ""
) -> Scorer:
    """Return the scorer of the requested `outputs`; by default, of all."""
    available = record.settings.outputs
    requested = _to_tuple(outputs)
    if unknown := [name for name in requested if name not in available]:
        raise SettingError(
            f"{type(record.settings).__name__} has no output {format_names(unknown)}, "
            f"only {format_names(available)}"
        )
    has_classes = "probability" in available
    return Scorer(record.model, record.estimate.params, requested or available, prefix, has_classes)


class ScoringPlan(NamedTuple):
    """`template` is the scorer's result for no rows, which gives the columns' names and types."""

    source: Source
    layout: Layout
    scorer: Scorer
    template: dict[str, NDArray]


def plan_scoring(
    record: FitRecord,
    data: TableInput,
    columns: ColumnNames | None,
    outputs: str | Sequence[str] | None,
    prefix: str = "",
) -> ScoringPlan:
    """Find the columns that `outputs` need. By default, score all that the table allows."""
    requested = _to_tuple(outputs)
    predictor_outputs = get_conditioning(record.model).predictor_outputs
    predictors_only = bool(predictor_outputs) and set(requested) <= set(predictor_outputs)
    source, layout = match_columns(record, data, columns, predictors_only)
    if layout.absent and not requested:
        requested = predictor_outputs
    scorer = build_scorer(record, requested, prefix)
    return ScoringPlan(source, layout, scorer, scorer(layout.create_empty_block()))


def reject_existing_outputs(plan: ScoringPlan) -> None:
    """Raise a DataError if an output would duplicate a column. Spark ignores case."""
    output_names = {name.lower() for name in plan.template}
    if existing := [name for name in plan.source.names if name.lower() in output_names]:
        raise DataError(
            f"the data already has {format_names(existing)}; give the new columns a prefix"
        )


@dataclass(frozen=True)
class Forecaster:
    """Computes `step_count` future rows for each sequence that ends in a block."""

    model: SequenceModel
    params: Params
    step_count: int
    boundaries: Boundaries = NO_BOUNDARIES

    def link_segments(self, backend: Backend) -> Self:
        [linked] = link_segments(backend.aggregate, [(self.model, self.params)])
        return replace(self, boundaries=linked.boundaries)

    def __call__(self, block: Block) -> tuple[NDArray, dict[str, NDArray]]:
        """Return the row of `block` that each new row continues, and the new rows' columns."""
        last_rows = self.boundaries.marginal.find_last_rows(block)
        forecasts = self.model.forecast_steps(
            self.params, block[last_rows], self.step_count, self.boundaries
        )
        horizons = np.tile(np.arange(1, self.step_count + 1, dtype=np.int32), len(last_rows))
        columns = {
            name: values.reshape(len(horizons), values.shape[2])
            for name, values in forecasts.items()
        }
        return last_rows.repeat(self.step_count), {"ahead": horizons, **columns}


def build_forecaster(record: FitRecord, step_count: int) -> Forecaster:
    if not isinstance(record.model, SequenceModel):
        raise SettingError(f"{type(record.settings).__name__} has no sequences to continue")
    return Forecaster(record.model, record.estimate.params, step_count)


def compute_forecast_template(record: FitRecord, layout: Layout) -> dict[str, NDArray]:
    """Return the forecast columns for no rows."""
    _, columns = build_forecaster(record, step_count=1)(layout.create_empty_block())
    return columns


@dataclass(frozen=True)
class Imputer:
    """Fills missing values with random draws or, if `seed` is None, with conditional means."""

    model: Imputation
    params: Params
    layout: Layout
    seed: int | None

    @property
    def is_random(self) -> bool:
        return self.seed is not None

    def count_classes(self, layout: Layout) -> dict[str, int]:
        return {}

    def link_segments(self, backend: Backend) -> Self:
        return self  # Each row is imputed from its own values alone.

    def __call__(self, block: Block) -> dict[str, NDArray]:
        values = block.values.copy()
        order = block.compute_pattern_order()
        incomplete_rows = order[np.isnan(values[:, order]).any(axis=0)]
        rng = None if self.seed is None else np.random.default_rng([self.seed, *block.position])
        values[:, incomplete_rows] = self.model.impute_values(
            self.params, block[incomplete_rows], rng
        )
        return {
            field.name: part.T if isinstance(field, Numeric) and field.length else part[0]
            for field, part in self.layout.split_values(values).items()
        }


def _to_tuple(outputs: str | Sequence[str] | None) -> tuple[str, ...]:
    return (outputs,) if isinstance(outputs, str) else tuple(outputs or ())
