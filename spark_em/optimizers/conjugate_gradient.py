"""Jamshidian and Jennrich's (1993) AEM: conjugate gradients, preconditioned by the EM step."""

import math
from dataclasses import dataclass, replace

import numpy as np

from spark_em.core.arrays import Array
from spark_em.core.probabilities import TINY
from spark_em.core.records import Params
from spark_em.optimizers.base import (
    MAX_QUADRATIC_GAIN,
    Algorithm,
    State,
    backtrack_or_stop,
    require_gradient,
)
from spark_em.optimizers.convergence import append_gain, extrapolate_uneven_gains
from spark_em.optimizers.problem import Point, Problem

#: The strong Wolfe condition: a line search ends where the slope has fallen to this fraction.
_MAX_SLOPE_FRACTION = 0.3
#: Each retry on a line costs a pass, so the search is inexact.
_MAX_RETRY_COUNT = 2
#: The first step length, in EM steps. EM's steps are too short, and twice them is still stable.
_INITIAL_STEP_LENGTH = 2.0
#: The range of the first step length on later lines, which is otherwise that of the previous line.
_MIN_STEP_LENGTH = 1.0
_MAX_STEP_LENGTH = 10.0
#: The range of the factor by which a retry scales the step, since a secant can be far off.
_MIN_RETRY_FACTOR = 0.1
_MAX_RETRY_FACTOR = 10.0
#: A step that lowered the objective is at least halved.
_MAX_RETRY_FACTOR_AFTER_LOSS = 0.5


@dataclass(frozen=True)
class LineSearchMemory:
    """The line search from the accepted point.

    Attributes:
        direction: The search direction; empty if the trial is the plain EM update.
        step_length: The trial's multiple of `direction`.
        retry_count: The number of earlier trials on this line.
    """

    direction: Array
    recent_gains: tuple[float, ...] = ()
    step_length: float = _INITIAL_STEP_LENGTH
    retry_count: int = 0


type _State = State[LineSearchMemory]


@dataclass(frozen=True)
class ConjugateGradient(Algorithm[LineSearchMemory]):
    """Directions by the Hestenes-Stiefel formula, and step lengths by the secant method.

    Each trial on a line costs a pass. If a line search gains nothing, the EM step is taken.
    """

    def create_state(self, params: Params, previous: _State | None = None) -> _State:
        return State(params, LineSearchMemory(np.empty(0)))

    def tell(self, state: _State, point: Point) -> _State:
        accepted = state.accepted
        line = state.memory
        if accepted is None:
            return State(point.em_update, line, point)
        if len(line.direction):
            return _continue_line_search(accepted, point, line)

        gain = point.objective - accepted.objective
        if not gain > point.rounding_error:
            return backtrack_or_stop(state, point)
        is_far_from_optimum = gain > MAX_QUADRATIC_GAIN * point.problem.weight
        direction = np.empty(0) if is_far_from_optimum else point.em_step
        recent_gains = append_gain(line.recent_gains, gain)
        return _propose_trial(point, LineSearchMemory(direction, recent_gains))

    def select_local_algorithm(self, problem: Problem) -> Algorithm:
        require_gradient(problem)
        return self


def _continue_line_search(origin: Point, point: Point, line: LineSearchMemory) -> _State:
    """Retry on the same line, abandon it, or accept `point` and start the next line."""
    gain = point.objective - origin.objective
    initial_slope = float(line.direction @ origin.gradient)
    final_slope = float(line.direction @ point.gradient)
    slope_decrease = initial_slope - final_slope

    is_steep = abs(final_slope) > _MAX_SLOPE_FRACTION * initial_slope
    if line.retry_count < _MAX_RETRY_COUNT and (is_steep or not gain > 0):
        secant_root = initial_slope / max(slope_decrease, TINY)
        max_factor = _MAX_RETRY_FACTOR if gain > 0 else _MAX_RETRY_FACTOR_AFTER_LOSS
        step_length = line.step_length * min(max(secant_root, _MIN_RETRY_FACTOR), max_factor)
        retry = replace(line, step_length=step_length, retry_count=line.retry_count + 1)
        return _propose_trial(origin, retry)
    if not gain > point.rounding_error:
        return _propose_trial(origin, LineSearchMemory(np.empty(0), line.recent_gains))

    next_line = LineSearchMemory(
        direction=_compute_conjugate_direction(origin, point, line.direction, slope_decrease),
        recent_gains=append_gain(line.recent_gains, gain),
        step_length=min(max(line.step_length, _MIN_STEP_LENGTH), _MAX_STEP_LENGTH),
    )
    return _propose_trial(point, next_line)


def _compute_conjugate_direction(
    origin: Point, point: Point, previous_direction: Array, slope_decrease: float
) -> Array:
    """Return the Hestenes-Stiefel direction at `point`, or the EM step if that does not ascend."""
    beta = 0.0
    if slope_decrease > 0:
        gradient_change = point.gradient - origin.gradient
        beta = max(float(point.em_step @ gradient_change) / slope_decrease, 0.0)
    direction = point.em_step + beta * previous_direction
    return direction if direction @ point.gradient > 0 else point.em_step


def _propose_trial(origin: Point, line: LineSearchMemory) -> _State:
    """Return the state whose trial is on `line` or, if that is infeasible, the EM update."""
    if line.retry_count:
        remaining_gain = math.inf
    else:
        remaining_gain = extrapolate_uneven_gains(line.recent_gains, origin)
    if len(line.direction):
        trial = origin.problem.move_params(origin.params, line.step_length * line.direction)
        if trial is not None:
            return State(trial, line, origin, remaining_gain)
    no_line = LineSearchMemory(np.empty(0), line.recent_gains)
    return State(origin.em_update, no_line, origin, remaining_gain)
