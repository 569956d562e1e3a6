"""Animate the convergence of plain EM on the two colours and on Old Faithful."""

import warnings
from pathlib import Path

import numpy as np
from matplotlib import animation, pyplot
from two_colours import EQUAL_WEIGHTS, START, points

import spark_em as em
from spark_em.report.plots import draw_densities, draw_ellipses, draw_history

faithful = np.loadtxt(Path(__file__).parent / "data" / "faithful.csv", delimiter=",", skiprows=1)
POOR_START = {
    "weights": [0.5, 0.5],
    "means": [[2, 80], [4.5, 62]],
    "covariances": np.diag([1, 150]),
}


def save_animation(name, rows, step_count, draw, **options):
    warnings.simplefilter("ignore", em.ConvergenceWarning)  # Each frame stops early.
    fits = [
        em.fit(
            em.GaussianMixture(2), rows, algorithm=em.PlainEM(), max_passes=step, tol=0, **options
        )
        for step in range(1, step_count + 1)
    ]
    likelihoods = np.array([fit.log_likelihood for fit in fits])
    figure, (left, right) = pyplot.subplots(1, 2, figsize=(9, 3.6), layout="constrained")

    def draw_frame(index):
        left.clear()
        right.clear()
        draw(left, fits[index])
        left.set_title(f"after iteration {index + 1}")
        draw_history(right, likelihoods[: index + 1])
        margin = 0.05 * np.ptp(likelihoods)
        right.set(
            xlim=(0, step_count + 1), ylim=(likelihoods[0] - margin, likelihoods[-1] + margin)
        )

    Path("output").mkdir(exist_ok=True)
    movie = animation.FuncAnimation(figure, draw_frame, step_count)
    movie.save(f"output/{name}.gif", animation.PillowWriter(fps=4), dpi=70)
    print(f"output/{name}.gif ends at log-likelihood {likelihoods[-1]:.3f}")


def draw_colours(axes, fit):
    draw_densities(axes, fit.params, 0, points, np.ones(len(points)))
    axes.set(xlim=(-1, 14), ylim=(0, 0.35))


def draw_geyser(axes, fit):
    draw_ellipses(axes, fit.params, [0, 1], faithful.T, fit.predict(faithful))
    axes.set(xlim=(0.5, 6.5), ylim=(35, 105), xlabel="eruption, minutes", ylabel="waiting, minutes")


save_animation("two_colours", points, 10, draw_colours, start=START, fixed=EQUAL_WEIGHTS)
save_animation("old_faithful", faithful, 24, draw_geyser, start=POOR_START)
