"""The figure of a fitted state-space model."""

import numpy as np
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from spark_em.core.capabilities import PlotRequest
from spark_em.core.model import BoundModel
from spark_em.report import plots

#: The 97.5% quantile of the standard normal distribution: the half width of a 95% band.
_BAND_DEVIATIONS = 1.96


def build_signal_figure(model: BoundModel, request: PlotRequest) -> Figure | None:
    """Return the observed values of one sequence, with the smoothed signal and its 95% band."""
    outputs = ("signal", "signal_variance")
    return plots.build_time_series_figure(model, request, outputs, _draw_signal)


def _draw_signal(axes: Axes, series: plots.TimeSeries) -> None:
    signal = series.scores["signal"][:, series.feature_index]
    variances = series.scores["signal_variance"][:, series.feature_index]
    half_widths = _BAND_DEVIATIONS * np.sqrt(variances)
    color = plots.colour(0)
    axes.plot(series.times, series.values, ".", color="0.4", markersize=4, label="observed")
    axes.plot(series.times, signal, color=color, label="smoothed")
    axes.fill_between(
        series.times,
        signal - half_widths,
        signal + half_widths,
        color=color,
        alpha=0.25,
        linewidth=0,
        label="95% band",
    )
