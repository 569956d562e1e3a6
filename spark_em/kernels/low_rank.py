"""The "low rank plus diagonal" matrix Σ = L Lᵀ + Ψ, and its estimate for a sample covariance S.

L holds the loadings and Ψ the uniquenesses. For a given Ψ, the best L comes from the leading
eigenvectors of Ψ^-½ S Ψ^-½ (Lawley and Maxwell, 1971), which leaves a smooth search over Ψ alone.
"""

import math

import numpy as np
lazy from scipy import linalg, optimize

from spark_em.core.arrays import Array
from spark_em.kernels.cholesky import compute_whitening_factors

#: A uniqueness within 1% of its floor is treated as fixed there, and gets no tangent direction.
BOUNDARY_MARGIN = 1.01

#: The search is over log(Ψ / S + this), which scales like a logarithm and yet can reach Ψ = 0.
_LOG_OFFSET = 0.01
#: The upper bound of that search, about Ψ = 2.7 S, which is loose: a free optimum has Ψ ≤ S.
_MAX_LOG_FRACTION = 1.0
#: Stop on the gradient or at rounding. More corrections cost little beside an eigendecomposition.
_LBFGS_OPTIONS = {"ftol": 1e-15, "gtol": 1e-8, "maxcor": 30}
#: Column weights fall from 1 to this, so that rounding does not pick a symmetric pattern's sign.
_MIN_SIGN_WEIGHT = 0.9


# Properties of Σ. The loadings are (d, q) and the uniquenesses (d,), or stacks of those.


def count_free_loadings(d: int, rank: int) -> int:
    """Return the number of loadings, less the dimension of the factors' rotations."""
    return d * rank - rank * (rank - 1) // 2


def compute_max_rank(d: int) -> int:
    """Return the largest q with no more parameters than a full matrix: (d - q)² ≥ d + q."""
    return math.floor(d + (1 - math.sqrt(8 * d + 1)) / 2)


def sum_squares(loadings: Array) -> Array:
    """Return the diagonal of L Lᵀ."""
    return np.einsum("...a,...a->...", loadings, loadings)


def compute_variances(loadings: Array, uniquenesses: Array) -> Array:
    """Return the diagonal of Σ."""
    return sum_squares(loadings) + uniquenesses


def compute_covariances(loadings: Array, uniquenesses: Array) -> Array:
    """Return Σ itself, which takes memory quadratic in d."""
    return loadings @ loadings.mT + uniquenesses[..., None] * np.eye(uniquenesses.shape[-1])


def compute_conditional_variances(loadings: Array, uniquenesses: Array) -> Array:
    """Return each column's variance given the others, 1 / diag(Σ⁻¹), for a stack of k matrices."""
    scaled = loadings / np.sqrt(uniquenesses)[:, :, None]
    precisions = scaled.swapaxes(1, 2) @ scaled + np.eye(loadings.shape[2])
    whitening, _ = compute_whitening_factors(precisions)
    leverages = sum_squares(scaled @ whitening.swapaxes(1, 2))
    # Where the subtraction leaves only rounding error, the marginal variance is an upper bound.
    min_fractions = uniquenesses / compute_variances(loadings, uniquenesses)
    return uniquenesses / np.maximum(1 - leverages, min_fractions)


def find_canonical_axes(loadings: Array, uniquenesses: Array) -> Array:
    """Return the rotation R, with R[a, a] ≥ 0, that makes Rᵀ Lᵀ Ψ⁻¹ L R diagonal, descending."""
    scaled = loadings / np.sqrt(uniquenesses)[..., None]
    axes = np.linalg.eigh(scaled.mT @ scaled).eigenvectors[..., ::-1]
    return axes * np.where(np.linalg.diagonal(axes) < 0, -1.0, 1.0)[..., None, :]


def to_canonical_rotation(loadings: Array, uniquenesses: Array) -> Array:
    """Return the loadings on their canonical axes, with standard signs."""
    return _normalize_signs(loadings @ find_canonical_axes(loadings, uniquenesses), uniquenesses)


