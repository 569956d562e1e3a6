"""The driver's sample, which depends on the content of the rows and not on their order.

A unit is sampled if its key is among the lowest, if it is very frequent, or if its label is rare.
Each comes back once, with the exact total weight of its duplicates.
"""

import functools
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from spark_em.core.arrays import Mask
from spark_em.core.blocks import Block, RaggedBlock, concatenate_blocks, get_entries
from spark_em.core.ragged import compute_offsets, split_runs
from spark_em.core.sample import Sample, count_rows_per_component
from spark_em.core.sequences import (
    IS_FIRST,
    MAX_SEGMENT_STEPS,
    SequenceSpec,
    build_whole_sequences,
)
from spark_em.execution.backend import Backend
from spark_em.execution.views import ReweightedBackend
from spark_em.fitting.row_statistics import (
    ROW_STATISTICS_BYTES,
    RowStatistics,
    compute_row_statistics,
)
from spark_em.kernels.hashing import Keys, hash_rows, sum_weights_by_key, to_uniforms

#: The usual size of the sample. More rows find rarer clusters, and slow the search.
SAMPLE_ROW_COUNT = 32_768
#: Wide rows give a smaller sample of this many values, 32 MB, but never fewer rows than this.
_MAX_SAMPLE_VALUES = 1 << 22
_MIN_SAMPLE_ROW_COUNT = 4096
#: For many components the sample grows, up to this many values: 256 MB.
MAX_GROWN_SAMPLE_VALUES = 1 << 25
#: It also has this many values for each parameter value, so that no full covariance is singular.
_VALUES_PER_PARAMETER = 3
#: The size of a sample of sequences. Steps are correlated, so it is twice that of independent rows.
_SAMPLE_STEP_COUNT = 1 << 16
#: Stationary sequences are sampled in windows of this length, which gives 256 of them.
_WINDOW_STEP_COUNT = 256
#: A unit with this fraction of the total weight is always sampled.
_FREQUENT_FRACTION = 1 / 1024
#: In a small sample that fraction is raised to the weight of this many of its units.
_MIN_FREQUENT_UNIT_COUNT = 4
#: The weight of a unit that was sampled by chance is capped at this many times a frequent unit's.
_WEIGHT_CAP_FACTOR = 4
#: About this many units of each label are sampled, however rare the label is.
_UNITS_PER_LABEL = 256
#: Partial results merge their duplicates above this multiple of the expected number of units.
_SAMPLE_MERGE_FACTOR = 3
#: The same when all units are collected. Merging less often is faster, and takes more memory.
_COLLECTION_MERGE_FACTOR = 8


class ModelSize(NamedTuple):
    """The components of a model with latent classes, and the values of all their parameters."""

    component_count: int
    value_count: int


#: The size of a model for which the usual sample suffices.
SMALL_MODEL = ModelSize(component_count=0, value_count=0)


