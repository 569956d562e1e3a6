"""The levels of categorical columns, and the words of sentences."""

import pyarrow as pa
lazy import pyarrow.compute as pc

from spark_em.core.values import format_values
from spark_em.data.arrow_columns import is_variable_list_type
from spark_em.data.source import build_not_categorical_error


def require_categories(values: pa.Array | pa.ChunkedArray, name: str) -> None:
    """Raise a DataError if the column `name` has a nested type."""
    if pa.types.is_nested(values.type):
        raise build_not_categorical_error(name)


def split_sentences(column: pa.Array | pa.ChunkedArray, name: str) -> pa.Array:
    """Return lists of words, from such lists or from text that is split at white space."""
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if is_variable_list_type(column.type):
        return column
    require_categories(column, name)
    text = pc.utf8_trim_whitespace(format_values(column))
    words = pc.utf8_split_whitespace(text)
    return pc.if_else(pc.equal(text, ""), pa.scalar([], words.type), words)


def find_levels(
    column: pa.Array | pa.ChunkedArray, name: str, max_count: int, split_words: bool
) -> set[str]:
    """Return up to `max_count` of a column's levels or, with `split_words`, of its words."""
    values = split_sentences(column, name).flatten() if split_words else column
    require_categories(values, name)
    if isinstance(values.type, pa.BaseExtensionType):  # Arrow cannot hash these.
        values = format_values(values)
    distinct = values.unique().drop_null()[: max_count + 1]  # One of them may be NaN.
    return set(format_values(distinct).drop_null()[:max_count].to_pylist())