def _normalize_signs(loadings: Array, uniquenesses: Array) -> Array:
    """Return the loadings with each factor's sign set so that its large loadings are positive."""
    standardized = loadings / np.sqrt(compute_variances(loadings, uniquenesses))[..., None]
    column_weights = np.linspace(1, _MIN_SIGN_WEIGHT, uniquenesses.shape[-1])
    skewness = column_weights @ (standardized * standardized * standardized)
    return loadings * np.where(skewness < 0, -1.0, 1.0)[..., None, :]


# The estimate for a sample covariance S.


def estimate_loadings(covariance: Array, factor_count: int, uniquenesses: Array) -> Array:
    """Return the best loadings (d, factor_count) for the given `uniquenesses`."""
    d = len(uniquenesses)
    deviations = np.sqrt(uniquenesses)
    eigenvalues, axes = linalg.eigh(
        covariance / deviations / deviations[:, None],
        subset_by_index=(d - factor_count, d - 1),
        check_finite=False,
    )
    loadings = deviations[:, None] * axes * np.sqrt(np.maximum(eigenvalues - 1, 0))
    return _normalize_signs(loadings[:, ::-1], uniquenesses)


def _compute_discrepancy(
    covariance: Array, loadings: Array, uniquenesses: Array
) -> tuple[float, Array]:
    """Return log det Σ + trace(Σ⁻¹ S), and its gradient in Ψ."""
    # Only SciPy's BLAS is used, since its thread pool and NumPy's would contend for the cores.
    implied = linalg.blas.dgemm(1.0, loadings, loadings, trans_b=True) + np.diag(uniquenesses)
    factor = linalg.cho_factor(implied, check_finite=False)
    precision = linalg.cho_solve(factor, np.eye(len(uniquenesses)), check_finite=False)
    product = linalg.blas.dgemm(1.0, precision, covariance)
    value = 2 * np.log(factor[0].diagonal()).sum() + product.trace()
    return value, precision.diagonal() - (product * precision).sum(axis=1)


def estimate_uniquenesses(
    covariance: Array,
    factor_count: int,
    start: Array,
    floors: Array,
    is_isotropic: bool,
    fixed_loadings: Array | None,
) -> Array:
    """Return the locally optimal uniquenesses (d,) that a search from `start` reaches.

    Args:
        covariance: S, (d, d).
        factor_count: The rank of L.
        start: The initial uniquenesses.
        floors: Their lower bounds.
        is_isotropic: Whether all uniquenesses are equal.
        fixed_loadings: L, or None to optimize it too.
    """
    d = len(start)
    if is_isotropic and fixed_loadings is None:
        return np.maximum(np.linalg.eigvalsh(covariance)[: d - factor_count].mean(), floors)
    scales = np.maximum(covariance.diagonal(), floors)
    if is_isotropic:
        scales = np.full(d, scales.mean())
    free_count = 1 if is_isotropic else d
    deviations = np.sqrt(scales)
    correlation = covariance / deviations / deviations[:, None]

    def to_position(uniquenesses: Array) -> Array:
        return np.log(uniquenesses / scales + _LOG_OFFSET)[:free_count]

    def to_fractions(position: Array) -> Array:
        return np.maximum(np.exp(position) - _LOG_OFFSET, floors / scales)

    def compute_objective(position: Array) -> tuple[float, Array]:
        fractions = to_fractions(position)
        if fixed_loadings is None:
            loadings = estimate_loadings(correlation, factor_count, fractions)
        else:
            loadings = fixed_loadings / deviations[:, None]
        value, gradient = _compute_discrepancy(correlation, loadings, fractions)
        return value, gradient.reshape(free_count, -1).sum(axis=1) * np.exp(position)

    result = optimize.minimize(
        compute_objective,
        to_position(start),
        jac=True,
        method="L-BFGS-B",
        bounds=optimize.Bounds(to_position(floors), _MAX_LOG_FRACTION),
        options=_LBFGS_OPTIONS,
    )
    return scales * to_fractions(result.x)
