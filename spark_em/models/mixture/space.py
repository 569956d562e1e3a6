"""The parameter space of a finite mixture: its weights, and its family's parameters."""

from spark_em.core.arrays import Array, Integers
from spark_em.core.constraints import Simplex
from spark_em.core.records import Params
from spark_em.core.space import ParameterSpace, ProductSpace
from spark_em.families.base import BoundFamily


class _WeightSpace(ParameterSpace):
    def __init__(self, component_count: int) -> None:
        super().__init__({"weights": Simplex((component_count,))})

    def clip_step(self, origin: Params, params: Params) -> Params:
        """Return `params` as they are: a step to a negative weight is rejected, not shortened."""
        return params

    def project_params(self, params: Params) -> Params | None:
        if not params.weights.min() >= 0:
            return None
        return params.replace(weights=params.weights / params.weights.sum())


def build_mixture_space(family: BoundFamily, component_count: int) -> ParameterSpace:
    family_space = family.build_space(component_count, _get_weights)
    return ProductSpace(_WeightSpace(component_count), family_space)


def _get_weights(params: Params) -> Array:
    return params.weights


def select_components(params: Params, indices: Integers) -> Params:
    """Return the parameters in which component j is component `indices[j]` of `params`."""
    return Params(**{name: value[indices] for name, value in params.items()})
