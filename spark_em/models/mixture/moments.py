"""Starts from the method of moments, for spherical Gaussian and for multinomial mixtures.

Each finds coordinates in which the components' second moment is the identity, sums the third moment
in those coordinates over all the data, and decomposes that k × k × k tensor (Anandkumar and others,
2014). The hidden Markov model's moment start uses the same steps.
"""

import functools

import numpy as np
lazy from scipy import sparse

from spark_em.core.arrays import Array
from spark_em.core.blocks import Block, SparseBlock
from spark_em.core.errors import DataError
from spark_em.core.model import FitContext
from spark_em.core.probabilities import MIN_PROBABILITY, floor_probabilities
from spark_em.core.records import Statistics
from spark_em.families.averages import compute_medians
from spark_em.families.base import BoundFamily
from spark_em.families.gaussian import Gaussian
from spark_em.families.multinomial import BoundMultinomial
from spark_em.kernels.tensors import (
    decompose_whitened_tensor,
    sum_triple_products,
    symmetrize_tensor,
)

#: Each task returns a tensor of k³ values, which is 16 MB at this limit.
_MAX_COMPONENTS = 128
#: An eigenvalue below this fraction of the largest is rounding error.
_RANK_TOLERANCE = 1e-12
_SPHERICAL_STRUCTURES = ("spherical", "VII", "EII")
#: Sampling noise can make a variance negative, so each is at least the mean one divided by this.
_MAX_VARIANCE_RATIO = 10
#: Further columns in the subspace iteration, which speed up the convergence of the first k.
_OVERSAMPLING = 10
#: Each subspace iteration is a pass, and a start needs only an approximate subspace.
_SUBSPACE_ITERATIONS = 4


def estimate_mixture_from_moments(
    family: BoundFamily, component_count: int, context: FitContext, rng: np.random.Generator
) -> dict[str, Array] | None:
    """Return the parameters in their public shapes, or None if `family` has no moment estimate."""
    if isinstance(family, BoundMultinomial):
        return _estimate_multinomials(family.outcome_sizes[0], component_count, context, rng)
    settings = family.settings
    if isinstance(settings, Gaussian) and settings.covariance in _SPHERICAL_STRUCTURES:
        return _estimate_spherical_gaussians(family.width, component_count, context, rng)
    return None


def validate_component_count(component_count: int, dimension: int, noun: str) -> None:
    """Raise a DataError if there are more components than `dimension`, which counts `noun`."""
    if component_count > min(dimension, _MAX_COMPONENTS):
        raise DataError(
            f"moments cannot identify more components than there are {noun}, {dimension:,}, "
            f"nor more than {_MAX_COMPONENTS}; got {component_count}"
        )


def validate_rank(leading_eigenvalues: Array) -> None:
    """Raise a DataError unless all `leading_eigenvalues` of a second moment are positive."""
    if not (leading_eigenvalues > _RANK_TOLERANCE * leading_eigenvalues.max(initial=0)).all():
        raise DataError(
            "the rank of the data's second moment is too low for this many components; "
            "use the default start"
        )


def compute_leading_axes(second_moment: Array, count: int) -> tuple[Array, Array]:
    """Return the square roots of the `count` largest eigenvalues, and their eigenvectors."""
    eigenvalues, eigenvectors = np.linalg.eigh((second_moment + second_moment.T) / 2)
    leading_eigenvalues = eigenvalues[::-1][:count]
    validate_rank(leading_eigenvalues)
    return np.sqrt(leading_eigenvalues), eigenvectors[:, ::-1][:, :count]


def to_probabilities(estimates: Array) -> Array:
    """Return a distribution for each row of `estimates`, which is noisy and of arbitrary sign."""
    signs = np.sign(estimates.sum(axis=1, keepdims=True))
    return floor_probabilities(estimates * signs, MIN_PROBABILITY)


# Spherical Gaussians, after Hsu and Kakade (2013). Only complete rows are used.


def _estimate_spherical_gaussians(
    width: int, component_count: int, context: FitContext, rng: np.random.Generator
) -> dict[str, Array]:
    validate_component_count(component_count, width, "columns")
    origin = compute_medians(context.sample.rows.values)
    second = context.aggregate(functools.partial(_sum_first_two_moments, origin))
    if not second.weight:
        raise DataError("moments need rows with no missing value")
    shift = second.sums / second.weight
    mean = origin + shift
    covariance = second.squares / second.weight - np.outer(shift, shift)

    # The k means span k - 1 axes. The variance along the others is the components' mean variance.
    mean_variance = np.linalg.eigvalsh(covariance)[: width - component_count + 1].mean()
    between_covariance = covariance - mean_variance * np.eye(width)
    scales, axes = compute_leading_axes(between_covariance, component_count - 1)

    third = context.aggregate(functools.partial(_sum_third_moments, mean, axes, scales))
    third *= 1 / second.weight
    noise_tensor = np.multiply.outer(third.variance_sums, np.diag(np.append(scales**-2.0, 0)))
    tensor = third.cubes - 3 * symmetrize_tensor(noise_tensor)
    weights, points = decompose_whitened_tensor(tensor, rng)
    variances = np.maximum(points @ third.variance_sums, mean_variance / _MAX_VARIANCE_RATIO)
    return {
        "weights": weights,
        "means": mean + (points[:, :-1] * scales) @ axes.T,
        "covariances": variances[:, None, None] * np.eye(width),
    }


