"""The distinct local optima that a search has found."""

import bisect
import math
from dataclasses import dataclass, field

from spark_em.core.records import Params
from spark_em.fitting.runs import Run

#: The optima that are kept, as parents of mutations and as candidates for more rows.
MAX_OPTIMUM_COUNT = 6
#: Of two merged optima, the later is kept if it is better by this fraction of the resolution.
_REPLACEMENT_RESOLUTIONS = 0.2


@dataclass(eq=False)
class Optimum:
    """The end of a run.

    Attributes:
        value: Its penalized objective.
        gain_upper_bound: A heuristic bound on what further steps could add to `value`.
        run: The run, with the curvature that it has learned, unless it was stacked.
        start_count: The number of independent starts that have reached it.
    """

    params: Params
    value: float
    gain_upper_bound: float
    is_degenerate: bool
    run: Run | None = None
    start_count: int = 0


def describe_run(run: Run) -> Optimum:
    point = run.point
    is_degenerate = point.spurious_gain > 0
    value = point.penalized_objective
    return Optimum(point.params, value, run.gain_upper_bound, is_degenerate, run, run.start_count)


@dataclass(eq=False)
class OptimumList:
    """The best optima, in descending order of value.

    Attributes:
        resolution: Two optima within this many nats are taken to be the same.
        margin: An optimum within this many nats of the best is a close competitor.
    """

    resolution: float
    margin: float
    items: list[Optimum] = field(default_factory=list)

    @property
    def best_value(self) -> float:
        return self.items[0].value if self.items else -math.inf

    @property
    def min_useful_value(self) -> float:
        """The value below which an optimum would not be among the close competitors."""
        is_full = len(self.items) == MAX_OPTIMUM_COUNT
        last_value = self.items[-1].value if is_full else -math.inf
        return max(last_value, self.best_value - self.margin) - self.resolution

    def list_competitors(self) -> list[Optimum]:
        """Return the best optimum, and then those within `margin` of it."""
        return [item for item in self.items if item.value >= self.best_value - self.margin]

    def add_optimum(self, optimum: Optimum) -> None:
        """Insert `optimum`, or merge it with a known one of about the same value."""
        distances = [abs(item.value - optimum.value) for item in self.items]
        if distances and min(distances) <= self.resolution:
            known = self.items.pop(distances.index(min(distances)))
            start_count = known.start_count + optimum.start_count
            # The earlier one is preferred, so that rounding does not choose between the two.
            if optimum.value <= known.value + _REPLACEMENT_RESOLUTIONS * self.resolution:
                optimum = known
            optimum.start_count = start_count
        bisect.insort(self.items, optimum, key=lambda item: -item.value)
        del self.items[MAX_OPTIMUM_COUNT:]
