"""A method-of-moments start for one categorical column (Anandkumar, Hsu and Kakade, 2012).

Three consecutive symbols are independent given the middle state. Linear maps turn the first and the
third into further views of the middle one, which reduces the problem to that of a mixture.
"""

import functools
from collections.abc import Sequence

import numpy as np

from spark_em.core.arrays import Array, Integers
from spark_em.core.blocks import Block, get_entries
from spark_em.core.errors import DataError
from spark_em.core.model import FitContext
from spark_em.core.records import Params, Statistics
from spark_em.families.base import BoundFamily
from spark_em.families.categorical import PreparedCategorical
from spark_em.kernels.tensors import decompose_whitened_tensor, sum_triple_products
from spark_em.models.mixture.moments import (
    compute_leading_axes,
    to_probabilities,
    validate_component_count,
    validate_rank,
)

#: Each task returns three matrices of symbols × symbols, which are 96 MB at this limit.
_MAX_SYMBOLS = 2000
#: This much of a uniform matrix is mixed into the transitions, so that EM can change any entry.
_UNIFORM_TRANSITION_FRACTION = 0.02
#: The pairs of steps, within a triple, whose joint distributions are counted.
_STEP_PAIRS = ((0, 1), (1, 2), (0, 2))


def estimate_chain_from_moments(
    family: BoundFamily, state_count: int, context: FitContext, rng: np.random.Generator
) -> Params | None:
    """Return the estimate, or None unless `family` is one categorical column."""
    if not isinstance(family, PreparedCategorical) or family.width > 1:
        return None
    symbol_count = family.outcome_sizes[0]
    validate_component_count(state_count, symbol_count, "symbols")
    if symbol_count > _MAX_SYMBOLS:
        raise DataError(
            f"a start from moments is limited to {_MAX_SYMBOLS:,} symbols; got {symbol_count:,}"
        )

    result_bytes = 8 * len(_STEP_PAIRS) * symbol_count**2
    pair_counts = context.aggregate(
        functools.partial(_count_pairs, symbol_count), result_bytes
    ).pairs
    total_weight = pair_counts[0].sum()
    if not total_weight:
        raise DataError("moments need sequences of 3 steps or more")
    joints = pair_counts.reshape(-1, symbol_count, symbol_count) / total_weight
    first_second, second_third, first_third = joints

    inverse = _invert_with_rank(first_third, state_count)
    from_first = second_third @ inverse
    from_third = first_second.T @ inverse.T
    scales, axes = compute_leading_axes(from_first @ first_second, state_count)
    whitening = (axes / scales).T
    views = [whitening @ from_first, whitening, whitening @ from_third]
    cubes = context.aggregate(functools.partial(_sum_view_products, views)).cubes
    proportions, points = decompose_whitened_tensor(cubes / total_weight, rng)

    emissions = to_probabilities(points @ (axes * scales).T)
    decoder = np.linalg.pinv(emissions)
    transition = to_probabilities(decoder.T @ second_third @ decoder)
    uniform = _UNIFORM_TRANSITION_FRACTION / state_count
    transition = (1 - _UNIFORM_TRANSITION_FRACTION) * transition + uniform
    return Params(initial=proportions, transition=transition, probabilities=emissions)


def _invert_with_rank(matrix: Array, rank: int) -> Array:
    """Return the pseudo-inverse of the best approximation of `matrix` that has the given `rank`."""
    left, singular_values, right = np.linalg.svd(matrix)
    validate_rank(singular_values[:rank])
    return right[:rank].T / singular_values[:rank] @ left[:, :rank].T


def _extract_triples(block: Block) -> tuple[Integers, Array]:
    """Return the symbols (3, n) of all complete runs of three steps, and their weights."""
    entries = get_entries(block)
    symbols = entries.values[0]
    row_indices = entries.row_indices
    triples = np.array([symbols[:-2], symbols[1:-1], symbols[2:]])
    is_valid = (row_indices[:-2] == row_indices[2:]) & ~np.isnan(triples).any(axis=0)
    return triples[:, is_valid].astype(int), block.flatten_steps().weights[2:][is_valid]


def _count_pairs(symbol_count: int, block: Block) -> Statistics:
    triples, weights = _extract_triples(block)
    pair_counts = [
        np.bincount(triples[earlier] * symbol_count + triples[later], weights, symbol_count**2)
        for earlier, later in _STEP_PAIRS
    ]
    return Statistics(pairs=pair_counts)


def _sum_view_products(views: Sequence[Array], block: Block) -> Statistics:
    """Return the third moment of the triples, each step mapped by its view (k, symbols)."""
    triples, weights = _extract_triples(block)
    first, second, third = (view[:, symbols] for view, symbols in zip(views, triples, strict=True))
    return Statistics(cubes=sum_triple_products(first * weights, second, third))
