"""One optimization from one start, and a group of them that compete for the best optimum."""

import itertools
from dataclasses import dataclass, field, replace

from spark_em.core.errors import DataError
from spark_em.core.probabilities import MIN_POSSIBLE_OBJECTIVE
from spark_em.core.records import Params, Statistics
from spark_em.execution.views import Reweighting
from spark_em.fitting.outliers import OutlierFilter, OutlierRows
from spark_em.fitting.passes import Request, Result
from spark_em.fitting.subsets import RowSubset
from spark_em.optimizers.base import Algorithm, State
from spark_em.optimizers.problem import Point, Problem

#: A run is assumed to gain at most this many times its last two gains,
_RECENT_GAIN_FACTOR = 10
#: and at most this many times its algorithm's estimate. Lower values prune sooner, at more risk.
_REMAINING_GAIN_FACTOR = 3
#: A run is near its optimum when its bound on the gain is within this many resolutions.
_NEAR_OPTIMUM_RESOLUTIONS = 3
#: Until then, two runs are merged only within this fraction of a resolution: as exact duplicates.
_DUPLICATE_RESOLUTION_FRACTION = 1e-6


@dataclass(eq=False)
class Run:
    """One optimization from one start.

    Attributes:
        tolerance: It has converged when the remaining gain is at most this many nats; never if 0.
        reweight: Applied to the rows in every pass.
        subset: The subsets of the rows, for an algorithm that takes several steps in a pass.
        outlier_filter: Applied in the next pass only, which stores its result in `outliers`.
        history: The accepted objective after each pass.
        recent_gains: The last two absolute changes in the objective between accepted points.
        start_count: The number of the search's starts that have reached this optimum.
        is_pruned: Whether it was stopped because it cannot win.
        accepted_pass_bytes: The `Result.pass_bytes` of the accepted point's statistics.
    """

    problem: Problem
    algorithm: Algorithm
    state: State
    tolerance: float
    reweight: Reweighting | None = None
    subset: RowSubset | None = None
    outlier_filter: OutlierFilter | None = None
    outliers: OutlierRows | None = None
    history: list[float] = field(default_factory=list)
    recent_gains: tuple[float, ...] = ()
    start_count: int = 0
    is_pruned: bool = False
    accepted_pass_bytes: int | None = None
    _subsets_log_likelihood: float = field(default=0.0, init=False)

    @property
    def point(self) -> Point:
        """The accepted point."""
        assert self.state.accepted is not None
        return self.state.accepted

    @property
    def is_warming_up(self) -> bool:
        return self.algorithm.warm_up_passes > 0

    @property
    def is_comparable(self) -> bool:
        """Whether it has a value of the true objective."""
        return self.state.accepted is not None and not self.algorithm.warm_up_passes

    @property
    def has_converged(self) -> bool:
        return self.tolerance > 0 and self.state.remaining_gain <= self.tolerance

    @property
    def is_active(self) -> bool:
        return not (self.is_pruned or self.has_converged)

    @property
    def gain_upper_bound(self) -> float:
        """A heuristic upper bound on the gain that remains, in nats."""
        bound = _REMAINING_GAIN_FACTOR * self.state.remaining_gain
        if len(self.recent_gains) < 2:
            return bound
        return min(_RECENT_GAIN_FACTOR * sum(self.recent_gains), bound)

    @property
    def steps_per_pass(self) -> int:
        if self.subset is None or self.algorithm.subset_count == 1:
            return 1
        return self.subset.count

    def create_request(self, step_index: int) -> Request:
        """Return the E step that the algorithm needs for this step of the pass."""
        reweight = self.reweight
        if self.subset is not None and self.steps_per_pass > 1:
            reweight = replace(self.subset, index=step_index)
        model = self.algorithm.ask(self.problem, self.state)
        return Request(model, self.state.trial, reweight, self.outlier_filter)

    def apply_result(self, result: Result, step_index: int) -> None:
        """Advance the algorithm with the result of `create_request(step_index)`."""
        previous = self.state.accepted
        step_count = self.steps_per_pass
        stats = result.stats if step_count == 1 else self._scale_subset(result.stats, step_index)
        point = Point(self.problem, self.state.trial, stats)
        if previous is None and not point.objective > MIN_POSSIBLE_OBJECTIVE:
            raise DataError("some rows are impossible under the given parameters")
        self.state = self.algorithm.tell(self.state, point)
        if self.state.accepted is point:
            self.accepted_pass_bytes = result.pass_bytes
        if step_index == step_count - 1:
            self._finish_pass(previous, result.outliers)

    def _scale_subset(self, stats: Statistics, step_index: int) -> Statistics:
        """Scale a subset's statistics to all rows, so that a prior keeps its relative weight.

        Their log-likelihood becomes the total over the subsets of this pass so far.
        """
        earlier_total = self._subsets_log_likelihood if step_index else 0.0
        self._subsets_log_likelihood = stats.log_likelihood + earlier_total
        return (stats * self.steps_per_pass).replace(log_likelihood=self._subsets_log_likelihood)

    def _finish_pass(self, previous: Point | None, outliers: OutlierRows | None) -> None:
        point = self.point
        self.history.append(point.objective)
        self.outliers = outliers
        self.outlier_filter = None
        if previous is not None and point is not previous:
            gain = abs(point.objective - previous.objective)
            self.recent_gains = (*self.recent_gains[-1:], gain)
        if len(self.history) == self.algorithm.warm_up_passes:
            self.algorithm = self.algorithm.select_local_algorithm(self.problem)
            self.state = self.algorithm.create_state(self.state.trial)
            self.recent_gains = ()


