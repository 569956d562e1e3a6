"""The probability and the moments of a normal variable within an interval.

The closed forms subtract nearly equal numbers in a far tail and in a narrow interval. Instead the
density is integrated around its mode within the interval, by one Gauss-Legendre rule over the part
where it is not negligible. That is equally accurate everywhere, and it vectorizes.
"""

import numpy as np

from spark_em.core.arrays import Array
from spark_em.core.probabilities import TINY
from spark_em.kernels import simd
from spark_em.kernels.elementary import exp, log
from spark_em.kernels.jit import FLOAT, StridedInput, compile_kernel
from spark_em.kernels.simd import STRIP, fill_strip, load_masked, maximum, store_masked

#: The density is truncated this many nats below its mode: exp(-36) is the float64 epsilon.
_LOG_CUTOFF = 36.0
#: The order of the rule. Each node costs an `exp`; fewer lose accuracy on the widest intervals.
_NODE_COUNT = 44
#: A finite substitute for a missing or infinite bound.
_MAX_BOUND = 1e300


def _build_quadrature_rule() -> tuple[Array, Array]:
    """Return the Gauss-Legendre nodes and weights for [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(_NODE_COUNT)
    return nodes / 2 + 0.5, weights / 2


_NODES, _WEIGHTS = _build_quadrature_rule()


@compile_kernel(StridedInput(1), StridedInput(1), StridedInput(1), FLOAT)
def compute_interval_moments(lower: Array, upper: Array, means: Array, sigma: float) -> Array:
    """Return (5, n): log P(lower < y < upper), E z, and the central moments 2 to 4 of z.

    Here z = (y - mean) / sigma, conditional on the interval. A NaN bound is no bound. Where the
    bounds are equal, the first row is the log density of z.
    """
    n = len(means)
    out = np.empty((5, n))
    for t in range(0, n, STRIP):
        # Vectors have no negation or minimum: min(a, b) is 0 - maximum(0 - a, 0 - b).
        mean = load_masked(means, (t,))
        low = maximum(load_masked(lower, (t,)), -_MAX_BOUND)
        high = 0.0 - maximum(0.0 - load_masked(upper, (t,)), -_MAX_BOUND)
        mode = 0.0 - maximum(0.0 - maximum(mean, low), 0.0 - high)
        z = (mode - mean) / sigma
        # The integration variable u is the distance from the mode, in standard deviations.
        radius = 2 * _LOG_CUTOFF / (maximum(z, 0.0 - z) + simd.sqrt(z * z + 2 * _LOG_CUTOFF))
        start = maximum((low - mode) / sigma, 0.0 - radius)
        width = 0.0 - maximum((mode - high) / sigma, 0.0 - radius) - start
        mass = sum1 = sum2 = sum3 = sum4 = fill_strip(0.0)
        node_count = _NODE_COUNT if simd.sum_lanes(width) > 0 else 1
        for node in range(node_count):
            u = start + width * _NODES[node]
            term = exp(0.0 - u * (z + 0.5 * u)) * _WEIGHTS[node]
            linear_term = term * u
            quadratic_term = term * u * u
            mass += term
            sum1 += linear_term
            sum2 += quadratic_term
            sum3 += quadratic_term * u
            sum4 += quadratic_term * u * u
        m1 = sum1 / mass
        m2 = sum2 / mass
        m3 = sum3 / mass
        m4 = sum4 / mass
        log_integral = simd.select_above(width, 0.0, log(maximum(mass * width, TINY)))
        store_masked(out, (0, t), log_integral - 0.5 * z * z - 0.5 * np.log(2 * np.pi))
        store_masked(out, (1, t), z + m1)
        store_masked(out, (2, t), m2 - m1 * m1)
        store_masked(out, (3, t), m3 - m1 * (3.0 * m2 - 2.0 * m1 * m1))
        store_masked(out, (4, t), m4 - m1 * (4.0 * m3 - m1 * (6.0 * m2 - 3.0 * m1 * m1)))
    return out
