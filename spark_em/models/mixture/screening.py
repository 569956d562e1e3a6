"""The E step of many diagonal normal components, most of which are far from any given row.

One float32 matrix product gives an upper bound on the score of every row under every component.
Only the pairs that it cannot exclude are evaluated, in float64 and about the component's own mean.
So the result is that of `e_step`, to rounding, and imprecise bounds cost only time.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from spark_em.core.arrays import Array, Integers
from spark_em.core.blocks import Block, round_to_cache_stride
from spark_em.core.records import Params, Statistics
from spark_em.families.base import BoundFamily
from spark_em.families.covariance_forms import DIAGONAL, get_form, get_whitening
from spark_em.families.gaussian import BoundGaussian
from spark_em.kernels.screening import Singles, add_pair_moments, expand_rows, score_pairs
from spark_em.kernels.softmax import LOG_NEGLIGIBLE

#: With fewer components or columns, the kernels that score all pairs are as fast.
_MIN_COMPONENTS = 16
_MIN_WIDTH = 64
#: For complete rows, they are as fast up to this product of the two.
_MIN_MEAN_VALUES = 8192
#: They are also faster if more than this fraction of the pairs remains. It is estimated from the
#: divergences of this many components from all the others.
_MAX_OVERLAP_FRACTION = 0.5
_PROBE_COMPONENT_COUNT = 8
#: A tile has k rows, within these limits: enough to amortize reading the k components.
_MIN_TILE_ROWS = 128
_MAX_TILE_ROWS = 512
#: The relative error of one float32 operation.
_UNIT_ROUNDOFF = 2.0**-24
#: The roundings of a term besides those of the sum: of its two factors, their product, and spare.
_EXTRA_ROUNDING_COUNT = 8
#: A component with a larger coefficient could overflow a float32 product, and is never excluded.
_MAX_COEFFICIENT = 1e12
#: Lower constants, as of a component of weight zero, are raised to this to fit in a float32.
_MIN_CONSTANT = -1e30


class _Components(NamedTuple):
    """What the kernels need. A row's terms times `coefficients` (k, terms) are its bounds."""

    origin: Array
    column_factors: Array
    coefficients: Singles
    log_scales: Array
    log_normalizers: Array


class ScreenedTile(NamedTuple):
    """A tile's `rows` (n, d), and the results of `score_pairs` for them."""

    block: Block
    rows: Array
    offsets: Integers
    components: Integers
    posteriors: Array
    log_densities: Array
    best_components: Integers


def can_screen(family: BoundFamily, params: Params, block: Block) -> bool:
    """Return whether the components are diagonal normals, for which screening saves time."""
    if not isinstance(family, BoundGaussian) or get_form(params.covariances) is not DIAGONAL:
        return False
    k, d = params.means.shape
    if k < _MIN_COMPONENTS or d < _MIN_WIDTH or not len(block):
        return False
    if block.has_missing:
        return True  # To score all pairs of an incomplete tile, each component would copy it.
    return (
        k * d >= _MIN_MEAN_VALUES and params.get_cached(_estimate_overlap) <= _MAX_OVERLAP_FRACTION
    )


