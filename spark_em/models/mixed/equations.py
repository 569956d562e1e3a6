"""Henderson's mixed-model equations, and the expectations that EM needs from them.

Each group's effects are b = Λ u with u ~ N(0, σ² A ⊗ I), so a covariance may be singular. The
coefficient matrix is [ZΛ X y]ᵀ[ZΛ X y] + A⁻¹ ⊗ I, and its rows and columns for [X y] are the
border. Eliminating u leaves the generalized least squares problem in the border. The backward
recursion then gives the moments S = E[w wᵀ] / σ² of w = (-u, -β, 1), on the sparsity pattern of
the factor.

The factorization has a sparse head, and a dense tail of the remaining unknowns (the core) and the
border. Matrices on the pattern are flat arrays.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from spark_em.core.arrays import Array, Integers
from spark_em.core.errors import DataError
from spark_em.core.messages import format_names
from spark_em.core.ragged import compute_offsets
from spark_em.kernels.elimination import MAX_DENSE_UNKNOWNS, FactorPattern, analyze_pattern
from spark_em.models.mixed.cross_products import (
    CrossProducts,
    GroupCenters,
    GroupSums,
    merge_group_sums,
)
from spark_em.models.mixed.group_index import GroupIndex
from spark_em.models.mixed.kinship import Precision, build_identity_precision
from spark_em.models.mixed.random_terms import RandomTerm


@dataclass(frozen=True, eq=False)
class TermGroups:
    """The m groups of a random term with q effects.

    Attributes:
        codes: (columns, m): the level codes of each group.
        unknowns: (m, q): the index of each effect among the unknowns of the equations.
        precision: A⁻¹ for these groups.
        gram: (q, q): Σ z zᵀ over all rows.
    """

    codes: Array
    unknowns: Integers
    precision: Precision
    gram: Array

    @property
    def group_count(self) -> int:
        return len(self.unknowns)

    @property
    def effect_count(self) -> int:
        return self.unknowns.shape[1]


@dataclass(frozen=True)
class Factorization:
    """The equations for one value of Λ, with u eliminated.

    Attributes:
        values: The factor of the head and the Schur complement in the tail.
        log_determinant: log |V / σ²|, where V is the covariance of y.
        core_cholesky: The lower Cholesky factor of the core.
        core_coefficients: The linear map from the border to the core's u.
        gls_gram: σ² [X y]ᵀ V⁻¹ [X y].
    """

    values: Array
    log_determinant: float
    core_cholesky: Array
    core_coefficients: Array
    gls_gram: Array


class ResidualForm(NamedTuple):
    """E|y - Xβ - ZΛu|² / σ² = λᵀ quadratic λ + 2 linearᵀ λ + constant, for all Λ flattened in λ."""

    quadratic: Array
    linear: Array
    constant: float


class _BlockIndices(NamedTuple):
    """The unknowns of n blocks of the matrix: `rows` (n, a, 1) and `columns` (n, 1, b)."""

    rows: Integers
    columns: Integers


@dataclass(frozen=True)
class _ProductBlocks:
    """Cross-products `sums` (n, a, b) between groups, and their `positions` on the pattern.

    `second_term` is None for the products of the first term with the border.
    """

    first_term: int
    second_term: int | None
    sums: Array
    positions: Integers


@dataclass(frozen=True, eq=False)
class Equations:
    """The parts of the equations that do not depend on the parameters. See `build_equations`.

    Attributes:
        total_weight, border_gram: See `CrossProducts`.
        response_unknown: The index of y among the unknowns: the last.
        prior_positions: For each term, the positions (n, q, q) of the n entries of its A⁻¹.
        prior_log_determinant: The sum over the terms of log |A ⊗ I|.
        centers: What was subtracted from the border's columns, if anything; see `centering`.
    """

    total_weight: float
    border_gram: Array
    term_groups: Sequence[TermGroups]
    response_unknown: int
    pattern: FactorPattern
    product_blocks: Sequence[_ProductBlocks]
    prior_positions: Sequence[Integers]
    prior_log_determinant: float
    centers: GroupCenters | None

    def get_effect_sums(self, term_index: int) -> tuple[Array, Array]:
        """Return Σ z² and Σ z y, each (m, q), for a term's m groups that have rows."""
        sums = {
            blocks.second_term: blocks.sums
            for blocks in self.product_blocks
            if blocks.first_term == term_index
        }
        return sums[term_index].diagonal(axis1=1, axis2=2), sums[None][..., -1]

    def factorize_matrix(self, factors: Sequence[Array]) -> Factorization:
        """Eliminate u, given each term's Λ. Raise a LinAlgError if the core is singular."""
        values = self._assemble_matrix(factors)
        log_determinant = self.prior_log_determinant + self.pattern.factor_head(values)

        tail = self.pattern.get_tail(values)
        core_size = len(tail) - len(self.border_gram)
        core_by_border = tail[:core_size, core_size:]
        border = tail[core_size:, core_size:]
        cholesky, status = lapack.dpotrf(tail[:core_size, :core_size].T, lower=True)
        if status:
            raise np.linalg.LinAlgError("the core of the mixed-model equations is singular")
        if core_size:
            coefficients = lapack.dpotrs(cholesky, core_by_border, lower=True)[0]
        else:
            coefficients = core_by_border  # LAPACK rejects an empty system.
        gls_gram = np.triu(border) + np.triu(border, 1).T - core_by_border.T @ coefficients
        log_determinant += 2 * np.log(cholesky.diagonal()).sum()
        return Factorization(values, log_determinant, cholesky, coefficients, gls_gram)

    def _assemble_matrix(self, factors: Sequence[Array]) -> Array:
        values = np.zeros(self.pattern.entry_count)
        border_size = len(self.border_gram)
        for blocks in self.product_blocks:
            second = blocks.second_term
            right_factor = np.eye(border_size) if second is None else factors[second]
            left_products = np.tensordot(blocks.sums, factors[blocks.first_term], (1, 0))
            values[blocks.positions] = np.tensordot(left_products, right_factor, (1, 0))
        for groups, positions in zip(self.term_groups, self.prior_positions, strict=True):
            values[positions.diagonal(axis1=1, axis2=2)] += groups.precision.values[:, None]
        self.pattern.get_tail(values)[-border_size:, -border_size:] = self.border_gram
        if self.centers is not None:
            shifts, _, border_positions = self._locate_shifts(self.centers, factors)
            values[border_positions] -= shifts
            shift_gram = np.tensordot(shifts, shifts, ([0, 1], [0, 1]))
            self.pattern.get_tail(values)[-border_size:, -border_size:] += shift_gram
        return values

    def _locate_shifts(
        self, centers: GroupCenters, factors: Sequence[Array]
    ) -> tuple[Array, Integers, Integers]:
        """Return Λ⁻¹ B, and the positions of each group's blocks with itself and the border."""
        index = centers.term_index
        positions = {
            blocks.second_term: blocks.positions
            for blocks in self.product_blocks
            if blocks.first_term == index
        }
        shifts = np.linalg.inv(factors[index]) @ centers.coefficients
        return shifts, positions[index], positions[None]

    def uncenter_moments(
        self, moments: Array, factors: Sequence[Array], border_moments: Array
    ) -> None:
        """Convert the moments of each group's u, with itself and the border, to the original u."""
        if self.centers is None:
            return
        shifts, group_positions, border_positions = self._locate_shifts(self.centers, factors)
        centered = moments[border_positions]
        uncentered = centered - shifts @ border_moments
        moments[group_positions] -= uncentered @ shifts.mT + shifts @ centered.mT
        moments[border_positions] = uncentered

    def compute_moments(self, factorization: Factorization, border_moments: Array) -> Array:
        """Return S, given its block in the border. This overwrites `factorization`."""
        tail = self.pattern.get_tail(factorization.values)
        core_size = len(factorization.core_cholesky)
        if core_size:
            cross_moments = factorization.core_coefficients @ border_moments
            inverse = lapack.dpotri(factorization.core_cholesky, lower=True, overwrite_c=True)[0]
            tail[:core_size, :core_size] = inverse.T
            tail[:core_size, :core_size] += cross_moments @ factorization.core_coefficients.T
            tail[:core_size, core_size:] = -cross_moments
        tail[core_size:, core_size:] = border_moments
        self.pattern.invert_head(factorization.values)
        return factorization.values

    def compute_residual_form(self, moments: Array, border_moments: Array) -> ResidualForm:
        offsets = compute_offsets(np.array([groups.effect_count**2 for groups in self.term_groups]))
        slices = [slice(start, stop) for start, stop in itertools.pairwise(offsets)]
        quadratic = np.zeros((offsets[-1], offsets[-1]))
        linear = np.zeros(offsets[-1])
        for blocks in self.product_blocks:
            first = slices[blocks.first_term]
            block_moments = moments[blocks.positions]
            if blocks.second_term is None:
                linear[first] = np.tensordot(blocks.sums, block_moments, ([0, 2], [0, 2])).ravel()
            else:
                second = slices[blocks.second_term]
                products = np.tensordot(blocks.sums, block_moments, (0, 0)).transpose(0, 2, 1, 3)
                kronecker_sum = products.reshape(len(products) ** 2, -1)
                quadratic[first, second] = kronecker_sum
                quadratic[second, first] = kronecker_sum.T
        return ResidualForm(quadratic, linear, float((self.border_gram * border_moments).sum()))

    def compute_latent_covariances(self, moments: Array) -> list[Array]:
        """Return for each term Σ A⁻¹_ij E[u_i u_jᵀ] / σ², divided by its number of groups."""
        covariances = []
        for groups, positions in zip(self.term_groups, self.prior_positions, strict=True):
            precision = groups.precision
            # Adding the transpose counts the diagonal of A⁻¹ twice.
            is_diagonal = precision.rows == precision.columns
            weights = precision.values / np.where(is_diagonal, 2.0, 1.0)
            lower_sum = np.tensordot(weights, moments[positions], 1)
            covariances.append((lower_sum + lower_sum.T) / groups.group_count)
        return covariances

    def get_response_moments(self, moments: Array, groups: TermGroups) -> Array:
        """Return (m, q): the entries of S between each group's u and y."""
        return moments[
            self.pattern.locate_entries(groups.unknowns, np.array([self.response_unknown]))
        ]

    def get_group_moments(self, moments: Array, groups: TermGroups) -> Array:
        """Return (m, q, q): the diagonal block of S for each group's u."""
        return moments[
            self.pattern.locate_entries(*_index_blocks(groups.unknowns, groups.unknowns))
        ]


