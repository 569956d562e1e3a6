"""One Arrow column to the values, and the sparse entries, of one field."""

import unicodedata
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from spark_em.core.arrays import Array, Integers, Mask
from spark_em.core.fields import Category, Groups, Numeric, Sparse, Words
from spark_em.core.level_matching import AMBIGUOUS, INCOMPARABLE, UNKNOWN_LEVEL, match_levels
from spark_em.core.messages import format_names
from spark_em.core.ragged import Ragged, compute_offsets
from spark_em.core.validation import ValidationErrors
from spark_em.core.values import format_values
from spark_em.data.arrow_columns import (
    DENSE_VECTOR,
    SPARSE_VECTOR,
    compute_list_lengths,
    compute_validity_mask,
    is_time_type,
    is_vector_type,
    to_days,
    to_numbers,
)
from spark_em.data.levels import require_categories, split_sentences


def encode_dense(
    column: pa.ChunkedArray, field: Numeric | Category, out: Array, errors: ValidationErrors
) -> None:
    """Fill `out` (field.width, n) with numbers or level indices, and with NaN for null."""
    start = 0
    for chunk in column.chunks:
        chunk_out = out[:, start : start + len(chunk)]
        start += len(chunk)
        if isinstance(field, Category):
            chunk_out[0] = _encode_categories(chunk, field, errors)
        elif field.is_time and is_time_type(chunk.type):
            chunk_out[:] = to_days(chunk)
        elif field.length is None or pa.types.is_null(chunk.type):
            chunk_out[:] = to_numbers(chunk)
        elif is_vector_type(chunk.type):
            _encode_vectors(chunk, field, chunk_out, errors)
        else:
            _encode_lists(chunk, compute_validity_mask(chunk), field, chunk_out, errors)


def _encode_categories(chunk: pa.Array, field: Category, errors: ValidationErrors) -> NDArray:
    require_categories(chunk, field.name)
    codes = match_levels(chunk, field)
    if not (codes < 0).any():
        return codes
    levels = format_names(field.levels)
    hints = {AMBIGUOUS: f"it equals several of the levels {levels}; read the column as text"}
    if isinstance(field, Groups):
        hints[INCOMPARABLE] = (
            f"its type, {chunk.type}, cannot be compared with the fitted ids {levels}; "
            "cast the column to their type"
        )
    else:
        hints |= dict.fromkeys([UNKNOWN_LEVEL, INCOMPARABLE], f"the values allowed are {levels}")
    for code, hint in hints.items():
        if len(indices := np.flatnonzero(codes == code)):
            [example] = format_values(chunk.slice(indices[0], 1))
            hint += _describe_normalization(str(example), field)
            errors.add_error(field.name, hint, len(indices), f'"{example}"')
    return np.maximum(codes, UNKNOWN_LEVEL)


def _describe_normalization(text: str, field: Category) -> str:
    """Return a further hint if `text` looks like a level but has other code points, or else ""."""
    normalized_text = unicodedata.normalize("NFC", text)
    for level in field.levels:
        if level != text and unicodedata.normalize("NFC", level) == normalized_text:
            return f"; {text!a} and {level!a} differ only in their Unicode normalization"
    return ""


def _check_lengths(lengths: NDArray, field: Numeric | Sparse, errors: ValidationErrors) -> bool:
    """Record the `lengths` that differ from the field's, and return whether none does."""
    invalid_lengths = lengths[lengths != field.length]
    if len(invalid_lengths):
        hint = f"every row needs {field.length} values"
        example = f"a vector of length {invalid_lengths[0]:.0f}"
        errors.add_error(field.name, hint, len(invalid_lengths), example)
    return not len(invalid_lengths)


def _encode_lists(
    lists: pa.Array, is_selected: Mask, field: Numeric, out: Array, errors: ValidationErrors
) -> None:
    """Fill the selected rows of `out` from `lists`, and the other rows with NaN."""
    # Flattening skips null rows and hides ragged ones, so the lengths are checked first.
    if not _check_lengths(compute_list_lengths(lists)[is_selected], field, errors):
        out[:] = 0
    elif is_selected.all():
        out[:] = to_numbers(lists.flatten()).reshape(-1, len(out)).T
    else:
        out[:] = np.nan
        numbers = to_numbers(lists.filter(is_selected).flatten())
        out[:, is_selected] = numbers.reshape(-1, len(out)).T


