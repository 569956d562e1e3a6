"""The space of the `means` and `covariances` of k normal components."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from spark_em.core.arrays import Array
from spark_em.core.constraints import Real
from spark_em.core.deferred_params import DeferredParams
from spark_em.core.errors import SettingError
from spark_em.core.records import Params
from spark_em.core.settings import to_float_array
from spark_em.core.space import ParameterSpace
from spark_em.families.base import GetProportions
from spark_em.families.covariance_forms import DENSE, get_form, get_whitening
from spark_em.families.covariance_structures import CovarianceStructure
from spark_em.families.min_variance import fit_bounded_covariances
from spark_em.families.scales import Scales

#: Covariances that were typed with seven digits have their structure within this relative error.
_STRUCTURE_TOLERANCE = 1e-6
#: Matrices of more values, 128 MB, are built from their diagonals only if the user reads them.
_MAX_EAGER_VALUES = 1 << 24


class GaussianSpace(ParameterSpace):
    """Covariances are stored in their structure's form, and shown as matrices (k, d, d)."""

    def __init__(self, k: int, d: int, structure: CovarianceStructure) -> None:
        self._k = k
        self._d = d
        self._structure = structure
        self._form = structure.select_form(d)
        super().__init__({"means": Real((k, d)), "covariances": self._form.build_constraint(k, d)})

    def validate_params(
        self, values: Mapping[str, ArrayLike], exact: bool = False
    ) -> dict[str, Array]:
        if "covariances" in values:
            covariances = self._convert_covariances(values["covariances"], exact)
            values = {**values, "covariances": covariances}
        return super().validate_params(values, exact)

    def to_public(self, params: Params) -> Params:
        if self._k * self._d**2 > _MAX_EAGER_VALUES:
            return DeferredParams(params, "covariances", self._form.to_matrices)
        return params.replace(covariances=self._form.to_matrices(params.covariances))

    def count_free_parameters(self) -> dict[str, int]:
        return {
            "means": self._k * self._d,
            "covariances": self._structure.count_free_parameters(self._k, self._d),
        }

    def clip_step(self, origin: Params, params: Params) -> Params:
        return params  # A variance near zero is a collapse, not an optimum to approach.

    def compute_tangent_basis(self, params: Params) -> dict[str, Array]:
        k, d = params.means.shape
        roots = self._form.to_matrices(self._form.compute_roots(params.covariances))
        mean_basis = np.zeros((k, d, k, d))
        mean_basis[np.arange(k), :, np.arange(k)] = roots
        return {
            "means": mean_basis.reshape(-1, k, d),
            "covariances": self["covariances"].compute_tangent_basis(params.covariances),
        }

    def _convert_covariances(self, value: ArrayLike, exact: bool) -> Array:
        """Return the stored form of matrices, or of any of scikit-learn's shapes."""
        k = self._k
        d = self._d
        array = to_float_array("covariances", value)
        if self._form is not DENSE and array.shape in ((), (k,), (k, d), (k, 1, d)):
            variances = array.reshape(-1, d if array.ndim > 1 else 1)
            return self._form.from_variances(np.broadcast_to(variances, (k, d)))
        if array.shape == (d, d):
            array = np.broadcast_to(array, (k, d, d))
        matrices = DENSE.build_constraint(k, d).validate_value("covariances", array)
        covariances = self._form.from_matrices((matrices + matrices.swapaxes(1, 2)) / 2)
        if exact:
            require_structure(matrices, self._form.to_matrices(covariances))
        return covariances


class FlooredGaussianSpace(GaussianSpace):
    """The space of one fit, which projects covariances onto their floors and their structure."""

    def __init__(
        self,
        k: int,
        structure: CovarianceStructure,
        scales: Scales,
        get_proportions: GetProportions,
        has_fixed_covariances: bool,
    ) -> None:
        super().__init__(k, len(scales.widths), structure)
        self._scales = scales
        self._get_proportions = get_proportions
        self._has_fixed_covariances = has_fixed_covariances

    def project_params(self, params: Params) -> Params | None:
        if np.isnan(get_whitening(params).log_determinants).any():
            return None
        if self._has_fixed_covariances:
            return params
        covariances = params.covariances
        floored = self._form.apply_floors(covariances, self._scales.compute_floors(covariances))
        proportions = self._get_proportions(params)
        projected = fit_bounded_covariances(
            self._structure, floored, proportions, covariances, self._scales.min_variances
        )
        # The same object keeps its cached whitening for the E step.
        return params if projected is covariances else params.replace(covariances=projected)


def require_structure(fixed_covariances: Array, projected: Array) -> None:
    """Raise a SettingError unless `fixed_covariances` equal their projection onto a structure."""
    form = get_form(fixed_covariances)
    scale = form.compute_outer_products(np.sqrt(form.get_variances(fixed_covariances)))
    if (np.abs(projected - fixed_covariances) > _STRUCTURE_TOLERANCE * scale).any():
        raise SettingError("the fixed covariances do not have the model's structure")
