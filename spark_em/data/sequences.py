"""Rows that are sorted by sequence and time, to blocks of sequences.

A run is the consecutive rows of one sequence and one bucket (see `times`). Each run is split into
segments of at most MAX_SEGMENT_STEPS. Both depend only on the content of the rows, so every load of
the same rows, in memory or on Spark, gives the same segments.
"""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
lazy import pyarrow.compute as pc

from spark_em.core.arrays import Array, Integers, Mask
from spark_em.core.blocks import Block
from spark_em.core.layout import Layout
from spark_em.core.ragged import split_runs
from spark_em.core.sequences import (
    FIRST_REMAINDER,
    FIRST_TIME,
    IS_FIRST,
    LAST_REMAINDER,
    LAST_TIME,
    MAX_SEGMENT_STEPS,
    SEQUENCE_KEY,
    SequenceBlock,
    SequenceSpec,
    build_whole_sequences,
)
from spark_em.core.validation import ValidationErrors
from spark_em.core.values import format_values
from spark_em.data.arrow_times import ExactTimes, compute_remainders
from spark_em.data.encoding import (
    drop_zero_weights,
    encode_rows,
    find_float32_indices,
    rechunk_batches,
)
from spark_em.data.results import to_arrow_column
from spark_em.data.source import ForecastFunction
from spark_em.data.times import BUCKET_COLUMN, NO_BUCKET, TIME_COLUMN, TIME_HINT
from spark_em.execution.packed_blocks import StoredBlock, pack_block

#: A sequence key is a hash of this size, which a float64 stores exactly.
_KEY_BYTES = 6
#: Elapsed times stay rounded unless that is off by this fraction of a segment's shortest one. It is
#: a twentieth of a step's allowed jitter, and keeps the checksum of timestamps up to about 4 kHz.
_MAX_ROUNDING_FRACTION = 1e-3


class EncodedSteps(NamedTuple):
    """Some complete segments: their sorted rows, and the block that encodes them."""

    table: pa.Table
    block: SequenceBlock


def get_sequence_spec(layout: Layout) -> SequenceSpec:
    """Return the specification of a layout that the caller knows to have sequences."""
    assert layout.sequences is not None
    return layout.sequences


def encode_sequences(
    batches: Iterable[pa.RecordBatch], layout: Layout, errors: ValidationErrors
) -> Iterator[EncodedSteps]:
    """Encode sorted rows that have the columns of `times`. Blocks are invalid after an error."""
    encoder = _SegmentEncoder(layout, get_sequence_spec(layout), errors)
    pending = None
    starts_within_run = False
    for table in rechunk_batches(batches, layout.block_row_count):
        if pending is not None:
            table = pa.concat_tables([pending, table])
        table = table.combine_chunks()
        run_offsets = _find_run_offsets(table, encoder.spec)
        segment_offsets, _ = split_runs(run_offsets, MAX_SEGMENT_STEPS)
        # The last segment is deferred, since more of its rows may follow.
        row_count = int(segment_offsets[-2])
        if row_count:
            yield encoder.encode_segments(table, row_count, run_offsets, starts_within_run)
            starts_within_run = row_count not in run_offsets
        pending = table[row_count:]
    if pending is not None:
        run_offsets = np.array([0, len(pending)])
        yield encoder.encode_segments(pending, len(pending), run_offsets, starts_within_run)


def encode_training_sequences(
    batches: Iterable[pa.RecordBatch], layout: Layout, errors: ValidationErrors
) -> Iterator[StoredBlock]:
    """Yield the blocks of `encode_sequences` for storage, without the sequences of weight zero."""
    for index, (table, block) in enumerate(encode_sequences(batches, layout, errors)):
        block.position = (index,)
        yield pack_block(drop_zero_weights(block), find_float32_indices(table.schema, layout))


def compute_forecasts(
    id_column: str | None, function: ForecastFunction, steps: EncodedSteps
) -> pa.Table:
    """Return the ids and the forecasts of the sequences that end in `steps`."""
    segment_indices, forecasts = function(steps.block)
    columns = {name: to_arrow_column(values) for name, values in forecasts.items()}
    if id_column is None:
        return pa.table(columns)
    ids = steps.table[id_column].take(steps.block.entries.offsets[segment_indices])
    return pa.table({id_column: ids, **columns})


def _find_run_offsets(table: pa.Table, spec: SequenceSpec) -> Integers:
    starts_run = np.diff(table[BUCKET_COLUMN].to_numpy()) != 0
    if spec.id_column is not None:
        ids = table[spec.id_column]
        starts_run |= pc.not_equal(ids[1:], ids[:-1]).fill_null(True).to_numpy()
    return np.concatenate([[0], np.flatnonzero(starts_run) + 1, [len(table)]])


def _compute_elapsed_times(times: ExactTimes, offsets: Integers) -> Array:
    """Return the time since the previous step, or 0 at the start of each segment."""
    starts = offsets[:-1]
    with np.errstate(invalid="ignore"):  # Infinite times are reported separately.
        elapsed_times = np.diff(times.rounded[: offsets[-1]], prepend=0)
    corrections = np.diff(times.remainders[: offsets[-1]], prepend=0)
    elapsed_times[starts] = 0
    corrections[starts] = 0
    if not corrections.any():
        return elapsed_times

    intervals = elapsed_times + corrections
    intervals[starts] = np.inf
    tolerances = _MAX_ROUNDING_FRACTION * np.minimum.reduceat(intervals, starts)
    needs_correction = np.maximum.reduceat(np.abs(corrections), starts) > tolerances
    return elapsed_times + np.where(needs_correction.repeat(np.diff(offsets)), corrections, 0)