def draw_sample(
    backend: Backend,
    statistics: RowStatistics,
    feature_names: list[str],
    sequences: SequenceSpec | None,
    model_size: ModelSize,
) -> Sample:
    """Return a sample that suits `model_size`, of the data whose statistics are `statistics`."""
    if sequences is not None and statistics.row_count > _SAMPLE_STEP_COUNT:
        return _sample_windows(backend, statistics, feature_names, sequences)
    width = -(-statistics.value_count // statistics.unit_count)
    affordable_count = _MAX_SAMPLE_VALUES * statistics.unit_count // statistics.value_count
    usual_count = min(SAMPLE_ROW_COUNT, max(affordable_count, _MIN_SAMPLE_ROW_COUNT))
    required_count = model_size.component_count * count_rows_per_component(width)
    required_count += _VALUES_PER_PARAMETER * model_size.value_count // len(feature_names)
    unit_count = max(usual_count, min(required_count, MAX_GROWN_SAMPLE_VALUES // width))
    return _sample_units(backend, statistics, feature_names, unit_count)


def collect_distinct_units(backend: Backend, unit_count: int, distinct_count: float) -> Block:
    """Return every distinct unit once, with the total weight of its duplicates."""
    task = _SamplingTask(fraction=1.0, max_count=int(_COLLECTION_MERGE_FACTOR * distinct_count))
    result_bytes = int(8 * backend.value_count * distinct_count / unit_count)
    units = backend.aggregate(task, result_bytes).merge_duplicates()
    return units.block[np.argsort(units.keys)].sort_by_missing_pattern()


def _sample_windows(
    backend: Backend, statistics: RowStatistics, feature_names: list[str], sequences: SequenceSpec
) -> Sample:
    """Return a sample of windows from sequences that are too many or too long for the driver."""
    extract = functools.partial(_extract_sample_windows, is_stationary=sequences.is_stationary)
    windows = ReweightedBackend(backend, extract)
    window_statistics = windows.aggregate(compute_row_statistics, ROW_STATISTICS_BYTES)
    unit_count = _SAMPLE_STEP_COUNT * window_statistics.unit_count // window_statistics.row_count
    sample = _sample_units(windows, window_statistics, feature_names, unit_count)
    are_sequences_intact = window_statistics.checksum == statistics.checksum
    return replace(sample, is_complete=sample.is_complete and are_sequences_intact)


def _extract_sample_windows(block: Block, is_stationary: bool) -> Block:
    """Return, as whole sequences, all windows if `is_stationary` and else the first segments."""
    if not is_stationary:
        block = block[np.flatnonzero(block.values[IS_FIRST])]
    steps = get_entries(block)
    max_length = _WINDOW_STEP_COUNT if is_stationary else MAX_SEGMENT_STEPS
    offsets, unit_indices = split_runs(steps.offsets, max_length)
    weights = block.weights[unit_indices]
    return build_whole_sequences(steps.values, np.diff(offsets), weights, block.has_missing)


def _sample_units(
    backend: Backend, statistics: RowStatistics, feature_names: list[str], unit_count: int
) -> Sample:
    """Return a sample of about `unit_count` distinct units."""
    if statistics.unit_count <= unit_count:
        fraction = 1.0
    else:
        fraction = min(unit_count / statistics.distinct_count, 1.0)
    frequent_fraction = max(_FREQUENT_FRACTION, _MIN_FREQUENT_UNIT_COUNT / unit_count)
    label_counts = statistics.label_counts.items()
    task = _SamplingTask(
        fraction=fraction,
        max_count=_SAMPLE_MERGE_FACTOR * unit_count,
        label_fractions={label: _UNITS_PER_LABEL / count for label, count in label_counts},
        frequent_keys=statistics.find_frequent_keys(frequent_fraction),
    )
    units = backend.aggregate(task, 8 * unit_count).merge_duplicates()
    rows = units.block
    if fraction < 1:
        is_random = task.select_randomly(units.block, units.keys)
        frequent_weight = statistics.unit_weight * frequent_fraction
        rows = _rescale_weights(rows, is_random, fraction, frequent_weight)
    rows = _sort_by_value(rows).sort_by_missing_pattern()
    return Sample(rows, feature_names, is_complete=fraction == 1, fraction=fraction)


def _rescale_weights(
    rows: Block, is_random: Mask, fraction: float, frequent_weight: float
) -> Block:
    """Return the frequent and the randomly selected rows, weighted as a `fraction` of the data."""
    is_frequent = rows.weights >= frequent_weight
    # A duplicated row that was selected by chance must not dominate the sample.
    cap = max(_WEIGHT_CAP_FACTOR * frequent_weight * fraction, float(np.median(rows.weights)))
    weights = np.where(is_frequent, rows.weights * fraction, np.minimum(rows.weights, cap))
    is_kept = is_frequent | is_random
    rows = rows.with_weights(weights)
    return rows if is_kept.all() else rows[np.flatnonzero(is_kept)]


def _sort_by_value(rows: Block) -> Block:
    """Return the rows in lexicographic order, which does not depend on the units of measurement."""
    order = np.argsort(rows.values[0])
    if (np.diff(rows.values[0, order]) > 0).all():
        return rows[order]
    hash_key = [hash_rows(rows)] if isinstance(rows, RaggedBlock) else []
    label_key = [] if rows.labels is None else [rows.labels]
    return rows[np.lexsort([*hash_key, *label_key, *rows.values[::-1]])]


@dataclass(frozen=True)
class _KeyedUnits:
    block: Block
    keys: Keys


@dataclass(frozen=True)
class _CollectedUnits:
    """Units from several blocks. Addition merges duplicates if there are over `max_count` units."""

    parts: list[_KeyedUnits]
    max_count: int

    def __add__(self, other: _CollectedUnits) -> _CollectedUnits:
        parts = self.parts + other.parts
        if sum(len(part.keys) for part in parts) > self.max_count:
            parts = [_merge_duplicates(parts)]
        return _CollectedUnits(parts, self.max_count)

    def merge_duplicates(self) -> _KeyedUnits:
        return _merge_duplicates(self.parts)


def _merge_duplicates(parts: list[_KeyedUnits]) -> _KeyedUnits:
    """Return the first unit with each key, with the total weight of that key."""
    keys = np.concatenate([part.keys for part in parts])
    weights = np.concatenate([part.block.weights for part in parts])
    first_indices, total_weights = sum_weights_by_key(keys, weights)
    starts = compute_offsets(np.array([len(part.keys) for part in parts]))[:-1]
    indices_by_part = np.split(first_indices, np.searchsorted(first_indices, starts[1:]))
    blocks = [
        part.block if len(indices) == len(part.keys) else part.block[indices - start]
        for part, indices, start in zip(parts, indices_by_part, starts, strict=True)
    ]
    block = concatenate_blocks(blocks) if len(blocks) > 1 else blocks[0]
    return _KeyedUnits(block.with_weights(total_weights), keys[first_indices])


@dataclass(frozen=True)
class _SamplingTask:
    """Selects a `fraction` of all keys, a larger one of each rare label's, and `frequent_keys`."""

    fraction: float
    max_count: int
    label_fractions: dict[float, float] = field(default_factory=dict)
    frequent_keys: Keys = field(default_factory=lambda: np.empty(0, np.uint64))

    def __call__(self, block: Block) -> _CollectedUnits:
        keys = hash_rows(block)
        if self.fraction < 1:
            is_selected = self.select_randomly(block, keys)
            if len(self.frequent_keys):
                is_selected |= np.isin(keys, self.frequent_keys)
            block = block[np.flatnonzero(is_selected)]
            keys = keys[is_selected]
        return _CollectedUnits([_merge_duplicates([_KeyedUnits(block, keys)])], self.max_count)

    def select_randomly(self, block: Block, keys: Keys) -> Mask:
        draws = to_uniforms(keys)
        is_selected = draws < self.fraction
        for label, label_fraction in self.label_fractions.items():
            is_selected |= (block.labels == label) & (draws < label_fraction)
        return is_selected
