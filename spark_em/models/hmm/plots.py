"""The figure of a hidden Markov model: a sequence, colored by its decoded states."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from spark_em.core.capabilities import PlotRequest
from spark_em.core.model import BoundModel
from spark_em.report import plots


def plot_states(model: BoundModel, request: PlotRequest) -> Figure | None:
    """Return the figure, or None if there is no sample to decode."""
    return plots.build_time_series_figure(model, request, ["prediction"], _draw_states)


def _draw_states(axes: Axes, series: plots.TimeSeries) -> None:
    axes.plot(series.times, series.values, color="0.8", linewidth=0.8)
    path = series.scores["prediction"]
    for state in np.unique(path):
        is_in_state = path == state
        axes.plot(
            series.times[is_in_state],
            series.values[is_in_state],
            ".",
            color=plots.colour(state),
            label=f"state {state}",
        )
