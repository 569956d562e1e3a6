"""The functions that read a DataFrame's rows in the executors' Arrow workers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from spark_em.core.blocks import Block
from spark_em.core.layout import Layout
from spark_em.core.validation import ValidationErrors
from spark_em.data.arrow_columns import VECTOR_TYPE
from spark_em.data.encoding import encode_rows, encode_training_rows, rechunk_batches
from spark_em.data.keyed import KeyedFunction, split_by_key
from spark_em.data.levels import find_levels
from spark_em.data.results import to_arrow_column, wrap_array
from spark_em.data.sequences import EncodedSteps, encode_sequences, encode_training_sequences
from spark_em.data.source import RowFunction
from spark_em.data.spark.columns import list_aliases
from spark_em.data.spark.vectors import unpack_vectors
from spark_em.data.times import BUCKET_COLUMN, TIME_COLUMN
from spark_em.execution.packed_blocks import StoredBlock
from spark_em.execution.spark import block_files
from spark_em.execution.spark.messages import (
    Batches,
    decode_messages,
    drain_batches,
    encode_message,
    get_partition_index,
    read_messages,
)
from spark_em.execution.spark.tasks import TASK_PADDING, UncommittedFile, freeze_imported_objects


def write_block_file(
    layout: Layout, load_id: str, partitions: list[int] | None, batches: Batches
) -> Batches:
    """Encode a partition and yield its `UncommittedFile`. `partitions` selects some, or all."""
    partition = get_partition_index()
    if partitions is not None and partition not in partitions:
        drain_batches(batches)
        return
    errors = ValidationErrors()
    blocks = filter(len, _encode_partition(batches, layout, errors))
    directory = block_files.get_directory(load_id, partition)
    path = block_files.write_blocks(blocks, directory, has_weights=layout.weights is not None)
    yield encode_message(UncommittedFile(path, errors))


def _encode_partition(
    batches: Batches, layout: Layout, errors: ValidationErrors
) -> Iterator[StoredBlock]:
    if layout.sequences is not None:
        steps = _rename_batches(batches, [*layout.columns, TIME_COLUMN, BUCKET_COLUMN])
        return encode_training_sequences(steps, layout, errors)
    tables = rechunk_batches(_rename_batches(batches, layout.columns), layout.block_row_count)
    return (encode_training_rows(table, layout, errors) for table in tables)


def find_partition_levels(
    names: Sequence[str], max_count: int, split_words: bool, batches: Batches
) -> Batches:
    """Yield a message with the set of levels of each column."""
    level_sets: list[set[str]] = [set() for _ in names]
    for batch in batches:
        for name, levels, column in zip(names, level_sets, batch.columns, strict=True):
            if len(levels) < max_count:
                levels |= find_levels(column, name, max_count, split_words)
    yield encode_message(level_sets)


def merge_levels(column_count: int, max_count: int, batches: Batches) -> Batches:
    """Yield the union of the messages of `find_partition_levels`, as one such message."""
    level_sets: list[set[str]] = [set() for _ in range(column_count)]
    for batch in batches:
        for message in read_messages([batch]):
            [(_, partition_sets)] = decode_messages([message], list)
            for levels, partition_levels in zip(level_sets, partition_sets, strict=True):
                if len(levels) < max_count:
                    levels |= partition_levels
    yield encode_message(level_sets)


@dataclass(frozen=True)
class ScoringTask:
    """The body of a UDF from the layout's columns to a struct of results.

    Attributes:
        packed_names: The columns that arrive as packed vectors.
        bundled_names: The columns that arrive together, in one array that follows the others.
        vector_outputs: The results to return as ML vectors.
        padding: Not read; see `TASK_PADDING`.
    """

    layout: Layout
    function: RowFunction
    packed_names: Sequence[str]
    bundled_names: Sequence[str]
    vector_outputs: Sequence[str]
    padding: bytes = TASK_PADDING

    def score_batch(self, arguments: Sequence[pa.Array]) -> pa.StructArray:
        """Score independent rows. A random function has a last argument: each row's seed."""
        errors = ValidationErrors()
        block = encode_rows(pa.table(self._unpack_columns(arguments)), self.layout, errors)
        errors.raise_if_any()
        if self.function.is_random:
            block.position = tuple(arguments[-1][:1].to_pylist())
        return self._compute_results(block)

    def score_steps(self, batches: Iterable[Sequence[pa.Array]]) -> Iterator[pa.StructArray]:
        """Score a partition's sorted steps. The last arguments are the time and the bucket."""
        steps = (
            pa.record_batch(
                self._unpack_columns(arguments) | {TIME_COLUMN: times, BUCKET_COLUMN: buckets}
            )
            for *arguments, times, buckets in batches
        )
        errors = ValidationErrors()
        for encoded in encode_sequences(filter(len, steps), self.layout, errors):
            errors.raise_if_any()
            yield self._compute_results(encoded.block)

    def _compute_results(self, block: Block) -> pa.StructArray:
        results = [
            to_arrow_column(values, VECTOR_TYPE if name in self.vector_outputs else None)
            for name, values in self.function(block).items()
        ]
        freeze_imported_objects()
        return pa.StructArray.from_arrays(results, list_aliases(len(results)))

    def _unpack_columns(self, arguments: Sequence[pa.Array]) -> dict[str, pa.Array]:
        bundled_names = set(self.bundled_names)
        separate_names = [name for name in self.layout.columns if name not in bundled_names]
        columns = {
            name: unpack_vectors(column) if name in self.packed_names else column
            for name, column in zip(separate_names, arguments, strict=False)
        }
        if bundled_names:
            numbers = arguments[len(separate_names)].flatten().to_numpy(zero_copy_only=False)
            by_column = numbers.reshape(-1, len(bundled_names)).T.copy()
            columns |= zip(self.bundled_names, map(wrap_array, by_column), strict=True)
        return columns


def map_segments(
    names: Sequence[str],
    layout: Layout,
    function: Callable[[EncodedSteps], pa.Table],
    batches: Batches,
) -> Batches:
    """Apply `function` to sorted steps, which have the columns `names`, the time and the bucket."""
    errors = ValidationErrors()
    renamed = _rename_batches(batches, [*names, TIME_COLUMN, BUCKET_COLUMN])
    for steps in encode_sequences(renamed, layout, errors):
        errors.raise_if_any()
        yield from _to_aliased_batches(function(steps))


def map_keys(
    names: Sequence[str],
    is_packed: Sequence[bool],
    keys: Sequence[str],
    function: KeyedFunction,
    batches: Batches,
) -> Batches:
    """Apply `function` to rows that have the columns `names` and are sorted by `keys`."""

    def unpack_batch(batch: pa.RecordBatch) -> pa.RecordBatch:
        columns = [
            unpack_vectors(column) if needs_unpacking else column
            for column, needs_unpacking in zip(batch.columns, is_packed, strict=True)
        ]
        return pa.record_batch(columns, names)

    for table in function(split_by_key(map(unpack_batch, filter(len, batches)), keys)):
        yield from _to_aliased_batches(table)


def _rename_batches(batches: Batches, names: list[str]) -> Iterable[pa.RecordBatch]:
    return (batch.rename_columns(names) for batch in filter(len, batches))


def _to_aliased_batches(table: pa.Table) -> list[pa.RecordBatch]:
    return table.rename_columns(list_aliases(table.num_columns)).to_batches()
