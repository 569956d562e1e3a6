"""Twenty red and twenty blue points whose colours have been lost: twenty textbook iterations."""

import warnings

import numpy as np

import spark_em as em

np.random.seed(110)
points = np.concatenate([np.random.normal(3, 0.8, 20), np.random.normal(7, 2, 20)])
START = {"means": [1.1, 9], "covariances": [2**2, 1.7**2]}
EQUAL_WEIGHTS = {"weights": [0.5, 0.5]}

if __name__ == "__main__":
    warnings.simplefilter("ignore", em.ConvergenceWarning)  # It stops after twenty steps.
    fit = em.fit(
        em.GaussianMixture(k=2),
        points,
        start=START,
        fixed=EQUAL_WEIGHTS,
        algorithm=em.PlainEM(),
        max_passes=20,
        tol=0,
    )
    means = fit.params.means.ravel()
    deviations = np.sqrt(fit.params.covariances.ravel())
    for colour, mean, deviation in zip(["red", "blue"], means, deviations, strict=True):
        print(f"{colour}: mean {mean:.3f}, standard deviation {deviation:.3f}")
