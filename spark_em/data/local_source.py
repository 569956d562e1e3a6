"""A table in this process as a source of blocks. It is read through Arrow, as Spark's rows are."""

import contextlib
import functools
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from spark_em.core.arrays import Integers
from spark_em.core.errors import DataError
from spark_em.core.fields import Numeric
from spark_em.core.layout import Layout
from spark_em.core.messages import format_count
from spark_em.core.sequences import SequenceBlock
from spark_em.core.validation import ValidationErrors
from spark_em.data.arrow_columns import (
    SPARSE_VECTOR,
    decode_dictionary,
    is_array_type,
    is_number_type,
    is_time_type,
    is_vector_type,
    normalize_column,
)
from spark_em.data.column_conversion import convert_column
from spark_em.data.declared_orders import DeclaredOrder, attach_order, read_dictionary_order
from spark_em.data.encoding import encode_rows, encode_training_rows, find_float32_indices
from spark_em.data.key_matching import KeyConverter, build_key_converter
from spark_em.data.keyed import (
    MODEL_COLUMN,
    KeyedFunction,
    LevelReader,
    encode_keys,
    list_match_columns,
    split_by_key,
)
from spark_em.data.levels import find_levels
from spark_em.data.local_sequences import SortedSteps, sort_steps
from spark_em.data.sequences import (
    EncodedSteps,
    compute_forecasts,
    encode_sequences,
    encode_training_sequences,
    get_sequence_spec,
)
from spark_em.data.source import (
    Columns,
    ForecastFunction,
    RowFunction,
    SegmentLinking,
    Source,
    build_no_rows_error,
    build_no_values_error,
    build_not_numeric_error,
)
from spark_em.data.table_types import LocalTable
from spark_em.execution.backend import Backend
from spark_em.execution.memory import MemoryBackend, map_in_parallel
from spark_em.execution.packed_blocks import StoredBlock, pack_block, unpack_block

type ArrowColumn = pa.Array | pa.ChunkedArray


