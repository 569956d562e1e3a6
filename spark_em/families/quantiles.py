"""Inverse transforms, which turn uniform draws in (0, 1) into draws of other distributions."""

import numpy as np

from spark_em.core.arrays import Array

#: The bits in the fraction of a float64, so the midpoints of 2⁵² intervals are exact.
_FRACTION_BITS = 52


def draw_open_uniforms(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Return uniform draws that are never 0 or 1, where an inverse CDF may be infinite."""
    return (rng.integers(0, 1 << _FRACTION_BITS, shape) + 0.5) * 2.0**-_FRACTION_BITS


def exponential_from_uniform(uniforms: Array, rate: float | Array = 1.0) -> Array:
    """Return exponential draws, -ln(U) / `rate`."""
    return -np.log(uniforms) / rate


def laplace_from_uniform(uniforms: Array) -> Array:
    """Return standard Laplace draws: ln(2U) for U below ½, and -ln(2(1 - U)) above."""
    return np.where(uniforms < 0.5, np.log(2 * uniforms), -np.log(2 * (1 - uniforms)))
