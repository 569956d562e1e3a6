"""Annealing: early E steps use flattened responsibilities, so that the start matters less."""

from dataclasses import dataclass, replace

from spark_em.core.arrays import Array
from spark_em.core.errors import SettingError
from spark_em.core.model import PreparedModel
from spark_em.core.records import Params
from spark_em.core.settings import validate_integer, validate_number
from spark_em.optimizers.base import Algorithm, State
from spark_em.optimizers.default import select_default_algorithm
from spark_em.optimizers.problem import Point, Problem

#: Each update moves this fraction of the way back to the start: enough to break a symmetry.
_PERTURBATION_FRACTION = 0.01
#: A prime above any realistic number of steps, so that no two seeds share the draws of a step.
_SEED_STRIDE = 1_000_003


@dataclass(frozen=True)
class AnnealingMemory:
    """`step_index` is that of the trial. `start_vector` holds the flattened initial parameters."""

    step_index: int
    start_vector: Array


type _State = State[AnnealingMemory]


@dataclass(frozen=True)
class DeterministicAnnealing(Algorithm[AnnealingMemory]):
    """E steps with the posterior raised to the power 1 / temperature (Ueda and Nakano, 1998).

    The temperature falls geometrically to 1 over `steps` passes, during which the likelihood may
    decrease. The default algorithm then continues.
    """

    temperature: float = 2.0
    steps: int = 30

    def __post_init__(self) -> None:
        validate_number("temperature", self.temperature, 1)
        validate_integer("steps", self.steps)

    @property
    def warm_up_passes(self) -> int:
        return self.steps

    def create_state(self, params: Params, previous: _State | None = None) -> _State:
        return State(params, AnnealingMemory(0, params.flatten()))

    def ask(self, problem: Problem, state: _State) -> PreparedModel:
        return self._build_tempered_model(problem, state.memory.step_index)

    def tell(self, state: _State, point: Point) -> _State:
        memory = replace(state.memory, step_index=state.memory.step_index + 1)
        return State(self._compute_trial(point, memory.start_vector), memory, point)

    def get_previous_model(self, problem: Problem, memory: AnnealingMemory) -> PreparedModel:
        return self._build_tempered_model(problem, memory.step_index - 1)

    def select_local_algorithm(self, problem: Problem) -> Algorithm:
        return select_default_algorithm(problem)

    def _build_tempered_model(self, problem: Problem, step_index: int) -> PreparedModel:
        if problem.annealing is None:
            raise SettingError(f"{problem.model_name} does not support annealing")
        temperature = self.temperature ** (1 - step_index / self.steps)
        return problem.annealing.with_temperature(temperature, self._compute_seed(step_index))

    def _compute_seed(self, step_index: int) -> int | None:
        return None

    def _compute_trial(self, point: Point, start_vector: Array) -> Params:
        """Perturb the update: high temperatures merge components, and EM keeps equal ones equal."""
        change = _PERTURBATION_FRACTION * (start_vector - point.em_update.flatten())
        trial = point.problem.move_params(point.em_update, change)
        return point.em_update if trial is None else trial


@dataclass(frozen=True)
class SimulatedAnnealing(DeterministicAnnealing):
    """The same schedule with stochastic E steps, which assign each row to one random component.

    A draw depends on the row's content, `seed` and the step, and not on the partitioning.
    """

    temperature: float = 1.5
    steps: int = 50
    seed: int = 0

    def _compute_seed(self, step_index: int) -> int | None:
        return self.seed * _SEED_STRIDE + step_index + 1

    def _compute_trial(self, point: Point, start_vector: Array) -> Params:
        return point.em_update  # The random draws already break the symmetry.
