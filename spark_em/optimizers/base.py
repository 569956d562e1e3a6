"""The contract between an algorithm and the loop.

The loop runs the E step of `algorithm.ask(...)` at `state.trial`, and passes the result to
`algorithm.tell(...)`, which returns the next state.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from spark_em.core.errors import SettingError
from spark_em.core.model import PreparedModel
from spark_em.core.records import Params
from spark_em.optimizers.problem import Point, Problem

#: In nats per row. After a larger gain, the objective is too far from quadratic to extrapolate.
MAX_QUADRATIC_GAIN = 0.01
#: A decrease below this multiple of the rounding error is not attributed to an overshoot.
_OVERSHOOT_ROUNDING_FACTOR = 1e4
#: The fraction of an overshooting M step that is tried next. Each try costs a pass.
_BACKTRACKING_FACTOR = 0.3


@dataclass(frozen=True)
class State[Memory = Any]:
    """Everything that an algorithm knows about one run.

    Attributes:
        trial: The parameters to evaluate next.
        memory: The algorithm's own variables. `persistence.checkpoints` has a schema for each type.
        accepted: The current estimate; None before the first evaluation.
        remaining_gain: An estimate of how much further the objective can rise, in nats.
    """

    trial: Params
    memory: Memory
    accepted: Point | None = None
    remaining_gain: float = math.inf


class Algorithm[Memory = Any](ABC):
    """Chooses the next parameters from the evaluations so far. Instances hold only settings."""

    #: Whether a fit without initial parameters searches among many starts.
    uses_multistart: ClassVar[bool] = True

    @property
    def warm_up_passes(self) -> int:
        """The number of passes in which it does not evaluate the true objective."""
        return 0

    @property
    def subset_count(self) -> int:
        """The number of steps in a pass, each on a subset of the rows."""
        return 1

    @abstractmethod
    def create_state(self, params: Params, previous: State[Memory] | None = None) -> State[Memory]:
        """Return the first state. `previous` is the final state of the same run on a sample."""

    def ask(self, problem: Problem, state: State[Memory]) -> PreparedModel:
        """Return the model whose E step is to be run at `state.trial`."""
        return problem.model

    @abstractmethod
    def tell(self, state: State[Memory], point: Point) -> State[Memory]:
        """Return the next state, given the evaluation of `state.trial`."""

    def get_previous_model(self, problem: Problem, memory: Memory) -> PreparedModel:
        """Return the model that evaluated the accepted point, so that a resumed run can too."""
        return problem.model

    def get_final_params(self, state: State[Memory]) -> Params:
        """Return the estimate of an unconverged run. The last statistics allow one more M step."""
        return state.trial if state.accepted is None else state.accepted.em_update

    def select_local_algorithm(self, problem: Problem) -> Algorithm:
        """Return the algorithm that converges to the nearest optimum after the warm-up."""
        return self


def require_gradient(problem: Problem) -> None:
    if not problem.has_gradient:
        raise SettingError(f"{problem.model_name} has no gradient; use em.Squarem()")


def backtrack_m_step[Memory](state: State[Memory], point: Point) -> State[Memory] | None:
    """Return `state` with a shorter trial step if the M step to `point` overshot, else None."""
    accepted = state.accepted
    if accepted is None or not point.problem.options.needs_backtracking:
        return None
    if point.objective >= accepted.objective - _OVERSHOOT_ROUNDING_FACTOR * accepted.rounding_error:
        return None
    change = _BACKTRACKING_FACTOR * (point.vector - accepted.vector)
    trial = point.problem.move_params(accepted.params, change)
    return None if trial is None else replace(state, trial=trial)


def backtrack_or_stop[Memory](state: State[Memory], point: Point) -> State[Memory]:
    """Return the next state after an EM step to `point` that did not raise the objective.

    An exact M step cannot lower it, so unless the step overshot, only rounding error is left.
    """
    return backtrack_m_step(state, point) or replace(state, remaining_gain=0.0)
