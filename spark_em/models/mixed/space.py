"""The parameter space of a mixed model.

Each covariance is optimized as a factor L, with L Lᵀ equal to it. A singular covariance is then an
interior point, and not a boundary along which extrapolated steps would be short.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from spark_em.core.arrays import Array
from spark_em.core.constraints import Positive, Real
from spark_em.core.records import Params
from spark_em.core.space import ParameterSpace
from spark_em.models.mixed.random_terms import RandomTerm

#: A deviation is negligible below this fraction of σ / √(rows per group), a group mean's error.
_NEGLIGIBLE_FRACTION = 0.03
#: A negligible deviation in a start is raised to this multiple of the threshold, to let EM grow it.
_RESTART_MULTIPLE = 10


class MixedSpace(ParameterSpace):
    """The coefficients, a factor of each term's covariance, and the residual variance."""

    def __init__(self, coefficient_count: int, terms: Sequence[RandomTerm]) -> None:
        super().__init__(
            {
                "coefficients": Real((coefficient_count,)),
                **{term.factor_name: Real(term.covariance_mask.shape) for term in terms},
                "residual_variance": Positive(),
            }
        )
        self._terms = terms

    def validate_params(
        self, values: Mapping[str, ArrayLike], exact: bool = False
    ) -> dict[str, Array]:
        """Accept a term's covariance in place of its factor."""
        values = dict(values)
        for term in self._terms:
            if term.covariance_name in values:
                covariance = values.pop(term.covariance_name)
                values[term.factor_name] = term.factorize_covariance(covariance, exact)
        validated = super().validate_params(values)
        for term in self._terms:
            if term.factor_name in validated:
                factor = validated[term.factor_name]
                validated[term.factor_name] = np.where(term.covariance_mask, factor, 0.0)
        return validated

    def count_free_parameters(self) -> dict[str, int]:
        factor_counts = {
            term.factor_name: int(np.tril(term.covariance_mask).sum()) for term in self._terms
        }
        return super().count_free_parameters() | factor_counts


@dataclass(frozen=True)
class Spectrum:
    """The principal axes of a term's covariance, in its scaled coordinates.

    Attributes:
        deviations: The standard deviation along each column of `axes`.
        threshold: The standard deviation below which one is negligible.
    """

    term: RandomTerm
    deviations: Array
    axes: Array
    threshold: float

    @property
    def has_negligible_deviation(self) -> bool:
        return bool(self.deviations.min() < self.threshold)

    def replace_negligible_deviations(self, params: Params, deviation: float) -> Params:
        """Return `params` with `deviation` in place of the term's negligible deviations."""
        deviations = np.where(self.deviations < self.threshold, deviation, self.deviations)
        factor = self.term.inverse_scaling @ self.axes * deviations
        return params.replace(**{self.term.factor_name: factor})


class PreparedMixedSpace(MixedSpace):
    """The space of one fit, which knows the scale of the data.

    Args:
        groups_per_row: For each term whose factor is free, by name: its number of groups divided
            by the total weight, but at most 1.
        min_residual_variance: The floor of `residual_variance`.
    """

    def __init__(
        self,
        coefficient_count: int,
        terms: Sequence[RandomTerm],
        groups_per_row: Mapping[str, float],
        min_residual_variance: float,
    ) -> None:
        super().__init__(coefficient_count, terms)
        self._groups_per_row = groups_per_row
        self._min_residual_variance = min_residual_variance

    def compute_spectra(self, params: Params) -> list[Spectrum]:
        """Return the spectrum of each term whose factor is free."""
        spectra = []
        for term in self._terms:
            if term.name in self._groups_per_row:
                deviations, axes = term.compute_principal_axes(params[term.factor_name])
                mean_error = math.sqrt(self._groups_per_row[term.name] * params.residual_variance)
                spectra.append(Spectrum(term, deviations, axes, _NEGLIGIBLE_FRACTION * mean_error))
        return spectra

    def project_params(self, params: Params) -> Params | None:
        variance = max(params.residual_variance, self._min_residual_variance)
        return params.replace(residual_variance=variance)

    def move_off_boundary(self, params: Params) -> Params:
        for spectrum in self.compute_spectra(params):
            if spectrum.has_negligible_deviation:
                deviation = _RESTART_MULTIPLE * spectrum.threshold
                params = spectrum.replace_negligible_deviations(params, deviation)
        return params

    def compute_tangent_basis(self, params: Params) -> dict[str, Array]:
        """Return directions for the variances only: the coefficients have exact errors."""
        bases = {"residual_variance": np.array([params.residual_variance])}
        for spectrum in self.compute_spectra(params):
            name = spectrum.term.factor_name
            bases[name] = _compute_factor_tangents(spectrum, params[name])
        return bases


def _compute_factor_tangents(spectrum: Spectrum, factor: Array) -> Array:
    """Return U D E Vᵀ for the SVD U D Vᵀ of the scaled factor and each symmetric unit matrix E.

    Antisymmetric E would rotate the factor and leave the covariance unchanged. Axes whose deviation
    is negligible are omitted.
    """
    term = spectrum.term
    deviations = spectrum.deviations
    left_vectors = (term.inverse_scaling @ spectrum.axes * deviations).T
    inverse_axes = (spectrum.axes / np.maximum(deviations, spectrum.threshold)).T
    right_vectors = inverse_axes @ term.scaling @ factor

    is_regular = np.minimum.outer(deviations, deviations) > spectrum.threshold
    rows, columns = np.nonzero(np.tril(term.covariance_mask) & is_regular)
    lower = left_vectors[rows, :, None] * right_vectors[columns, None, :]
    upper = left_vectors[columns, :, None] * right_vectors[rows, None, :]
    return (lower + upper) / 2
