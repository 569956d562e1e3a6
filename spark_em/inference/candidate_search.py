"""The searches of the candidates of a selection, which share one budget and their solutions.

Every candidate gets a short search, which also starts from the solutions of its neighbors: the
candidates with as many classes, one fewer or one more. The rest of the budget goes to those that
could still be chosen.
"""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from spark_em.core.errors import DataError
from spark_em.core.stacking import Solution
from spark_em.fitting.budget import Effort
from spark_em.fitting.model_fit import ModelFit

logger = logging.getLogger("spark_em")

#: With more candidates than this, a short search only screens: see `Effort.is_screening`.
MAX_THOROUGH_COUNT = 32
#: The most candidates that get a long search.
_MAX_CONTENDER_COUNT = 4
#: The share of one fit's effort for each long search, after screening. Otherwise it gets all.
_SCREENED_CONTENDER_SHARE = 0.08
#: The most neighbors for each number of classes, those with the best criterion first.
_NEIGHBOR_COUNT = 2


def start_candidates(
    fits: Mapping[int, ModelFit], penalties: Mapping[int, float]
) -> dict[int, str]:
    """Give each of `fits` its runs, and return the errors of those that cannot start.

    Args:
        penalties: What the criterion adds to each candidate's -2 log-likelihood.
    """
    logger.info("searching for the starts of %d models", len(fits))
    search = _CandidateSearch(fits, penalties)
    search.run_short_searches()
    search.run_long_searches()
    for index, effort in search.efforts.items():
        with search.record_error(index):
            fits[index].start_from_search(effort)
    return search.errors


@dataclass(eq=False)
class _CandidateSearch:
    """The state of the searches, by the index of each candidate that has one.

    Attributes:
        efforts: That of its last search.
        values: The criterion at its best optimum so far.
        lower_bounds: The lowest value that it might plausibly reach.
    """

    fits: Mapping[int, ModelFit]
    penalties: Mapping[int, float]
    efforts: dict[int, Effort] = field(default_factory=dict)
    values: dict[int, float] = field(default_factory=dict)
    lower_bounds: dict[int, float] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)

    @property
    def _is_screening(self) -> bool:
        return len(self.fits) > MAX_THOROUGH_COUNT

    def run_short_searches(self) -> None:
        """Divide the effort of one fit among all candidates, from the fewest classes up."""
        for index in sorted(self.fits, key=self._get_component_count):
            fit = self.fits[index]
            effort = fit.plan.effort.scale_by(1 / len(self.fits))
            with self.record_error(index):
                if not fit.start_without_search():
                    self._explore_optima(index, effort._replace(is_screening=self._is_screening))

    def run_long_searches(self) -> None:
        share = _SCREENED_CONTENDER_SHARE if self._is_screening else 1
        searched: list[int] = []
        while self.values and len(searched) < _MAX_CONTENDER_COUNT:
            index = next((item for item in self._list_contenders() if item not in searched), None)
            if index is None:
                return
            searched.append(index)
            self._explore_optima(index, self.fits[index].plan.effort.scale_by(share))

    @contextlib.contextmanager
    def record_error(self, index: int) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            self.errors[index] = str(error)

    def _explore_optima(self, index: int, effort: Effort) -> None:
        fit = self.fits[index]
        fit.search.explore_optima(effort, self._select_neighbors(index))
        objective, upper_bound = fit.search.estimate_objective_range(fit.problem.weight)
        self.efforts[index] = effort
        self.values[index] = self.penalties[index] - 2 * objective
        self.lower_bounds[index] = self.penalties[index] - 2 * upper_bound

    def _list_contenders(self) -> list[int]:
        """Return the best candidate, the best with one class fewer, and those that are close.

        However far behind the second is, it may only have missed an optimum that the first shows.
        """
        best, *others = self._rank_candidates()
        smaller = self._rank_candidates(self._get_component_count(best) - 1)[:1]
        close = [index for index in others if self.lower_bounds[index] <= self.values[best]]
        return [best, *smaller, *close]

    def _select_neighbors(self, index: int) -> list[Solution]:
        count = self._get_component_count(index)
        neighbors = []
        for other_count in range(max(count - 1, 1), count + 2) if count else ():
            others = [other for other in self._rank_candidates(other_count) if other != index]
            neighbors += others[:_NEIGHBOR_COUNT]
        return [self.fits[other].search.best_solution for other in neighbors]

    def _rank_candidates(self, component_count: int | None = None) -> list[int]:
        """Return all searched candidates, or those with `component_count` classes, best first."""
        ranked = sorted(self.values, key=self.values.__getitem__)
        if component_count is None:
            return ranked
        return [index for index in ranked if self._get_component_count(index) == component_count]

    def _get_component_count(self, index: int) -> int:
        return self.fits[index].problem.class_count
