"""The loop in which restarts, candidate models and bootstrap replicates share their passes."""

import logging
import time
from collections.abc import Sequence

from spark_em.core.messages import format_count
from spark_em.core.records import Params
from spark_em.fitting.passes import Evaluator
from spark_em.fitting.runs import Run, RunGroup, create_run
from spark_em.optimizers.default import select_default_algorithm
from spark_em.optimizers.problem import Problem

logger = logging.getLogger("spark_em")

#: A pass of a search that takes this long is worth a line in the log.
_MIN_LOGGED_SECONDS = 0.5


def run_pass(evaluator: Evaluator, groups: Sequence[RunGroup]) -> None:
    """Advance every active run by one pass, and then prune each group."""
    active_runs = [run for group in groups for run in group.runs if run.is_active]
    for step_index in range(max(run.steps_per_pass for run in active_runs)):
        runs = [run for run in active_runs if step_index < run.steps_per_pass]
        results = evaluator.evaluate_requests([run.create_request(step_index) for run in runs])
        for run, result in zip(runs, results, strict=True):
            run.apply_result(result, step_index)
    for group in groups:
        group.prune_runs()


def optimize_groups(evaluator: Evaluator, groups: Sequence[RunGroup], max_passes: int) -> None:
    """Run at most `max_passes` passes, until every run has converged or been pruned."""
    for _ in range(max_passes):
        if not any(run.is_active for group in groups for run in group.runs):
            return
        start_time = time.monotonic()
        run_pass(evaluator, groups)
        if time.monotonic() - start_time >= _MIN_LOGGED_SECONDS:
            _log_best_objective(groups)


def _log_best_objective(groups: Sequence[RunGroup]) -> None:
    objectives = [run.history[-1] for group in groups for run in group.runs if run.history]
    runs = format_count(len(objectives), "run")
    logger.info("optimizing %s: best objective %.6f", runs, max(objectives))


def optimize_params(
    evaluator: Evaluator,
    problem: Problem,
    params: Params,
    tolerance: float,
    max_passes: int,
    previous_run: Run | None = None,
) -> Run:
    """Return a finished run of the default algorithm from `params`."""
    run = create_run(problem, select_default_algorithm(problem), params, tolerance, previous_run)
    optimize_groups(evaluator, [RunGroup([run])], max_passes)
    return run
