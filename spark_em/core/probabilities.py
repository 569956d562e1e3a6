"""Arithmetic on probabilities that may be exactly zero."""

import math
from collections.abc import Sequence

import numpy as np

from spark_em.core.arrays import Array, Mask

#: A floor for divisors and logarithms: near the smallest normal float64, with a finite reciprocal.
TINY = 1e-300
#: log(0) where it is multiplied by a count or cancels in a difference, so it must stay small.
LOG_TINY = math.log(TINY)
#: log(0) where it must lose to every log density. Sums of 10¹² such terms are still finite.
LOG_IMPOSSIBLE = -1e295
#: A lower objective has a term of `LOG_IMPOSSIBLE`, even if its weight is tiny.
MIN_POSSIBLE_OBJECTIVE = -1e280

#: M steps keep rates and probabilities above this, since EM cannot leave an exact zero.
MIN_PROBABILITY = 1e-12
#: Smoothing gives each outcome at least this many rows, so that EM on the full data can raise it.
PSEUDO_COUNT = 0.1
#: A smaller total weight is underflow, not evidence.
MIN_TOTAL_WEIGHT = 1e-200


def compute_log(values: Array, log_zero: float = LOG_TINY) -> Array:
    """Return the logarithms of `values`, with `log_zero` wherever a value is not positive."""
    logs = np.empty(np.shape(values))
    logs.fill(log_zero)  # `np.full` takes twice as long on the few values of a small model.
    return np.log(values, out=logs, where=values > 0)


def divide_by_weights(totals: Array, weights: Array, default: Array | float) -> Array:
    """Return `totals / weights`, with `default` wherever the weight is negligible."""
    has_weight = weights > MIN_TOTAL_WEIGHT
    return np.where(has_weight, totals / np.maximum(weights, MIN_TOTAL_WEIGHT), default)


def sum_groups(values: Array, group_sizes: Sequence[int] = ()) -> Array:
    """Return each element's group total, in a shape that broadcasts with `values`.

    Groups are consecutive runs of the last axis. By default the whole axis is one group.
    """
    if len(group_sizes) <= 1:
        return values.sum(axis=-1, keepdims=True)
    sizes = np.array(group_sizes)
    return np.add.reduceat(values, sizes.cumsum() - sizes, axis=-1).repeat(sizes, axis=-1)


def floor_probabilities(
    probabilities: Array,
    floor: Array | float,
    group_sizes: Sequence[int] = (),
    support: Mask | None = None,
) -> Array:
    """Raise `probabilities` to `floor`, zero those outside `support`, and normalize each group."""
    floored = np.maximum(probabilities, floor)
    if support is not None:
        floored = np.where(support, floored, 0.0)
    return floored / sum_groups(floored, group_sizes)
