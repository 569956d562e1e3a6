"""Multinomial counts, dense or sparse, given each row's total. See `finite_outcomes`."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
lazy from scipy.sparse import csr_array

from spark_em.core.arrays import Array, Integers
from spark_em.core.blocks import Block, SparseBlock, get_entries
from spark_em.core.capabilities import Conditioning
from spark_em.core.errors import DataError
from spark_em.core.fields import Field, Sparse
from spark_em.core.model import FitContext
from spark_em.core.probabilities import compute_log
from spark_em.core.ragged import Ragged, compute_offsets
from spark_em.core.records import Params
from spark_em.core.schema import Schema
from spark_em.core.settings import assign_setting, declare_setting, validate_integer
from spark_em.core.tables import Table
from spark_em.core.validation import ValidationErrors
from spark_em.families.base import ColumnFamily, Features, Totals
from spark_em.families.capabilities import FiniteVariable
from spark_em.families.finite_outcomes import (
    BoundOutcomeFamily,
    PreparedOutcomeFamily,
    build_probability_table,
    draw_outcomes,
    embed_sparse_rows,
    get_log_table,
)
from spark_em.families.supports import find_invalid_counts
from spark_em.kernels import lookups
from spark_em.kernels.products import apply_affine, compute_weighted_sums, sum_log_factorials

#: A float64 holds every whole number up to this exactly.
_MAX_COUNT = 2**53


@dataclass(frozen=True)
class Multinomial(ColumnFamily):
    """Counts of outcomes, such as words, given their total. Parameters: `probabilities` (k, d).

    Args:
        columns: A column for each outcome, or one of arrays or vectors. Sparse ones stay sparse.
        total: The total of each row that is drawn. By default, those of the data's rows.
    """

    kind: ClassVar[str] = "multinomial"

    total: int | None = declare_setting("the total of a drawn row", None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.total is not None:
            assign_setting(self, "total", validate_integer("total", self.total))

    def select_fields(self, schema: Schema) -> tuple[Field, ...]:
        names = self.columns or schema.names
        if len(names) != 1:
            return super().select_fields(schema)
        field = schema.describe_counts(names[0])
        if (field.length or 1) == 1:
            raise DataError(f'a multinomial needs two or more counts a row; "{names[0]}" is one')
        return (field,)

    def bind(self, fields: tuple[Field, ...]) -> BoundMultinomial:
        return BoundMultinomial(self, fields)


@dataclass(frozen=True, eq=False)
class BoundMultinomial(BoundOutcomeFamily[Array]):
    """The cache is the tile's values with zero for NaN. For sparse rows those are the totals."""

    settings: Multinomial

    @property
    def _is_sparse(self) -> bool:
        return isinstance(self.fields[0], Sparse)

    @property
    def outcome_sizes(self) -> tuple[int, ...]:
        field = self.fields[0]
        return (field.length if isinstance(field, Sparse) else self.width,)

    @property
    def conditioning(self) -> Conditioning:
        return Conditioning(needs_template_rows=self.settings.total is None)

    def check(self, block: Block, errors: ValidationErrors) -> None:
        if self._is_sparse:
            counts = get_entries(block).values[1:]
            is_missing = np.isnan(counts)
        else:
            counts = block.values
            is_missing = np.isnan(counts) & ~np.isnan(counts).all(axis=0)
        is_invalid = find_invalid_counts(counts) | (counts > _MAX_COUNT)
        hint = "multinomial counts are whole numbers, 0 or more"
        errors.add_invalid_values(self.feature_names, counts, is_invalid, hint)
        hint = "a row needs all its counts, or none"
        errors.add_invalid_values(self.feature_names, counts, is_missing, hint)

    def compute_log_densities(
        self, params: Params, tile: Block, offsets: Array, out: Array
    ) -> Array:
        counts = np.nan_to_num(tile.values) if tile.has_missing else tile.values
        if self._is_sparse:
            entries = get_entries(tile)
            log_table = get_log_table(params)
            lookups.look_up_entries(entries.offsets, entries.values, log_table, offsets, out)
            log_factorials = sum_log_factorials(entries.values[1:])
            out -= np.bincount(entries.row_indices, log_factorials, len(tile))
        else:
            apply_affine(counts, params.get_cached(_compute_log_probabilities), offsets, out)
            out -= sum_log_factorials(counts)
        out += sum_log_factorials(counts.sum(axis=0, keepdims=True))
        return counts

    def accumulate_statistics(
        self, params: Params, tile: Block, cache: Array, weights: Array, totals: Totals
    ) -> None:
        totals["counts"] += weights.sum(axis=1)
        table = totals["outcome_counts"]
        if self._is_sparse:
            entries = get_entries(tile)
            lookups.count_entries(entries.offsets, entries.values, weights, table)
        else:
            table[:, : len(weights)] += compute_weighted_sums(weights, cache)[:, :-1].T

    def list_finite_variables(self, rows: Block) -> list[FiniteVariable]:
        max_total = np.nansum(rows.values, axis=0).max()
        return [FiniteVariable(self.outcome_sizes[0], int(max_total))]

    def describe_params(self, params: Params) -> list[Table]:
        names = self.feature_names

        def get_outcome_name(index: int) -> str:
            return f"{names[0]}[{index}]" if self._is_sparse else names[index]

        return [build_probability_table(params.probabilities, get_outcome_name)]

    def draw(
        self, params: Params, component_indices: Integers, rows: Block, rng: np.random.Generator
    ) -> None:
        if self.settings.total is None:
            row_totals = np.nansum(rows.values, axis=0).astype(int)
        else:
            row_totals = np.full(len(rows), self.settings.total)
        if self._is_sparse:
            assert isinstance(rows, SparseBlock)
            rows.values[0] = row_totals
            rows.entries = _draw_entries(params.probabilities, component_indices, row_totals, rng)
        else:
            rows.values[:] = rng.multinomial(row_totals, params.probabilities[component_indices]).T

    def prepare(self, context: FitContext) -> PreparedMultinomial:
        row_totals = np.nansum(context.sample.rows.values, axis=0)
        return PreparedMultinomial(self.settings, self.fields, max(float(row_totals.mean()), 1.0))


