"""The two storage forms of k covariance matrices: dense (k, d, d) and diagonal (k, 1, d).

Both have three axes, so sums and scaling are the same code. The operations that differ are here.
"""

from types import ModuleType
from typing import NamedTuple

import numpy as np

from spark_em.core.arrays import Array, Integers
from spark_em.core.blocks import Block
from spark_em.core.constraints import Positive, PositiveDefinite, Real
from spark_em.core.records import Params
from spark_em.families import large_cholesky
from spark_em.kernels import cholesky, conditioning


class Whitening(NamedTuple):
    """`factors` W with W Σ Wᵀ = I, and log det Σ, which is NaN unless Σ is positive definite."""

    factors: Array
    log_determinants: Array


class DenseForm:
    def build_constraint(self, k: int, d: int) -> Real:
        return PositiveDefinite((k, d, d))

    def from_matrices(self, matrices: Array) -> Array:
        return matrices

    def to_matrices(self, covariances: Array) -> Array:
        return covariances

    def from_variances(self, variances: Array) -> Array:
        return variances[:, :, None] * np.eye(variances.shape[1])

    def get_variances(self, covariances: Array) -> Array:
        return covariances.diagonal(axis1=1, axis2=2)

    def compute_outer_products(self, vectors: Array) -> Array:
        return vectors[:, :, None] * vectors[:, None, :]

    def multiply_matrices(self, left: Array, right: Array) -> Array:
        """Return the matrix products. `left` may also hold row vectors, (k, n, d)."""
        return left @ right

    def compute_whitening(self, covariances: Array) -> Whitening:
        return Whitening(*_select_cholesky(covariances).compute_whitening_factors(covariances))

    def compute_precisions(self, whitening_factors: Array) -> Array:
        return whitening_factors.swapaxes(1, 2) @ whitening_factors

    def compute_roots(self, covariances: Array) -> Array:
        """Return R with Rᵀ R = Σ, so that standard normal rows times R have covariance Σ."""
        return np.asarray(np.linalg.cholesky(covariances), np.float64).swapaxes(1, 2)

    def apply_floors(self, covariances: Array, floors: Array) -> Array:
        """Return the most likely Σ ⪰ diag(`floors`), given the sample `covariances`."""
        is_above = _select_cholesky(covariances).is_above_floor(covariances, floors)
        if is_above.all():
            return covariances
        is_below = ~is_above
        scale = self.compute_outer_products(np.sqrt(floors[is_below]))
        eigenvalues, axes = np.linalg.eigh(covariances[is_below] / scale)
        deficits = (axes * np.maximum(1 - eigenvalues, 0)[:, None, :]) @ axes.swapaxes(1, 2)
        floored = covariances.copy()
        floored[is_below] += (deficits + deficits.swapaxes(1, 2)) / 2 * scale
        return floored

    def count_directions_below(self, covariances: Array, floors: Array) -> Integers:
        """Return for each matrix the number of eigenvalues, relative to `floors`, of at most 1."""
        counts = np.zeros(len(covariances), int)
        is_below = ~_select_cholesky(covariances).is_above_floor(covariances, floors)
        if is_below.any():
            scaled = covariances[is_below] / self.compute_outer_products(np.sqrt(floors[is_below]))
            counts[is_below] = (np.linalg.eigvalsh(scaled) <= 1).sum(axis=1)
        return counts

    def complete_rows(self, params: Params, block: Block) -> tuple[Array, Array]:
        """Return the rows with each component's conditional means for NaN, (k, d, n).

        The second result, (k, n), turns their log densities into those of the observed values.
        """
        k, d = params.means.shape
        completed = np.empty((k, d, len(block)))
        corrections = np.empty((k, len(block)))
        means, precisions = params.get_cached(_arrange_in_lanes)
        conditioning.impute_conditional_means(
            block.values, means, precisions, completed, corrections
        )
        return completed, corrections

    def add_conditional_covariances(
        self, params: Params, block: Block, weights: Array, out: Array
    ) -> None:
        """Add the covariances of the missing values given the observed, with `weights` (k, n)."""
        _, precisions = params.get_cached(_arrange_in_lanes)
        conditioning.add_conditional_covariances(block.values, precisions, weights, out)


class DiagonalForm:
    """The methods of `DenseForm`, for matrices stored as their diagonals."""

    def build_constraint(self, k: int, d: int) -> Real:
        return Positive((k, 1, d))

    def from_matrices(self, matrices: Array) -> Array:
        return self.from_variances(DENSE.get_variances(matrices))

    def to_matrices(self, covariances: Array) -> Array:
        return DENSE.from_variances(self.get_variances(covariances))

    def from_variances(self, variances: Array) -> Array:
        return variances[:, None, :]

    def get_variances(self, covariances: Array) -> Array:
        return covariances[:, 0]

    def compute_outer_products(self, vectors: Array) -> Array:
        return (vectors * vectors)[:, None, :]

    def multiply_matrices(self, left: Array, right: Array) -> Array:
        return left * right

    def compute_whitening(self, covariances: Array) -> Whitening:
        variances = np.where(covariances > 0, covariances, np.nan)
        return Whitening(variances**-0.5, np.log(variances).sum(axis=(1, 2)))

    def compute_precisions(self, whitening_factors: Array) -> Array:
        return whitening_factors * whitening_factors

    def compute_roots(self, covariances: Array) -> Array:
        return np.sqrt(covariances)

    def apply_floors(self, covariances: Array, floors: Array) -> Array:
        return np.maximum(covariances, floors[:, None, :])

    def count_directions_below(self, covariances: Array, floors: Array) -> Integers:
        return (covariances[:, 0] <= floors).sum(axis=1)

    def complete_rows(self, params: Params, block: Block) -> tuple[Array, Array]:
        is_missing = np.isnan(block.values)
        completed = np.where(is_missing, params.means[:, :, None], block.values)
        return completed, 0.5 * np.log(2 * np.pi * params.covariances[:, 0]) @ is_missing

    def add_conditional_covariances(
        self, params: Params, block: Block, weights: Array, out: Array
    ) -> None:
        out[:, 0] += (weights @ np.isnan(block.values).T) * params.covariances[:, 0]


type CovarianceForm = DenseForm | DiagonalForm

DENSE = DenseForm()
DIAGONAL = DiagonalForm()


def get_form(covariances: Array) -> CovarianceForm:
    return DIAGONAL if covariances.shape[1] == 1 else DENSE


def get_whitening(params: Params) -> Whitening:
    """Return the whitening of `params.covariances`, which is computed once."""
    return params.get_cached(_compute_whitening)


def get_precisions(params: Params) -> Array:
    """Return the inverses of `params.covariances`, which are computed once."""
    return params.get_cached(_compute_precisions)


def _select_cholesky(matrices: Array) -> ModuleType:
    return large_cholesky if matrices.shape[1] >= large_cholesky.MIN_ORDER else cholesky


def _compute_whitening(params: Params) -> Whitening:
    return get_form(params.covariances).compute_whitening(params.covariances)


def _compute_precisions(params: Params) -> Array:
    return get_form(params.covariances).compute_precisions(get_whitening(params).factors)


def _arrange_in_lanes(params: Params) -> tuple[Array, Array]:
    means = conditioning.arrange_in_lanes(params.means)
    return means, conditioning.arrange_in_lanes(get_precisions(params))
