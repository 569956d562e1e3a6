"""The conjugate prior of a Gaussian component."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from spark_em.core.arrays import Array
from spark_em.core.constraints import PositiveDefinite, Real
from spark_em.core.errors import SettingError
from spark_em.core.records import Params
from spark_em.core.settings import (
    assign_setting,
    declare_setting,
    freeze_array,
    list_settings,
    to_float_array,
    validate_number,
)
from spark_em.families.covariance_forms import get_form, get_precisions


@dataclass(frozen=True)
class ConjugatePrior:
    """Normal-inverse-Wishart: Σ ~ IW(dof, scale) and μ | Σ ~ N(mean, Σ / shrinkage).

    With diagonal covariances, each column has the one-dimensional form of this prior. Omitted
    settings are estimated from the data, as each model documents. A `shrinkage` of 0 is a flat
    prior on the means.
    """

    mean: ArrayLike | None = declare_setting("the prior mean of the means, (d,)", None)
    shrinkage: float | None = declare_setting("the weight of the prior mean, in rows", None)
    dof: float | None = declare_setting("the degrees of freedom of the inverse Wishart", None)
    scale: ArrayLike | None = declare_setting("its scale matrix, (d, d)", None)

    def __post_init__(self) -> None:
        for name in ("mean", "scale"):
            if (value := getattr(self, name)) is not None:
                array = to_float_array(f"the prior's {name}", value)
                assign_setting(self, name, freeze_array(array))
        if self.shrinkage == 0:
            assign_setting(self, "shrinkage", 0.0)
        elif self.shrinkage is not None:
            shrinkage = validate_number("the prior's shrinkage, unless it is 0,", self.shrinkage, 0)
            assign_setting(self, "shrinkage", shrinkage)
        if self.dof is not None:
            assign_setting(self, "dof", validate_number("the prior's dof", self.dof, 0))

    def resolve_defaults(self, defaults: ResolvedPrior) -> ResolvedPrior:
        """Return the prior with the values of `defaults` for the omitted settings."""
        d = len(defaults.mean)
        mean = defaults.mean
        if self.mean is not None:
            mean = Real((d,)).validate_value("the prior's mean", self.mean)
        scale = defaults.scale
        if self.scale is not None:
            matrix = PositiveDefinite((1, d, d)).validate_value("the prior's scale", self.scale)
            scale = np.ascontiguousarray(get_form(defaults.scale).from_matrices(matrix))
        dof = validate_number("the prior's dof", self.dof or defaults.dof, defaults.order - 1)
        shrinkage = defaults.shrinkage if self.shrinkage is None else self.shrinkage
        return ResolvedPrior(mean, shrinkage, dof, scale)


@dataclass(frozen=True, eq=False)
class ResolvedPrior:
    """A prior with every value known. `scale` is a stack of one, in the covariances' form."""

    mean: Array
    shrinkage: float
    dof: float
    scale: Array

    @property
    def order(self) -> int:
        """The size of each Wishart matrix: d, or 1 for diagonal covariances."""
        return self.scale.shape[1]

    @property
    def log_determinant(self) -> float:
        """The log determinant of `scale`."""
        return float(get_form(self.scale).compute_whitening(self.scale).log_determinants[0])

    def compute_moments(self, params: Params) -> tuple[Array, Array]:
        """Return the sums and squares of the prior's pseudo-rows, about each component's mean."""
        offsets = self.mean - params.means
        squares = self.scale + self.shrinkage * get_form(self.scale).compute_outer_products(offsets)
        return self.shrinkage * offsets, squares

    def compute_half_distances(self, params: Params) -> Array:
        """Return half the squared Mahalanobis distance of the pseudo-rows from each component."""
        _, squares = self.compute_moments(params)
        return 0.5 * (squares * get_precisions(params)).sum(axis=(1, 2))


def parse_prior(value: object) -> ConjugatePrior:
    """Accept a prior, a mapping of its settings, or True for all defaults."""
    if isinstance(value, ConjugatePrior):
        return value
    if value is True:
        return ConjugatePrior()
    names = {field.name for field in list_settings(ConjugatePrior)}
    if isinstance(value, Mapping) and set(value) <= names:
        return ConjugatePrior(**value)
    raise SettingError(f"prior must be an em.ConjugatePrior or True; got {value!r:.80}")
