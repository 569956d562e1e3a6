"""The E step of a finite mixture of a family.

A block is processed in tiles that fit the cache: log densities, then responsibilities, then
statistics. The n × k matrix of responsibilities is never stored.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from spark_em.core.arrays import Array, Integers, allocate_aligned_matrix
from spark_em.core.blocks import Block, get_unit_weights, round_to_cache_stride
from spark_em.core.probabilities import LOG_IMPOSSIBLE
from spark_em.core.records import Params, Statistics
from spark_em.families.base import BoundFamily
from spark_em.kernels.softmax import LOG_NEGLIGIBLE, LOG_UNDERFLOW, apply_softmax

#: A tile's rows and scores, 512 KB together, fill about half of the L2 cache.
_TILE_VALUES = 1 << 16
#: With fewer rows, Python's overhead for each tile would cost more than cache misses do.
_MIN_TILE_ROWS = 1024
#: The same two limits for tiles that each component copies, which take k times the memory.
_COPIED_TILE_VALUES = 2 * _TILE_VALUES
_MIN_COPIED_TILE_ROWS = 256


class Tile(NamedTuple):
    """n rows and their scores. The arrays are overwritten when the next tile is produced.

    Attributes:
        cache: The result of the family's `compute_log_densities`.
        scores: (k, n): the log joint densities or, once normalized, the responsibilities.
        log_densities: (n,): the mixture's log densities, once the scores are normalized.
    """

    rows: Block
    cache: object
    scores: Array
    log_densities: Array


def score_tiles(
    family: BoundFamily, params: Params, log_weights: Array, block: Block
) -> Iterator[Tile]:
    """Yield the tiles of `block`, with `log_weights[j] + log p_j(y)` as their scores."""
    k = len(log_weights)
    tile_size = _choose_tile_size(family, k, block)
    buffer = allocate_aligned_matrix(k + 1, tile_size).ravel()
    for rows in block.iterate_tiles(tile_size):
        workspace = buffer[: (k + 1) * len(rows)].reshape(k + 1, len(rows))
        scores = workspace[:k]
        cache = family.compute_log_densities(params, rows, log_weights, scores)
        yield Tile(rows, cache, scores, workspace[k])


def _choose_tile_size(family: BoundFamily, component_count: int, block: Block) -> int:
    width = block.width
    if block.has_missing and family.options.copies_incomplete_tiles:
        # For each component, a row takes its values, its score and a correction of the score.
        values_per_row = component_count * (width + 2)
        row_count = max(_COPIED_TILE_VALUES // values_per_row, _MIN_COPIED_TILE_ROWS)
    else:
        row_count = max(_TILE_VALUES // (component_count + width), _MIN_TILE_ROWS)
    return min(round_to_cache_stride(row_count), len(block))


def compute_responsibilities(tile: Tile) -> float:
    """Replace the scores by the weighted responsibilities, and return the log-likelihood."""
    return apply_softmax(tile.scores, tile.rows.weights, LOG_NEGLIGIBLE, tile.log_densities)


def compute_posterior(tile: Tile) -> None:
    """Replace the scores by the posterior probabilities: unweighted, and exact until underflow."""
    apply_softmax(tile.scores, get_unit_weights(len(tile.rows)), LOG_UNDERFLOW, tile.log_densities)


def compute_statistics(
    family: BoundFamily,
    params: Params,
    log_weights: Array,
    block: Block,
    is_supervised: bool = False,
    normalize_scores: Callable[[Tile], float] = compute_responsibilities,
) -> Statistics:
    """Return the family's expected statistics of `block`, and the `log_likelihood`."""
    totals = family.create_statistics(params)
    log_likelihood = 0.0
    for tile in score_tiles(family, params, log_weights, block):
        if is_supervised:
            apply_labels(tile.scores, tile.rows)
        log_likelihood += normalize_scores(tile)
        family.accumulate_statistics(params, tile.rows, tile.cache, tile.scores, totals)
    return Statistics(log_likelihood=log_likelihood, **totals)


def apply_labels(scores: Array, rows: Block) -> None:
    """For each labelled row, make all components but its label's impossible in `scores` (k, n)."""
    if rows.labels is not None:
        # The comparison is false for NaN, which marks a row without a label.
        is_excluded = np.abs(np.arange(len(scores))[:, None] - rows.labels) > 0
        scores[is_excluded] = LOG_IMPOSSIBLE


def draw_components(weights: Array, uniforms: Array) -> Integers:
    """Return a component for each row, in proportion to `weights` (k, n), from `uniforms` (n,)."""
    cumulative = weights.cumsum(axis=0)
    return (cumulative[:-1] <= uniforms * cumulative[-1]).sum(axis=0)


def expand_assignments(
    assignments: Array | Integers, component_count: int, weights: Array | float
) -> Array:
    """Return (k, n), with each row's weight at its component. Any other index selects none."""
    return np.where(np.arange(component_count)[:, None] == assignments, weights, 0.0)
