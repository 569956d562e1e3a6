"""Categorical columns: a probability for each level of each column. See `finite_outcomes`."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy.sparse import csr_array

from spark_em.core.arrays import Array, Integers, Mask
from spark_em.core.blocks import Block
from spark_em.core.constraints import Real
from spark_em.core.fields import Category, Field
from spark_em.core.ragged import compute_offsets
from spark_em.core.records import Params
from spark_em.core.schema import ColumnUsage, Schema, build_column_usage
from spark_em.core.settings import assign_setting, declare_setting, to_float_array, validate_levels
from spark_em.core.space import ParameterSpace
from spark_em.core.tables import Table
from spark_em.core.values import TEXT_TYPE
from spark_em.families.base import ColumnFamily, Features, GetProportions, Totals
from spark_em.families.capabilities import FiniteVariable
from spark_em.families.finite_outcomes import (
    PreparedOutcomeFamily,
    build_probability_table,
    draw_outcomes,
    embed_sparse_rows,
    get_log_table,
)
from spark_em.kernels import lookups

#: Four standard deviations of an indicator, which has at most ½.
_FEATURE_WIDTH = 2.0


@dataclass(frozen=True)
class Categorical(ColumnFamily):
    """Columns of text, codes or booleans, independent given the component: latent classes.

    Parameters: `probabilities` (k, d, levels), in the order of `fit.levels`, padded with zeros.

    Args:
        columns: By default, all that no other family names.
        levels: The values that every column may take. By default, those that each column holds.
    """

    kind: ClassVar[str] = "categorical"

    levels: Sequence[str] | None = declare_setting("the values that the columns may take", None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.levels is not None:
            assign_setting(self, "levels", validate_levels("levels", self.levels))

    def describe_columns(self) -> ColumnUsage:
        return build_column_usage(self.columns, categorical=True)

    def select_fields(self, schema: Schema) -> tuple[Field, ...]:
        names = self.columns or schema.names
        if self.levels is not None:
            return tuple(Category(name, tuple(self.levels), value_type=TEXT_TYPE) for name in names)
        return tuple(schema.describe_categories(names))

    def bind(self, fields: tuple[Field, ...]) -> PreparedCategorical:
        return PreparedCategorical(self, fields)


class PreparedCategorical(PreparedOutcomeFamily[None]):
    @property
    def _categories(self) -> list[Category]:
        return [field for field in self.fields if isinstance(field, Category)]

    @functools.cached_property
    def outcome_sizes(self) -> tuple[int, ...]:
        return tuple(len(field.levels) for field in self._categories)

    @functools.cached_property
    def _column_offsets(self) -> Integers:
        """The index of each column's first level among all outcomes."""
        return compute_offsets(np.array(self.outcome_sizes))[:-1]

    @property
    def level_mask(self) -> Mask:
        """Which elements of a component's padded probabilities, (d, levels), belong to a level."""
        return np.arange(max(self.outcome_sizes)) < np.array(self.outcome_sizes)[:, None]

    def build_space(self, component_count: int, get_proportions: GetProportions) -> ParameterSpace:
        space = super().build_space(component_count, get_proportions)
        return _PaddedSpace(space, component_count, self.level_mask)

    def compute_log_densities(
        self, params: Params, tile: Block, offsets: Array, out: Array
    ) -> None:
        log_table = get_log_table(params)
        lookups.look_up_codes(tile.values, self._column_offsets, log_table, offsets, out)

    def compute_cache(self, params: Params, tile: Block) -> None:
        return None

    def accumulate_statistics(
        self, params: Params, tile: Block, cache: None, weights: Array, totals: Totals
    ) -> None:
        totals["counts"] += weights.sum(axis=1)
        lookups.count_codes(tile.values, self._column_offsets, weights, totals["outcome_counts"])

    def list_finite_variables(self, rows: Block) -> list[FiniteVariable]:
        return [FiniteVariable(size, 1) for size in self.outcome_sizes]

    def compute_features(self, block: Block) -> Features:
        """Return the one-hot encoding of the rows."""
        rows, columns = np.nonzero(~np.isnan(block.values.T))
        outcomes = self._column_offsets[columns] + block.values[columns, rows].astype(int)
        shape = (len(block), sum(self.outcome_sizes))
        indicators = csr_array((np.ones(len(rows)), (rows, outcomes)), shape)
        points = embed_sparse_rows(indicators, block.weights)
        return Features(points, np.full(len(points), _FEATURE_WIDTH))

    def describe_params(self, params: Params) -> list[Table]:
        names = [f"{field.name} = {level}" for field in self._categories for level in field.levels]
        return [build_probability_table(params.probabilities, names.__getitem__)]

    def draw(
        self, params: Params, component_indices: Integers, rows: Block, rng: np.random.Generator
    ) -> None:
        distributions = np.split(params.probabilities, self._column_offsets[1:], axis=1)
        for column, probabilities in zip(rows.values, distributions, strict=True):
            column[:] = draw_outcomes(probabilities, component_indices, rng)


class _PaddedSpace(ParameterSpace):
    """Users see the probabilities as (k, d, levels), padded with zeros."""

    def __init__(self, constraints: Mapping[str, Real], k: int, level_mask: Mask) -> None:
        super().__init__(constraints)
        self._level_mask = level_mask
        self._padded_shape = (k, *level_mask.shape)

    def validate_params(
        self, values: Mapping[str, ArrayLike], exact: bool = False
    ) -> dict[str, Array]:
        if "probabilities" in values:
            probabilities = to_float_array("probabilities", values["probabilities"])
            if probabilities.shape == self._padded_shape:
                values = {**values, "probabilities": probabilities[:, self._level_mask]}
        return super().validate_params(values, exact)

    def to_public(self, params: Params) -> Params:
        padded = np.zeros(self._padded_shape)
        padded[:, self._level_mask] = params.probabilities
        return params.replace(probabilities=padded)
