"""The subset of the data that the driver holds."""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np

from spark_em.core.blocks import Block
from spark_em.core.sequences import SEQUENCE_KEY, SequenceBlock

#: A subsample keeps about this many rows of each label, so that a rare one still has a component.
_MIN_ROWS_PER_LABEL = 32
#: Fewer sequences say too little about the initial state.
_MIN_SEQUENCE_COUNT = 8
#: Iterations for the sampling interval. Each removes the rows that are certain to be selected.
_INTERVAL_ITERATIONS = 8
#: An irrational offset, so that rounding never decides which of two rows is selected.
_SAMPLING_OFFSET = math.sqrt(0.5)
#: A search needs this many rows for an average component, so that one of a tenth the size shows.
_ROWS_PER_COMPONENT = 256
#: It needs a further row for this many values of a row, since noise grows with their number.
_VALUES_PER_FURTHER_ROW = 4


def count_rows_per_component(width: int) -> int:
    """Return the number of rows that a search needs for each component, of `width` values."""
    return _ROWS_PER_COMPONENT + width // _VALUES_PER_FURTHER_ROW


@dataclass(frozen=True, eq=False)
class Sample:
    """Distinct rows on the driver, selected and ordered by their content alone.

    Attributes:
        rows: An `em.Block`. A row's weight includes that of its duplicates.
        feature_names: A name for each value of a row.
        is_complete: Whether it holds every distinct row of the data, at its full weight.
        fraction: The probability with which a distinct row was selected.
    """

    rows: Block
    feature_names: list[str]
    is_complete: bool
    fraction: float = 1.0

    @functools.cached_property
    def total_weight(self) -> float:
        return float(self.rows.flatten_steps().weights.sum())

    @functools.cached_property
    def row_count(self) -> int:
        """The number of rows or, for sequences, of steps."""
        return len(self.rows.flatten_steps())

    @functools.cached_property
    def typical_weight(self) -> float:
        """The median weight. Thresholds in rows or nats scale with it, so its unit cancels."""
        return float(np.sort(self.rows.weights)[(len(self.rows) - 1) // 2])

    def flatten_steps(self) -> Sample:
        """Return the sample with the steps of its sequences as independent rows."""
        return replace(self, rows=self.rows.flatten_steps(len(self.feature_names)))

    def select_subsample(self, row_count: int) -> Sample:
        """Return about `row_count` rows, by systematic sampling in proportion to weight."""
        target_count = row_count
        if isinstance(self.rows, SequenceBlock):
            if self.rows.values[SEQUENCE_KEY].any():
                return self  # The segments of a sequence cannot be separated.
            target_count = max(row_count * len(self.rows) // self.row_count, _MIN_SEQUENCE_COUNT)
        if len(self.rows) <= target_count:
            return self

        weights = self.rows.weights
        interval = weights.sum() / target_count
        for _ in range(_INTERVAL_ITERATIONS):
            is_certain = weights >= interval
            interval = weights[~is_certain].sum() / max(target_count - int(is_certain.sum()), 1)
        probabilities = np.minimum(weights / interval, 1.0)
        if (labels := self.rows.labels) is not None:
            for label in np.unique(labels[~np.isnan(labels)]):
                has_label = labels == label
                floor = min(_MIN_ROWS_PER_LABEL / has_label.sum(), 1)
                probabilities[has_label] = np.maximum(probabilities[has_label], floor)

        cumulative = np.floor(np.cumsum(probabilities) + _SAMPLING_OFFSET)
        selected = np.flatnonzero(np.diff(cumulative, prepend=0))
        new_weights = np.maximum(weights[selected] / interval, 1.0) * self.typical_weight
        rows = self.rows[selected].with_weights(new_weights)
        fraction = self.fraction * len(rows) / len(self.rows)
        return replace(self, rows=rows, is_complete=False, fraction=fraction)
