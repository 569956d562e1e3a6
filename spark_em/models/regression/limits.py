"""The limits of a response, and the scale on which the response is modeled."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from spark_em.core.arrays import Array
from spark_em.core.blocks import Block
from spark_em.core.errors import SettingError
from spark_em.core.probabilities import compute_log
from spark_em.core.validation import ValidationErrors

#: A number, the name of a column, or None for no limit.
type Limit = float | str | None

#: A bound that lies this many widths beyond the range of the responses stands for no bound.
_REMOTE_BOUND_FACTOR = 1000

POSITIVE_HINT = "with log=True it must be above 0"


def validate_limit(name: str, value: object, unbounded_value: float) -> Limit:
    """Return `value` as a limit. `unbounded_value` is the infinity that means no limit."""
    if isinstance(value, str | None):
        return value
    if isinstance(value, numbers.Real):
        if math.isfinite(value):
            return float(value)
        if value == unbounded_value:
            return None
    raise SettingError(f"{name} must be a number or a column's name; got {value!r:.80}")


def find_informative_range(bounds: Array) -> tuple[float, float]:
    """Return the range outside which a bound, such as 1e30, stands for no bound.

    It is centered on the smallest upper and the largest lower of `bounds` (2, n), which such
    numbers do not affect.
    """
    extremes = np.array([np.fmin.reduce(bounds[1]), np.fmax.reduce(bounds[0])])
    magnitude = np.abs(extremes).max()
    if not magnitude > 0:
        return -math.inf, math.inf
    margin = _REMOTE_BOUND_FACTOR * (np.ptp(extremes) or magnitude)
    return extremes.min() - margin, extremes.max() + margin


@dataclass(frozen=True, eq=False)
class ResponseLimits:
    """The two limits, bound to a table.

    Attributes:
        value_indices: For each column that holds a limit, its index among a row's values.
        is_logarithmic: Whether the model's scale is the logarithm of the data's.
    """

    lower: Limit
    upper: Limit
    value_indices: Mapping[str, int]
    is_logarithmic: bool

    def read_limits(self, values: Array) -> Array:
        """Return each row's limits (2, n) on the data's scale, with NaN for no limit."""
        limits = np.empty((2, values.shape[1]))
        for index, limit in enumerate((self.lower, self.upper)):
            if isinstance(limit, str):
                limits[index] = values[self.value_indices[limit]]
            else:
                limits[index] = np.nan if limit is None else limit
        return limits

    def clip_responses(self, responses: Array, values: Array) -> Array:
        """Return `responses`, on the data's scale, clipped to the limits of the rows `values`."""
        lower, upper = self.read_limits(values)
        return np.fmin(np.fmax(responses, lower), upper)

    def to_model_scale(self, values: Array) -> Array:
        """Convert responses or limits. On the log scale, a lower limit of 0 becomes no limit."""
        return compute_log(values, np.nan) if self.is_logarithmic else values

    def to_data_scale(self, values: Array) -> Array:
        return np.exp(values) if self.is_logarithmic else values

    def check(self, block: Block, errors: ValidationErrors) -> None:
        """Record the invalid limits in columns. The settings validate those that are numbers."""
        lower, upper = self.read_limits(block.values)[:, None]
        if isinstance(self.lower, str):
            hint = "it is above the upper limit of its row"
            errors.add_invalid_values([self.lower], lower, lower > upper, hint)
        elif isinstance(self.upper, str):
            hint = "it is below the lower limit of its row"
            errors.add_invalid_values([self.upper], upper, lower > upper, hint)
        if self.is_logarithmic and isinstance(self.lower, str):
            errors.add_invalid_values([self.lower], lower, lower < 0, POSITIVE_HINT)
        if self.is_logarithmic and isinstance(self.upper, str):
            errors.add_invalid_values([self.upper], upper, upper <= 0, POSITIVE_HINT)
