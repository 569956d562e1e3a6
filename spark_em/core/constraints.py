"""The shape and the feasible set of one parameter."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from spark_em.core.arrays import Array
from spark_em.core.errors import SettingError, ShapeError
from spark_em.core.probabilities import TINY, floor_probabilities, sum_groups
from spark_em.core.settings import to_float_array

#: An extrapolated value keeps this fraction of its distance from a bound, so EM can still move it.
_MIN_DISTANCE_FRACTION = 0.05
#: A probability this close to a bound is treated as fixed there, and gets no tangent direction.
_BOUNDARY_TOLERANCE = 1e-9
#: Probabilities that were typed with seven digits sum to 1 within this.
_SUM_TOLERANCE = 1e-6
#: A sum this close to 1 differs by rounding only; rescaling would change a saved model's bits.
_SUM_ROUNDING = 1e-14
#: The asymmetry or negative eigenvalue, relative to the diagonal, that rounding can explain.
_MATRIX_TOLERANCE = 1e-8
#: Dividing this by sqrt(TINY) does not overflow.
_MAX_SCALED_ENTRY = 1e140


@dataclass(frozen=True)
class Real:
    """Any finite values."""

    shape: tuple[int, ...] = ()

    #: Completes "the parameter must …" in an error message.
    requirement = "be finite"
    #: Whether an estimate can lie on the boundary of the feasible set.
    is_bounded = False

    @property
    def dimension(self) -> int:
        """The number of free values."""
        return math.prod(self.shape)

    def is_satisfied(self, value: Array) -> bool:
        return True

    def compute_tangent_basis(self, value: Array) -> Array:
        """Return a basis (≤ dimension, *shape) of the feasible directions, scaled to `value`."""
        scale = self._compute_scale(value)
        basis = np.eye(value.size).reshape(-1, *self.shape) * scale
        return basis[np.ravel(scale) > 0]

    def clip_step(self, origin: Array, value: Array) -> Array:
        """Return `value`, stopped before any bound that the step from `origin` would cross."""
        return value

    def validate_value(self, name: str, value: ArrayLike) -> Array:
        """Return a copy of the user's `value` in this shape, or raise a SettingError."""
        array = to_float_array(name, value)
        if array.squeeze().shape != tuple(size for size in self.shape if size != 1):
            raise ShapeError(f"{name} must have shape {self.shape}, not {array.shape}")
        array = array.reshape(self.shape)
        if not np.isfinite(array).all() or not self.is_satisfied(array):
            text = np.array2string(array, threshold=20, separator=", ").replace("\n", "")
            raise SettingError(f"{name} must {self.requirement}; got {text}")
        return array

    def _compute_scale(self, value: Array) -> Array:
        return np.maximum(np.abs(value), 1.0)


class Positive(Real):
    """Values above zero."""

    requirement = "be positive and finite"
    is_bounded = True

    def is_satisfied(self, value: Array) -> bool:
        return bool(value.min() > 0)

    def clip_step(self, origin: Array, value: Array) -> Array:
        return np.maximum(value, _MIN_DISTANCE_FRACTION * origin)

    def _compute_scale(self, value: Array) -> Array:
        return value


class NonNegative(Positive):
    """Values of zero or more."""

    requirement = "be finite and not negative"

    def is_satisfied(self, value: Array) -> bool:
        return bool(value.min() >= 0)


class Probability(Real):
    """Values from 0 to 1."""

    requirement = "lie between 0 and 1"
    is_bounded = True

    def is_satisfied(self, value: Array) -> bool:
        return bool(value.min() >= 0 and value.max() <= 1)

    def clip_step(self, origin: Array, value: Array) -> Array:
        lower = _MIN_DISTANCE_FRACTION * origin
        upper = 1 - _MIN_DISTANCE_FRACTION * (1 - origin)
        return np.clip(value, lower, upper)

    def _compute_scale(self, value: Array) -> Array:
        variance = value * (1 - value)
        return np.where(variance > _BOUNDARY_TOLERANCE, variance, 0.0)


