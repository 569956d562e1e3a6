"""The associative scan of Särkkä and García-Fernández (2021) for linear Gaussian chains.

An element describes a segment as a function of the state x before it. The state after the segment
is N(A x + b, C), and its observations have a likelihood proportional to exp(ηᵀx - xᵀJx / 2). A
stack of n elements for m states is an array (n, 3m + 2, m) that holds A, C, J, b and η.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from spark_em.core.arrays import Array


class ElementParts(NamedTuple):
    """Views of A, C, J, b and η in a stack of elements."""

    transition: Array
    covariance: Array
    information_matrix: Array
    mean: Array
    information_vector: Array


def pack_elements(a: Array, c: Array, j: Array, b: Array, eta: Array) -> Array:
    """Return the stack of elements with the matrices A, C and J and the vectors b and η."""
    return np.concatenate([a, c, j, b[:, None], eta[:, None]], axis=1)


def unpack_elements(elements: Array) -> ElementParts:
    m = elements.shape[2]
    return ElementParts(
        elements[:, :m],
        elements[:, m : 2 * m],
        elements[:, 2 * m : -2],
        elements[:, -2],
        elements[:, -1],
    )


def apply_matrices(matrices: Array, vectors: Array) -> Array:
    """Return the product of each matrix with its vector."""
    return (matrices @ vectors[..., None])[..., 0]


def combine_elements(first: Array, second: Array) -> Array:
    """Return the element of each segment of `first` followed by that of `second`."""
    a1, c1, j1, b1, eta1 = unpack_elements(first)
    a2, c2, j2, b2, eta2 = unpack_elements(second)
    damping = np.linalg.inv(np.eye(first.shape[2]) + c1 @ j2)
    forward = a2 @ damping
    backward = (damping @ a1).swapaxes(1, 2)
    return pack_elements(
        forward @ a1,
        forward @ c1 @ a2.swapaxes(1, 2) + c2,
        backward @ j2 @ a1 + j1,
        apply_matrices(forward, b1 + apply_matrices(c1, eta2)) + b2,
        apply_matrices(backward, eta2 - apply_matrices(j2, b1)) + eta1,
    )


def scan_elements(
    elements: Array, combine: Callable[[Array, Array], Array] = combine_elements
) -> Array:
    """Return each element combined with all before it: about 2n operations in log n levels."""
    if len(elements) < 2:
        return elements
    prefixes = elements.copy()
    prefixes[1::2] = scan_elements(combine(elements[:-1:2], elements[1::2]), combine)
    prefixes[2::2] = combine(prefixes[1:-1:2], elements[2::2])
    return prefixes
