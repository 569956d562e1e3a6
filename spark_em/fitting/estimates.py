"""From the final point of an optimization to the record of a fit."""

from collections.abc import Sequence
from dataclasses import is_dataclass, replace

import numpy as np

from spark_em.core.capabilities import (
    CanonicalForm,
    Finalization,
    InferredSettings,
    Verification,
    collect_findings,
    get_conditioning,
)
from spark_em.core.fields import attach_design_states
from spark_em.core.fit_record import Estimate, FitRecord, StartCounts, TrainingData
from spark_em.core.layout import Layout
from spark_em.data.source import Source
from spark_em.fitting.plan import Plan
from spark_em.fitting.summary import DataSummary
from spark_em.optimizers.problem import Point


def build_estimate(
    point: Point,
    *,
    converged: bool,
    pass_count: int,
    history: Sequence[float],
    canonicalize: bool,
    start_counts: StartCounts | None = None,
) -> Estimate:
    """Verify and finalize the parameters of `point`, and diagnose degenerate components.

    Args:
        canonicalize: Whether exchangeable components may be put in their standard order.
    """
    model = point.problem.model
    params = point.problem.space.orient_params(point.params, keeps_signs=not canonicalize)
    log_likelihood = point.stats.log_likelihood
    if isinstance(model, Verification):
        model.verify_estimate(params)
    if isinstance(model, Finalization):
        params, log_likelihood = model.finalize_params(point.stats, params)
    if canonicalize and isinstance(model, CanonicalForm):
        params = model.canonicalize_params(params)
    degeneracy = point.problem.degeneracy
    collapsed = [] if degeneracy is None else degeneracy.find_collapsed_components(params)
    inferred = model.get_inferred_settings() if isinstance(model, InferredSettings) else {}
    return Estimate(
        params=params,
        log_likelihood=float(log_likelihood),
        converged=converged,
        pass_count=pass_count,
        history=np.array(history),
        collapsed_components=collapsed,
        spurious_gain=point.spurious_gain,
        inferred_settings=inferred,
        design_states=get_conditioning(model).design_states,
        start_counts=start_counts,
        findings=collect_findings(model, params),
    )


def build_record(
    plan: Plan, source: Source, layout: Layout, summary: DataSummary, estimate: Estimate
) -> FitRecord:
    """Return the record of a fit, with the settings that were inferred from the data filled in."""
    settings = plan.settings
    model = plan.model
    if estimate.design_states:
        layout = replace(layout, fields=attach_design_states(layout.fields, estimate.design_states))
        model = settings.bind(layout.fields)
    if estimate.inferred_settings:
        assert is_dataclass(settings)
        settings = replace(settings, **estimate.inferred_settings)
        model = settings.bind(layout.fields)
        layout = replace(layout, sequences=settings.describe_columns().sequences)
    has_named_settings = plan.settings.describe_columns().exact_names is not None
    data = TrainingData(
        row_count=summary.row_count,
        total_weight=summary.total_weight,
        checksum=summary.checksum,
        missing_counts=summary.missing_counts,
        has_column_names=source.has_column_names or has_named_settings,
        is_supervised=plan.is_supervised,
    )
    return FitRecord(settings, model, layout, estimate, data, fixed_names=tuple(plan.fixed))
