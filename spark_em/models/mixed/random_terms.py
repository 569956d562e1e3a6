"""A random term: the effects of one grouping, with their design and covariance structure."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import block_diag, solve_triangular

from spark_em.core.arrays import Array, Mask
from spark_em.core.blocks import Block
from spark_em.core.constraints import Covariance
from spark_em.core.errors import SettingError
from spark_em.core.fields import Field, Groups, find_value_indices
from spark_em.core.messages import format_names
from spark_em.core.schema import KnownSchema
from spark_em.families.formulas.design import Design
from spark_em.families.formulas.expressions import Recurrences
from spark_em.models.mixed.formula import RandomPart

#: The limit on q, the effects of one group. The M step solves a system of order q².
MAX_EFFECTS = 64
#: A column depends on the earlier ones if its QR pivot is at most this fraction of its norm.
_RANK_TOLERANCE = 1e-10


@dataclass(frozen=True, eq=False)
class RandomTerm:
    """The q effects b that each group of one grouping has, with predictors z.

    Attributes:
        group_fields: The columns whose levels define a group.
        code_indices: The indices of those columns in a row of a block.
        covariance_mask: (q, q): which effects may covary. It is block diagonal.
        scaling: An upper triangular R. The fit uses the scaled predictors R⁻ᵀ z, which are
            orthonormal within each block, and the scaled effects R b.
    """

    group_fields: tuple[Groups, ...]
    code_indices: list[int]
    design: Design
    covariance_mask: Mask
    scaling: Array

    @functools.cached_property
    def name(self) -> str:
        return ":".join(field.name for field in self.group_fields)

    @property
    def factor_name(self) -> str:
        return f"factor_{self.name}"

    @property
    def covariance_name(self) -> str:
        return f"covariance_{self.name}"

    @property
    def effects_name(self) -> str:
        return f"effects_{self.name}"

    @property
    def groups_name(self) -> str:
        return f"groups_{self.name}"

    @property
    def effect_count(self) -> int:
        return len(self.covariance_mask)

    @property
    def is_intercept_only(self) -> bool:
        return not any(self.design.term_factors)

    @functools.cached_property
    def inverse_scaling(self) -> Array:
        return solve_triangular(self.scaling, np.eye(self.effect_count))

    def with_recurrences(self, recurrences: Recurrences) -> RandomTerm:
        return replace(self, design=self.design.with_recurrences(recurrences))

    def validate_effects(self, effects: Array, group_codes: Array) -> None:
        """Require a row of `effects` for each row of `group_codes`, which are distinct groups."""
        level_counts = [len(field.levels) for field in self.group_fields]
        if group_codes.shape[1:] != (len(level_counts),):
            raise SettingError(
                f"{self.groups_name} must have shape (groups, {len(level_counts)}), "
                f"not {group_codes.shape}"
            )
        is_code = (group_codes >= 0) & (group_codes < level_counts) & (group_codes % 1 == 0)
        if not is_code.all() or len(np.unique(group_codes, axis=0)) < len(group_codes):
            raise SettingError(
                f"{self.groups_name} must hold distinct rows of indices into {level_counts} levels"
            )
        expected_shape = (len(group_codes), self.effect_count)
        if effects.shape != expected_shape:
            raise SettingError(
                f"{self.effects_name} must have shape {expected_shape} to match "
                f"{self.groups_name}, not {effects.shape}"
            )

    def with_scaling(self, rows: Block) -> RandomTerm:
        """Return the term whose scaled predictors are orthonormal on `rows`."""
        matrix = self.design.build_matrix(rows.values) * np.sqrt(rows.weights / rows.weights.sum())
        scaling = np.zeros(self.covariance_mask.shape)
        for in_block in self._list_block_masks():
            # Rows of zeros keep R square if there are fewer rows than effects.
            padding = np.zeros((self.effect_count, in_block.sum()))
            columns = np.vstack([matrix[in_block].T, padding])
            scaling[np.ix_(in_block, in_block)] = np.linalg.qr(columns, "r")
        norms = np.linalg.norm(matrix, axis=1)
        dependent = np.flatnonzero(np.abs(scaling.diagonal()) <= _RANK_TOLERANCE * norms)
        scaling[dependent, dependent] = np.where(norms > 0, norms, 1.0)[dependent]
        return replace(self, scaling=scaling)

    def build_scaled_matrix(self, values: Array) -> Array:
        """Return the scaled predictors (q, n) of a block's `values`."""
        return np.einsum("ab,at->bt", self.inverse_scaling, self.design.build_matrix(values))

    def compute_principal_axes(self, factor: Array) -> tuple[Array, Array]:
        """Return the deviations of the scaled effects along orthonormal axes, and those axes.

        Each axis lies within one block of `covariance_mask`.
        """
        scaled_factor = self.scaling @ factor
        deviations = np.empty(self.effect_count)
        axes = np.zeros(scaled_factor.shape)
        for in_block in self._list_block_masks():
            block = np.ix_(in_block, in_block)
            axes[block], deviations[in_block], _ = np.linalg.svd(scaled_factor[block])
        return deviations, axes

    def compute_square_root(self, covariance: Array) -> Array:
        """Return the symmetric square root of the blocks of `covariance`."""
        eigenvalues, eigenvectors = np.linalg.eigh(np.where(self.covariance_mask, covariance, 0.0))
        root = eigenvectors * np.sqrt(np.maximum(eigenvalues, 0)) @ eigenvectors.T
        return np.where(self.covariance_mask, root, 0.0)

    def factorize_covariance(self, value: ArrayLike, exact: bool) -> Array:
        """Return a factor of a user's covariance. `exact` rejects entries outside the blocks."""
        name = self.covariance_name
        covariance = Covariance(self.covariance_mask.shape).validate_value(name, value)
        if exact and covariance[~self.covariance_mask].any():
            raise SettingError(
                f"{name} must be 0 between effects that the formula makes independent"
            )
        scales = np.sqrt(np.where(covariance.diagonal() > 0, covariance.diagonal(), 1))
        return scales[:, None] * self.compute_square_root(covariance / np.outer(scales, scales))

    def format_group_labels(self, codes: Array) -> list[str]:
        """Return a label such as "school:class" for each group of `codes` (columns, m)."""
        levels_by_column = [
            [field.levels[code] for code in column_codes]
            for field, column_codes in zip(
                self.group_fields, codes.astype(int).tolist(), strict=True
            )
        ]
        return [":".join(levels) for levels in zip(*levels_by_column, strict=True)]

    def _list_block_masks(self) -> Mask:
        """Return for each block of `covariance_mask` the mask of its effects."""
        return np.unique(self.covariance_mask, axis=0)


