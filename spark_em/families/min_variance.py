"""A variance floor that may be active at a regular optimum, unlike the floor of `scales`."""

from collections.abc import Sequence

import numpy as np

from spark_em.core.arrays import Array
from spark_em.core.errors import SettingError
from spark_em.core.settings import validate_number
from spark_em.families.covariance_forms import DENSE, get_form
from spark_em.families.covariance_structures import CovarianceStructure

type MinVariance = float | Sequence[float] | None

MIN_VARIANCE_HELP = "the smallest variance of a component: one number, or one for each column"


def validate_min_variance(value: object) -> float | tuple[float, ...] | None:
    """Return the setting as one number, a tuple of several, or None."""
    if value is None:
        return None
    items = value.tolist() if isinstance(value, np.ndarray) else value
    if not isinstance(items, list | tuple) or not items:
        items = [items]
    if any(isinstance(item, bool) for item in items):
        raise SettingError(f"min_variance must be a number above 0; got {value!r}")
    numbers = tuple(validate_number("min_variance", item, 0) for item in items)
    return numbers[0] if len(numbers) == 1 else numbers


def expand_min_variance(min_variance: float | Sequence[float], width: int) -> Array:
    """Return the floor of each of `width` columns."""
    floors = np.array(min_variance, np.float64)
    if floors.ndim and len(floors) != width:
        raise SettingError(
            f"min_variance must be one number, or one for each of the {width:,} columns; "
            f"got {len(floors):,}"
        )
    return np.full(width, floors)


def fit_bounded_covariances(
    structure: CovarianceStructure,
    scatters: Array,
    counts: Array,
    previous: Array,
    min_variances: Array | None,
) -> Array:
    """Return `structure.fit_covariances` subject to Σ ⪰ diag(`min_variances`), if there are any.

    The result is the exact maximum unless the floor is active and the structure constrains the
    shape apart from the volume or the orientation. It is then no less likely than `previous`.
    """
    covariances = structure.fit_covariances(scatters, counts, previous)
    if min_variances is None:
        return covariances
    form = get_form(covariances)
    floors = np.tile(min_variances, (len(covariances), 1))
    if structure.shape == "I":
        return np.maximum(covariances, min_variances.max())
    if structure.volume == structure.shape and not structure.is_rotating:
        return form.apply_floors(covariances, floors)
    if not form.count_directions_below(covariances, floors).any():
        return covariances

    refitted = structure.fit_covariances(form.apply_floors(scatters, floors), counts, previous)
    candidates = [covariances, refitted, structure.fit_covariances(previous, counts, previous)]
    feasible = [_scale_to_floors(candidate, floors, structure) for candidate in candidates]
    return min(feasible, key=lambda candidate: counts @ compute_deviances(candidate, scatters))


def _scale_to_floors(covariances: Array, floors: Array, structure: CovarianceStructure) -> Array:
    """Raise the volumes until no direction is below the floors, which keeps the structure."""
    form = get_form(covariances)
    relative = covariances / form.compute_outer_products(np.sqrt(floors))
    spectra = np.linalg.eigvalsh(relative) if form is DENSE else relative[:, 0]
    factors = np.maximum(1 / spectra.min(axis=1), 1)
    return covariances * (factors.max() if structure.volume == "E" else factors[:, None, None])


def compute_deviances(covariances: Array, scatters: Array) -> Array:
    """Return log det Σ + tr(Σ⁻¹ S), which is -2 × the mean log density plus a constant."""
    form = get_form(covariances)
    factors, log_determinants = form.compute_whitening(covariances)
    return log_determinants + (form.compute_precisions(factors) * scatters).sum(axis=(1, 2))
