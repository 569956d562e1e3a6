"""Third-order moment tensors and their decomposition."""

import numpy as np

from spark_em.core.arrays import Array

#: Random starts for each component. More are likelier to find the largest eigenvalue first.
_START_COUNT = 12
#: Power iterations converge quadratically without noise; the rest are for noisy tensors.
_ITERATION_COUNT = 40
#: Avoids division by zero for a zero tensor, and its square is still a normal number.
_MIN_NORM = 1e-100


def sum_triple_products(first: Array, second: Array, third: Array) -> Array:
    """Return Σ_t first[:, t] ⊗ second[:, t] ⊗ third[:, t]."""
    return np.array([(second * row) @ third.T for row in first])


def symmetrize_tensor(tensor: Array) -> Array:
    """Return the mean of `tensor` over the six permutations of its axes."""
    cyclic_sum = tensor + tensor.transpose(1, 2, 0) + tensor.transpose(2, 0, 1)
    return (cyclic_sum + cyclic_sum.transpose(0, 2, 1)) / 6


def decompose_whitened_tensor(tensor: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return proportions w and points z (k, k) with tensor = Σ w z⊗z⊗z, given Σ w z zᵀ = I.

    This is the robust tensor power method of Anandkumar, Ge, Hsu, Kakade and Telgarsky (2014).
    """
    residual = symmetrize_tensor(tensor)
    points = []
    for _ in range(len(tensor)):
        eigenvalue, axis = _find_leading_eigenpair(residual, rng)
        residual = residual - eigenvalue * np.einsum("a,b,c", axis, axis, axis)
        points.append(eigenvalue * axis)
    proportions = 1 / np.maximum(np.square(points).sum(axis=1), 1)
    return proportions / proportions.sum(), np.array(points)


def _find_leading_eigenpair(tensor: Array, rng: np.random.Generator) -> tuple[float, Array]:
    axes = rng.normal(size=(_START_COUNT, len(tensor)))
    for _ in range(_ITERATION_COUNT):
        images = np.einsum("abt,tb->ta", tensor @ axes.T, axes)
        norms = np.maximum(np.linalg.norm(images, axis=1), _MIN_NORM)
        axes = images / norms[:, None]
    return norms.max(), axes[norms.argmax()]
