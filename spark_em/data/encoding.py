"""Arrow tables to validated blocks. Every row that a model receives passes through here."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from spark_em.core.arrays import Array, Integers, allocate_aligned_matrix
from spark_em.core.blocks import Block, SparseBlock, get_unit_weights
from spark_em.core.fields import Category, Numeric, Sparse, Words
from spark_em.core.layout import Layout
from spark_em.core.validation import ValidationErrors
from spark_em.data.arrow_columns import holds_float32
from spark_em.data.field_encoding import encode_dense, encode_sparse, encode_words
from spark_em.data.limits import snap_to_limits
from spark_em.execution.packed_blocks import StoredBlock, pack_block

#: Sums of squares of values up to this magnitude stay far from overflow.
MAX_MAGNITUDE = 1e100


def rechunk_batches(batches: Iterable[pa.RecordBatch], row_count: int) -> Iterator[pa.Table]:
    """Yield the same rows, `row_count` at a time, without copying them."""
    pending: list[pa.RecordBatch] = []
    pending_row_count = 0
    for batch in batches:
        while pending_row_count + batch.num_rows >= row_count:
            split_index = row_count - pending_row_count
            yield pa.Table.from_batches([*pending, batch.slice(0, split_index)])
            batch = batch.slice(split_index)
            pending = []
            pending_row_count = 0
        pending.append(batch)
        pending_row_count += batch.num_rows
    if pending_row_count:
        yield pa.Table.from_batches(pending)


def encode_rows(table: pa.Table, layout: Layout, errors: ValidationErrors) -> Block:
    """Return the table's rows in order. The block is invalid if this adds to `errors`."""
    value_errors = ValidationErrors()
    block = _encode_fields(table, layout, value_errors)
    _check_values(block, layout, value_errors)
    errors.merge_errors(value_errors)
    if layout.weights is not None:
        block.weights = _encode_weights(table, layout.weights, errors)
    if layout.labels is not None:
        block.labels = _encode_single_column(table, layout.labels, errors)
    return block


def encode_training_rows(
    table: pa.Table, layout: Layout, errors: ValidationErrors, position: tuple[int, ...] = ()
) -> StoredBlock:
    """Like `encode_rows`, but for storage: in the fastest order, without rows of weight zero."""
    block = encode_rows(table, layout, errors)
    block.position = position
    if layout.weights is not None:
        block = drop_zero_weights(block)
    return pack_block(block.sort_by_missing_pattern(), find_float32_indices(table.schema, layout))


def find_float32_indices(schema: pa.Schema, layout: Layout) -> Integers:
    """Return the indices of the encoded values that come unchanged from float32 columns."""
    is_float32 = [
        isinstance(field, Numeric)
        and field.limits is None  # `snap_to_limits` may replace a value by a float64 limit.
        and field.name not in layout.absent
        and holds_float32(schema.field(field.name).type)
        for field in layout.fields
    ]
    return np.flatnonzero(np.repeat(is_float32, [field.width for field in layout.fields]))


def drop_zero_weights(block: Block) -> Block:
    return block if block.weights.all() else block[np.flatnonzero(block.weights)]


def _encode_fields(table: pa.Table, layout: Layout, errors: ValidationErrors) -> Block:
    values = allocate_aligned_matrix(layout.width, table.num_rows)
    entries = None
    for field, out in layout.split_values(values).items():
        if field.name in layout.absent:
            out[:] = np.nan
        elif isinstance(field, Sparse):
            entries = encode_sparse(table.column(field.name), field, out[0], errors)
        elif isinstance(field, Words):
            entries = encode_words(table.column(field.name), field, out[0])
        else:
            encode_dense(table.column(field.name), field, out, errors)
        if isinstance(field, Numeric) and field.null_infinity_sign:
            out[field.null_infinity_sign * out > MAX_MAGNITUDE] = np.nan
    columns = layout.split_values(values).items()
    snap_to_limits(table, {field: out for field, out in columns if field.name not in layout.absent})
    weights = get_unit_weights(table.num_rows)
    if entries is None:
        return Block(values, weights)
    return SparseBlock(values, weights, entries=entries)


def _check_values(block: Block, layout: Layout, errors: ValidationErrors) -> None:
    """Set `block.has_missing`, and record invalid values in `errors`, which is for this block."""
    values = block.values
    # A NaN fails both comparisons, so a block of complete, valid rows needs no further scan.
    if values.size and not (values.min() >= -MAX_MAGNITUDE and values.max() <= MAX_MAGNITUDE):
        block.has_missing = bool(np.isnan(values).any())
        _check_magnitudes(values, layout, errors)
    for check_block in layout.checks:
        if not errors.occurrences:
            check_block(block, errors)


def _check_magnitudes(values: Array, layout: Layout, errors: ValidationErrors) -> None:
    is_too_large = np.abs(values) > MAX_MAGNITUDE
    for index in np.flatnonzero(is_too_large.any(axis=1)):
        invalid = values[index, is_too_large[index]]
        hint = "filter them out or set them to null"
        if np.isfinite(invalid[0]):
            hint = f"values beyond ±{MAX_MAGNITUDE:g} cannot be squared; rescale them, or {hint}"
        errors.add_error(layout.feature_names[index], hint, len(invalid), f"{invalid[0]:g}")


def _encode_weights(table: pa.Table, name: str, errors: ValidationErrors) -> Array:
    weights = _encode_single_column(table, Numeric(name), errors)
    invalid = weights[~((weights >= 0) & (weights <= MAX_MAGNITUDE))]
    if len(invalid):
        example = "null or NaN" if np.isnan(invalid[0]) else f"{invalid[0]:g}"
        errors.add_error(name, "weights must be finite and not negative", len(invalid), example)
    return weights


def _encode_single_column(
    table: pa.Table, field: Numeric | Category, errors: ValidationErrors
) -> Array:
    out = np.empty((1, table.num_rows))
    encode_dense(table.column(field.name), field, out, errors)
    return out[0]
