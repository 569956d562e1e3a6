"""Clusters of unequal variance: k-means splits halfway between centres, and a mixture does not."""

from pathlib import Path

import numpy as np
from matplotlib import pyplot
from scipy.cluster.vq import kmeans2

import spark_em as em
from spark_em.report.plots import colour, draw_ellipses

rng = np.random.default_rng(0)
truth = np.repeat([0, 1, 2], [200, 800, 200])
centres = np.array([[-2.6, 2.8], [0, 0], [2.6, 2.8]])
deviations = np.array([0.35, 1.2, 0.35])
rows = centres[truth] + deviations[truth, None] * rng.normal(size=(len(truth), 2))

fit = em.fit(em.GaussianMixture(k=3), rows)
groups = {
    "k-means": kmeans2(rows, centres, minit="matrix")[1],
    "Gaussian mixture": fit.predict(rows),
}

figure, (left, right) = pyplot.subplots(
    1, 2, figsize=(10, 4.6), sharex=True, sharey=True, layout="constrained"
)
left.scatter(*rows.T, s=5, c=colour(groups["k-means"]), alpha=0.5, linewidths=0)
draw_ellipses(right, fit.params, [0, 1], rows.T, groups["Gaussian mixture"])
for axes, (method, predictions) in zip((left, right), groups.items(), strict=True):
    axes.set_title(f"{method}: {np.mean(predictions != truth):.1%} misclassified")
    print(axes.get_title())
Path("output").mkdir(exist_ok=True)
figure.savefig("output/beside_k_means.png", dpi=90)