def build_random_terms(parts: Iterable[RandomPart], fields: Sequence[Field]) -> list[RandomTerm]:
    """Return one term for all the parts that have the same group columns."""
    parts_by_grouping: dict[frozenset[str], list[RandomPart]] = {}
    for part in parts:
        parts_by_grouping.setdefault(frozenset(part.group_columns), []).append(part)
    return [_build_term(same_grouping, fields) for same_grouping in parts_by_grouping.values()]


def _build_term(parts: Sequence[RandomPart], fields: Sequence[Field]) -> RandomTerm:
    group_columns = parts[0].group_columns
    designs = [part.effects.build_unfitted_design(KnownSchema(fields), fields) for part in parts]
    design = concatenate_designs(designs)
    _validate_effect_names(design.term_names, group_columns)

    blocks = []
    for part, part_design in zip(parts, designs, strict=True):
        size = len(part_design.term_names)
        blocks.append(np.ones((size, size)) if part.is_correlated else np.eye(size))
    fields_by_name = {field.name: field for field in fields if isinstance(field, Groups)}
    group_fields = tuple(fields_by_name[name] for name in group_columns)
    return RandomTerm(
        group_fields=group_fields,
        code_indices=find_value_indices(group_fields, fields),
        design=design,
        covariance_mask=block_diag(*blocks) > 0,
        scaling=np.eye(len(design.term_names)),
    )


def concatenate_designs(designs: Sequence[Design]) -> Design:
    """Return an uncentered design with the columns of all `designs`, and the first's response."""
    return replace(
        designs[0],
        term_names=tuple(name for design in designs for name in design.term_names),
        term_factors=tuple(factors for design in designs for factors in design.term_factors),
        predictor_indices={
            name: index for design in designs for name, index in design.predictor_indices.items()
        },
        center=None,
    )


def _validate_effect_names(names: Sequence[str], group_columns: Sequence[str]) -> None:
    if repeated := sorted({name for name in names if names.count(name) > 1}):
        raise SettingError(
            f"{format_names(group_columns)} has the effect {format_names(repeated)} twice; "
            'write "0 +" in one of its terms'
        )
    if len(names) > MAX_EFFECTS:
        raise SettingError(
            f"a group is limited to {MAX_EFFECTS} effects; those of "
            f"{format_names(group_columns)} have {len(names):,}"
        )
