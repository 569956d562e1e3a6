"""Updating a fit with new rows, without the previous rows.

Synthetic rows, drawn from the fit and scaled to the previous rows' total weight, carry the same
expected information. EM runs on those and the new rows together. Sampling error displaces the
synthetic rows' own optimum, so that displacement is estimated too, and subtracted.
"""

from dataclasses import replace

import numpy as np

from spark_em.core.arrays import Array
from spark_em.core.blocks import Block, concatenate_blocks
from spark_em.core.capabilities import get_conditioning
from spark_em.core.errors import SettingError
from spark_em.core.fields import Numeric, Sparse, Words
from spark_em.core.fit_record import Estimate, FitRecord, TrainingData
from spark_em.core.layout import Layout
from spark_em.core.sample import Sample
from spark_em.core.sequences import MAX_SEGMENT_STEPS
from spark_em.core.settings import validate_number
from spark_em.data.binding import format_attached_name
from spark_em.data.column_matching import match_columns
from spark_em.data.source import TableInput
from spark_em.execution.backend import Backend
from spark_em.execution.memory import MemoryBackend
from spark_em.execution.views import ConcatenatedBackend
from spark_em.fitting.estimates import build_estimate
from spark_em.fitting.loading import collect_if_small
from spark_em.fitting.loop import optimize_params
from spark_em.fitting.passes import Request
from spark_em.fitting.plan import MAX_PASSES, Plan
from spark_em.fitting.row_statistics import RowStatistics, compute_row_statistics
from spark_em.fitting.strategies import select_strategy
from spark_em.fitting.summary import summarize_data
from spark_em.inference.simulation import build_simulation
from spark_em.optimizers.problem import Point

#: A component with a ten-thousandth of the weight still gets about three of these rows.
_SYNTHETIC_ROW_COUNT = 32_768
#: More rows are drawn if a column is mostly missing, up to this factor.
_MAX_OVERSAMPLING = 8
#: In nats. It leaves an error of about a twentieth of a standard error.
_TOLERANCE = 1e-3


def update_record(
    record: FitRecord, template: Sample | None, data: TableInput, keep: float
) -> FitRecord:
    """Return `record` updated with `data`. `template` supplies the synthetic rows' predictors."""
    if keep != 1:
        validate_number("keep, unless it is 1,", keep, 0, 1)
    has_independent_rows = select_strategy(record.model).has_independent_rows
    if not has_independent_rows or record.data.is_supervised or not record.data.row_count:
        raise SettingError(
            "only a fit of independent rows or sequences without labels can be updated; refit "
            "all rows, with this fit as start="
        )
    source, layout = match_columns(record, data)
    # Weights that were passed as an array have no column in the new rows.
    is_attached = record.layout.weights == format_attached_name("weights")
    weights = None if is_attached else record.layout.weights
    layout = replace(layout, weights=weights)
    previous_weight = keep * (record.data.previous_weight + record.data.total_weight)
    missing_fractions = _compute_missing_fractions(record.data)

    with source.load(layout, keep_partitions=False, purpose=f"update {record.settings!r}") as rows:
        new_rows = collect_if_small(rows)
        statistics = new_rows.aggregate(compute_row_statistics)
        synthetic_rows = _draw_synthetic_rows(
            record, template, statistics, previous_weight, missing_fractions
        )
        tolerance = _TOLERANCE * statistics.unit_weight / statistics.unit_count
        estimate = _fit_jointly(
            record, layout, new_rows, synthetic_rows, previous_weight, tolerance
        )

    training_data = replace(
        record.data,
        row_count=statistics.row_count,
        total_weight=statistics.total_weight,
        checksum=statistics.checksum,
        missing_counts=statistics.count_missing_values(layout.width),
        previous_weight=previous_weight,
        previous_missing_fractions=tuple(missing_fractions.tolist()),
        batch_id=None,
    )
    return replace(record, estimate=estimate, data=training_data)


