"""The parameter space of a hidden Markov model: its chain's, and its family's."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from spark_em.core.arrays import Array, Mask
from spark_em.core.constraints import Simplex
from spark_em.core.errors import SettingError
from spark_em.core.records import Params
from spark_em.core.space import ParameterSpace, ProductSpace
from spark_em.families.base import BoundFamily

_CHAIN_PARAMETERS = ("initial", "transition")

#: The occupancy is the distribution after this many steps, which takes six matrix squarings.
_OCCUPANCY_STEPS = 64
#: It is mixed with this much of the uniform distribution, so that a transient state has weight.
_UNIFORM_OCCUPANCY = 0.01


class _ChainSpace(ParameterSpace):
    """`initial` and `transition`, which is zero wherever `is_allowed` (k, k) is false."""

    def __init__(self, is_allowed: Mask) -> None:
        k = len(is_allowed)
        super().__init__({"initial": Simplex((k,)), "transition": Simplex((k, k))})
        self._is_allowed = is_allowed

    def validate_params(
        self, values: Mapping[str, ArrayLike], exact: bool = False
    ) -> dict[str, Array]:
        validated = super().validate_params(values, exact)
        if "transition" in validated:
            transition = validated["transition"]
            violations = np.argwhere((transition > 0) & ~self._is_allowed)
            if len(violations):
                source, target = violations[0]
                raise SettingError(
                    f"transition[{source}, {target}] is {transition[source, target]:g}, "
                    "but allowed= forbids that transition"
                )
        return validated

    def count_free_parameters(self) -> dict[str, int]:
        transition_count = int(self._is_allowed.sum()) - len(self._is_allowed)
        return super().count_free_parameters() | {"transition": transition_count}


def build_hidden_markov_space(family: BoundFamily, is_allowed: Mask) -> ParameterSpace:
    family_space = family.build_space(len(is_allowed), estimate_occupancy)
    return ProductSpace(_ChainSpace(is_allowed), family_space)


def select_emission_params(params: Mapping[str, Array]) -> dict[str, Array]:
    return {name: value for name, value in params.items() if name not in _CHAIN_PARAMETERS}


def estimate_occupancy(params: Params) -> Array:
    """Return the approximate fraction of the steps that are in each state."""
    occupancy = _compute_long_run_occupancy(params)
    return (1 - _UNIFORM_OCCUPANCY) * occupancy + _UNIFORM_OCCUPANCY / len(occupancy)


def estimate_state_proportions(params: Params, step_count: float, sequence_count: float) -> Array:
    """Like `estimate_occupancy`, with a transient state's mean duration in place of a constant."""
    durations = 1 / np.maximum(1 - params.transition.diagonal(), 1 / step_count)
    visit_counts = np.maximum(sequence_count * params.initial, 1)
    counts = np.maximum(step_count * _compute_long_run_occupancy(params), visit_counts * durations)
    return counts / counts.sum()


def _compute_long_run_occupancy(params: Params) -> Array:
    return np.linalg.matrix_power(params.transition, _OCCUPANCY_STEPS).mean(axis=0)
