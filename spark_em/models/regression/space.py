"""The parameter space of a normal regression."""

import math

import numpy as np

from spark_em.core.arrays import Array
from spark_em.core.constraints import Positive, Real
from spark_em.core.records import Params
from spark_em.core.space import ParameterSpace


def build_constraints(term_count: int) -> dict[str, Real]:
    return {"coefficients": Real((term_count,)), "sigma": Positive()}


class RegressionSpace(ParameterSpace):
    """The coefficients and σ of one fit.

    Args:
        directions: (p, p). Each row is a change of the coefficients that moves a typical mean by 1.
        max_sigma: An extrapolation beyond this is rejected.
    """

    def __init__(self, directions: Array, max_sigma: float = math.inf) -> None:
        super().__init__(build_constraints(len(directions)))
        self._directions = directions
        self._max_sigma = max_sigma

    def project_params(self, params: Params) -> Params | None:
        return None if params.sigma > self._max_sigma else super().project_params(params)

    def compute_tangent_basis(self, params: Params) -> dict[str, Array]:
        return {"coefficients": params.sigma * self._directions, "sigma": np.array([params.sigma])}
