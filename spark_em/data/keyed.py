"""Splitting a stream of rows that is sorted by key into the rows of each key."""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
lazy import pyarrow.compute as pc

from spark_em.core.arrays import Integers

#: Holds a key's model, as JSON, in a row that precedes the key's data rows. It is null in those.
MODEL_COLUMN = "<model>"

#: Consecutive slices of the rows, each within one key and paired with that key's index.
type KeySlices = Iterable[tuple[int, pa.Table]]
type KeyedFunction = Callable[[KeySlices], Iterator[pa.Table]]
#: Returns the levels that a saved model has for one column.
type LevelReader = Callable[[str], Sequence[str]]


def format_level_column(name: str) -> str:
    """Return the name of the column that holds the levels which the strings of `name` equal."""
    return f"<level of {name}>"


def list_match_columns(key_count: int) -> list[str]:
    """Return the names of the columns that hold the keys in the form in which they are matched."""
    return [f"<key {index}>" for index in range(key_count)]


def encode_keys(table: pa.Table, keys: Sequence[str]) -> Integers:
    """Return codes (keys, n): an integer for each distinct value of a key column, null included."""
    codes = []
    for name in keys:
        values = table.column(name).combine_chunks()
        if pa.types.is_floating(values.type):
            values = pc.add(values, 0.0)  # Turns -0.0 into 0.0, as Spark does.
        codes.append(pc.dictionary_encode(values, null_encoding="encode").indices.to_numpy())
    return np.array(codes)


def find_run_offsets(codes: Integers) -> list[int]:
    """Return the start of each run of rows with equal `codes`, and the end of the last run."""
    row_count = codes.shape[1]
    if not row_count:
        return []
    changes = np.flatnonzero(np.diff(codes, axis=1).any(axis=0)) + 1
    return [0, *changes.tolist(), row_count]


def split_by_key(batches: Iterable[pa.RecordBatch], keys: Sequence[str]) -> KeySlices:
    """Slice sorted `batches` wherever the key changes. A key may span several batches."""
    key_index = -1
    previous_key = None
    for batch in filter(len, batches):
        table = pa.Table.from_batches([batch])
        key_columns = table.select(keys)
        continues_key = previous_key is not None and _is_same_key(previous_key, key_columns[:1])
        for start, end in itertools.pairwise(find_run_offsets(encode_keys(table, keys))):
            if start > 0 or not continues_key:
                key_index += 1
            yield key_index, table[start:end]
        previous_key = key_columns[-1:]


def _is_same_key(first_row: pa.Table, second_row: pa.Table) -> bool:
    codes = encode_keys(pa.concat_tables([first_row, second_row]), first_row.schema.names)
    return bool((codes[:, 0] == codes[:, 1]).all())


def group_slices(slices: KeySlices) -> Iterator[Iterator[pa.Table]]:
    """Yield an iterator over each key's slices. It is valid until the next one is yielded."""
    for _, group in itertools.groupby(slices, key=operator.itemgetter(0)):
        yield (table for _, table in group)
