"""A simulated PET scan of a head with two lesions, with attenuation and scatter."""

import numpy as np

import spark_em as em

SIZE = 128
row_coordinates, column_coordinates = np.mgrid[-1 : 1 : SIZE * 1j, -1 : 1 : SIZE * 1j]


def build_ellipse_mask(x, y, width, height):
    return ((column_coordinates - x) / width) ** 2 + ((row_coordinates - y) / height) ** 2 < 1


head = build_ellipse_mask(0, 0, 0.7, 0.9)
activity = 2.0 * head - 1.5 * build_ellipse_mask(0, 0, 0.55, 0.75)
activity += 2 * build_ellipse_mask(0.25, -0.3, 0.1, 0.1) + 2 * build_ellipse_mask(
    -0.2, 0.35, 0.05, 0.05
)

system = em.parallel_beam(SIZE, angles=120)
transmission = np.exp(-system @ (0.015 * head.ravel()))
counts = np.random.default_rng(0).poisson(4 * transmission * (system @ activity.ravel()) + 5)

bins = em.detector_bins(system, counts, scatter=5, transmission=4 * transmission)
fit = em.fit(
    em.EmissionTomography((SIZE, SIZE), background="scatter", attenuation="transmission"), bins
)
error = np.linalg.norm(fit.params.image - activity) / np.linalg.norm(activity)
print(f"{counts.sum():,} counts, {fit.passes} passes, relative error {error:.1%}")
fit.plot().savefig("scan.png")
