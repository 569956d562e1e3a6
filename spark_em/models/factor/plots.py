"""The figure of a factor model: its standardized loadings."""

import numpy as np
from matplotlib.figure import Figure

from spark_em.core.capabilities import PlotRequest
from spark_em.models.factor.space import to_gaussian_params
from spark_em.report import plots


def plot_loadings(request: PlotRequest) -> Figure:
    """Return a heat map of the correlation of each column with each factor."""
    figure, axes = plots.create_figure_with_history(request.history)
    variances = to_gaussian_params(request.params).covariances[0].diagonal()
    correlations = request.params.loadings / np.sqrt(variances)[:, None]
    image = axes.imshow(correlations, "RdBu_r", vmin=-1, vmax=1, aspect="auto")
    figure.colorbar(image, label="standardized loading")
    axes.set(xlabel="factor", ylabel="column")
    plots.set_tick_labels(axes.xaxis, [str(index) for index in range(correlations.shape[1])])
    plots.set_tick_labels(axes.yaxis, request.layout.feature_names)
    return figure
