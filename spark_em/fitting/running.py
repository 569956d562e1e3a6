"""The top level of a fit: load the rows once, and fit any number of plans in shared passes."""

import logging
from collections.abc import Callable, Mapping, Sequence

from spark_em.core.capabilities import get_component_count
from spark_em.core.errors import DataError
from spark_em.core.fit_record import Estimate, FitRecord
from spark_em.core.layout import Layout
from spark_em.core.messages import format_count
from spark_em.core.sample import Sample
from spark_em.data.source import Source
from spark_em.fitting.checkpoints import (
    open_checkpoint_store,
    open_job_checkpoint,
    resume_fits,
    save_fits,
)
from spark_em.fitting.estimates import build_record
from spark_em.fitting.loading import load_data
from spark_em.fitting.loop import run_pass
from spark_em.fitting.model_fit import ModelFit, start_fit
from spark_em.fitting.passes import Evaluator
from spark_em.fitting.plan import Plan, measure_largest_model
from spark_em.fitting.summary import DataSummary
from spark_em.optimizers.problem import Point
from spark_em.persistence.checkpoints import Checkpoint
from spark_em.persistence.stores import Location

logger = logging.getLogger("spark_em")


def run_plans(
    plans: Sequence[Plan],
    source: Source,
    layout: Layout,
    checkpoint: Location | None = None,
    distributed: bool = False,
) -> tuple[list[FitRecord], Sample]:
    """Fit all `plans` to the rows of `source`, and return their records and the driver's sample."""
    store = open_checkpoint_store(checkpoint, plans, layout)
    purpose = f"fit {plans[0].settings!r}" if len(plans) == 1 else f"fit {len(plans)} models"
    model_size = measure_largest_model(plans, layout)
    with load_data(source, layout, purpose, distributed, model_size) as summary:
        for plan in plans:
            _validate_start_labels(plan, layout, summary)
        job_checkpoint = open_job_checkpoint(store, plans, layout, summary, job_options={})
        resumed_fits = resume_fits(job_checkpoint, plans, summary)
        fits = {
            index: resumed_fits.get(index) or start_fit(plan, summary)
            for index, plan in enumerate(plans)
        }
        estimates = complete_fits(summary.evaluator, fits, job_checkpoint)
    records = [
        build_record(plan, source, layout, summary, estimates[index])
        for index, plan in enumerate(plans)
    ]
    return records, summary.sample


def complete_fits(
    evaluator: Evaluator,
    fits: Mapping[int, ModelFit],
    checkpoint: Checkpoint | None = None,
    pruning_callback: Callable[[], None] | None = None,
) -> dict[int, Estimate]:
    """Run the full passes, and return the estimates under the keys of `fits`.

    Args:
        pruning_callback: Called after each pass. It may prune runs that are no longer needed.
    """
    while running_fits := [fit for fit in fits.values() if fit.needs_pass]:
        run_pass(evaluator, [fit.group for fit in running_fits])
        for fit in running_fits:
            fit.finish_pass()
        if pruning_callback is not None:
            pruning_callback()
        if checkpoint is not None:
            is_last_pass = not any(fit.needs_pass for fit in running_fits)
            if is_last_pass or checkpoint.is_due:
                save_fits(checkpoint, fits)
        _log_progress(running_fits)
    final_points = _evaluate_final_points(evaluator, list(fits.values()))
    return {index: fit.build_estimate(final_points[fit]) for index, fit in fits.items()}


def _validate_start_labels(plan: Plan, layout: Layout, summary: DataSummary) -> None:
    if not plan.starts_from_labels:
        return
    assert layout.labels is not None
    component_count = get_component_count(plan.model)
    if len(summary.labels) != component_count:
        raise DataError(
            f'column "{layout.labels.name}" has {format_count(len(summary.labels), "label")}, '
            f"but a start needs one for each of the k={component_count} components"
        )


def _evaluate_final_points(evaluator: Evaluator, fits: Sequence[ModelFit]) -> dict[ModelFit, Point]:
    """Return each fit's result with its likelihood, from at most one more shared pass."""
    points = {}
    requests = {}
    for fit in fits:
        if (request := fit.create_final_request()) is None:
            points[fit] = fit.group.best_run.point
        else:
            requests[fit] = request
    results = evaluator.evaluate_requests(list(requests.values()))
    for (fit, request), result in zip(requests.items(), results, strict=True):
        points[fit] = Point(fit.problem, request.params, result.stats)
    return points


def _log_progress(fits: Sequence[ModelFit]) -> None:
    if not logger.isEnabledFor(logging.INFO):
        return
    pass_number = max(fit.iteration_count for fit in fits)
    if len(fits) > 1:
        logger.info("pass %d: %d models", pass_number, len(fits))
        return
    run = fits[0].group.best_run
    message = "pass %d: objective %.6f, about %.2g to gain"
    logger.info(message, pass_number, run.history[-1], run.state.remaining_gain)
