"""EM accelerated by L-BFGS: a limited-memory form of Jamshidian and Jennrich's (1997) QN2."""

from dataclasses import dataclass, replace

import numpy as np

from spark_em.core.arrays import Array
from spark_em.core.records import Params
from spark_em.kernels.lbfgs import compute_search_direction
from spark_em.optimizers.base import (
    MAX_QUADRATIC_GAIN,
    Algorithm,
    State,
    backtrack_or_stop,
    require_gradient,
)
from spark_em.optimizers.problem import Point, Problem

#: The range of the number of stored secants. More save passes, and cost memory on the driver.
_MIN_SECANT_COUNT = 4
_MAX_SECANT_COUNT = 40
#: Within that range, the secants hold at most this many values: 32 MB.
_MAX_SECANT_VALUES = 1 << 22
#: The assumed 1 / (1 - EM's rate) while no secant measures it. It is large, to avoid stopping.
_DEFAULT_SLOWDOWN = 1e4
#: Each step on which the objective is not concave lengthens the next by this factor.
_STEP_SCALE_GROWTH = 3
#: The step scale never exceeds the slowdown that is assumed for EM.
_MAX_STEP_SCALE = _DEFAULT_SLOWDOWN
#: The fractions of a step that are tried until one is feasible. These tries cost no pass.
_STEP_FRACTIONS = (1.0, 0.5, 0.25, 0.1)
#: A rejected step shrinks to no less than this fraction, the usual safeguard for interpolation.
_MIN_BACKTRACKING_FRACTION = 0.1


@dataclass(frozen=True)
class QuasiNewtonMemory:
    """The curvature information, and how the trial was obtained.

    Attributes:
        secants: An array of (m, 3, p); see `kernels.lbfgs`.
        is_em_step: Whether the trial is the plain EM update of the accepted point.
        step_scale: Lengthens steps while the objective is convex along them, as near a saddle.
        rejection_count: The number of trials that were rejected from the accepted point.
    """

    secants: Array
    is_em_step: bool = True
    step_scale: float = 1.0
    rejection_count: int = 0


type _State = State[QuasiNewtonMemory]


@dataclass(frozen=True)
class QuasiNewton(Algorithm[QuasiNewtonMemory]):
    """The default algorithm. It learns the curvature on the sample, and so needs few full passes.

    A step that lowers the objective is shortened once, and then replaced by the EM step. The
    iterates do not depend on units, because steps are only ever multiplied with gradients.
    """

    def create_state(self, params: Params, previous: _State | None = None) -> _State:
        if previous is None:
            return State(params, QuasiNewtonMemory(np.empty((0, 3, len(params.flatten())))))
        return State(params, QuasiNewtonMemory(previous.memory.secants))

    def tell(self, state: _State, point: Point) -> _State:
        accepted = state.accepted
        if accepted is None:
            return _propose_trial(point, state.memory)

        gain = point.objective - accepted.objective
        if not gain >= -accepted.rounding_error:
            return _reject_trial(state, accepted, point)
        if gain > MAX_QUADRATIC_GAIN * point.problem.weight:
            return State(point.em_update, _clear_memory(state.memory), point)

        memory = _update_memory(state.memory, accepted, point)
        if gain > point.rounding_error:
            return _propose_trial(point, memory)
        # Only an EM step without gain proves that nothing but rounding error is left.
        if state.memory.is_em_step:
            remaining_gain = 0.0
        else:
            remaining_gain = _propose_trial(point, memory).remaining_gain
        return State(point.em_update, QuasiNewtonMemory(memory.secants), point, remaining_gain)

    def select_local_algorithm(self, problem: Problem) -> Algorithm:
        require_gradient(problem)
        return self


def _clear_memory(memory: QuasiNewtonMemory) -> QuasiNewtonMemory:
    return QuasiNewtonMemory(memory.secants[:0])


def _update_memory(memory: QuasiNewtonMemory, origin: Point, point: Point) -> QuasiNewtonMemory:
    """Store the secant from `origin` to `point` if it shows concavity, else lengthen the steps."""
    step = point.vector - origin.vector
    gradient_decrease = origin.gradient - point.gradient
    em_step_decrease = origin.em_step - point.em_step
    secant = np.array([step, gradient_decrease, em_step_decrease])
    if not (secant[::2] @ secant[1]).min() > 0:
        step_scale = min(_STEP_SCALE_GROWTH * memory.step_scale, _MAX_STEP_SCALE)
        return QuasiNewtonMemory(memory.secants, step_scale=step_scale)
    capacity = min(max(_MAX_SECANT_VALUES // secant.size, _MIN_SECANT_COUNT), _MAX_SECANT_COUNT)
    return QuasiNewtonMemory(np.concatenate([memory.secants[1 - capacity :], secant[None]]))


def _propose_trial(point: Point, memory: QuasiNewtonMemory) -> _State:
    """Accept `point`, and return the state whose trial is a quasi-Newton step from it."""
    direction, slowdown = compute_search_direction(memory.secants, point.gradient, point.em_step)
    slope = float(direction @ point.gradient)
    em_slope = float(point.em_step @ point.gradient)
    if not slope > 0:
        memory = _clear_memory(memory)
        slope = em_slope

    has_secants = len(memory.secants) > 0
    is_scaled = memory.step_scale > 1
    if is_scaled or not has_secants:
        slowdown = _DEFAULT_SLOWDOWN
    # Whatever the secants predict, the remaining gain may lie along the slowest direction so far.
    remaining_gain = 0.5 * max(slope, slowdown * abs(em_slope)) * point.problem.weight

    if has_secants or is_scaled:
        for fraction in _STEP_FRACTIONS:
            change = fraction * memory.step_scale * direction
            if (trial := point.problem.move_params(point.params, change)) is not None:
                return State(trial, replace(memory, is_em_step=False), point, remaining_gain)
    return State(point.em_update, _clear_memory(memory), point, remaining_gain)


def _reject_trial(state: _State, accepted: Point, rejected: Point) -> _State:
    """Return the state whose trial is a shorter step from `accepted`, or else its EM update."""
    memory = state.memory
    if memory.is_em_step:
        return backtrack_or_stop(state, rejected)

    change = rejected.vector - accepted.vector
    slope = float(change @ accepted.gradient) * accepted.problem.weight
    if memory.rejection_count == 0 and slope > 0:
        # The maximum of the parabola through both points that has this initial slope.
        vertex = 0.5 * slope / (slope + accepted.objective - rejected.objective)
        fraction = max(_MIN_BACKTRACKING_FRACTION, vertex)
        trial = accepted.problem.move_params(accepted.params, fraction * change)
        if trial is not None:
            retry_memory = QuasiNewtonMemory(memory.secants, is_em_step=False, rejection_count=1)
            return replace(state, trial=trial, memory=retry_memory)
    return replace(state, trial=accepted.em_update, memory=_clear_memory(memory))