def _encode_vectors(
    vectors: pa.StructArray, field: Numeric, out: Array, errors: ValidationErrors
) -> None:
    vector_types, sizes, index_lists, value_lists = vectors.flatten()
    type_codes = to_numbers(vector_types)
    _encode_lists(value_lists, type_codes == DENSE_VECTOR, field, out, errors)

    is_sparse = type_codes == SPARSE_VECTOR
    if is_sparse.any() and _check_lengths(to_numbers(sizes)[is_sparse], field, errors):
        index_lists = index_lists.filter(is_sparse)
        value_lists = value_lists.filter(is_sparse)
        out[:, is_sparse] = 0
        row_indices = np.repeat(np.flatnonzero(is_sparse), compute_list_lengths(index_lists))
        out[to_numbers(index_lists.flatten()), row_indices] = to_numbers(value_lists.flatten())


class _StoredVectors(NamedTuple):
    """A column of lists or of ML vectors, sparse or dense.

    Attributes:
        index_lists: The indices of the sparse rows' values; None for a column of lists.
        stored_counts: The number of values that each row stores; 0 for null.
        sizes: The dimension of each row.
    """

    value_lists: pa.Array
    index_lists: pa.Array | None
    is_sparse: Mask
    stored_counts: Integers
    sizes: NDArray


def encode_sparse(
    column: pa.ChunkedArray, field: Sparse, totals: Array, errors: ValidationErrors
) -> Ragged:
    """Return the indices and values of the non-zero entries, and fill `totals` with row sums."""
    array = column.combine_chunks()
    is_valid = compute_validity_mask(array)
    entries = Ragged(np.zeros(len(array) + 1, np.int64), np.empty((2, 0)))
    if is_valid.any():
        vectors = _describe_vectors(array, is_valid)
        if _check_lengths(vectors.sizes[is_valid], field, errors):
            entries = _drop_zeros(_gather_entries(vectors))
            _check_indices(entries.values[0], field, errors)
    sums = np.bincount(entries.row_indices, entries.values[1], len(totals))
    totals[:] = np.where(is_valid, sums, np.nan)
    return entries


def _describe_vectors(array: pa.Array, is_valid: Mask) -> _StoredVectors:
    if not is_vector_type(array.type):
        lengths = np.where(is_valid, compute_list_lengths(array), 0)
        return _StoredVectors(array, None, np.zeros(len(array), bool), lengths, lengths)
    vector_types, declared_sizes, index_lists, value_lists = array.flatten()
    is_sparse = to_numbers(vector_types) == SPARSE_VECTOR
    stored_counts = np.where(is_valid, compute_list_lengths(value_lists), 0)
    sizes = np.where(is_sparse, to_numbers(declared_sizes), stored_counts)
    return _StoredVectors(value_lists, index_lists, is_sparse, stored_counts, sizes)


def _gather_entries(vectors: _StoredVectors) -> Ragged:
    """Return the index and the value of every stored entry."""
    offsets = compute_offsets(vectors.stored_counts)
    entries = Ragged(offsets, np.empty((2, offsets[-1])))
    indices, values = entries.values
    values[:] = to_numbers(vectors.value_lists.flatten())
    if vectors.index_lists is not None and vectors.is_sparse.all():
        indices[:] = to_numbers(vectors.index_lists.flatten())
        return entries
    indices[:] = np.arange(offsets[-1]) - np.repeat(offsets[:-1], vectors.stored_counts)
    if vectors.index_lists is not None:
        has_index = vectors.is_sparse.repeat(vectors.stored_counts)
        indices[has_index] = to_numbers(vectors.index_lists.flatten())
    return entries


def _drop_zeros(entries: Ragged) -> Ragged:
    if entries.values[1].all():
        return entries
    is_nonzero = entries.values[1] != 0
    offsets = compute_offsets(is_nonzero.view(np.int8))[entries.offsets]
    return Ragged(offsets, entries.values.compress(is_nonzero, axis=1))


def _check_indices(indices: Array, field: Sparse, errors: ValidationErrors) -> None:
    is_out_of_range = (indices < 0) | (indices >= field.length)
    if is_out_of_range.any():
        hint = f"its vectors have length {field.length}"
        example = f"the index {indices[is_out_of_range][0]:.0f}"
        errors.add_error(field.name, hint, is_out_of_range.sum(), example)


def encode_words(column: pa.ChunkedArray, field: Words, lengths: Array) -> Ragged:
    """Return each sentence's word indices, and fill `lengths`, with NaN for a missing one."""
    sentences = split_sentences(column, field.name)
    is_valid = compute_validity_mask(sentences)
    word_counts = np.where(is_valid, compute_list_lengths(sentences), 0)
    lengths[:] = np.where(is_valid if field.allows_empty else word_counts > 0, word_counts, np.nan)
    words = sentences.flatten()
    require_categories(words, field.name)
    codes = np.fmax(match_levels(words, field), UNKNOWN_LEVEL)
    return Ragged(compute_offsets(word_counts), codes[None])