@dataclass(frozen=True)
class _SegmentEncoder:
    layout: Layout
    spec: SequenceSpec
    errors: ValidationErrors

    def encode_segments(
        self, table: pa.Table, row_count: int, run_offsets: Integers, starts_within_run: bool
    ) -> EncodedSteps:
        """Encode the first `row_count` rows of `table`, which are complete segments.

        Args:
            run_offsets: The offsets of the runs in all of `table`.
            starts_within_run: Whether the first run began before `table`.
        """
        encoded_table = table[:row_count]
        rows = encode_rows(encoded_table, self.layout, self.errors)
        self._check_ids_and_times(encoded_table)
        # The next row is included, to be compared with the last one.
        extended_table = table[: row_count + 1]
        times = self._read_times(extended_table)
        self._check_consecutive_steps(extended_table, times, run_offsets)

        offsets, run_indices = split_runs(run_offsets, MAX_SEGMENT_STEPS)
        offsets = offsets[offsets <= row_count]
        run_indices = run_indices[: len(offsets) - 1]
        starts = offsets[:-1]
        block = self._build_block(rows, times, offsets)

        buckets = encoded_table[BUCKET_COLUMN].to_numpy()[starts]
        is_resumed = starts_within_run & (run_indices == 0)
        is_in_long_run = np.diff(run_offsets)[run_indices] > MAX_SEGMENT_STEPS
        is_first = (starts == run_offsets[run_indices]) & ~is_resumed & (buckets <= 0)
        for index in np.flatnonzero(is_in_long_run | is_resumed | (buckets != NO_BUCKET)):
            block.values[SEQUENCE_KEY, index] = self._compute_sequence_key(table, starts[index])
            end_steps = [starts[index], offsets[index + 1] - 1]
            block.values[[FIRST_TIME, LAST_TIME], index] = times.rounded[end_steps]
            block.values[[FIRST_REMAINDER, LAST_REMAINDER], index] = times.remainders[end_steps]
            block.values[IS_FIRST, index] = is_first[index]
        return EncodedSteps(encoded_table, block)

    def _read_times(self, table: pa.Table) -> ExactTimes:
        rounded = table[TIME_COLUMN].to_numpy()
        if self.spec.order_column is None:
            return ExactTimes(rounded, np.zeros(len(table)))
        return ExactTimes(rounded, compute_remainders(table[self.spec.order_column], rounded))

    def _build_block(self, rows: Block, times: ExactTimes, offsets: Integers) -> SequenceBlock:
        """Return a block that describes each segment as a whole sequence."""
        starts = offsets[:-1]
        steps = rows.values
        if self.spec.has_elapsed_times:
            steps = np.vstack([steps, _compute_elapsed_times(times, offsets)])
        weights = rows.weights[starts]
        return build_whole_sequences(steps, np.diff(offsets), weights, rows.has_missing)

    def _compute_sequence_key(self, table: pa.Table, row_index: int) -> int:
        """Return a positive hash of a row's sequence id."""
        sequence_id = None
        if self.spec.id_column is not None:
            ids = table[self.spec.id_column][row_index : row_index + 1]
            sequence_id = format_values(ids.combine_chunks())[0]
        digest = hashlib.blake2b(str(sequence_id).encode(), digest_size=_KEY_BYTES).digest()
        return 1 + int.from_bytes(digest)

    def _check_ids_and_times(self, table: pa.Table) -> None:
        id_column = self.spec.id_column
        if id_column is not None:
            lacks_id = table[id_column].is_null(nan_is_null=True).to_numpy()
            self._add_errors(table, id_column, lacks_id, "each row needs its sequence")
        lacks_time = ~np.isfinite(table[TIME_COLUMN].to_numpy())
        self._add_errors(table, self.spec.order_column, lacks_time, TIME_HINT)

    def _check_consecutive_steps(
        self, table: pa.Table, times: ExactTimes, run_offsets: Integers
    ) -> None:
        """Record the steps that repeat the previous step's time or differ from its weight."""
        continues_run = np.ones(len(table), bool)
        continues_run[run_offsets[run_offsets < len(table)]] = False

        with np.errstate(invalid="ignore"):
            repeats_time = np.diff(times.rounded, prepend=np.nan) == 0
        repeats_time[1:] &= times.remainders[1:] == times.remainders[:-1]
        hint = "an earlier row of its sequence has the same time"
        if self.spec.id_column is None:
            hint += "; name the column of sequence ids with sequence="
        self._add_errors(table, self.spec.order_column, continues_run & repeats_time, hint)

        if self.layout.weights is not None:
            weights = table[self.layout.weights].cast(pa.float64(), safe=False).to_numpy()
            changes_weight = np.abs(np.diff(weights, prepend=np.nan)) > 0
            hint = "all rows of a sequence need the same weight"
            self._add_errors(table, self.layout.weights, continues_run & changes_weight, hint)

    def _add_errors(self, table: pa.Table, name: str | None, is_invalid: Mask, hint: str) -> None:
        if name is None or not is_invalid.any():
            return
        row_index = int(is_invalid.argmax())
        value = table[name][row_index]
        example = f'"{value}"' if value.is_valid else "null"
        if self.spec.id_column not in (None, name):
            example += f' (in sequence "{table[self.spec.id_column][row_index]}")'
        self.errors.add_error(name, hint, is_invalid.sum(), example)