@dataclass(frozen=True, eq=False)
class PreparedMultinomial(BoundMultinomial, PreparedOutcomeFamily[Array]):
    """`mean_total` is the number of outcomes in a typical row."""

    settings: Multinomial
    mean_total: float

    def smooth_params(self, params: Params, row_counts: Array) -> Params:
        return super().smooth_params(params, row_counts * self.mean_total)

    def compute_features(self, block: Block) -> Features:
        """Return the square roots of the proportions, whose variance is the same for all."""
        values = np.nan_to_num(block.values)
        if self._is_sparse:
            entries = get_entries(block)
            rows = entries.row_indices
            outcomes = entries.values[0].astype(int)
            counts = entries.values[1]
        else:
            rows, outcomes = np.nonzero(values.T)
            counts = values[outcomes, rows]
        roots = np.sqrt(counts / values.sum(axis=0)[rows])
        matrix = csr_array((roots, (rows, outcomes)), (len(block), self.outcome_sizes[0]))
        points = embed_sparse_rows(matrix, block.weights)
        return Features(points, np.ones(len(points)))


def _compute_log_probabilities(params: Params) -> Array:
    return compute_log(params.probabilities)


def _draw_entries(
    probabilities: Array,
    component_indices: Integers,
    row_totals: Integers,
    rng: np.random.Generator,
) -> Ragged:
    """Return sparse counts, by drawing each outcome separately and counting equal ones."""
    row_count = len(row_totals)
    outcome_count = probabilities.shape[1]
    row_indices = np.repeat(np.arange(row_count), row_totals)
    outcomes = draw_outcomes(probabilities, component_indices[row_indices], rng)
    flat_indices, counts = np.unique(row_indices * outcome_count + outcomes, return_counts=True)
    offsets = compute_offsets(np.bincount(flat_indices // outcome_count, minlength=row_count))
    return Ragged(offsets, np.array([flat_indices % outcome_count, counts], float))
