"""The parameter space of a factor model."""

import numpy as np

from spark_em.core.arrays import Array
from spark_em.core.constraints import Positive, Real
from spark_em.core.records import Params
from spark_em.core.space import ParameterSpace
from spark_em.kernels import low_rank


def to_gaussian_params(params: Params) -> Params:
    """Return the marginal distribution of a row, as one component of a Gaussian family."""
    covariance = low_rank.compute_covariances(params.loadings, params.uniquenesses)
    return Params(means=params.mean[None], covariances=covariance[None])


class FactorSpace(ParameterSpace):
    """The mean, the loadings up to rotation, and the uniquenesses: all equal if `is_isotropic`."""

    def __init__(self, width: int, factor_count: int, is_isotropic: bool) -> None:
        constraints = {
            "mean": Real((width,)),
            "loadings": Real((width, factor_count)),
            "uniquenesses": Positive((width,)),
        }
        super().__init__(constraints)
        self._factor_count = factor_count
        self._is_isotropic = is_isotropic

    def count_free_parameters(self) -> dict[str, int]:
        counts = super().count_free_parameters()
        counts["loadings"] = low_rank.count_free_loadings(*self["loadings"].shape)
        if self._is_isotropic:
            counts["uniquenesses"] = 1
        return counts


class FlooredFactorSpace(FactorSpace):
    """The space of one fit, in which each uniqueness that is not fixed has a floor."""

    def __init__(
        self, floors: Array, factor_count: int, is_isotropic: bool, has_fixed_uniquenesses: bool
    ) -> None:
        super().__init__(len(floors), factor_count, is_isotropic)
        self._floors = floors
        self._has_fixed_uniquenesses = has_fixed_uniquenesses

    def project_params(self, params: Params) -> Params:
        uniquenesses = params.uniquenesses
        if not self._has_fixed_uniquenesses:
            unfloored = uniquenesses.mean() if self._is_isotropic else uniquenesses
            uniquenesses = np.maximum(unfloored, self._floors)
        loadings = low_rank.to_canonical_rotation(params.loadings, uniquenesses)
        return params.replace(loadings=loadings, uniquenesses=uniquenesses)

    def compute_tangent_basis(self, params: Params) -> dict[str, Array]:
        root = np.linalg.cholesky(params.get_cached(to_gaussian_params).covariances[0]).T
        loading_basis = np.einsum("ac,ij->aicj", root, np.eye(self._factor_count))
        is_free = params.uniquenesses > low_rank.BOUNDARY_MARGIN * self._floors
        uniqueness_basis = np.diag(params.uniquenesses)[is_free]
        if self._is_isotropic and is_free.any():
            uniqueness_basis = uniqueness_basis.sum(axis=0, keepdims=True)
        return {
            "mean": root,
            "loadings": loading_basis.reshape(-1, *params.loadings.shape),
            "uniquenesses": uniqueness_basis,
        }
