"""Successive halving: advance all runs by a few steps, keep the better half, and repeat."""

import math
from typing import NamedTuple, Protocol

import numpy as np

from spark_em.core.arrays import Array, Integers, Mask
from spark_em.fitting.optima import Optimum, OptimumList

#: The steps before the first cut. Each further cut comes after more steps, by this factor.
_FIRST_STEP_COUNT = 5
_STEP_COUNT_GROWTH = 1.4
#: The mean number of steps that a start then takes.
MEAN_STEP_COUNT = 16
#: This many runs are never cut for their rank, but only if they cannot be competitive.
_MIN_SURVIVOR_COUNT = 2


class Ranking(NamedTuple):
    """For each run: its penalized objective, a bound on its further gain, and whether it ended."""

    values: Array
    gain_upper_bounds: Array
    has_converged: Mask


class Population(Protocol):
    """Runs that advance together."""

    def __len__(self) -> int: ...

    def advance_runs(self, step_count: int) -> Ranking:
        """Take up to `step_count` steps. A run that fails numerically is removed."""

    def get_optimum(self, index: int) -> Optimum:
        """Return the present state of one run."""

    def retain_runs(self, indices: Integers) -> None: ...


def run_successive_halving(
    population: Population, optima: OptimumList, max_steps: int, start_count: int
) -> None:
    """Optimize `population`, and add the runs that converge or reach `max_steps` to `optima`.

    Args:
        start_count: The number of independent starts that each run stands for: 1 for a new one,
            and 0 for one that derives from an optimum.
    """
    step_count = _FIRST_STEP_COUNT
    total_count = 0
    while len(population):
        values, gain_upper_bounds, has_converged = population.advance_runs(step_count)
        total_count += step_count
        has_ended = has_converged | (total_count >= max_steps)
        for index in np.flatnonzero(has_ended & (values >= optima.min_useful_value)).tolist():
            optimum = population.get_optimum(index)
            optimum.start_count = start_count
            optima.add_optimum(optimum)

        upper_bounds = values + gain_upper_bounds
        min_value = max(optima.min_useful_value, values.max(initial=-math.inf) - optima.margin)
        candidates = np.flatnonzero(~has_ended & (upper_bounds >= min_value))
        survivor_count = max(len(values) // 2, _MIN_SURVIVOR_COUNT)
        order = np.argsort(-upper_bounds[candidates], kind="stable")
        population.retain_runs(np.sort(candidates[order[:survivor_count]]))
        step_count = min(math.ceil(step_count * _STEP_COUNT_GROWTH), max_steps - total_count)
