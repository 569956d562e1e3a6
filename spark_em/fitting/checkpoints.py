"""Saving and resuming fits, so that a rerun ends in the same model, to the bit.

`persistence.checkpoints` defines the stored form.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from spark_em.core.layout import Layout
from spark_em.data.binding import estimate_statistics_bytes
from spark_em.fitting.model_fit import ModelFit
from spark_em.fitting.passes import Evaluator, Request
from spark_em.fitting.plan import Plan
from spark_em.fitting.runs import Run
from spark_em.fitting.summary import DataSummary
from spark_em.optimizers.base import State
from spark_em.optimizers.problem import Point
from spark_em.persistence.checkpoints import (
    Checkpoint,
    FitSnapshot,
    RunSnapshot,
    describe_algorithm,
    open_checkpoint,
)
from spark_em.persistence.model_migrations import remove_v3_defaults
from spark_em.persistence.settings import encode_settings, get_stored_class_name
from spark_em.persistence.stores import Location, Store, open_store


def open_checkpoint_store(
    location: Location | None, plans: Sequence[Plan], layout: Layout
) -> Store | None:
    """Return the store at `location`, after a test write. Call this before reading any rows."""
    if location is None:
        return None
    store = open_store(location)
    with store.translate_errors("keep a checkpoint in"):
        store.check_writable(max(estimate_statistics_bytes(plan.model, layout) for plan in plans))
    return store


def open_job_checkpoint(
    store: Store | None,
    plans: Sequence[Plan],
    layout: Layout,
    summary: DataSummary,
    job_options: Mapping[str, object],
) -> Checkpoint | None:
    """Return the checkpoint of this job, with any progress that an earlier attempt has saved."""
    if store is None:
        return None
    # Digests of these values are stored. Any change here needs a new version of the format.
    level_entries = layout.levels.items() if layout.levels else [None]
    identity = {
        "rows": (summary.row_count, summary.checksum),
        "columns": (layout.feature_names, layout.weights, *level_entries),
        "model": [
            (
                get_stored_class_name(plan.settings),
                remove_v3_defaults(plan.settings.kind, encode_settings(plan.settings)),
            )
            for plan in plans
        ],
        "options": [job_options, *map(_describe_options, plans)],
    }
    return open_checkpoint(store, identity)


def save_fits(checkpoint: Checkpoint, fits: Mapping[int, ModelFit]) -> None:
    snapshots = {index: _create_fit_snapshot(fit) for index, fit in fits.items()}
    is_finished = not any(fit.has_active_runs for fit in fits.values())
    checkpoint.write_snapshots(snapshots, is_finished)


def resume_fits(
    checkpoint: Checkpoint | None, plans: Sequence[Plan], summary: DataSummary
) -> dict[int, ModelFit]:
    """Return the fits that `checkpoint` holds, by the index of their plan."""
    if checkpoint is None:
        return {}
    fits = {}
    restored_runs = []
    for index, snapshot in checkpoint.snapshots.items():
        plan = plans[index]
        fit = ModelFit(plan, summary, plan.build_problem(summary))
        fit.pass_count = snapshot.pass_count
        fit.iteration_count = snapshot.iteration_count
        fit.start_count = snapshot.start_count
        for run_snapshot in snapshot.runs:
            run = _restore_run(fit, run_snapshot)
            fit.add_run(run)
            restored_runs.append((run, run_snapshot))
        fits[index] = fit
    _restore_accepted_points(summary.evaluator, restored_runs)
    return fits


def _describe_options(plan: Plan) -> dict[str, object]:
    """Return all that determines the iterates of a fit, besides the model and the data."""
    start_count = plan.effort.start_count
    return {
        **({} if start_count is None else {"start_count": start_count}),
        "algorithm": describe_algorithm(plan.algorithm),
        "start": "moments" if plan.starts_from_moments else plan.start,
        "fixed": plan.fixed,
        "from_labels": plan.starts_from_labels,
        "supervised": plan.is_supervised,
        "tol": plan.tol,
        "tol_is_total": plan.tol_is_total,
        "seed": plan.seed,
    }


def _create_fit_snapshot(fit: ModelFit) -> FitSnapshot:
    runs = [_create_run_snapshot(run) for run in fit.group.runs]
    return FitSnapshot(fit.pass_count, fit.iteration_count, fit.start_count, runs)


def _create_run_snapshot(run: Run) -> RunSnapshot:
    accepted = run.state.accepted
    return RunSnapshot(
        is_warming_up=run.is_warming_up,
        trial=run.state.trial,
        accepted=None if accepted is None else accepted.params,
        accepted_pass_bytes=run.accepted_pass_bytes,
        remaining_gain=run.state.remaining_gain,
        memory=run.state.memory,
        history=run.history,
        recent_gains=run.recent_gains,
        start_count=run.start_count,
        is_pruned=run.is_pruned,
    )


def _restore_run(fit: ModelFit, snapshot: RunSnapshot) -> Run:
    """Return the run of `snapshot`, still without its accepted point."""
    return Run(
        problem=fit.problem,
        algorithm=fit.algorithm if snapshot.is_warming_up else fit.local_algorithm,
        state=State(snapshot.trial, snapshot.memory, remaining_gain=snapshot.remaining_gain),
        tolerance=fit.tolerance,
        history=list(snapshot.history),
        recent_gains=snapshot.recent_gains,
        start_count=snapshot.start_count,
        is_pruned=snapshot.is_pruned,
        accepted_pass_bytes=snapshot.accepted_pass_bytes,
    )


def _restore_accepted_points(
    evaluator: Evaluator, restored_runs: Sequence[tuple[Run, RunSnapshot]]
) -> None:
    """Recompute the statistics of each run's accepted point. This is not counted as a pass.

    Runs share a read of the data if their points came from passes of one size, since the size
    determines the order of summation. An online run gets the statistics of all rows in place of
    its last subset's, which it never reads again.
    """
    requests_by_size: dict[int | None, dict[Run, Request]] = {}
    for run, snapshot in restored_runs:
        if snapshot.accepted is not None:
            model = run.algorithm.get_previous_model(run.problem, run.state.memory)
            requests = requests_by_size.setdefault(snapshot.accepted_pass_bytes, {})
            requests[run] = Request(model, snapshot.accepted)
    for pass_bytes, requests in requests_by_size.items():
        results = evaluator.evaluate_requests(list(requests.values()), pass_bytes)
        for (run, request), result in zip(requests.items(), results, strict=True):
            accepted = Point(run.problem, request.params, result.stats)
            run.state = replace(run.state, accepted=accepted)