def create_run(
    problem: Problem,
    algorithm: Algorithm,
    params: Params,
    tolerance: float,
    previous_run: Run | None = None,
) -> Run:
    """Return a run from `params`. It reuses the curvature that `previous_run` has learned."""
    previous_state = None if previous_run is None else previous_run.state
    return Run(problem, algorithm, algorithm.create_state(params, previous_state), tolerance)


@dataclass(eq=False)
class RunGroup:
    """Competing runs of one model.

    Attributes:
        resolution: Runs that end within this many nats are taken to have the same optimum.
    """

    runs: list[Run]
    resolution: float = 0.0

    @property
    def best_run(self) -> Run:
        """The run with the highest penalized objective, or the first if none is comparable."""
        ranked = self.rank_runs()
        return ranked[0] if ranked else self.runs[0]

    def rank_runs(self) -> list[Run]:
        """Return the comparable runs, in descending order of their penalized objectives."""
        runs = [run for run in self.runs if run.is_comparable]
        if len(runs) > 1:  # A single run needs no penalty, which takes time to compute.
            runs.sort(key=lambda run: -run.point.penalized_objective)
        return runs

    def prune_runs(self) -> None:
        """Merge the runs that have the same optimum, and stop those that cannot win."""
        ranked = self.rank_runs()
        for better, worse in itertools.pairwise(ranked):
            if better in self.runs and self._have_same_optimum(better, worse):
                self._merge_runs(better, worse)
            elif not worse.is_pruned and self._is_dominated(worse, ranked[0]):
                worse.is_pruned = True
        # The best run may have been pruned for trailing one whose component has since collapsed.
        best_run = next((run for run in ranked if run in self.runs), self.runs[0])
        best_run.is_pruned = False

    def _have_same_optimum(self, better: Run, worse: Run) -> bool:
        difference = better.point.penalized_objective - worse.point.penalized_objective
        if difference > self.resolution:
            return False
        max_gain = max(better.gain_upper_bound, worse.gain_upper_bound)
        if max_gain <= _NEAR_OPTIMUM_RESOLUTIONS * self.resolution:
            return True
        return difference <= _DUPLICATE_RESOLUTION_FRACTION * self.resolution

    def _merge_runs(self, first: Run, second: Run) -> None:
        """Keep the run that started earlier, so that rounding does not decide between the two."""
        survivor, duplicate = sorted([first, second], key=self.runs.index)
        survivor.start_count += duplicate.start_count
        survivor.is_pruned = survivor.is_pruned and duplicate.is_pruned
        self.runs.remove(duplicate)

    def _is_dominated(self, run: Run, best_run: Run) -> bool:
        upper_bound = run.point.penalized_objective + run.gain_upper_bound
        return upper_bound < best_run.point.penalized_objective
