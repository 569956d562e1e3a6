"""The search on one sample: rounds of starts, the model's moves, and mutations of the optima."""

import itertools
from collections.abc import Sequence

from spark_em.core.capabilities import LocalSearch
from spark_em.core.errors import DataError
from spark_em.core.records import Params
from spark_em.core.sample import Sample
from spark_em.core.stacking import Solution
from spark_em.fitting.budget import Effort
from spark_em.fitting.halving import Population, run_successive_halving
from spark_em.fitting.optima import Optimum, OptimumList
from spark_em.fitting.populations import Runner
from spark_em.optimizers.problem import Problem

#: The most starts or mutations in a round. Smaller rounds build on each other's optima sooner.
_MAX_ROUND_SIZE = 48
#: The fewest: each of these counts, as far as its starts cost at most so many nominal seconds.
_MIN_ROUND_SIZES = {3: 1.0, 6: 0.03}
#: The most steps of a run: enough to rank it, if not to converge.
_MAX_STEPS = 60
_SCREENING_STEPS = 12
#: Multiplies those for a model whose optima are separated by plateaus.
_MULTIMODAL_FACTOR = 3
#: A run may take more steps if they cost less than this in all, since one that stops early can pass
#: for another optimum, or for a regular one while a component is still collapsing.
_MAX_RUN_SECONDS = 0.035
#: An optimum that this many starts have reached is accepted, however close its competitors are.
_CONCLUSIVE_START_COUNT = 24
#: The model's moves are tried in batches of this size, and at most this many from one optimum.
_MOVE_BATCH_SIZE = 3
_MAX_MOVE_BATCHES = 2
#: The limit on successful moves is a base count, and a further count for each component.
_BASE_MOVE_COUNT = 4
_MOVES_PER_COMPONENT = 2

# These are in nats, and are multiplied by the typical weight of a row.

#: The stopping tolerance on a sample. Its optimum is only a start, so this can be loose.
TOLERANCE = 0.02
#: Five times the tolerance, so that two converged runs at one optimum are merged.
RESOLUTION = 0.1
#: The lead that sampling error can give a run is this, plus the parameters of two components.
_BASE_SAMPLING_MARGIN = 10
#: A move must gain this much, or it has probably returned to the same optimum.
_MIN_MOVE_GAIN = 0.5


