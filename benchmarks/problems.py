"""Random Gaussian mixtures.

oneDAL's environment imports this file, so it must need only NumPy and run on Python 3.12.
"""

from dataclasses import dataclass

import numpy as np

# The typical distance between two means, in standard deviations.
OVERLAPPING = 2.0
TOUCHING = 3.0
MODERATE = 4.0
SEPARATED = 10.0


@dataclass(frozen=True)
class SyntheticMixture:
    weights: np.ndarray
    means: np.ndarray
    covariances: np.ndarray

    def draw_rows(self, row_count: int, seed: int = 0) -> np.ndarray:
        rng = np.random.default_rng(seed)
        labels = rng.choice(len(self.weights), row_count, p=self.weights)
        rows = rng.standard_normal((row_count, self.means.shape[1]))
        for j, root in enumerate(np.linalg.cholesky(self.covariances)):
            rows[labels == j] = rows[labels == j] @ root.T + self.means[j]
        return rows

    def build_start(self) -> dict[str, np.ndarray]:
        """Return parameters near the true ones, but far enough that no timed iteration is idle."""
        return {
            "weights": self.weights,
            "means": 1.1 * self.means,
            "covariances": 1.2 * self.covariances,
        }


def generate_mixture(d: int, k: int, distance: float, seed: int = 0) -> SyntheticMixture:
    """Return a mixture of k components in d dimensions, with means about `distance` apart."""
    rng = np.random.default_rng([d, k, seed])
    # In few dimensions, k means need a larger volume to keep that distance.
    means = rng.normal(size=(k, d)) * distance / np.sqrt(2 * d) * k ** (1 / d) / 2 ** (1 / d)
    axes = np.linalg.qr(rng.normal(size=(k, d, d)))[0] * rng.uniform(0.6, 1.4, (k, 1, d))
    return SyntheticMixture(rng.dirichlet(np.full(k, 10.0)), means, axes @ axes.swapaxes(1, 2))
