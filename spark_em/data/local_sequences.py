"""Sorting a local table by sequence and time, so that `sequences` can encode it."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
lazy import pyarrow.compute as pc

from spark_em.core.arrays import Array, Integers
from spark_em.core.errors import DataError
from spark_em.core.sequences import SequenceSpec
from spark_em.data.arrow_times import compute_remainders, round_times
from spark_em.data.results import wrap_array
from spark_em.data.times import (
    BUCKET_COLUMN,
    BUCKET_STEPS,
    NO_BUCKET,
    TIME_COLUMN,
    Arithmetic,
    compute_buckets,
)

_ARITHMETIC = Arithmetic[Array](
    divide=lambda numerator, denominator: np.nan_to_num(numerator / denominator),
    minimum=np.minimum,
    floor=np.floor,
    ceil=np.ceil,
)


class SortedSteps(NamedTuple):
    """A sorted `table` with TIME_COLUMN and BUCKET_COLUMN, and each row's original index."""

    table: pa.Table
    original_indices: Integers


def sort_steps(table: pa.Table, spec: SequenceSpec) -> SortedSteps:
    """Sort by sequence and time. Without an order column, a step's time is its index."""
    row_count = len(table)
    ranks = _rank_sequences(table, spec.id_column)
    if spec.order_column is None:
        times = np.arange(float(row_count))
    else:
        times = round_times(table[spec.order_column], spec.order_column)

    order = np.arange(row_count)
    if not _is_sorted(ranks, times):
        order = np.lexsort([times, ranks])
        if spec.order_column is not None and not _is_sorted(ranks[order], times[order]):
            remainders = compute_remainders(table[spec.order_column], times)
            order = np.lexsort([remainders, times, ranks])
        table = table.take(order)
        ranks = ranks[order]
        times = times[order]

    starts = np.flatnonzero(np.diff(ranks, prepend=-1))
    lengths = np.diff(starts, append=row_count)
    if spec.order_column is None:
        times = np.arange(float(row_count)) - starts.repeat(lengths)
    buckets = _assign_buckets(times, starts, lengths)
    table = table.append_column(TIME_COLUMN, wrap_array(times))
    return SortedSteps(table.append_column(BUCKET_COLUMN, wrap_array(buckets)), order)


def _rank_sequences(table: pa.Table, id_column: str | None) -> Integers:
    """Return the rank of each row's id among the distinct ids."""
    if id_column is None:
        return np.zeros(len(table), np.int64)
    ids = table[id_column]
    if pa.types.is_nested(ids.type):
        raise DataError(
            f'column "{id_column}" holds arrays or vectors, which cannot identify sequences'
        )
    if pa.types.is_floating(ids.type):
        ids = pc.add(ids, 0.0)  # Turns -0.0 into 0.0, as Spark does.
    encoded = ids.combine_chunks().dictionary_encode(null_encoding="encode")
    ranks = np.argsort(pc.array_sort_indices(encoded.dictionary).to_numpy())
    return ranks[encoded.indices.to_numpy()]


def _is_sorted(ranks: Integers, times: Array) -> bool:
    """Return whether the times strictly increase within each of the ascending ranks."""
    rank_changes = np.diff(ranks)
    return bool(((rank_changes > 0) | ((rank_changes == 0) & (times[1:] > times[:-1]))).all())


def _assign_buckets(times: Array, starts: Integers, lengths: Integers) -> Integers:
    buckets = np.full(len(times), NO_BUCKET)
    is_long = lengths > BUCKET_STEPS
    for start, length in zip(starts[is_long], lengths[is_long], strict=True):
        steps = slice(start, start + length)
        sequence_times = times[steps]
        # Times that are not finite, or are all equal, are reported when the rows are encoded.
        with np.errstate(invalid="ignore"):
            buckets[steps] = compute_buckets(
                sequence_times, sequence_times[0], sequence_times[-1], length, _ARITHMETIC
            )
    return buckets
