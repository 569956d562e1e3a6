"""Algorithms that take several steps in a pass, each on a subset of the rows."""

from dataclasses import dataclass
from typing import ClassVar

from spark_em.core.records import Params
from spark_em.core.settings import validate_integer
from spark_em.optimizers.base import Algorithm, State
from spark_em.optimizers.default import select_default_algorithm
from spark_em.optimizers.problem import Point, Problem

#: Every subset reads all blocks, so this bounds the cost of a pass.
_MAX_SUBSET_COUNT = 4096
#: Stochastic approximation converges for exponents in (0.5, 1]; smaller ones forget sooner.
_STEP_DECAY_EXPONENT = 0.6
#: Below 1, so that a component survives a subset that has none of its rows.
_MAX_STEP_LENGTH = 0.9


@dataclass(frozen=True)
class OnlineMemory:
    step_count: int = 0


type _State = State[OnlineMemory]


@dataclass(frozen=True)
class OrderedSubsets(Algorithm[OnlineMemory]):
    """OSEM (Hudson and Larkin, 1994): a full EM step on each of `subsets` subsets of the rows.

    This reaches a limit cycle around the optimum, so after `sweeps` passes the default algorithm
    continues. To stop before that, set `max_passes`.
    """

    uses_multistart: ClassVar[bool] = False

    subsets: int = 8
    sweeps: int = 10

    def __post_init__(self) -> None:
        validate_integer("subsets", self.subsets, maximum=_MAX_SUBSET_COUNT)
        validate_integer("sweeps", self.sweeps)

    @property
    def warm_up_passes(self) -> int:
        return self.sweeps

    @property
    def subset_count(self) -> int:
        return self.subsets

    def create_state(self, params: Params, previous: _State | None = None) -> _State:
        return State(params, OnlineMemory())

    def tell(self, state: _State, point: Point) -> _State:
        step_count = state.memory.step_count
        return State(self._compute_trial(point, step_count), OnlineMemory(step_count + 1), point)

    def get_final_params(self, state: _State) -> Params:
        return state.trial

    def select_local_algorithm(self, problem: Problem) -> Algorithm:
        return select_default_algorithm(problem)

    def _compute_trial(self, point: Point, step_count: int) -> Params:
        return point.em_update


@dataclass(frozen=True)
class OnlineEM(OrderedSubsets):
    """Stepwise EM (Cappé and Moulines, 2009): ordered subsets with a decreasing step length.

    Statistics are centered on their own parameters and cannot be averaged, so the running mean is
    that of the M steps' results. The two agree to first order.
    """

    subsets: int = 16
    sweeps: int = 5

    def _compute_trial(self, point: Point, step_count: int) -> Params:
        step_length = _MAX_STEP_LENGTH * (1 + step_count / self.subsets) ** -_STEP_DECAY_EXPONENT
        trial = point.problem.move_params(point.params, step_length * point.em_step)
        return point.em_update if trial is None else trial
