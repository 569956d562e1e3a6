"""Estimates of the gain that remains, by extrapolating the gains so far."""

import math

from spark_em.optimizers.problem import Point

#: Gains that vary from step to step are compared in two consecutive windows of this length.
_WINDOW_LENGTH = 4
#: The rate of such gains is noisy, so the extrapolation is multiplied by this safety factor.
_SAFETY_FACTOR = 10


def append_gain(recent_gains: tuple[float, ...], gain: float) -> tuple[float, ...]:
    """Return the last gains, as many as `extrapolate_uneven_gains` reads."""
    return (*recent_gains, gain)[-2 * _WINDOW_LENGTH :]


def extrapolate_gains(previous_gain: float, gain: float, point: Point) -> float:
    """Return the sum of all later gains if they shrink geometrically, but at least `gain`."""
    if gain <= point.rounding_error:
        return 0.0
    if not gain < previous_gain < math.inf:
        return math.inf
    return gain * max(gain / (previous_gain - gain), 1.0)


def extrapolate_uneven_gains(recent_gains: tuple[float, ...], point: Point) -> float:
    """Apply `extrapolate_gains` to the totals of the last two windows of `recent_gains`."""
    if len(recent_gains) < 2 * _WINDOW_LENGTH:
        return math.inf
    previous_total = sum(recent_gains[-2 * _WINDOW_LENGTH : -_WINDOW_LENGTH])
    last_total = sum(recent_gains[-_WINDOW_LENGTH:])
    return _SAFETY_FACTOR * extrapolate_gains(previous_total, last_total, point)
