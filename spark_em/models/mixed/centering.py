"""Centering within groups, for a term whose variance is far above the residual's.

The cross-products of [X y] then cancel. So the rows are read again, for those of [X y] - Z B, where
B holds each group's least squares coefficients. With u + Λ⁻¹ B w in place of that term's u, where w
is the border's vector, the equations are the same and their entries are all of the residual's size.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from spark_em.core.arrays import Array
from spark_em.families.least_squares import solve_normal_equations
from spark_em.models.mixed.cross_products import CrossProducts, GroupCenters, merge_group_sums
from spark_em.models.mixed.group_index import GroupIndex

#: A term dominates if it leaves a smaller fraction of the squares: half the digits then cancel.
_MAX_RESIDUAL_FRACTION = 1e-8
#: Relative to each term's squares. It is above their rounding error, so a term that is constant
#: within the groups keeps its coefficient.
_RIDGE = 1e-10


class Centering(NamedTuple):
    """`centers` are for the reference coefficients plus `coefficient_step`, which is centered."""

    centers: GroupCenters
    coefficient_step: Array


def find_centering(products: CrossProducts, term_indices: Sequence[int]) -> Centering | None:
    """Return the centering by the dominant term with the fewest groups, if a term is dominant."""
    gram = products.border_gram
    group_sums = {
        index: merge_group_sums(products.group_sums[index, index]) for index in term_indices
    }
    for index in sorted(group_sums, key=lambda index: group_sums[index].group_count):
        sums = group_sums[index].sums.transpose(2, 0, 1)
        effect_count = sums.shape[1]
        if len(sums) * effect_count >= products.total_weight:
            continue  # The groups' coefficients interpolate any response.
        term_grams = sums[:, None, :, :effect_count]
        border_sums = sums[..., effect_count:].transpose(0, 2, 1)
        coefficients = solve_normal_equations(term_grams, border_sums)
        within_gram = gram - np.tensordot(border_sums, coefficients, ([0, 2], [0, 2]))
        ridged_gram = (within_gram + _RIDGE * np.diag(gram.diagonal()))[:-1, :-1]
        [step] = solve_normal_equations(ridged_gram[None], within_gram[None, -1, :-1])
        squares = within_gram[-1, -1] - step @ within_gram[-1, :-1]
        if squares < _MAX_RESIDUAL_FRACTION * gram[-1, -1]:
            coefficients = coefficients.transpose(0, 2, 1).copy()
            coefficients[..., -1] -= coefficients[..., :-1] @ step
            groups = GroupIndex(group_sums[index].codes)
            return Centering(GroupCenters(index, groups, coefficients), step)
    return None
