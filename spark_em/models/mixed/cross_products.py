"""The sufficient statistics of a mixed model: the products of its columns, summed by group."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from spark_em.core.arrays import Array
from spark_em.core.blocks import Block
from spark_em.families.formulas.design import Design
from spark_em.families.least_squares import add_gram_matrices
from spark_em.models.mixed.group_index import GroupIndex, compute_group_keys
from spark_em.models.mixed.random_terms import RandomTerm

#: A tile's design matrix has about this many values (16 MiB), which bounds a task's memory.
_TILE_VALUES = 1 << 21
#: Smaller tiles would spend most of their time in the loop over pairs of columns.
_MIN_TILE_ROWS = 4096


@dataclass(frozen=True)
class GroupSums:
    """A matrix `sums[:, :, j]` for each distinct combination of level codes `codes[:, j]`."""

    codes: Array
    sums: Array

    @property
    def group_count(self) -> int:
        return self.codes.shape[1]


def sum_products_by_group(codes: Array, left: Array, right: Array) -> GroupSums:
    """Return Σ left rightᵀ by `codes` (columns, n), for `left` (a, n) and `right` (b, n)."""
    _, first_rows, group_indices = np.unique(
        compute_group_keys(codes), return_index=True, return_inverse=True
    )
    sums = [
        [np.bincount(group_indices, left_values * right_values) for right_values in right]
        for left_values in left
    ]
    return GroupSums(codes[:, first_rows], np.array(sums))


def merge_group_sums(parts: Sequence[GroupSums]) -> GroupSums:
    if len(parts) == 1:
        return parts[0]
    codes = np.hstack([part.codes for part in parts])
    sums = np.concatenate([part.sums for part in parts], axis=2)
    merged = sum_products_by_group(codes, sums.reshape(-1, sums.shape[2]), np.ones((1, 1)))
    return GroupSums(merged.codes, merged.sums.reshape(*sums.shape[:2], -1))


@dataclass(frozen=True)
class CrossProducts:
    """The cross-products of [Z X y], where Z has the columns of all random terms.

    Attributes:
        total_weight: The weight of the rows that have a response.
        border_gram: [X y]ᵀ[X y].
        group_sums: For each pair of term indices a ≤ b, parts that are still to be merged. They
            hold Zₐᵀ[Zₐ X y] if a = b, and otherwise the product of the two terms' columns.
    """

    total_weight: float
    border_gram: Array
    group_sums: dict[tuple[int, int], list[GroupSums]]

    def __add__(self, other: CrossProducts) -> CrossProducts:
        group_sums = {}
        for pair in self.group_sums:
            parts = self.group_sums[pair] + other.group_sums[pair]
            # Merging only when the size has doubled keeps the total work linear.
            has_doubled = sum(part.group_count for part in parts[1:]) > parts[0].group_count
            group_sums[pair] = [merge_group_sums(parts)] if has_doubled else parts
        return CrossProducts(
            self.total_weight + other.total_weight, self.border_gram + other.border_gram, group_sums
        )


@dataclass(frozen=True, eq=False)
class GroupCenters:
    """B of `centering`: `coefficients` (m, q, border), in the order of the term's `GroupSums`."""

    term_index: int
    groups: GroupIndex
    coefficients: Array


@dataclass(frozen=True)
class CrossProductTask:
    """Computes the cross-products of a block.

    Their y is the residual from `reference_coefficients`, so that its squares do not cancel.
    """

    design: Design
    reference_coefficients: Array
    terms: Sequence[RandomTerm]
    centers: GroupCenters | None = None

    def __call__(self, block: Block) -> CrossProducts:
        tile_rows = max(_TILE_VALUES // len(self.reference_coefficients), _MIN_TILE_ROWS)
        first, *rest = map(self._reduce_tile, block.split_rows(tile_rows))
        return sum(rest, first)

    def _reduce_tile(self, tile: Block) -> CrossProducts:
        fixed_matrix = self.design.build_matrix(tile.values)
        [means] = self.design.compute_means(
            self.reference_coefficients[None], fixed_matrix, tile.values
        )
        residuals = self.design.compute_responses(tile.values) - means
        weights = np.where(np.isnan(residuals), 0.0, tile.weights)
        border = np.vstack([fixed_matrix, np.nan_to_num(residuals)])
        term_matrices = [term.build_scaled_matrix(tile.values) for term in self.terms]
        if (centers := self.centers) is not None:
            codes = tile.values[self.terms[centers.term_index].code_indices]
            coefficients = centers.coefficients[centers.groups.find_groups(codes)]
            border -= np.einsum("at,tab->bt", term_matrices[centers.term_index], coefficients)
        border_gram = np.zeros((1, len(border), len(border)))
        add_gram_matrices(border, weights[None], border_gram)

        group_sums = {}
        for first, second in itertools.combinations_with_replacement(range(len(self.terms)), 2):
            code_indices = self.terms[first].code_indices
            if first == second:
                right = np.vstack([term_matrices[first], border])
            else:
                code_indices = code_indices + self.terms[second].code_indices
                right = term_matrices[second]
            left = term_matrices[first] * weights
            codes = tile.values[code_indices]
            group_sums[first, second] = [sum_products_by_group(codes, left, right)]
        return CrossProducts(float(weights.sum()), border_gram[0], group_sums)