def _estimate_overlap(params: Params) -> float:
    """Return the fraction of the components under which a typical row is not negligible."""
    means = params.means
    variances = params.covariances[:, 0]
    log_determinants = get_whitening(params).log_determinants
    fractions = []
    for j in range(0, len(means), len(means) // _PROBE_COMPONENT_COUNT):
        with np.errstate(over="ignore"):
            distances = (((means - means[j]) ** 2 + variances[j]) / variances - 1).sum(axis=1)
        divergences = 0.5 * (distances + log_determinants - log_determinants[j])
        fractions.append(np.mean(divergences < -LOG_NEGLIGIBLE))
    return float(np.mean(fractions))


def compute_screened_statistics(
    family: BoundFamily, params: Params, log_weights: Array, block: Block
) -> Statistics:
    """Return the same as `e_step.compute_statistics`."""
    totals = family.create_statistics(params)
    log_likelihood = 0.0
    for tile in screen_tiles(params, log_weights, block):
        weights = tile.block.weights
        log_likelihood += float((weights * tile.log_densities).sum())
        add_pair_moments(
            tile.rows,
            weights,
            block.has_missing,
            tile.offsets,
            tile.components,
            tile.posteriors,
            params.means,
            params.covariances[:, 0],
            totals["counts"],
            totals["sums"],
            totals["squares"][:, 0],
        )
    return Statistics(log_likelihood=log_likelihood, **totals)


def score_screened_rows(params: Params, log_weights: Array, block: Block) -> dict[str, NDArray]:
    """Return each row's `prediction` and `log_density`."""
    tiles = [
        (tile.best_components, tile.log_densities)
        for tile in screen_tiles(params, log_weights, block)
    ]
    predictions, log_densities = map(np.concatenate, zip(*tiles, strict=True))
    return {"prediction": predictions.astype(np.int32), "log_density": log_densities}


def screen_tiles(params: Params, log_weights: Array, block: Block) -> Iterator[ScreenedTile]:
    """Yield the tiles of `block`. The `rows` of each are overwritten when the next is produced."""
    k, d = params.means.shape
    components = params.get_cached(_prepare_components)
    constants = log_weights - components.log_normalizers
    coefficients = components.coefficients[:, : (3 if block.has_missing else 2) * d + 1]
    # The error of adding these in float32 is bounded like that of the product.
    weight_bounds = np.maximum(log_weights, _MIN_CONSTANT)
    weight_bounds = (weight_bounds + _bound_relative_error(d) * abs(weight_bounds)).astype(
        np.float32
    )
    factors = get_whitening(params).factors[:, 0]

    tile_size = round_to_cache_stride(min(max(k, _MIN_TILE_ROWS), _MAX_TILE_ROWS))
    row_buffer = np.empty((tile_size, d))
    term_buffer = np.empty((tile_size, coefficients.shape[1]), np.float32)
    for tile in block.iterate_tiles(tile_size):
        rows = row_buffer[: len(tile)]
        terms = term_buffer[: len(tile)]
        expand_rows(tile.values, components.origin, components.column_factors, terms, rows)
        with np.errstate(invalid="ignore"):
            bounds = terms @ coefficients.T
            bounds += weight_bounds
        pairs = score_pairs(
            rows,
            terms,
            bounds,
            bounds.argmax(axis=1),
            params.means,
            factors,
            components.log_scales,
            constants,
            LOG_NEGLIGIBLE,
        )
        yield ScreenedTile(tile, rows, *pairs)


def _bound_relative_error(width: int) -> float:
    """Return twice the error of a row's float32 sum, relative to its terms' absolute values."""
    return 2 * (3 * width + _EXTRA_ROUNDING_COUNT) * _UNIT_ROUNDOFF


def _prepare_components(params: Params) -> _Components:
    """Expand -p (z - m)² / 2 in powers of z, and raise each term by a bound on its float32 error.

    In any order, a sum errs by at most γ times the sum of its terms' absolute values (Higham, 2002,
    section 3.1). The linear term is bounded by the other two: |p m z| ≤ (p z² + p m²) / 2.
    """
    variances = params.covariances[:, 0]
    origin = np.median(params.means, axis=0)
    column_variances = np.median(variances, axis=0)
    column_factors = column_variances**-0.5
    log_scales = 0.5 * np.log(2 * np.pi * variances)
    margin = _bound_relative_error(len(origin))
    with np.errstate(over="ignore", invalid="ignore"):
        means = (params.means - origin) * column_factors
        precisions = column_variances / variances
        half_squares = 0.5 * precisions * means**2
        # A missing value has z = 0, and takes back its part of the constant.
        constants = half_squares + log_scales
        errors = 2 * margin * (half_squares + np.abs(log_scales)).sum(axis=1)
        coefficients = np.column_stack(
            [
                precisions * means,
                (margin - 0.5) * precisions,
                errors - constants.sum(axis=1),
                constants,
            ]
        )
    coefficients[~(np.abs(coefficients).max(axis=1) <= _MAX_COEFFICIENT)] = np.nan
    singles = coefficients.astype(np.float32)
    return _Components(origin, column_factors, singles, log_scales, log_scales.sum(axis=1))
