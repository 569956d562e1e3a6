"""α-EM in the causal, series-expanded form of Matsuyama's α-HMM (2010, 2011)."""

from dataclasses import dataclass, replace

from spark_em.core.records import Params
from spark_em.core.settings import validate_number
from spark_em.optimizers.base import Algorithm, State, backtrack_or_stop
from spark_em.optimizers.convergence import append_gain, extrapolate_uneven_gains
from spark_em.optimizers.problem import Point


@dataclass(frozen=True)
class AlphaMemory:
    """`is_em_step` tells whether the trial is the plain EM update of the accepted point."""

    recent_gains: tuple[float, ...] = ()
    is_em_step: bool = True


type _State = State[AlphaMemory]


@dataclass(frozen=True)
class AlphaEM(Algorithm[AlphaMemory]):
    """Weights this E step by (3 + α) / 2 and the previous one by -(1 + α) / 2. α = -1 is plain EM.

    Statistics are centered on their own parameters and cannot be combined, so the weights apply to
    the results of the two M steps. A step that lowers the objective is replaced by the EM step.
    """

    alpha: float = 0.7

    def __post_init__(self) -> None:
        if self.alpha != -1:
            validate_number("alpha, unless it is -1,", self.alpha, -1, 1)

    def create_state(self, params: Params, previous: _State | None = None) -> _State:
        return State(params, AlphaMemory())

    def tell(self, state: _State, point: Point) -> _State:
        accepted = state.accepted
        memory = state.memory
        if accepted is None:
            return State(point.em_update, memory, point)

        gain = point.objective - accepted.objective
        if not gain > point.rounding_error:
            if memory.is_em_step:
                return backtrack_or_stop(state, point)
            return State(accepted.em_update, replace(memory, is_em_step=True), accepted)

        recent_gains = append_gain(memory.recent_gains, gain)
        remaining_gain = extrapolate_uneven_gains(recent_gains, point)
        change = (1 + self.alpha) / 2 * (point.em_update.flatten() - accepted.em_update.flatten())
        trial = point.problem.move_params(point.em_update, change) if change.any() else None
        if trial is None:
            return State(point.em_update, AlphaMemory(recent_gains), point, remaining_gain)
        return State(trial, AlphaMemory(recent_gains, is_em_step=False), point, remaining_gain)
