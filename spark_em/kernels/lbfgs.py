"""The two-loop recursion of L-BFGS, with the EM step in place of an initial inverse Hessian."""

import numpy as np

from spark_em.core.arrays import Array
from spark_em.kernels import simd
from spark_em.kernels.jit import Input, compile_inline, compile_kernel
from spark_em.kernels.simd import STRIP, load_masked


@compile_inline
def _compute_dot(first: Array, second: Array) -> float:
    products = simd.fill_strip(0.0)
    for t in range(0, len(first), STRIP):
        products += load_masked(first, (t,)) * load_masked(second, (t,))
    return simd.sum_lanes(products)


@compile_inline
def _add_multiple(target: Array, factor: float, source: Array) -> None:
    for t in range(len(target)):
        target[t] += factor * source[t]


@compile_kernel(Input(3), Input(1), Input(1))
def compute_search_direction(
    secants: Array, gradient: Array, em_step: Array
) -> tuple[Array, float]:
    """Return the quasi-Newton direction, and the largest ratio of a secant's step to EM's.

    `secants` (m, 3, p), oldest first, each hold a step s, the decrease y in the gradient over it,
    and the decrease u in the EM step. The EM step is H₀ times the gradient, so u = H₀ y, and the
    initial inverse Hessian H₀ is never formed.
    """
    residual = gradient.copy()
    direction = em_step.copy()
    curvatures = np.empty(len(secants))
    alphas = np.empty(len(secants))
    max_step_ratio = 1.0
    for i in range(len(secants) - 1, -1, -1):
        s = secants[i, 0]
        y = secants[i, 1]
        u = secants[i, 2]
        curvatures[i] = _compute_dot(s, y)
        max_step_ratio = max(max_step_ratio, curvatures[i] / _compute_dot(u, y))
        alphas[i] = _compute_dot(s, residual) / curvatures[i]
        _add_multiple(residual, -alphas[i], y)
        _add_multiple(direction, -alphas[i], u)
    for i in range(len(secants)):
        s = secants[i, 0]
        y = secants[i, 1]
        _add_multiple(direction, alphas[i] - _compute_dot(y, direction) / curvatures[i], s)
    return direction, max_step_ratio