def build_equations(
    terms: Sequence[RandomTerm],
    products: CrossProducts,
    precisions: Mapping[str, Precision],
    centers: GroupCenters | None,
) -> Equations:
    """Number the unknowns, and compute the sparsity pattern of the factor.

    Args:
        precisions: A⁻¹ by the name of the term, for a term whose groups are related.
    """
    group_sums = {pair: merge_group_sums(parts) for pair, parts in products.group_sums.items()}
    term_groups = _build_term_groups(terms, group_sums, precisions)
    unknown_count = sum(groups.unknowns.size for groups in term_groups)
    border_unknowns = unknown_count + np.arange(len(products.border_gram))

    product_indices = _index_product_blocks(term_groups, group_sums)
    prior_indices = [_index_prior_blocks(groups) for groups in term_groups]
    rows, columns = _list_nonzero_entries([*product_indices.values(), *prior_indices])
    pattern = analyze_pattern(unknown_count, rows, columns, len(border_unknowns))
    if pattern is None:
        raise DataError(
            f"the effects of {format_names(term.name for term in terms)} are too many or too "
            f"densely coupled: at most {MAX_DENSE_UNKNOWNS:,} may remain that all depend on each "
            "other, such as those of the smaller of two crossed groupings"
        )

    product_blocks = []
    for (first, second), indices in product_indices.items():
        sums = group_sums[first, second].sums.transpose(2, 0, 1)
        effect_count = terms[second].effect_count
        term_sums = np.ascontiguousarray(sums[..., :effect_count])
        product_blocks.append(
            _ProductBlocks(first, second, term_sums, pattern.locate_entries(*indices))
        )
        if first == second:
            border_sums = np.ascontiguousarray(sums[..., effect_count:])
            positions = pattern.locate_entries(indices.rows, border_unknowns)
            product_blocks.append(_ProductBlocks(first, None, border_sums, positions))

    return Equations(
        total_weight=products.total_weight,
        border_gram=products.border_gram,
        term_groups=term_groups,
        response_unknown=int(border_unknowns[-1]),
        pattern=pattern,
        product_blocks=product_blocks,
        centers=centers,
        prior_positions=[pattern.locate_entries(*indices) for indices in prior_indices],
        prior_log_determinant=sum(
            groups.effect_count * groups.precision.log_determinant for groups in term_groups
        ),
    )


