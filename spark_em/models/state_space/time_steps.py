"""The conversion of elapsed times to steps, including the empty steps of gaps in time."""

import math
from dataclasses import dataclass

import numpy as np

from spark_em.core.arrays import Array, Integers
from spark_em.core.blocks import Block, get_entries
from spark_em.core.errors import DataError
from spark_em.core.sequences import IS_FIRST

#: The limit on the float64 values (1 GiB) in the smoother's arrays, which include empty steps.
MAX_SMOOTHER_VALUES = 1 << 27
#: An elapsed time may differ from a multiple of the step by this fraction of a step.
_JITTER_TOLERANCE = 0.02
#: Times up to this multiple of the shortest are one step: 1.02 / 0.98, rounded up.
_SINGLE_STEP_RATIO = 1.05
#: The inferred step is rounded to this many digits, so that the order of summation has no effect.
_STEP_DIGITS = 10


def count_steps(elapsed_times: Array, time_step: float) -> Integers:
    """Return the number of steps in each elapsed time, or raise a DataError if it is fractional."""
    ratios = elapsed_times / time_step
    counts = np.rint(ratios)
    is_shorter_than_step = (counts == 0) & (elapsed_times > 0)
    is_fractional = (np.abs(ratios - counts) > _JITTER_TOLERANCE) | is_shorter_than_step
    if is_fractional.any():
        raise DataError(
            f"two rows are {elapsed_times[is_fractional][0]:.9g} apart in time, which is not a "
            f"whole number of steps of {time_step:.9g}; set step=, or order the rows by a column "
            "of step numbers"
        )
    return np.minimum(counts, MAX_SMOOTHER_VALUES).astype(np.int64)


@dataclass(frozen=True)
class TimeSpacing:
    """Additive statistics of the times between consecutive rows.

    Attributes:
        sequence_weight: The total weight of the sequences.
        interval_count: The number of pairs of consecutive rows.
        min_interval: The shortest time between two rows.
        single_step_sum, single_step_count: Of the intervals that equal it up to jitter.
    """

    sequence_weight: float
    interval_count: int
    min_interval: float
    single_step_sum: float
    single_step_count: int

    def __add__(self, other: TimeSpacing) -> TimeSpacing:
        min_interval = min(self.min_interval, other.min_interval)
        limit = _SINGLE_STEP_RATIO * min_interval
        parts = [part for part in (self, other) if part.min_interval < limit]
        return TimeSpacing(
            sequence_weight=self.sequence_weight + other.sequence_weight,
            interval_count=self.interval_count + other.interval_count,
            min_interval=min_interval,
            single_step_sum=sum(part.single_step_sum for part in parts),
            single_step_count=sum(part.single_step_count for part in parts),
        )

    @property
    def time_step(self) -> float:
        """The mean of the shortest intervals."""
        return float(f"{self.single_step_sum / self.single_step_count:.{_STEP_DIGITS}g}")


def measure_time_spacing(block: Block) -> TimeSpacing:
    elapsed_times = get_entries(block).values[-1]
    intervals = elapsed_times[elapsed_times > 0]
    min_interval = intervals.min(initial=math.inf)
    single_steps = intervals[intervals < _SINGLE_STEP_RATIO * min_interval]
    return TimeSpacing(
        sequence_weight=block.values[IS_FIRST] @ block.weights,
        interval_count=len(intervals),
        min_interval=min_interval,
        single_step_sum=single_steps.sum(),
        single_step_count=len(single_steps),
    )
