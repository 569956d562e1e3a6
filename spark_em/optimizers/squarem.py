"""SQUAREM, scheme 3 of Varadhan and Roland (2008), with a monotonicity check."""

import enum
import math
from dataclasses import dataclass, replace

from spark_em.core.arrays import Array
from spark_em.core.probabilities import TINY
from spark_em.core.records import Params
from spark_em.optimizers.base import Algorithm, State, backtrack_m_step
from spark_em.optimizers.problem import Point

#: The cap on the step length starts at this value, and grows by this factor whenever it binds.
_CAP_GROWTH = 4.0
#: A rejected extrapolation undoes two such increases.
_CAP_REDUCTION = _CAP_GROWTH**2
#: The cap stays high enough for an extrapolation to differ from two EM steps, which have length 1.
_MIN_CAP = 2.0
#: A shorter extrapolation gains too little over two EM steps to be worth a trial.
_MIN_STEP_LENGTH = 1.1
#: The number of cycles whose longest step estimates EM's slowest rate.
_RECENT_CYCLE_COUNT = 8
#: Multiplies the estimate of the remaining gain, since the slowest direction may be hidden.
_SAFETY_FACTOR = 4
#: The same after a single cycle, which is too little evidence to stop on.
_FIRST_CYCLE_SAFETY_FACTOR = 1e4


class Phase(enum.Enum):
    """Which point of a cycle the trial is."""

    ORIGIN = enum.auto()
    EM_UPDATE = enum.auto()
    EXTRAPOLATION = enum.auto()


@dataclass(frozen=True)
class SquaremMemory:
    """`recent_step_lengths` holds the lengths that the last cycles computed, before the cap."""

    phase: Phase = Phase.ORIGIN
    max_step_length: float = _CAP_GROWTH
    recent_step_lengths: tuple[float, ...] = ()


type _State = State[SquaremMemory]


@dataclass(frozen=True)
class Squarem(Algorithm[SquaremMemory]):
    """Extrapolates from every two EM steps, and keeps the result unless the objective decreases.

    It needs only the model's E and M steps.
    """

    def create_state(self, params: Params, previous: _State | None = None) -> _State:
        step_lengths = () if previous is None else previous.memory.recent_step_lengths
        return State(params, SquaremMemory(recent_step_lengths=step_lengths))

    def tell(self, state: _State, point: Point) -> _State:
        accepted = state.accepted
        memory = state.memory
        if accepted is None:
            return State(point.em_update, replace(memory, phase=Phase.EM_UPDATE), point)
        if memory.phase is Phase.EXTRAPOLATION:
            return _finish_cycle(accepted, point, memory)
        if backtracked := backtrack_m_step(state, point):
            return backtracked

        gain = point.objective - accepted.objective
        if gain <= point.rounding_error:
            # EM cannot lower the objective, so only rounding error is left.
            best = point if gain >= -point.rounding_error else accepted
            return replace(state, accepted=best, remaining_gain=0.0)
        if memory.phase is Phase.ORIGIN:
            return State(point.em_update, replace(memory, phase=Phase.EM_UPDATE), point)
        return _extrapolate_steps(accepted, point, memory)


def _finish_cycle(accepted: Point, extrapolated: Point, memory: SquaremMemory) -> _State:
    """Accept or reject the extrapolation, and return the first state of the next cycle."""
    if extrapolated.objective - accepted.objective >= -accepted.rounding_error:
        return State(extrapolated.em_update, replace(memory, phase=Phase.ORIGIN), extrapolated)
    max_step_length = max(memory.max_step_length / _CAP_REDUCTION, _MIN_CAP)
    next_memory = SquaremMemory(Phase.ORIGIN, max_step_length, memory.recent_step_lengths)
    return State(accepted.em_update, next_memory, accepted)


def _extrapolate_steps(origin: Point, point: Point, memory: SquaremMemory) -> _State:
    """Return the state whose trial extrapolates the EM steps at `origin` and its update `point`."""
    step_change = point.em_step - origin.em_step
    ideal_length = _compute_step_length(origin, point, step_change)
    recent_lengths = (*memory.recent_step_lengths, ideal_length)[-_RECENT_CYCLE_COUNT:]

    # A step length is 1 / (1 - EM's rate), and about half that many steps' gain remains.
    gain = point.objective - origin.objective
    safety_factor = _SAFETY_FACTOR if len(recent_lengths) > 1 else _FIRST_CYCLE_SAFETY_FACTOR
    remaining_gain = gain * max(recent_lengths) * safety_factor

    cap = memory.max_step_length
    next_cap = cap * _CAP_GROWTH if ideal_length > cap else cap
    length = min(ideal_length, cap)
    while length > _MIN_STEP_LENGTH:
        change = 2 * length * origin.em_step + length**2 * step_change
        if (trial := point.problem.move_params(origin.params, change)) is not None:
            next_memory = SquaremMemory(Phase.EXTRAPOLATION, next_cap, recent_lengths)
            return State(trial, next_memory, point, remaining_gain)
        length = (length + 1) / 2
    next_memory = SquaremMemory(Phase.EM_UPDATE, cap, recent_lengths)
    return State(point.em_update, next_memory, point, remaining_gain)


def _compute_step_length(origin: Point, point: Point, step_change: Array) -> float:
    """Return the norm of the first EM step over that of `step_change`, but at least 1."""
    if point.problem.has_gradient:
        # These are norms in the information metric, which does not depend on units.
        squared_step = origin.em_step @ origin.gradient
        squared_change = step_change @ (point.gradient - origin.gradient)
    else:
        squared_step = origin.em_step @ origin.em_step
        squared_change = step_change @ step_change
    squared_ratio = abs(float(squared_step)) / max(abs(float(squared_change)), TINY)
    return max(math.sqrt(squared_ratio), 1.0)