def _build_term_groups(
    terms: Sequence[RandomTerm],
    group_sums: Mapping[tuple[int, int], GroupSums],
    precisions: Mapping[str, Precision],
) -> list[TermGroups]:
    """Return each term's groups in the order of their codes. Related groups need have no rows."""
    term_groups = []
    unknown_count = 0
    for index, term in enumerate(terms):
        observed = group_sums[index, index]
        if term.name in precisions:
            codes = np.arange(len(term.group_fields[0].levels), dtype=float)[None]
            precision = precisions[term.name]
        else:
            codes = observed.codes[:, np.lexsort(observed.codes[::-1])]
            precision = build_identity_precision(observed.group_count)
        shape = (codes.shape[1], term.effect_count)
        unknowns = unknown_count + np.arange(shape[0] * shape[1]).reshape(shape)
        unknown_count += unknowns.size
        gram = observed.sums[:, : term.effect_count].sum(axis=2)
        term_groups.append(TermGroups(codes, unknowns, precision, gram))
    return term_groups


def _index_product_blocks(
    term_groups: Sequence[TermGroups], group_sums: Mapping[tuple[int, int], GroupSums]
) -> dict[tuple[int, int], _BlockIndices]:
    """Return for each pair of terms the blocks of the groups that have a row in common."""
    group_indices = [GroupIndex(groups.codes) for groups in term_groups]

    def find_unknowns(term_index: int, codes: Array) -> Integers:
        return term_groups[term_index].unknowns[group_indices[term_index].find_groups(codes)]

    indices = {}
    for (first, second), sums in group_sums.items():
        first_codes = sums.codes[: len(term_groups[first].codes)]
        second_codes = sums.codes[-len(term_groups[second].codes) :]
        indices[first, second] = _index_blocks(
            find_unknowns(first, first_codes), find_unknowns(second, second_codes)
        )
    return indices


def _index_prior_blocks(groups: TermGroups) -> _BlockIndices:
    precision = groups.precision
    return _index_blocks(groups.unknowns[precision.rows], groups.unknowns[precision.columns])


def _index_blocks(row_unknowns: Integers, column_unknowns: Integers) -> _BlockIndices:
    return _BlockIndices(row_unknowns[:, :, None], column_unknowns[:, None, :])


def _list_nonzero_entries(all_indices: Sequence[_BlockIndices]) -> tuple[Integers, Integers]:
    """Return the row and the column of every entry of the blocks."""
    rows, columns = zip(*(np.broadcast_arrays(*indices) for indices in all_indices), strict=True)
    return np.concatenate(rows, axis=None), np.concatenate(columns, axis=None)