@dataclass(frozen=True)
class Simplex(Real):
    """Probabilities that sum to 1 along the last axis or, with `sizes`, in each group of it."""

    sizes: tuple[int, ...] = ()

    requirement = "be non-negative and add up to 1"
    is_bounded = True

    @property
    def _group_sizes(self) -> tuple[int, ...]:
        return self.sizes or self.shape[-1:]

    @property
    def dimension(self) -> int:
        return math.prod(self.shape[:-1]) * (self.shape[-1] - len(self._group_sizes))

    def is_satisfied(self, value: Array) -> bool:
        sum_error = np.abs(sum_groups(value, self.sizes) - 1).max()
        return bool(value.min() >= 0 and sum_error < _SUM_TOLERANCE)

    def clip_step(self, origin: Array, value: Array) -> Array:
        return floor_probabilities(value, _MIN_DISTANCE_FRACTION * origin, self.sizes)

    def compute_tangent_basis(self, value: Array) -> Array:
        """Return the rows of each group's softmax Jacobian, without that of its largest element."""
        start = 0
        bases = []
        for size in self._group_sizes * math.prod(self.shape[:-1]):
            group = value.ravel()[start : start + size]
            is_free = (group > _BOUNDARY_TOLERANCE) & (np.arange(size) != group.argmax())
            basis = (np.diag(group) - np.outer(group, group))[is_free]
            bases.append(np.pad(basis, [(0, 0), (start, value.size - start - size)]))
            start += size
        return np.concatenate(bases).reshape(-1, *self.shape)

    def validate_value(self, name: str, value: ArrayLike) -> Array:
        array = super().validate_value(name, value)
        totals = sum_groups(array, self.sizes)
        return np.where(np.abs(totals - 1) < _SUM_ROUNDING, array, array / totals)


class PositiveDefinite(Real):
    """A stack of symmetric positive definite matrices, (k, d, d)."""

    requirement = "be symmetric and positive definite"

    @property
    def dimension(self) -> int:
        count, order, _ = self.shape
        return count * order * (order + 1) // 2

    def is_satisfied(self, value: Array) -> bool:
        try:
            factors = np.linalg.cholesky(value)
        except np.linalg.LinAlgError:
            return False
        deviations = np.linalg.norm(factors, axis=2)
        tolerance = _MATRIX_TOLERANCE * deviations[:, :, None] * deviations[:, None, :]
        return bool((np.abs(value - value.swapaxes(1, 2)) <= tolerance).all())

    def compute_tangent_basis(self, value: Array) -> Array:
        """Return L E Lᵀ for each Cholesky factor L and each symmetric unit matrix E."""
        rows, columns = np.tril_indices(self.shape[1])
        basis = np.zeros((len(value), len(rows), *self.shape))
        for index, factor in enumerate(np.linalg.cholesky(value)):
            products = factor.T[rows, :, None] * factor.T[columns, None, :]
            basis[index, :, index] = (products + products.swapaxes(1, 2)) / 2
        return basis.reshape(-1, *self.shape)


class Covariance(Real):
    """One symmetric positive semi-definite matrix."""

    requirement = "be symmetric and positive semi-definite"
    is_bounded = True

    @property
    def dimension(self) -> int:
        return self.shape[0] * (self.shape[0] + 1) // 2

    def is_satisfied(self, value: Array) -> bool:
        deviations = np.sqrt(np.maximum(value.diagonal(), TINY))
        scaled = np.clip(value / deviations, -_MAX_SCALED_ENTRY, _MAX_SCALED_ENTRY)
        correlations = scaled / deviations[:, None]
        is_symmetric = np.abs(correlations - correlations.T).max() < _MATRIX_TOLERANCE
        return bool(is_symmetric and np.linalg.eigvalsh(correlations)[0] > -_MATRIX_TOLERANCE)

    def clip_step(self, origin: Array, value: Array) -> Array:
        """Floor the generalized eigenvalues of `value` relative to `origin`."""
        try:
            factor = np.linalg.cholesky(origin)
        except np.linalg.LinAlgError:
            return value
        whitened = np.linalg.solve(factor, np.linalg.solve(factor, value).T)
        eigenvalues, eigenvectors = np.linalg.eigh(whitened)
        deficits = np.maximum(_MIN_DISTANCE_FRACTION - eigenvalues, 0)
        correction = factor @ (eigenvectors * np.sqrt(deficits))
        return value + correction @ correction.T

    def compute_tangent_basis(self, value: Array) -> Array:
        return PositiveDefinite((1, *self.shape)).compute_tangent_basis(value[None])[:, 0]
