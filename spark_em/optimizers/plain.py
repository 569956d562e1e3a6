"""The textbook EM iteration."""

import math
from dataclasses import dataclass
from typing import ClassVar

from spark_em.core.records import Params
from spark_em.optimizers.base import Algorithm, State, backtrack_m_step
from spark_em.optimizers.convergence import extrapolate_gains
from spark_em.optimizers.problem import Point


@dataclass(frozen=True)
class PlainMemory:
    previous_gain: float = math.inf


type _State = State[PlainMemory]


@dataclass(frozen=True)
class PlainEM(Algorithm[PlainMemory]):
    """One E step and one M step per pass, from a single start."""

    uses_multistart: ClassVar[bool] = False

    def create_state(self, params: Params, previous: _State | None = None) -> _State:
        return State(params, PlainMemory())

    def tell(self, state: _State, point: Point) -> _State:
        if state.accepted is None:
            return State(point.em_update, state.memory, point)
        if backtracked := backtrack_m_step(state, point):
            return backtracked
        gain = point.objective - state.accepted.objective
        remaining_gain = extrapolate_gains(state.memory.previous_gain, gain, point)
        return State(point.em_update, PlainMemory(gain), point, remaining_gain)
