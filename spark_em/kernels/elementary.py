"""`exp` and `log` for vectors, accurate to about one ulp."""

import math

from spark_em.kernels import simd
from spark_em.kernels.jit import compile_inline
from spark_em.kernels.simd import EXPONENT_BIAS, MANTISSA_BITS, Vector

#: ln 2 in two parts. The high part has few bits, so its product with an exponent is exact.
_LN2_HIGH = 0.693145751953125
_LN2_LOW = 1.4286068203094173e-06
#: Adding this to a smaller number rounds it to an integer, which the lowest bits then hold.
_INTEGER_SHIFT = 2.0**MANTISSA_BITS
_BIASED_SHIFT = _INTEGER_SHIFT + EXPONENT_BIAS
#: Taylor coefficients of (exp(r) - 1) / r. Twelve reach float64 precision for |r| ≤ ln 2 / 2.
_EXP_SERIES = tuple(1 / math.factorial(power) for power in range(1, 13))
#: Coefficients of 2 atanh(s) / s in s². Ten reach float64 precision for |s| ≤ 0.172.
_ATANH_SERIES = tuple(2 / power for power in range(1, 20, 2))


@compile_inline
def _evaluate_cubic(c: tuple[float, ...], start: int, x: Vector, square: Vector) -> Vector:
    """Return the cubic in x with the coefficients c[start : start + 4], given x²."""
    return (x * c[start + 1] + c[start]) + square * (x * c[start + 3] + c[start + 2])


@compile_inline
def _evaluate_polynomial(c: tuple[float, ...], x: Vector) -> Vector:
    """Return Σ c[i] xⁱ for ten or twelve coefficients c.

    This is Estrin's scheme. Horner's is one dependency chain, which leaves the pipeline idle.
    """
    square = x * x
    fourth = square * square
    leading = _evaluate_cubic(c, len(c) - 4, x, square) if len(c) == 12 else x * c[9] + c[8]
    upper = leading * fourth + _evaluate_cubic(c, 4, x, square)
    return upper * fourth + _evaluate_cubic(c, 0, x, square)


@compile_inline
def exp(x: Vector) -> Vector:
    """Return exp(x) = 2ⁿ exp(r) with |r| ≤ ln 2 / 2, for -700 ≤ x ≤ 0."""
    biased = x * (1 / math.log(2)) + _BIASED_SHIFT
    n = biased - _BIASED_SHIFT
    r = x - n * _LN2_HIGH - n * _LN2_LOW
    return (r * _evaluate_polynomial(_EXP_SERIES, r) + 1.0) * simd.shift_to_exponent(biased)


@compile_inline
def log(x: Vector) -> Vector:
    """Return log(x) = n ln 2 + 2 atanh(s), s = (x - 2ⁿ) / (x + 2ⁿ), with 2ⁿ nearest to x > 0."""
    biased = simd.bitwise_or(simd.extract_exponent(x * math.sqrt(2)), _INTEGER_SHIFT)
    power = simd.shift_to_exponent(biased)
    s = (x - power) / (x + power)
    return (biased - _BIASED_SHIFT) * math.log(2) + s * _evaluate_polynomial(_ATANH_SERIES, s * s)
