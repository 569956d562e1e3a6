"""The order that a categorical column declares for its levels."""

import json
from collections.abc import Collection
from typing import NamedTuple

import pyarrow as pa

from spark_em.core.values import format_values

#: The key in the metadata of an Arrow field that keeps the order of a decoded dictionary.
_METADATA_KEY = b"spark_em.declared_order"


class DeclaredOrder(NamedTuple):
    """`is_ordered` is false if the order is for display only, and does not rank the levels."""

    levels: tuple[str, ...]
    is_ordered: bool

    def sort_levels(self, levels: Collection[str]) -> tuple[str, ...]:
        """Return the declared levels that are among `levels`."""
        return tuple(level for level in self.levels if level in levels)


def read_dictionary_order(column: pa.Array | pa.ChunkedArray) -> DeclaredOrder:
    """Return the order of a dictionary column's values."""
    chunks = column.chunks if isinstance(column, pa.ChunkedArray) else [column]
    # A chunk may lack some levels, so the longest dictionary decides first.
    dictionaries = sorted((chunk.dictionary for chunk in chunks), key=len, reverse=True)
    levels = format_values(pa.chunked_array(dictionaries, column.type.value_type)).drop_null()
    return DeclaredOrder(tuple(levels.unique().to_pylist()), column.type.ordered)


def attach_order(field: pa.Field, order: DeclaredOrder | None) -> pa.Field:
    """Return `field` with `order` in its metadata."""
    return field if order is None else field.with_metadata({_METADATA_KEY: json.dumps(order)})


def read_metadata_order(field: pa.Field) -> DeclaredOrder | None:
    """Return the order that `attach_order` has stored in `field`, if any."""
    if not field.metadata or _METADATA_KEY not in field.metadata:
        return None
    levels, is_ordered = json.loads(field.metadata[_METADATA_KEY])
    return DeclaredOrder(tuple(levels), is_ordered)
