"""The multistart search for the best optimum, on the driver's sample.

1. A subsample is searched until its budget is spent, or its best optimum has no close competitor.
2. The close competitors are refined on the whole sample, which is searched too if they are several.
3. The top candidates are passed on to the full data.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from spark_em.core.arrays import Array
from spark_em.core.blocks import concatenate_blocks
from spark_em.core.records import Params
from spark_em.core.sample import Sample
from spark_em.core.stacking import Solution, Stacking
from spark_em.execution.memory import MemoryBackend
from spark_em.fitting.budget import Effort, adapt_effort, estimate_step_seconds
from spark_em.fitting.loop import optimize_groups
from spark_em.fitting.optima import Optimum, describe_run
from spark_em.fitting.outliers import (
    SMALL_COMPONENT_ROW_COUNT,
    OutlierFilter,
    OutlierRows,
    build_outlier_filter,
)
from spark_em.fitting.passes import Evaluator
from spark_em.fitting.populations import IndividualRunner, Runner, StackRunner
from spark_em.fitting.row_statistics import count_segments
from spark_em.fitting.runs import RunGroup, create_run
from spark_em.fitting.sample_search import RESOLUTION, TOLERANCE, SampleSearch
from spark_em.optimizers.base import Algorithm
from spark_em.optimizers.problem import Problem

#: The most candidates that are passed on to more rows, where each costs an E step per pass.
_MAX_CANDIDATE_COUNT = 3
#: The most passes in which the algorithm learns the candidates' curvature on the whole sample.
_REFINEMENT_PASSES = 100
#: In nats. The slowest directions, whose curvature matters most, show only this near the optimum.
_REFINEMENT_TOLERANCE = 1e-4
#: That pays if the full data has at least this many times the rows of the sample.
_MIN_CHEAP_PASS_RATIO = 4
#: The further starts on the whole sample of larger data, if the subsample was inconclusive.
_WHOLE_SAMPLE_START_COUNT = 3
#: A subsample ranks optima less reliably, so it is used only if it saves at least this factor.
_MIN_SUBSAMPLING_FACTOR = 2
#: A stacked step runs on one core, so a costlier one is slower than a step on blocks of rows.
_MAX_STACKED_STEP_SECONDS = 0.003


class SearchResult(NamedTuple):
    """The optima that may be the best on the full data, the likeliest first."""

    candidates: list[Optimum]
    start_count: int


@dataclass(frozen=True)
class MultistartSearch:
    """The search for one model.

    Attributes:
        row_count: The number of rows in the full data.
        initial_params: The user's initial and fixed values, which every start must have.
    """

    problem: Problem
    algorithm: Algorithm
    sample: Sample
    row_count: int
    initial_params: Mapping[str, Array]
    seed: int

    @property
    def best_solution(self) -> Solution:
        return Solution(self.problem.model, self._coarse_search.optima.items[0].params)

    def estimate_objective_range(self, total_weight: float) -> tuple[float, float]:
        """Return the best penalized objective so far, scaled to rows of `total_weight`.

        The second result adds what sampling error or a longer search might plausibly add.
        """
        search = self._coarse_search
        scale = total_weight / search.sample.total_weight
        best_value = search.optima.best_value
        return scale * best_value, scale * (best_value + search.optima.margin)

    def generate_starts(self, sample: Sample) -> Iterator[Params]:
        rng = np.random.default_rng(self.seed)
        space = self.problem.space
        for params in self.problem.model.starts(sample, rng, self.initial_params):
            start = params.replace(**self.initial_params)
            if self.initial_params:
                start = space.apply_fixed_values(space.move_off_boundary(start))
            yield start

    def explore_optima(self, effort: Effort, neighbors: Sequence[Solution] = ()) -> None:
        """Search the subsample. A later call with more `effort` continues the search."""
        search = self._coarse_search
        search.run_rounds(self._adapt_effort(effort, search.sample), neighbors)

    def find_top_candidates(self, effort: Effort) -> SearchResult:
        """Finish the search, after `explore_optima`."""
        search = self._coarse_search
        start_count = search.start_count
        if not (search.sample is self.sample or search.is_conclusive or effort.is_screening):
            search = self._search_whole_sample(effort)
            start_count += search.start_count
        candidates = search.optima.list_competitors()[:_MAX_CANDIDATE_COUNT]
        if not search.sample.is_complete:
            return SearchResult(self._refine_candidates(candidates, search), start_count)
        # There is no sampling error, so an optimum can win only by converging further.
        best_value = candidates[0].value
        contenders = [
            item for item in candidates if item.value + item.gain_upper_bound >= best_value
        ]
        return SearchResult(contenders, start_count)

    def create_outlier_filter(self, params: Params) -> OutlierFilter | None:
        """Return the filter for the full data, or None if no move could use its result."""
        component_count = self.problem.component_count or 1
        if self.sample.is_complete or self.initial_params or component_count == 1:
            return None
        model = self.problem.model
        return build_outlier_filter(model, params, self.sample, component_count, self.row_count)

    def reinitialize_from_outliers(self, params: Params, outliers: OutlierRows) -> list[Params]:
        """Return candidate parameters that move a component of `params` to the outlier rows."""
        # The outliers are heavily overrepresented here. The full passes decide whether they matter.
        max_weight = SMALL_COMPONENT_ROW_COUNT * self.sample.typical_weight
        outlier_rows = outliers.rows.with_weights(np.minimum(outliers.rows.weights, max_weight))
        rows = concatenate_blocks([self._subsample.rows, outlier_rows]).sort_by_missing_pattern()
        search = self._create_search(replace(self._subsample, rows=rows))
        search.run_params([params])
        incumbents = list(search.optima.items)
        search.apply_moves()
        candidates = search.optima.items[:_MAX_CANDIDATE_COUNT]
        return [item.params for item in candidates if item not in incumbents]

    @functools.cached_property
    def _subsample(self) -> Sample:
        row_count = self.problem.options.search_row_count
        if self.sample.row_count < _MIN_SUBSAMPLING_FACTOR * row_count:
            return self.sample
        return self.sample.select_subsample(row_count)

    @functools.cached_property
    def _coarse_search(self) -> SampleSearch:
        return self._create_search(self._subsample)

    def _create_search(self, sample: Sample, allows_stacking: bool = True) -> SampleSearch:
        problem = self.problem.with_weight(sample.total_weight)
        # A move would discard the user's values.
        allows_moves = not self.initial_params
        runner = self._create_runner(problem, sample, allows_stacking)
        return SampleSearch(problem, sample, runner, allows_moves)

    def _create_runner(self, problem: Problem, sample: Sample, allows_stacking: bool) -> Runner:
        step_seconds = estimate_step_seconds(problem, sample)
        tolerance = TOLERANCE * sample.typical_weight
        is_stackable = step_seconds <= _MAX_STACKED_STEP_SECONDS and not (
            self.initial_params or self.algorithm.warm_up_passes
        )
        if allows_stacking and is_stackable and isinstance(problem.model, Stacking):
            model = problem.model.stack_runs(sample, np.random.default_rng(self.seed))
            if model is not None:
                return StackRunner(step_seconds, tolerance, model)
        evaluator = _create_evaluator(sample)
        starts = self.generate_starts(sample)
        return IndividualRunner(step_seconds, tolerance, problem, evaluator, self.algorithm, starts)

    def _adapt_effort(self, effort: Effort, sample: Sample) -> Effort:
        expansion = 1 if self.sample.is_complete else self.row_count / self.sample.row_count
        full_pass_seconds = expansion * estimate_step_seconds(self.problem, self.sample)
        return adapt_effort(effort, sample, full_pass_seconds)

    def _search_whole_sample(self, effort: Effort) -> SampleSearch:
        """Continue on more rows: a subsample that cannot rank its optima may have missed one."""
        coarse_search = self._coarse_search
        # Stacked runs learn no curvature, which would save passes over the full data.
        search = self._create_search(self.sample, allows_stacking=self.sample.is_complete)
        for item in coarse_search.optima.list_competitors()[:_MAX_CANDIDATE_COUNT]:
            params = self.problem.smooth_params(item.params, coarse_search.sample)
            search.run_params([params], item.start_count)
        if effort.start_count is not None:
            search.apply_moves()
        elif self.sample.is_complete:
            search.run_rounds(self._adapt_effort(effort, search.sample))
        else:
            search.run_rounds(effort._replace(start_count=_WHOLE_SAMPLE_START_COUNT))
        return search

    def _refine_candidates(self, candidates: list[Optimum], search: SampleSearch) -> list[Optimum]:
        """Converge on the whole sample with the algorithm that the full passes will continue."""
        problem = self.problem.with_weight(self.sample.total_weight)
        algorithm = self.algorithm.select_local_algorithm(problem)
        typical_weight = self.sample.typical_weight
        is_cheap = self.row_count >= _MIN_CHEAP_PASS_RATIO * self.sample.row_count
        tolerance = _REFINEMENT_TOLERANCE if is_cheap else TOLERANCE
        group = RunGroup([], RESOLUTION * typical_weight)
        for item in candidates:
            params = item.params
            if search.sample is not self.sample:
                params = problem.smooth_params(params, search.sample)
            run = create_run(problem, algorithm, params, tolerance * typical_weight, item.run)
            run.start_count = item.start_count
            group.runs.append(run)
        optimize_groups(_create_evaluator(self.sample), [group], _REFINEMENT_PASSES)
        ranked = [describe_run(run) for run in group.rank_runs()]
        return [item for item in ranked if item.value >= ranked[0].value - search.optima.margin]


def _create_evaluator(sample: Sample) -> Evaluator:
    return Evaluator(MemoryBackend.from_block(sample.rows), count_segments(sample.rows) > 0)
