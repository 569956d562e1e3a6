"""The figure of a reconstructed image."""

import numpy as np
lazy from matplotlib.figure import Figure

from spark_em.core.arrays import Array
from spark_em.report.plots import create_figure_with_history


def build_image_figure(image: Array, history: Array) -> Figure:
    """Return a figure of `image` or, if it has more than two axes, of its middle slice."""
    figure, axes = create_figure_with_history(history, size=(10.5, 4.4))
    middle_indices = tuple(size // 2 for size in image.shape[:-2])
    middle_slice = np.atleast_2d(image[middle_indices])
    figure.colorbar(axes.imshow(middle_slice, "gray", vmin=0), label="activity")
    return figure