class LocalSource(Source):
    """A table in this process. A column is converted to Arrow when it is first used."""

    is_local = True

    def __init__(self, row_count: int) -> None:
        self.row_count = row_count
        self._columns: dict[str, ArrowColumn] = {}

    @abstractmethod
    def _convert_column(self, name: str) -> ArrowColumn: ...

    @abstractmethod
    def _to_user_type(self, table: pa.Table) -> LocalTable:
        """Return a new table in the type that suits the user's."""

    @abstractmethod
    def _append_columns(self, columns: pa.Table) -> LocalTable:
        """Return the user's table with `columns` appended."""

    def _get_column(self, name: str) -> ArrowColumn:
        if name not in self._columns:
            self.require_column(name)
            self._columns[name] = normalize_column(self._convert_column(name))
        return self._columns[name]

    def _select_columns(self, names: Sequence[str]) -> pa.Table:
        return pa.table({name: decode_dictionary(self._get_column(name)) for name in names})

    def _select_with_orders(self, names: Sequence[str]) -> pa.Table:
        """Like `_select_columns`, with the declared orders in the metadata, for `ArrowSource`."""
        table = self._select_columns(names)
        fields = [
            attach_order(field, self.get_declared_order(field.name)) for field in table.schema
        ]
        return pa.table(table.columns, schema=pa.schema(fields))

    def attach_column(self, name: str, values: ArrayLike) -> None:
        """Add a column that was passed separately, such as weights. It is not among `names`."""
        # A categorical keeps its order, and a Series its nulls and its time zone.
        is_column = hasattr(values, "__arrow_c_stream__") or hasattr(values, "categories")
        array = values if is_column else np.asarray(values)
        if np.shape(array) != (self.row_count,):
            raise DataError(
                f"{name} must hold one value for each of the "
                f"{format_count(self.row_count, 'row')}; got shape {np.shape(array)}"
            )
        self._columns[name] = normalize_column(convert_column(array, name))

    def require_column(self, name: str) -> None:
        if name not in self._columns:
            super().require_column(name)

    def is_empty(self) -> bool:
        return not self.row_count

    def has_scalars(self, name: str) -> bool:
        data_type = self._get_column(name).type
        return is_number_type(data_type) or pa.types.is_null(data_type)

    def has_times(self, name: str) -> bool:
        return is_time_type(self._get_column(name).type)

    def has_vectors(self, name: str) -> bool:
        data_type = self._get_column(name).type
        return is_array_type(data_type) or is_vector_type(data_type)

    def get_arrow_type(self, name: str) -> pa.DataType:
        data_type = self._get_column(name).type
        return data_type.value_type if pa.types.is_dictionary(data_type) else data_type

    def get_declared_order(self, name: str) -> DeclaredOrder | None:
        column = self._get_column(name)
        is_ordered = pa.types.is_dictionary(column.type) and column.type.ordered
        return read_dictionary_order(column) if is_ordered else None

    def describe_numeric(self, name: str) -> Numeric:
        column = self._get_column(name)
        if pa.types.is_fixed_size_list(column.type) and is_array_type(column.type):
            return Numeric(name, column.type.list_size)
        if self.has_scalars(name) or not len(column):
            return Numeric(name)
        if not self.has_vectors(name):
            raise build_not_numeric_error(name, column.type, self.get_first_value(name))
        first = self._find_first_scalar(name)
        if first is None:
            raise build_no_values_error(name)
        if not is_vector_type(column.type):
            return Numeric(name, len(first))
        if first["type"].as_py() == SPARSE_VECTOR:
            return Numeric(name, first["size"].as_py())
        return Numeric(name, len(first["values"]))

    def get_first_value(self, name: str) -> object:
        first = self._find_first_scalar(name)
        return None if first is None else first.as_py()

    def _find_first_scalar(self, name: str) -> pa.Scalar | None:
        return next((scalar for scalar in self._get_column(name) if scalar.is_valid), None)

    def read_distinct_values(self, name: str, max_count: int) -> pa.Array:
        return decode_dictionary(self._get_column(name).unique().drop_null()[:max_count])

    def read_levels(
        self, names: Sequence[str], max_count: int, split_words: bool = False
    ) -> list[set[str]]:
        table = self._select_columns(names)

        def read_column_levels(name: str) -> set[str]:
            return find_levels(table[name], name, max_count, split_words)

        return list(map_in_parallel(read_column_levels, names))

    @contextlib.contextmanager
    def load(self, layout: Layout, keep_partitions: bool, purpose: str) -> Iterator[Backend]:
        if not self.row_count:
            raise build_no_rows_error()
        errors = ValidationErrors()
        if layout.sequences is None:
            blocks = self._encode_training_rows(layout, errors)
        else:
            batches = self._sort_steps(layout).table.to_batches()
            blocks = list(encode_training_sequences(batches, layout, errors))
        errors.raise_if_any()

        blocks = [block for block in blocks if len(block)]
        if not blocks:
            raise build_no_rows_error(is_weighted=True)
        yield MemoryBackend(blocks)

    def _encode_training_rows(self, layout: Layout, errors: ValidationErrors) -> list[StoredBlock]:
        slices = self._slice_rows(layout)

        def encode_slice(index: int) -> tuple[StoredBlock, ValidationErrors]:
            slice_errors = ValidationErrors()
            return encode_training_rows(slices[index], layout, slice_errors, (index,)), slice_errors

        blocks = []
        for block, slice_errors in map_in_parallel(encode_slice, range(len(slices))):
            blocks.append(block)
            errors.merge_errors(slice_errors)
        return blocks

    def _slice_rows(self, layout: Layout) -> list[pa.Table]:
        """Return the layout's columns in slices of one block each."""
        if columns := layout.columns:
            table = self._select_columns(columns)
        else:  # A table without columns would have no rows.
            table = pa.table({"": pa.nulls(self.row_count)})
        size = layout.block_row_count
        return [table.slice(start, size) for start in range(0, table.num_rows, size)]

    def _sort_steps(self, layout: Layout) -> SortedSteps:
        return sort_steps(self._select_columns(layout.columns), get_sequence_spec(layout))

    def compute_columns(
        self, layout: Layout, function: RowFunction, template: Columns
    ) -> dict[str, NDArray]:
        """Return the results of `function` for all rows, in the order of the table."""
        if layout.sequences is None:
            return self._compute_row_columns(layout, function, template)
        return self._compute_step_columns(layout, function, template)

    def _compute_row_columns(
        self, layout: Layout, function: RowFunction, template: Columns
    ) -> dict[str, NDArray]:
        slices = self._slice_rows(layout)
        size = layout.block_row_count
        results = {
            name: np.empty((self.row_count, *values.shape[1:]), values.dtype)
            for name, values in template.items()
        }

        def fill_slice(index: int) -> ValidationErrors:
            slice_errors = ValidationErrors()
            block = encode_rows(slices[index], layout, slice_errors)
            block.position = (index,)
            if not slice_errors.occurrences:
                for name, values in function(block).items():
                    results[name][index * size : (index + 1) * size] = values
            return slice_errors

        errors = ValidationErrors()
        for slice_errors in map_in_parallel(fill_slice, range(len(slices))):
            errors.merge_errors(slice_errors)
        errors.raise_if_any()
        return results

    def _compute_step_columns(
        self, layout: Layout, function: RowFunction, template: Columns
    ) -> dict[str, NDArray]:
        table, original_indices = self._sort_steps(layout)
        parts = _encode_all_steps(table, layout)
        linked_function = _link_segments(function, parts)
        scored_parts = map_in_parallel(lambda part: linked_function(part.unpack().block), parts)
        results = [template, *scored_parts]

        sorted_indices = np.empty_like(original_indices)
        sorted_indices[original_indices] = np.arange(len(original_indices))
        return {
            name: np.concatenate([columns[name] for columns in results])[sorted_indices]
            for name in template
        }

    def forecast(self, layout: Layout, function: ForecastFunction, template: Columns) -> LocalTable:
        if not self.row_count:
            raise build_no_rows_error()
        parts = _encode_all_steps(self._sort_steps(layout).table, layout)
        forecast_part = functools.partial(
            compute_forecasts, get_sequence_spec(layout).id_column, _link_segments(function, parts)
        )
        forecasts = map_in_parallel(lambda part: forecast_part(part.unpack()), parts)
        return self._to_user_type(pa.concat_tables(forecasts))

    def aggregate_by_key(
        self,
        keys: Sequence[str],
        columns: Sequence[str],
        function: KeyedFunction,
        schema: pa.Schema,
    ) -> LocalTable:
        rows = self._select_with_orders([*keys, *columns])
        return self._to_user_type(_apply_by_key(rows, keys, function).table)

    def transform_by_key(
        self,
        models: Source,
        keys: Sequence[str],
        columns: Sequence[str],
        function: KeyedFunction,
        schema: pa.Schema,
        level_readers: Mapping[str, LevelReader],
    ) -> LocalTable:
        self.require_same_location(models)
        assert isinstance(models, LocalSource)
        rows = self._select_columns([*keys, *columns])
        model_table = models._select_columns([*keys, "model"])
        model_table = model_table.filter(model_table["model"].is_valid())
        model_columns = {MODEL_COLUMN: model_table["model"].cast(pa.large_string())}
        match_columns = list_match_columns(len(keys))
        for key, name in zip(keys, match_columns, strict=True):
            converter = build_key_converter(key, models, self)
            rows = rows.append_column(name, _match_keys(rows[key], converter))
            model_columns[name] = _match_keys(model_table[key], converter)
        model_rows = pa.table(model_columns)
        combined = pa.concat_tables([model_rows, rows], promote_options="default")
        results, input_order = _apply_by_key(combined, match_columns, function)
        row_order = input_order[input_order >= len(model_rows)]
        return self._append_columns(results.select(schema.names).take(np.argsort(row_order)))