class SampleSearch:
    """The optima of `problem` on `sample`, and the means to find more.

    Attributes:
        start_count: The number of independent starts so far.
    """

    def __init__(
        self, problem: Problem, sample: Sample, runner: Runner, allows_moves: bool
    ) -> None:
        self.sample = sample
        self.start_count = 0
        self._problem = problem
        self._runner = runner
        self._allows_moves = allows_moves
        self._last_moved: Optimum | None = None
        parameter_count = problem.total_parameter_count / (problem.class_count or 1)
        margin = _BASE_SAMPLING_MARGIN + 2 * parameter_count
        self.optima = OptimumList(
            RESOLUTION * sample.typical_weight, margin * sample.typical_weight
        )

    @property
    def is_conclusive(self) -> bool:
        """Whether further starts are unlikely to find a better optimum."""
        best, *others = self.optima.list_competitors()
        if best.start_count >= _CONCLUSIVE_START_COUNT:
            return True
        return not others and not best.is_degenerate

    def run_rounds(self, effort: Effort, neighbors: Sequence[Solution] = ()) -> None:
        """Search until `effort` is spent, counting what has been spent already.

        Args:
            neighbors: Further starts: solutions of similar models, such as one with a class more.
        """
        if effort.start_count is not None:
            self._run_fixed_rounds(effort.start_count)
        elif effort.is_screening:
            if not self.start_count:
                self._run_starts(1, neighbors, is_screening=True)
        else:
            self._run_budgeted_rounds(effort, neighbors)

    def _run_budgeted_rounds(self, effort: Effort, neighbors: Sequence[Solution]) -> None:
        runner = self._runner
        if self.start_count < self._min_round_size or neighbors:
            # This round is the same for any effort, so more changes a fit only by improving it.
            self._run_starts(self._min_round_size, neighbors)
        self.apply_moves()
        while True:
            limit = effort.min_seconds if self.is_conclusive else effort.max_seconds
            size = self._size_round(limit)
            spent_seconds = runner.spent_seconds
            if size < self._min_round_size:
                return
            # Where mutations succeed, they do so far more often than starts.
            if not self._run_mutations(size):
                self._run_starts(size)
            self.apply_moves()
            if runner.spent_seconds == spent_seconds:
                return  # The model has no more starts.

    def run_params(self, all_params: Sequence[Params], start_count: int = 0) -> bool:
        """Optimize from each of `all_params`, and return whether the best value rose."""
        return self._run_population(self._runner.create_runs(all_params), start_count)

    def apply_moves(self) -> None:
        """Apply the model's moves to the best optimum, until none leads to a better one."""
        model = self._problem.model
        if not (self._allows_moves and isinstance(model, LocalSearch)):
            return
        for _ in range(_BASE_MOVE_COUNT + _MOVES_PER_COMPONENT * self._problem.class_count):
            best = self.optima.items[0]
            if self._last_moved is not None and not self._is_gain(self._last_moved.value):
                return
            self._last_moved = best
            moves = model.propose_moves(best.params, self.sample)
            batches = itertools.batched(moves, min(_MOVE_BATCH_SIZE, self._min_round_size))  # noqa: B911
            for batch in itertools.islice(batches, _MAX_MOVE_BATCHES):
                if self.run_params(batch):
                    break

    @property
    def _min_round_size(self) -> int:
        start_seconds = self._runner.start_seconds
        limits = _MIN_ROUND_SIZES.items()
        return max(1, *(min(count, int(seconds / start_seconds)) for count, seconds in limits))

    def _size_round(self, limit_seconds: float) -> int:
        """Return a number of starts that leaves time for as many mutations."""
        remaining_seconds = limit_seconds - self._runner.spent_seconds
        return min(int(remaining_seconds / (2 * self._runner.start_seconds)), _MAX_ROUND_SIZE)

    def _run_fixed_rounds(self, start_count: int) -> None:
        """Run `start_count` starts, and after each round as many mutations while they succeed."""
        while (size := min(start_count - self.start_count, _MAX_ROUND_SIZE)) > 0:
            previous_count = self.start_count
            self._run_starts(size)
            if self.start_count == previous_count:
                return
            self.apply_moves()
            while self._run_mutations(size):
                self.apply_moves()

    def _run_starts(
        self, count: int, neighbors: Sequence[Solution] = (), is_screening: bool = False
    ) -> None:
        population = self._runner.create_starts(count, neighbors)
        self.start_count += len(population)
        self._run_population(population, start_count=1, is_screening=is_screening)
        if not self.optima.items:
            raise DataError(f"none of {self.start_count:,} starts has a finite likelihood")

    def _run_mutations(self, count: int) -> bool:
        if not self._allows_moves:
            return False
        model = self._problem.model
        parents = [Solution(model, item.params) for item in self.optima.list_competitors()]
        return self._run_population(self._runner.mutate_solutions(parents, count))

    def _run_population(
        self, population: Population, start_count: int = 0, is_screening: bool = False
    ) -> bool:
        previous_value = self.optima.best_value
        factor = _MULTIMODAL_FACTOR if self._problem.options.is_multimodal else 1
        max_steps = factor * _SCREENING_STEPS
        if not is_screening:
            affordable_steps = int(_MAX_RUN_SECONDS / self._runner.single_step_seconds)
            max_steps = max(factor * _MAX_STEPS, affordable_steps)
        run_successive_halving(population, self.optima, max_steps, start_count)
        return self._is_gain(previous_value)

    def _is_gain(self, previous_value: float) -> bool:
        return self.optima.best_value > previous_value + _MIN_MOVE_GAIN * self.sample.typical_weight
