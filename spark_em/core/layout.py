"""How a table's columns map to the values of a block."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from spark_em.core.arrays import Array
from spark_em.core.blocks import Block, SparseBlock, compute_block_row_count, get_unit_weights
from spark_em.core.errors import DataError
from spark_em.core.fields import Category, Field, Sparse, Words, list_feature_names
from spark_em.core.ragged import Ragged
from spark_em.core.sequences import SequenceSpec, build_whole_sequences
from spark_em.core.validation import ValidationErrors

#: The driver's sample of at least 4,096 rows then takes 650 MB.
MAX_WIDTH = 20_000
#: The assumed number of values in a row's sparse entries. It affects only the size of blocks.
_SPARSE_VALUES_PER_ROW = 64

type BlockCheck = Callable[[Block, ValidationErrors], None]


@dataclass(frozen=True)
class Layout:
    """Everything that the encoder needs to turn a table into blocks.

    Attributes:
        fields: The columns that become `Block.values`, in order.
        weights: The column of weights.
        labels: The column of known components.
        checks: Each records the values that a model does not accept.
        absent: Fields that the table lacks; they are read as null.
        sequences: How the rows form sequences, if they do.
    """

    fields: tuple[Field, ...]
    weights: str | None = None
    labels: Category | None = None
    checks: tuple[BlockCheck, ...] = field(default=(), compare=False, repr=False)
    absent: frozenset[str] = frozenset()
    sequences: SequenceSpec | None = None

    def __post_init__(self) -> None:
        if self.width and (empty := [field.name for field in self.fields if not field.width]):
            raise DataError(f'column "{empty[0]}" holds vectors of length 0')
        if not 0 < self.width <= MAX_WIDTH:
            raise DataError(
                f"a row must have between 1 and {MAX_WIDTH:,} values; these have {self.width:,}"
            )

    @property
    def width(self) -> int:
        return sum(field.width for field in self.fields)

    @property
    def feature_names(self) -> list[str]:
        return list_feature_names(self.fields)

    @property
    def levels(self) -> dict[str, tuple[str, ...]]:
        """The levels of each categorical column, including the labels."""
        fields = (*self.fields, self.labels)
        return {field.name: field.levels for field in fields if isinstance(field, Category)}

    @property
    def is_sparse(self) -> bool:
        """Whether the rows are encoded as a `SparseBlock`."""
        return any(isinstance(field, Sparse | Words) for field in self.fields)

    @property
    def values_per_row(self) -> int:
        """An estimate of the values in a row, sparse entries included."""
        return self.width + _SPARSE_VALUES_PER_ROW if self.is_sparse else self.width

    @property
    def block_row_count(self) -> int:
        return compute_block_row_count(self.values_per_row)

    @property
    def columns(self) -> list[str]:
        """The table's columns that are read, each once."""
        names = [field.name for field in (*self.fields, self.labels) if field is not None]
        names = [name for name in names if name not in self.absent]
        if self.sequences is not None:
            names += self.sequences.columns
        if self.weights is not None:
            names.append(self.weights)
        return list(dict.fromkeys(names))

    def split_values(self, values: Array) -> dict[Field, Array]:
        """Return each field's slice of the encoded `values` (width, n)."""
        ends = itertools.accumulate(field.width for field in self.fields)
        return {
            field: values[end - field.width : end]
            for field, end in zip(self.fields, ends, strict=True)
        }

    def create_empty_block(self) -> Block:
        """Return a block of no rows. Scoring it gives the names and types of the outputs."""
        weights = get_unit_weights(0)
        if self.sequences is not None:
            step_width = self.width + 1 if self.sequences.has_elapsed_times else self.width
            steps = np.empty((step_width, 0))
            return build_whole_sequences(steps, np.empty(0, np.int64), weights, has_missing=False)
        values = np.empty((self.width, 0))
        if not self.is_sparse:
            return Block(values, weights)
        return SparseBlock(values, weights, entries=Ragged(np.zeros(1, np.int64), np.empty((2, 0))))
