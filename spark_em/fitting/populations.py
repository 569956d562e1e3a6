"""The two ways to run many starts: stacked in one call of the kernels, or one at a time."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from spark_em.core.arrays import Integers
from spark_em.core.records import Params
from spark_em.core.stacking import (
    Solution,
    Stack,
    StackedModel,
    StackProgress,
    concatenate_progress,
    concatenate_stacks,
)
from spark_em.execution.memory import map_in_parallel
from spark_em.fitting.halving import MEAN_STEP_COUNT, Population, Ranking
from spark_em.fitting.loop import optimize_groups
from spark_em.fitting.optima import Optimum, describe_run
from spark_em.fitting.passes import Evaluator
from spark_em.fitting.runs import Run, RunGroup, create_run
from spark_em.optimizers.base import Algorithm
from spark_em.optimizers.problem import Problem

# Python's share of the work, in the nominal seconds of `budget`.
_SECONDS_PER_RUN_STEP = 350e-6
_SECONDS_PER_STACK_STEP = 100e-6
_SECONDS_PER_STACKED_START = 120e-6

#: A stacked run is assumed to gain at most this many times what its last two steps gained.
_RECENT_GAIN_FACTOR = 4


@dataclass(eq=False)
class Runner(ABC):
    """Creates the populations of one model on one sample, and counts their work.

    Attributes:
        step_seconds: The result of `budget.estimate_step_seconds`.
        tolerance: A run has converged when at most this many nats remain to be gained.
    """

    step_seconds: float
    tolerance: float
    spent_seconds: float = field(default=0.0, init=False)

    @property
    @abstractmethod
    def start_seconds(self) -> float:
        """The mean cost of a start under successive halving."""

    @property
    @abstractmethod
    def single_step_seconds(self) -> float:
        """The cost of a step of one run alone."""

    @abstractmethod
    def create_starts(self, count: int, neighbors: Sequence[Solution]) -> Population:
        """Return up to `count` more starts, and one from each of `neighbors` that it can use."""

    @abstractmethod
    def create_runs(self, all_params: Sequence[Params]) -> Population: ...

    def mutate_solutions(self, parents: Sequence[Solution], count: int) -> Population:
        """Return `count` random changes of `parents`, or none if the model makes none."""
        return self.create_runs([])


@dataclass(eq=False)
class StackRunner(Runner):
    model: StackedModel

    @property
    def start_seconds(self) -> float:
        return _SECONDS_PER_STACKED_START + MEAN_STEP_COUNT * self.step_seconds

    @property
    def single_step_seconds(self) -> float:
        return _SECONDS_PER_STACK_STEP + self.step_seconds

    def create_starts(self, count: int, neighbors: Sequence[Solution]) -> Population:
        stack = self.model.create_starts(count, neighbors)
        self.spent_seconds += stack.run_count * _SECONDS_PER_STACKED_START
        return _StackedPopulation(self, stack)

    def create_runs(self, all_params: Sequence[Params]) -> Population:
        stacks = [Stack(params, 1) for params in all_params]
        return _StackedPopulation(self, concatenate_stacks(stacks))

    def mutate_solutions(self, parents: Sequence[Solution], count: int) -> Population:
        self.spent_seconds += count * _SECONDS_PER_STACKED_START
        return _StackedPopulation(self, self.model.mutate_solutions(parents, count))

    def run_steps(self, stack: Stack, step_count: int) -> StackProgress:
        parts = stack.split_runs(self.model.max_run_count)
        seconds = len(parts) * _SECONDS_PER_STACK_STEP + stack.run_count * self.step_seconds
        self.spent_seconds += (step_count + 1) * seconds
        results = map_in_parallel(lambda part: self.model.run_steps(part, step_count), parts)
        return concatenate_progress(list(results))


class _StackedPopulation:
    def __init__(self, runner: StackRunner, stack: Stack) -> None:
        self._runner = runner
        self._stack = stack

    def __len__(self) -> int:
        return self._stack.run_count

    def advance_runs(self, step_count: int) -> Ranking:
        self._stack, objectives, spurious_gains, recent_gains = self._runner.run_steps(
            self._stack, step_count
        )
        bounds = _RECENT_GAIN_FACTOR * recent_gains
        self._is_degenerate = spurious_gains > 0
        self._ranking = Ranking(
            objectives - spurious_gains, bounds, bounds <= self._runner.tolerance
        )
        return self._ranking

    def get_optimum(self, index: int) -> Optimum:
        return Optimum(
            self._stack.select_runs([index]).params,
            float(self._ranking.values[index]),
            float(self._ranking.gain_upper_bounds[index]),
            bool(self._is_degenerate[index]),
        )

    def retain_runs(self, indices: Integers) -> None:
        self._stack = self._stack.select_runs(indices)


@dataclass(eq=False)
class IndividualRunner(Runner):
    """Runs `algorithm` from each of `starts`. Other runs skip its warm-up."""

    problem: Problem
    evaluator: Evaluator
    algorithm: Algorithm
    starts: Iterator[Params]

    @property
    def start_seconds(self) -> float:
        step_count = MEAN_STEP_COUNT + self.algorithm.warm_up_passes
        return step_count * self.single_step_seconds

    @property
    def single_step_seconds(self) -> float:
        return _SECONDS_PER_RUN_STEP + self.step_seconds

    def create_starts(self, count: int, neighbors: Sequence[Solution]) -> Population:
        return self._create_population(self.algorithm, itertools.islice(self.starts, count))

    def create_runs(self, all_params: Sequence[Params]) -> Population:
        local_algorithm = self.algorithm.select_local_algorithm(self.problem)
        return self._create_population(local_algorithm, all_params)

    def _create_population(self, algorithm: Algorithm, all_params: Iterable[Params]) -> Population:
        runs = [create_run(self.problem, algorithm, item, self.tolerance) for item in all_params]
        return _IndividualPopulation(self, runs)

    def run_steps(self, runs: Sequence[Run], step_count: int) -> None:
        initial_count = sum(len(run.history) for run in runs)
        groups = [RunGroup([run]) for run in runs]
        optimize_groups(self.evaluator, groups, runs[0].algorithm.warm_up_passes + step_count)
        pass_count = sum(len(run.history) for run in runs) - initial_count
        self.spent_seconds += pass_count * self.single_step_seconds


@dataclass(eq=False)
class _IndividualPopulation:
    runner: IndividualRunner
    runs: list[Run]

    def __len__(self) -> int:
        return len(self.runs)

    def advance_runs(self, step_count: int) -> Ranking:
        self.runner.run_steps(self.runs, step_count)
        bounds = np.array([run.gain_upper_bound for run in self.runs])
        # Near a boundary the algorithm's own estimate stays high long after the gains have ended.
        has_converged = np.array([run.has_converged for run in self.runs])
        return Ranking(
            np.array([run.point.penalized_objective for run in self.runs]),
            bounds,
            has_converged | (bounds <= self.runner.tolerance),
        )

    def get_optimum(self, index: int) -> Optimum:
        return describe_run(self.runs[index])

    def retain_runs(self, indices: Integers) -> None:
        self.runs = [self.runs[index] for index in indices]
