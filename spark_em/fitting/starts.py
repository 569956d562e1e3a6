"""The single start of a fit that needs no multistart search."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from spark_em.core.aggregation import Addable, Aggregate
from spark_em.core.blocks import Block
from spark_em.core.capabilities import FullDataStart, LabelStart, MomentStart
from spark_em.core.errors import SettingError
from spark_em.core.messages import format_names
from spark_em.core.records import Params
from spark_em.fitting.plan import Plan
from spark_em.fitting.search import MultistartSearch
from spark_em.fitting.summary import DataSummary
from spark_em.optimizers.problem import Problem


class Start(NamedTuple):
    """Initial parameters, and the number of passes that it took to estimate them."""

    params: Params
    pass_count: int = 0


def find_single_start(plan: Plan, summary: DataSummary, search: MultistartSearch) -> Start | None:
    """Return the start that `plan` determines, or None if `search` has to find the best one."""
    problem = search.problem
    start_count = plan.effort.start_count
    is_fully_given = set(plan.initial_params) == set(problem.space)
    is_determined = plan.starts_from_labels or plan.starts_from_moments or is_fully_given
    if is_determined and start_count is not None and start_count > 1:
        raise SettingError(
            f"start_count={start_count:,} needs a search, but start= determines every parameter; "
            "omit one of the two"
        )
    if plan.starts_from_labels:
        return _estimate_from_labels(plan, summary, problem)
    if is_fully_given:
        start = Start(Params(**plan.initial_params))
    elif plan.starts_from_moments:
        start = _estimate_from_moments(plan, summary, problem)
    elif start_count is not None and start_count > 1:
        return None
    elif search.algorithm.uses_multistart and problem.options.uses_multistart:
        return _estimate_from_all_rows(plan, summary, problem)
    else:
        start = Start(next(search.generate_starts(summary.sample)))
    return Start(_project_start(problem, start.params), start.pass_count)


def list_reduced_model_starts(plan: Plan, search: MultistartSearch) -> list[Params]:
    """Return all starts of a `ReducedModel`, whose passes cost as much on a sample as on all rows.

    The model limits their number, since the number of rows says nothing about that cost.
    """
    starts = search.generate_starts(search.sample)
    if plan.initial_params.keys() - plan.fixed.keys():
        return [_project_start(search.problem, next(starts))]
    return list(itertools.islice(starts, plan.effort.start_count))


def _estimate_from_labels(plan: Plan, summary: DataSummary, problem: Problem) -> Start:
    if not isinstance(problem.model, LabelStart):
        raise SettingError(f"{plan.model_name} cannot start from labels")
    params = problem.model.estimate_from_labels(summary.sample)
    if summary.sample.is_complete:
        return Start(params.replace(**plan.initial_params))
    # One supervised EM step fits the labels of all rows, and not only those of the sample.
    supervised_problem = replace(plan, is_supervised=True).build_problem(summary)
    [point] = summary.evaluator.evaluate_points(supervised_problem, [params])
    return Start(point.em_update.replace(**plan.initial_params), pass_count=1)


def _estimate_from_moments(plan: Plan, summary: DataSummary, problem: Problem) -> Start:
    aggregate = _CountingAggregate(summary.backend.aggregate)
    params = None
    if isinstance(problem.model, MomentStart):
        context = replace(plan.build_context(summary), aggregate=aggregate)
        params = problem.model.estimate_from_moments(context, np.random.default_rng(plan.seed))
    if params is None:
        raise SettingError(
            'start="moments" is for spherical Gaussian mixtures, multinomial mixtures, and hidden '
            "Markov models of one categorical column"
        )
    return Start(params.replace(**plan.initial_params), aggregate.call_count)


def _estimate_from_all_rows(plan: Plan, summary: DataSummary, problem: Problem) -> Start | None:
    """Return the model's start if its search is too large for the driver's sample, else None."""
    if plan.initial_params or not isinstance(problem.model, FullDataStart):
        return None
    aggregate = _CountingAggregate(summary.backend.aggregate)
    context = replace(plan.build_context(summary), aggregate=aggregate)
    params = problem.model.estimate_from_all_rows(context, np.random.default_rng(plan.seed))
    return None if params is None else Start(params, aggregate.call_count)


def _project_start(problem: Problem, params: Params) -> Params:
    projected = problem.space.project_params(problem.space.move_off_boundary(params))
    if projected is None:
        raise SettingError(
            f"the initial values of {format_names(params)} are too close to the boundary of the "
            "parameter space, as when a covariance is nearly singular"
        )
    return projected


@dataclass
class _CountingAggregate:
    aggregate: Aggregate
    call_count: int = 0

    def __call__[Result: Addable](
        self, task: Callable[[Block], Result], result_bytes: int = 0
    ) -> Result:
        self.call_count += 1
        return self.aggregate(task, result_bytes)