def _fit_jointly(
    record: FitRecord,
    layout: Layout,
    new_rows: Backend,
    synthetic_rows: Backend,
    synthetic_weight: float,
    tolerance: float,
) -> Estimate:
    all_rows = ConcatenatedBackend(new_rows, synthetic_rows)
    summary = summarize_data(all_rows, layout.feature_names, layout.sequences)
    previous = record.optimized_params
    plan = Plan(record.settings, record.model, start=previous, fixed=record.space.fixed)
    problem = plan.build_problem(summary)
    tolerance = max(tolerance, problem.options.min_tolerance)

    synthetic_run = optimize_params(
        replace(summary.evaluator, backend=synthetic_rows),
        problem.with_weight(synthetic_weight),
        previous,
        tolerance,
        MAX_PASSES,
    )
    joint_run = optimize_params(
        summary.evaluator, problem, synthetic_run.point.params, tolerance, MAX_PASSES, synthetic_run
    )
    displacement = synthetic_run.point.vector - previous.flatten()
    correction = -(synthetic_weight / problem.weight * displacement)
    params = problem.move_params(joint_run.point.params, correction) or joint_run.point.params

    estimate = build_estimate(
        Point(problem, params, joint_run.point.stats),
        converged=synthetic_run.has_converged and joint_run.has_converged,
        pass_count=len(joint_run.history),
        history=joint_run.history,
        canonicalize=False,
    )
    new_evaluator = replace(summary.evaluator, backend=new_rows)
    [result] = new_evaluator.evaluate_requests([Request(problem.likelihood_model, params)])
    return replace(estimate, log_likelihood=float(result.stats.log_likelihood), spurious_gain=0.0)


def _compute_missing_fractions(data: TrainingData) -> Array:
    """Return, for each value of a row, the fraction of all rows so far in which it is missing."""
    latest = data.total_weight * np.array(data.missing_counts) / data.row_count
    previous = data.previous_weight * np.array(data.previous_missing_fractions or 0.0)
    return (latest + previous) / (data.total_weight + data.previous_weight)


def _draw_synthetic_rows(
    record: FitRecord,
    template: Sample | None,
    new_statistics: RowStatistics,
    total_weight: float,
    missing_fractions: Array,
) -> Backend:
    observed_fraction = max(1 - missing_fractions.max(), 1 / _MAX_OVERSAMPLING)
    row_count = int(_SYNTHETIC_ROW_COUNT / observed_fraction)
    length = None
    if (sequences := record.layout.sequences) is not None:
        if sequences.id_column is None:
            row_count = MAX_SEGMENT_STEPS
        else:
            mean_length = new_statistics.row_count // new_statistics.unit_count
            length = min(max(mean_length, 2), MAX_SEGMENT_STEPS)

    seed = int(total_weight) + new_statistics.checksum
    table = build_simulation(record, template, row_count, seed, length).draw_in_memory()
    source, layout = match_columns(record, table)
    with source.load(layout, keep_partitions=False, purpose="update") as backend:
        assert isinstance(backend, MemoryBackend)
        rows = concatenate_blocks(backend.blocks)

    rng = np.random.default_rng(new_statistics.checksum)
    rows = _mask_values(rows, missing_fractions, record, layout, rng)
    weights = rows.weights * total_weight / len(rows.flatten_steps())
    return MemoryBackend.from_block(rows.with_weights(weights))


def _mask_values(
    rows: Block,
    missing_fractions: Array,
    record: FitRecord,
    layout: Layout,
    rng: np.random.Generator,
) -> Block:
    """Set values to NaN at random, since complete rows would overstate a rarely observed column."""
    values = rows.flatten_steps().values
    fractions = layout.split_values(missing_fractions)
    predictors = get_conditioning(record.model).predictors
    for field, part in layout.split_values(values).items():
        # A null bound means censoring, which is informative; predictors are resampled real values.
        is_bound = isinstance(field, Numeric) and field.null_infinity_sign != 0
        if is_bound or isinstance(field, Sparse | Words) or field.name in predictors:
            continue
        if not np.isnan(part).any():
            ranks = rng.permutation(part.shape[1]) + 1.0
            part[ranks <= fractions[field][:, None] * (part.shape[1] - 1)] = np.nan
    return replace(rows, has_missing=bool(np.isnan(values).any())).sort_by_missing_pattern()
