"""One model's progress through the full passes."""

import logging

from spark_em.core.fit_record import Estimate, StartCounts
from spark_em.core.model import ReducedModel
from spark_em.core.records import Params
from spark_em.fitting.budget import Effort
from spark_em.fitting.estimates import build_estimate
from spark_em.fitting.outliers import OutlierFilter
from spark_em.fitting.passes import Request
from spark_em.fitting.plan import Plan, compute_default_tolerance, require_independent_units
from spark_em.fitting.runs import Run, RunGroup, create_run
from spark_em.fitting.search import MultistartSearch
from spark_em.fitting.starts import find_single_start, list_reduced_model_starts
from spark_em.fitting.subsets import build_row_subset
from spark_em.fitting.summary import DataSummary
from spark_em.optimizers.default import select_default_algorithm
from spark_em.optimizers.problem import Point, Problem

logger = logging.getLogger("spark_em")

#: Two runs that have each converged to one optimum differ by less than this many tolerances.
_RESOLUTION_TOLERANCES = 10


class ModelFit:
    """The runs of one model on the full data. They come from a start or a checkpoint.

    Attributes:
        iteration_count: The number of passes of the loop, which `plan.max_passes` limits.
        pass_count: That number plus the passes that the start needed.
        start_count: The number of starts in the search, or 0 if there was none.
    """

    def __init__(self, plan: Plan, summary: DataSummary, problem: Problem) -> None:
        self.plan = plan
        self.problem = problem
        self.algorithm = plan.algorithm or select_default_algorithm(problem)
        self.local_algorithm = self.algorithm.select_local_algorithm(problem)
        self.tolerance = plan.compute_tolerance(summary, problem.options)
        self.group = RunGroup([], resolution=_RESOLUTION_TOLERANCES * self.tolerance)
        self.iteration_count = 0
        self.pass_count = 0
        self._summary = summary
        self.start_count = 0
        self.search = MultistartSearch(
            problem,
            self.algorithm,
            summary.sample,
            summary.row_count,
            plan.initial_params,
            plan.seed,
        )
        self._outlier_filter: OutlierFilter | None = None

    @property
    def has_active_runs(self) -> bool:
        return any(run.is_active for run in self.group.runs)

    @property
    def needs_pass(self) -> bool:
        return self.has_active_runs and self.iteration_count < self.plan.max_passes

    def start_without_search(self) -> bool:
        """Add the runs that need no search of the sample, and return whether there are any."""
        if (start := find_single_start(self.plan, self._summary, self.search)) is not None:
            self.pass_count += start.pass_count
            self.add_run(create_run(self.problem, self.algorithm, start.params, self.tolerance))
        elif isinstance(self.problem.model, ReducedModel):
            for params in list_reduced_model_starts(self.plan, self.search):
                run = create_run(self.problem, self.algorithm, params, self.tolerance)
                run.start_count = 1
                self.add_run(run)
            self.start_count = len(self.group.runs)
        return bool(self.group.runs)

    def start_from_search(self, effort: Effort) -> None:
        """Finish the search, after `explore_optima`, and add a run for each top candidate."""
        candidates, self.start_count = self.search.find_top_candidates(effort)
        for candidate in candidates:
            self._add_run_from_sample(candidate.params, candidate.run, candidate.start_count)
        top_run = self.group.runs[0]
        self._outlier_filter = self.search.create_outlier_filter(top_run.state.trial)
        top_run.outlier_filter = self._outlier_filter

    def add_run(self, run: Run) -> None:
        if run.algorithm.subset_count > 1:
            require_independent_units(self.plan, self._summary, "an online algorithm")
            run.subset = build_row_subset(self._summary, run.algorithm.subset_count)
        self.group.runs.append(run)

    def finish_pass(self) -> None:
        """Count the pass, and add runs for any clusters among the outliers that it returned."""
        self.pass_count += 1
        self.iteration_count += 1
        if self._outlier_filter is not None:
            self._start_outlier_candidates(self._outlier_filter)
            self._outlier_filter = None

    def create_final_request(self) -> Request | None:
        """Return the E step that gives the likelihood of the result, or None if that is known."""
        run = self.group.best_run
        if run.is_active:
            return Request(self.problem.likelihood_model, run.algorithm.get_final_params(run.state))
        if self.problem.is_variational:
            return Request(self.problem.likelihood_model, run.point.params)
        return None

    def build_estimate(self, final_point: Point) -> Estimate:
        run = self.group.best_run
        tolerance = self.tolerance
        if tolerance == 0:  # The run never stops early, but it can still have converged.
            tolerance = compute_default_tolerance(self._summary, self.problem.options)
        return build_estimate(
            final_point,
            converged=run.state.remaining_gain <= tolerance,
            pass_count=self.pass_count,
            history=run.history,
            start_counts=StartCounts(self.start_count, run.start_count)
            if self.start_count
            else None,
            canonicalize=not self.plan.determines_component_order,
        )

    def _start_outlier_candidates(self, outlier_filter: OutlierFilter) -> None:
        typical_weight = self._summary.sample.typical_weight
        for run in list(self.group.runs):
            outliers = run.outliers
            run.outliers = None
            if outliers is not None and outlier_filter.is_significant(outliers, typical_weight):
                for params in self.search.reinitialize_from_outliers(run.point.params, outliers):
                    self._add_run_from_sample(params)

    def _add_run_from_sample(
        self, params: Params, previous_run: Run | None = None, start_count: int = 0
    ) -> None:
        sample = self._summary.sample
        if not sample.is_complete:
            params = self.problem.smooth_params(params, sample)
        run = create_run(self.problem, self.local_algorithm, params, self.tolerance, previous_run)
        run.start_count = start_count
        self.add_run(run)


def start_fit(plan: Plan, summary: DataSummary) -> ModelFit:
    """Prepare the model and find its starts."""
    fit = ModelFit(plan, summary, plan.build_problem(summary))
    if not fit.start_without_search():
        logger.info("searching for starts among %d rows", summary.sample.row_count)
        fit.search.explore_optima(plan.effort)
        fit.start_from_search(plan.effort)
    return fit
