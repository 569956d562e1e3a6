"""Covariance structures and their M steps (Celeux and Govaert, 1995).

Σ_j = λ_j D_j A_j D_jᵀ. A code's three letters say whether the volume λ, the shape A and the
orientation D are Equal across components, Varying, or the Identity.
"""

import functools
from dataclasses import dataclass

import numpy as np

from spark_em.core.arrays import Array
from spark_em.families.covariance_forms import DENSE, DIAGONAL, CovarianceForm, get_form
from spark_em.kernels.rotation import ROTATION_ERROR, fit_common_axes

ALIASES = {"full": "VVV", "diag": "VVI", "tied": "EEE", "spherical": "VII"}
_AXIS_ALIGNED_CODES = ("EII", "VII", "EEI", "VEI", "EVI", "VVI")
_GENERAL_CODES = ("EEE", "VEE", "EVE", "VVE", "EEV", "VEV", "EVV", "VVV")
CODES = _AXIS_ALIGNED_CODES + _GENERAL_CODES
STRUCTURE_NAMES = (*ALIASES, *CODES)

#: Bounds the time of an M step that has no closed form. Every iteration raises the likelihood.
_MAX_INNER_ITERATIONS = 30
#: The same for stacked runs, which need only be ranked, and continue in their next M step.
_MAX_STACKED_INNER_ITERATIONS = 2
#: Near rounding error, so that extrapolation sees the M step as a smooth function.
_INNER_TOLERANCE = 1e-13


@dataclass(frozen=True)
class CovarianceStructure:
    """`volume`, `shape` and `orientation` are "E", "V" or "I".

    Attributes:
        run_size: For stacked runs, the number of consecutive components that share what is "E".
    """

    volume: str
    shape: str
    orientation: str
    run_size: int | None = None

    @property
    def is_rotating(self) -> bool:
        """Whether it compares variances along oblique axes, which mixes the columns' units."""
        return self.orientation not in ("I", self.shape)

    def select_form(self, d: int) -> CovarianceForm:
        return DIAGONAL if self.orientation == "I" or d == 1 else DENSE

    def count_free_parameters(self, k: int, d: int) -> int:
        copy_counts = {"I": 0, "E": 1, "V": k}
        return (
            copy_counts[self.volume]
            + copy_counts[self.shape] * (d - 1)
            + copy_counts[self.orientation] * d * (d - 1) // 2
        )

    def fit_covariances(self, scatters: Array, counts: Array, previous: Array) -> Array:
        """Return the most likely covariances of this structure.

        Args:
            scatters: Each component's unconstrained sample covariance, in either form.
            counts: Each component's weight, (k,), on any scale.
            previous: Where an iterative solution starts, so that it is no worse than these.
        """
        if self.volume == self.shape == "V" and not self.is_rotating:
            return scatters  # Full and diagonal covariances are unconstrained.
        # From here on, the first two axes are the run and its component.
        counts = counts.reshape(-1, self.run_size or len(counts))
        proportions = counts / counts.sum(axis=1, keepdims=True)
        runs = scatters.reshape(*counts.shape, *scatters.shape[1:])
        previous = previous.reshape(runs.shape)
        if get_form(scatters) is DIAGONAL or not self.is_rotating:
            fitted = self._fit_volume_and_shape(runs, proportions, previous)
        elif self.orientation == "V":
            spectra, axes = np.linalg.eigh(runs)
            fitted = _compose_matrices(axes, self._fit_spectra(spectra, proportions, previous))
        else:
            fitted = self._fit_common_axes(runs, proportions, previous)
        return fitted.reshape(scatters.shape)

    @property
    def _max_inner_iterations(self) -> int:
        return _MAX_INNER_ITERATIONS if self.run_size is None else _MAX_STACKED_INNER_ITERATIONS

    def _fit_volume_and_shape(self, scatters: Array, proportions: Array, previous: Array) -> Array:
        """Fit the first two letters, where a shape is a matrix of unit determinant."""
        _, k, _, d = scatters.shape
        if self.shape == "I":
            scatters = scatters.mean(axis=3, keepdims=True).repeat(d, axis=3)
        if self.volume == "E" and self.shape == "V":
            volumes = np.exp(_compute_log_volumes(scatters))
            common_volumes = (proportions * volumes).sum(axis=1, keepdims=True)
            return scatters * (common_volumes / volumes)[:, :, None, None]
        if self.volume == "E":
            return pool_covariances(scatters, proportions).repeat(k, axis=1)
        if self.shape == "E":
            return self._fit_proportional(scatters, proportions, previous)
        return scatters

    def _fit_spectra(self, spectra: Array, proportions: Array, previous: Array) -> Array:
        spectra = np.maximum(spectra, ROTATION_ERROR * spectra.max(axis=2, keepdims=True))
        return self._fit_volume_and_shape(spectra[:, :, None], proportions, previous)[:, :, 0]

    def _fit_common_axes(self, scatters: Array, proportions: Array, previous: Array) -> Array:
        # Any weighted sum has the matrices' common axes; irrational weights avoid tied eigenvalues.
        weights = np.sqrt(np.arange(2.0, previous.shape[1] + 2)) / previous.trace(axis1=2, axis2=3)
        axes = np.linalg.eigh(pool_covariances(previous, weights)).eigenvectors
        rotated = axes.swapaxes(2, 3) @ scatters @ axes
        axes = np.ascontiguousarray(axes[:, 0].swapaxes(1, 2))
        has_equal_volumes = self.volume == "E"
        fit_common_axes(
            axes,
            rotated,
            proportions,
            has_equal_volumes,
            self._max_inner_iterations,
            _INNER_TOLERANCE,
        )
        spectra = self._fit_spectra(rotated.diagonal(axis1=2, axis2=3), proportions, previous)
        return _compose_matrices(axes.swapaxes(1, 2)[:, None], spectra)

    def _fit_proportional(self, scatters: Array, proportions: Array, previous: Array) -> Array:
        """Return λ_j C, by alternating between the best C for the λ_j and the best λ_j for C."""
        form = get_form(scatters[0])
        log_volumes = _compute_log_volumes(previous)
        volumes = np.exp(log_volumes - log_volumes.max(axis=1, keepdims=True))
        for _ in range(self._max_inner_iterations):
            common = pool_covariances(scatters, proportions / volumes)
            precisions = form.compute_precisions(form.compute_whitening(common[:, 0]).factors)
            previous_volumes = volumes
            volumes = np.einsum("rjab,rab->rj", scatters, precisions) / scatters.shape[3]
            if np.abs(volumes / previous_volumes - 1).max() < _INNER_TOLERANCE:
                break
        return common * volumes[:, :, None, None]


@functools.cache
def get_structure(name: str) -> CovarianceStructure:
    """Return the structure for one of `STRUCTURE_NAMES`."""
    return CovarianceStructure(*ALIASES.get(name, name))


def pool_covariances(covariances: Array, weights: Array) -> Array:
    """Return the sum over the components for `weights` (..., k), keeping their axis."""
    return (covariances * weights[..., None, None]).sum(axis=-3, keepdims=True)


def _compute_log_volumes(covariances: Array) -> Array:
    """Return log det Σ / d, (r, k)."""
    matrices = covariances.reshape(-1, *covariances.shape[2:])
    log_determinants = get_form(matrices).compute_whitening(matrices).log_determinants
    return log_determinants.reshape(covariances.shape[:2]) / covariances.shape[3]


def _compose_matrices(axes: Array, spectra: Array) -> Array:
    roots = axes * np.sqrt(spectra)[:, :, None, :]
    return roots @ roots.swapaxes(2, 3)