def _center_complete_rows(center: Array, block: Block) -> tuple[Array, Array]:
    """Return the complete rows less `center`, and their weights."""
    is_complete = ~np.isnan(block.values).any(axis=0)
    return block.values[:, is_complete] - center[:, None], block.weights[is_complete]


def _sum_first_two_moments(origin: Array, block: Block) -> Statistics:
    centered, weights = _center_complete_rows(origin, block)
    squares = (centered * weights) @ centered.T
    return Statistics(weight=weights.sum(), sums=centered @ weights, squares=squares)


def _sum_third_moments(mean: Array, axes: Array, scales: Array, block: Block) -> Statistics:
    """Return Σ z ⊗ z ⊗ z and Σ σ² z, where z is a whitened row followed by a 1.

    A row's residual from `axes` is only noise, so it estimates σ², the variance of its component.
    """
    centered, weights = _center_complete_rows(mean, block)
    projections = axes.T @ centered
    squared_residuals = (centered**2).sum(axis=0) - (projections**2).sum(axis=0)
    variances = squared_residuals / (len(centered) - len(scales))
    z = np.vstack([projections / scales[:, None], np.ones(len(weights))])
    cubes = sum_triple_products(z * weights, z, z)
    return Statistics(cubes=cubes, variance_sums=z @ (weights * variances))


# Multinomials: the moments of distinct draws within a row, which must have three or more.


def _estimate_multinomials(
    outcome_count: int, component_count: int, context: FitContext, rng: np.random.Generator
) -> dict[str, Array]:
    """Use subspace iteration, since the second moment has a row for each outcome."""
    validate_component_count(component_count, outcome_count, "outcomes")
    subspace_size = min(component_count + _OVERSAMPLING, outcome_count)
    product = rng.normal(size=(outcome_count, subspace_size))
    for _ in range(_SUBSPACE_ITERATIONS if subspace_size < outcome_count else 1):
        basis = np.linalg.qr(product).Q
        second = context.aggregate(functools.partial(_multiply_second_moment, basis), basis.nbytes)
        if not second.weight:
            raise DataError("moments need rows with a total of 3 or more")
        product = second.product / second.weight

    scales, axes = compute_leading_axes(basis.T @ product, component_count)
    third = context.aggregate(functools.partial(_sum_whitened_triples, basis @ axes / scales))
    weights, points = decompose_whitened_tensor(third.cubes / second.weight, rng)
    probabilities = to_probabilities(points @ (product @ axes / scales).T)
    return {"weights": weights, "probabilities": probabilities}


def _to_count_matrix(block: Block, outcome_count: int) -> sparse.csr_array:
    if not isinstance(block, SparseBlock):
        return sparse.csr_array(np.nan_to_num(block.values.T))
    outcomes, counts = block.entries.values
    arrays = (counts, outcomes.astype(int), block.entries.offsets)
    return sparse.csr_array(arrays, (len(block), outcome_count))


def _compute_tuple_weights(counts: sparse.csr_array, weights: Array, order: int) -> Array:
    """Return `weights` divided by each row's number of ordered tuples of `order` distinct draws."""
    totals = counts.sum(axis=1)
    tuple_counts = np.prod(np.maximum(totals - np.arange(order)[:, None], 1), axis=0)
    return np.where(totals >= 3, weights, 0.0) / tuple_counts


def _multiply_second_moment(basis: Array, block: Block) -> Statistics:
    counts = _to_count_matrix(block, len(basis))
    weights = _compute_tuple_weights(counts, block.weights, order=2)
    all_pairs = counts.T @ (weights[:, None] * (counts @ basis))
    repeated_draws = (counts.T @ weights)[:, None] * basis
    return Statistics(product=all_pairs - repeated_draws, weight=block.weights[weights > 0].sum())


def _sum_whitened_triples(whitening: Array, block: Block) -> Statistics:
    """Return the third moment in the coordinates of `whitening` (outcomes, k)."""
    counts = _to_count_matrix(block, len(whitening))
    weights = _compute_tuple_weights(counts, block.weights, order=3)
    rows = (counts @ whitening).T
    outcomes = whitening.T
    all_triples = sum_triple_products(rows * weights, rows, rows)
    # By inclusion and exclusion, remove the triples that repeat a draw.
    corrections = 2 * (counts.T @ weights) * outcomes - 3 * (counts.T @ (rows * weights).T).T
    return Statistics(cubes=all_triples + sum_triple_products(corrections, outcomes, outcomes))
