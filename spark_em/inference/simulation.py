"""Random rows, drawn in numbered chunks so that a seed gives the same in memory and on Spark."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
lazy import pyarrow.compute as pc
lazy from pyspark.ml.linalg import VectorUDT
lazy from pyspark.sql import DataFrame, SparkSession, types
lazy from scipy.sparse import csr_array

from spark_em.core.arrays import Array
from spark_em.core.blocks import (
    Block,
    SparseBlock,
    concatenate_blocks,
    get_entries,
    get_unit_weights,
)
from spark_em.core.capabilities import get_conditioning
from spark_em.core.errors import SettingError
from spark_em.core.fields import Category, Field, Numeric, Sparse, Words
from spark_em.core.fit_record import FitRecord
from spark_em.core.layout import Layout
from spark_em.core.ragged import Ragged, split_runs
from spark_em.core.sample import Sample
from spark_em.core.sequences import build_whole_sequences
from spark_em.core.settings import validate_integer
from spark_em.data.results import build_sparse_vectors, to_arrow_column
from spark_em.data.table_types import LocalTable
from spark_em.execution.memory import map_in_parallel
lazy from spark_em.execution.spark.session import map_arrow

#: 2 MB a chunk. Changing it changes the rows that a seed gives.
_CHUNK_VALUES = 1 << 18
#: 128 MB a task, which is Spark's default partition size.
_CHUNKS_PER_TASK = 64
#: Smaller requests still use this many tasks, if they have as many chunks.
_MIN_TASK_COUNT = 8
#: One task draws a whole sequence, so this limits its memory to 512 MB.
_MAX_SEQUENCE_VALUES = 1 << 26
#: Levels that fit an int64 and survive the round trip through it.
_INTEGER_LEVEL = re.compile(r"0|-?[1-9][0-9]{0,17}")


@dataclass(frozen=True)
class Simulation:
    """A request for random rows.

    Attributes:
        draw: Fills a block with random values.
        template_rows: Real rows, which are resampled to supply what `draw` does not fill.
        length: The number of rows in each sequence. By default there is one sequence.
    """

    draw: Callable[[Block, np.random.Generator], None]
    layout: Layout
    row_count: int
    seed: int
    template_rows: Block | None = None
    length: int | None = None

    def __post_init__(self) -> None:
        validate_integer("count", self.row_count, minimum=0)
        validate_integer("seed", self.seed, minimum=0)
        if self.layout.sequences is not None:
            maximum = _MAX_SEQUENCE_VALUES // self.layout.width
            validate_integer("the length of a drawn sequence", self._length, maximum=maximum)
        elif self.length is not None:
            raise SettingError("length= is for models of sequences")

    def draw_in_memory(self) -> LocalTable:
        """Return the rows as the simplest type of table that can hold them."""
        rows = concatenate_blocks(list(map_in_parallel(self._draw_chunk, range(self._chunk_count))))
        if self._id_column is not None or self._order_column is not None:
            return pa.table(self._build_columns(rows)).to_pandas()
        match self.layout.fields:
            case [Sparse(length=length)]:
                entries = get_entries(rows)
                indices, counts = entries.values
                shape = len(rows), length
                return csr_array((counts, indices.astype(int), entries.offsets), shape)
            case [Words() as field]:
                return _build_column(field, rows.values, rows).to_numpy(zero_copy_only=False)
            case [Category() as field]:
                levels = _build_levels(field).to_numpy(zero_copy_only=False)
                return levels[rows.values[0].astype(int)]
        is_numeric = all(isinstance(field, Numeric) for field in self.layout.fields)
        if is_numeric and self.template_rows is None:
            return np.ascontiguousarray(rows.values.T)
        table = pa.table(self._build_columns(rows))
        return table if self.layout.is_sparse else table.to_pandas()

    def draw_on_spark(self, spark: SparkSession) -> DataFrame:
        """Return the rows as a lazy DataFrame."""
        column_types: dict[str, types.DataType] = {}
        if self._id_column is not None:
            column_types[self._id_column] = types.LongType()
        if self._order_column is not None:
            column_types[self._order_column] = types.DoubleType()
        column_types |= {name: _get_spark_type(field) for name, field in self._fields.items()}
        schema = types.StructType()
        for index, column_type in enumerate(column_types.values()):
            schema.add(f"c{index}", column_type)

        chunk_count = self._chunk_count
        task_count = max(min(chunk_count, _MIN_TASK_COUNT), chunk_count // _CHUNKS_PER_TASK)
        chunk_indices = spark.range(0, chunk_count, 1, task_count)
        return map_arrow(chunk_indices, self._draw_batches, schema).toDF(*column_types)

    @property
    def _length(self) -> int:
        if self.length is not None:
            return self.length
        return 1 if self.layout.sequences is None else max(self.row_count, 1)

    @property
    def _chunk_row_count(self) -> int:
        return max(_CHUNK_VALUES // self.layout.values_per_row // self._length, 1) * self._length

    @property
    def _chunk_count(self) -> int:
        return max(-(-self.row_count // self._chunk_row_count), 1)

    @property
    def _id_column(self) -> str | None:
        if self.layout.sequences is None:
            return None
        default = "sequence" if self.row_count > self._length else None
        return self.layout.sequences.id_column or default

    @property
    def _order_column(self) -> str | None:
        return None if self.layout.sequences is None else self.layout.sequences.order_column

    @property
    def _fields(self) -> dict[str, Field]:
        """One field for each column. One that is read as number and category is the number."""
        fields = self.layout.fields
        numeric = {field.name: field for field in fields if not isinstance(field, Category)}
        return {field.name: numeric.get(field.name, field) for field in fields}

    def _draw_chunk(self, chunk_index: int) -> Block:
        row_count = min(self._chunk_row_count, self.row_count - chunk_index * self._chunk_row_count)
        rng = np.random.default_rng([self.seed, chunk_index])
        rows = self._create_rows(row_count, rng)
        rows.position = (chunk_index,)
        if self.layout.sequences is None:
            self.draw(rows, rng)
        else:
            offsets, _ = split_runs(np.array([0, row_count]), self._length)
            lengths = np.diff(offsets)
            weights = np.ones(len(lengths))
            self.draw(build_whole_sequences(rows.values, lengths, weights, has_missing=False), rng)
        return rows

    def _create_rows(self, row_count: int, rng: np.random.Generator) -> Block:
        """Return the block that `draw` fills: resampled template rows, or NaN."""
        weights = get_unit_weights(row_count)
        if (template := self.template_rows) is not None:
            probabilities = template.weights / template.weights.sum()
            rows = template[rng.choice(len(template), row_count, p=probabilities)]
            return replace(rows, weights=weights, labels=None, has_missing=False)
        values = np.full((self.layout.width, row_count), np.nan)
        if not self.layout.is_sparse:
            return Block(values, weights)
        no_entries = Ragged(np.zeros(row_count + 1, np.int64), np.empty((2, 0)))
        return SparseBlock(values, weights, entries=no_entries)

    def _build_columns(self, rows: Block) -> dict[str, pa.Array]:
        first_row = rows.position[0] * self._chunk_row_count if rows.position else 0
        sequence_ids, step_indices = np.divmod(first_row + np.arange(len(rows)), self._length)
        columns = {}
        if self._id_column is not None:
            columns[self._id_column] = pa.array(sequence_ids)
        if (sequences := self.layout.sequences) and sequences.order_column is not None:
            times = step_indices * float(sequences.time_step or 1)
            columns[sequences.order_column] = pa.array(times)
        values = self.layout.split_values(rows.values)
        for name, field in self._fields.items():
            columns[name] = _build_column(field, values[field], rows)
        return columns

    def _draw_batches(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            for chunk_index in batch[0].to_pylist():
                columns = list(self._build_columns(self._draw_chunk(chunk_index)).values())
                yield pa.record_batch(columns, [f"c{index}" for index in range(len(columns))])


def build_simulation(
    record: FitRecord, template: Sample | None, row_count: int, seed: int, length: int | None
) -> Simulation:
    """Return the simulation of a fit. `template` supplies predictors, if the model needs them."""
    template_rows = None
    if get_conditioning(record.model).needs_template_rows:
        if template is None:
            raise SettingError(
                "this model takes predictors, limits or totals from real rows; give some as like="
            )
        template_rows = template.flatten_steps().rows
    draw = functools.partial(record.model.draw, record.estimate.params)
    return Simulation(draw, record.layout, row_count, seed, template_rows, length)


def _build_levels(field: Category) -> pa.Array:
    """Return the levels as integers if all are, and otherwise as text."""
    levels = pa.array(field.levels, pa.string())
    return levels.cast(pa.int64()) if all(map(_INTEGER_LEVEL.fullmatch, field.levels)) else levels


def _has_splittable_words(field: Words) -> bool:
    """Return whether splitting a sentence at white space recovers its words."""
    return " ".join(field.levels).split() == list(field.levels)


def _build_column(field: Field, values: Array, rows: Block) -> pa.Array:
    match field:
        case Category():
            codes = pa.array(values[0], pa.int32(), mask=~(values[0] >= 0))
            return _build_levels(field).take(codes)
        case Words():
            entries = get_entries(rows)
            words = pa.array(field.levels).take(entries.values[0].astype(int))
            sentences = pa.ListArray.from_arrays(entries.offsets, words)
            return pc.binary_join(sentences, " ") if _has_splittable_words(field) else sentences
        case Sparse():
            entries = get_entries(rows)
            return build_sparse_vectors(field.length, entries.offsets, *entries.values)
        case Numeric(length=None):
            return pa.array(values[0], from_pandas=True)
        case Numeric():
            return to_arrow_column(values.T)


def _get_spark_type(field: Field) -> types.DataType:
    match field:
        case Category() if pa.types.is_integer(_build_levels(field).type):
            return types.LongType()
        case Words() if not _has_splittable_words(field):
            return types.ArrayType(types.StringType())
        case Category() | Words():
            return types.StringType()
        case Sparse():
            return VectorUDT()
        case Numeric(length=None):
            return types.DoubleType()
        case Numeric():
            return types.ArrayType(types.DoubleType())