def _match_keys(column: pa.ChunkedArray, converter: KeyConverter | None) -> ArrowColumn:
    return column if converter is None else converter.convert_keys(column.combine_chunks())


class _StoredSteps(NamedTuple):
    """`EncodedSteps` whose block is packed until it is read."""

    table: pa.Table
    block: StoredBlock

    def unpack(self) -> EncodedSteps:
        block = unpack_block(self.block)
        assert isinstance(block, SequenceBlock)
        return EncodedSteps(self.table, block)


def _encode_all_steps(sorted_table: pa.Table, layout: Layout) -> list[_StoredSteps]:
    errors = ValidationErrors()
    float32_indices = find_float32_indices(sorted_table.schema, layout)
    parts = [
        _StoredSteps(table, pack_block(block, float32_indices))
        for table, block in encode_sequences(sorted_table.to_batches(), layout, errors)
    ]
    errors.raise_if_any()
    return parts


def _link_segments[Function: SegmentLinking](
    function: Function, parts: Sequence[_StoredSteps]
) -> Function:
    if not parts:
        return function
    return function.link_segments(MemoryBackend([part.block for part in parts]))


class _KeyedResult(NamedTuple):
    """The output of a `KeyedFunction`, and the order in which it received the input rows."""

    table: pa.Table
    input_order: Integers


def _apply_by_key(table: pa.Table, keys: Sequence[str], function: KeyedFunction) -> _KeyedResult:
    if not len(table):
        raise build_no_rows_error()
    order = np.lexsort(encode_keys(table, keys)[::-1])
    slices = split_by_key(table.take(order).combine_chunks().to_batches(), keys)
    return _KeyedResult(pa.concat_tables(function(slices)), order)
