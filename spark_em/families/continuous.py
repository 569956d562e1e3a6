"""The base class of families with a density, whose components can collapse onto a point.

Each measures its variance floors and detects collapse through an approximating normal family.
"""

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from spark_em.core.arrays import Array, Mask
from spark_em.core.blocks import Block
from spark_em.core.constraints import Real
from spark_em.core.fields import Numeric
from spark_em.core.model import FitContext
from spark_em.core.records import Params
from spark_em.core.space import ParameterSpace
from spark_em.families.base import Features, PreparedFamily
from spark_em.families.degeneracy import NarrowComponent, NormalDegeneracy
from spark_em.families.gaussian import BoundGaussian, Gaussian, PreparedGaussian


@dataclass(frozen=True, eq=False, kw_only=True)
class ContinuousFamily[Cache](PreparedFamily[Cache]):
    """A prepared family whose components resemble normal ones, perhaps after a transform.

    Attributes:
        normal: The result of `prepare_normal`, for the transformed values.
        fixed_names: The parameters that the engine holds at given values.
    """

    normal: PreparedGaussian
    fixed_names: frozenset[str]

    @property
    def min_deviations(self) -> Array:
        """The floor on the standard deviation of each transformed column, (d,)."""
        scales = self.normal.scales
        return np.sqrt(
            scales.variance_floors if scales.min_variances is None else scales.min_variances
        )

    @property
    def degeneracy(self) -> NormalDegeneracy:
        return self.normal.degeneracy

    @abstractmethod
    def to_normal_params(self, params: Params) -> Params:
        """Return `means` and `covariances` that approximate those of the transformed values."""

    def compute_features(self, block: Block) -> Features:
        return self.normal.compute_features(block)

    def compute_sort_keys(self, params: Params) -> Array:
        return self.normal.compute_sort_keys(params.get_cached(self.to_normal_params))

    def find_collapsed_components(self, params: Params) -> Mask:
        return self.degeneracy.find_collapsed_components(params.get_cached(self.to_normal_params))

    def compute_spurious_gains(self, params: Params, row_counts: Array) -> Array:
        normal_params = params.get_cached(self.to_normal_params)
        return self.degeneracy.compute_spurious_gains(normal_params, row_counts)

    def find_narrow_components(
        self, params: Params, proportions: Array, sample_size: float
    ) -> list[NarrowComponent]:
        normal_params = params.get_cached(self.to_normal_params)
        return self.degeneracy.find_narrow_components(normal_params, proportions, sample_size)


def bind_normal(feature_names: Sequence[str], covariance: str = "diag") -> BoundGaussian:
    """Return a Gaussian family with one column for each of `feature_names`."""
    return BoundGaussian(Gaussian(covariance=covariance), tuple(map(Numeric, feature_names)))


def prepare_normal(
    normal: BoundGaussian, context: FitContext, values: Array, fixed_names: Collection[str] = ()
) -> PreparedGaussian:
    """Prepare `normal` for the sample's transformed `values`; `fixed_names` are its own names."""
    rows = context.sample.rows.with_values(values)
    sample = replace(context.sample, rows=rows, feature_names=normal.feature_names)
    prepared = normal.prepare(replace(context, sample=sample, fixed={}))
    return replace(prepared, fixed_names=frozenset(fixed_names))


def with_variance_floors(normal: PreparedGaussian, floors: Array) -> PreparedGaussian:
    return replace(normal, scales=replace(normal.scales, variance_floors=floors))


class LocationScaleSpace(ParameterSpace):
    """Two parameters of the same shape: a location, then a scale of at least `min_scales`."""

    def __init__(self, constraints: Mapping[str, Real], min_scales: Array) -> None:
        super().__init__(constraints)
        self._location_name, self._scale_name = constraints
        self._min_scales = min_scales

    def project_params(self, params: Params) -> Params | None:
        scales = params[self._scale_name]
        if not self[self._scale_name].is_satisfied(scales):
            return None
        return params.replace(**{self._scale_name: np.maximum(scales, self._min_scales)})

    def compute_tangent_basis(self, params: Params) -> dict[str, Array]:
        basis = self[self._scale_name].compute_tangent_basis(params[self._scale_name])
        return {self._location_name: basis, self._scale_name: basis}
