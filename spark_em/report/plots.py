"""Plot primitives, from which each model builds its figure. They need the `plot` extra."""

import math
import textwrap
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from spark_em.core.arrays import Array, Integers
from spark_em.core.blocks import Block, get_entries
from spark_em.core.capabilities import PlotRequest, Plots
from spark_em.core.errors import SettingError, SetupError
from spark_em.core.fields import Sparse
from spark_em.core.fit_record import FitRecord
from spark_em.core.layout import Layout
from spark_em.core.messages import format_names
from spark_em.core.model import BoundModel
from spark_em.core.records import Params
from spark_em.core.sample import Sample
from spark_em.core.sequences import IS_FIRST, extract_windows
from spark_em.core.settings import Json

try:
    from matplotlib import colormaps, patches, pyplot, ticker
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure
except ModuleNotFoundError:
    raise SetupError("plots need matplotlib; install it, or spark-em's `plot` extra") from None

#: More points than this overlap in a scatter plot, and hide the components' outlines.
MAX_SCATTER_POINTS = 3000
#: More steps than this cannot be told apart in a panel about 8 inches wide.
_MAX_SERIES_STEPS = 400
#: A longer legend would cover the data.
_MAX_LEGEND_ENTRIES = 12
#: More tick labels than this overlap on a vertical axis.
_MAX_LEVEL_TICKS = 30
#: A longer label, such as a formula, is wrapped and then truncated to leave room for the axes.
_LABEL_WIDTH = 24
_MAX_LABEL_LINES = 4
#: The number of colors in the "tab10" palette. Further lines differ by style.
_PALETTE_SIZE = 10
_LINE_STYLES = ("-", "--", ":", "-.")
#: A histogram has 2√n bins within these bounds, which keep it both informative and smooth.
_MIN_BINS = 10
_MAX_BINS = 80
#: The z-scores at which a density is evaluated. It is invisibly small beyond them.
_DENSITY_GRID = np.linspace(-4, 4, 161)
#: The probability inside each of a component's ellipses.
_ELLIPSE_PROBABILITIES = (0.5, 0.95)
#: The polygon of an ellipse has a vertex about every 3°, so it looks smooth.
_ELLIPSE_ANGLES = np.linspace(0, 2 * np.pi, 120)
#: Scatter markers share this area, in points², so that a dense plot does not saturate.
_TOTAL_MARKER_AREA = 6000
_MIN_MARKER_AREA = 3
_MAX_MARKER_AREA = 14


# The figure of a fit.


def build_fit_figure(
    record: FitRecord, sample: Sample | None, columns: Sequence[str] | str | None
) -> Figure:
    """Return the model's figure of one or two `columns` or, if it has none, the history alone."""
    estimate = record.estimate
    feature_indices = _find_feature_indices(record.layout.feature_names, columns)
    if isinstance(record.model, Plots):
        request = PlotRequest(
            estimate.params,
            estimate.history,
            record.layout,
            sample,
            feature_indices,
            columns is None,
        )
        if (model_figure := record.model.plot_fit(request)) is not None:
            return model_figure
    figure, axes = pyplot.subplots(figsize=(5, 4.2), layout="constrained")
    draw_history(axes, estimate.history)
    return figure


def _find_feature_indices(
    feature_names: list[str], columns: Sequence[str] | str | None
) -> list[int]:
    if columns is None:
        columns = feature_names[:2]
    elif isinstance(columns, str):
        columns = [columns]
    if not 0 < len(columns) <= 2 or not set(columns) <= set(feature_names):
        raise SettingError(
            f"columns must be one or two of {format_names(feature_names)}; "
            f"got {format_names(columns)}"
        )
    return [feature_names.index(name) for name in columns]


# Primitives.


def colour(component: ArrayLike) -> ArrayLike:
    """Return the RGBA color of a component's index, or of each in an array."""
    return colormaps["tab10"](np.asarray(component) % _PALETTE_SIZE)


def escape_label(text: str) -> str:
    """Return a user's `text` in a form that matplotlib does not parse as mathematics."""
    return text.replace("$", r"\$")


def set_tick_labels(axis: Axis, labels: Sequence[str]) -> None:
    """Label the positions 0, 1, … of `axis`; of many, only evenly spaced ones."""
    positions = range(0, len(labels), math.ceil(len(labels) / _MAX_LEVEL_TICKS))
    axis.set_ticks(positions, [_wrap_label(labels[position]) for position in positions])
    if axis is axis.axes.xaxis and sum(map(len, labels)) > 2 * _LABEL_WIDTH:
        axis.set_tick_params(labelrotation=45, labelrotation_mode="xtick")


def label_feature_axis(axis: Axis, layout: Layout, index: int) -> None:
    """Name `axis` after the value `index` of a row, with its levels if it is categorical."""
    name = layout.feature_names[index]
    is_total = any(isinstance(field, Sparse) and field.name == name for field in layout.fields)
    axis.set_label_text(escape_label(f"total of {name}" if is_total else name))
    if levels := layout.levels.get(name):
        set_tick_labels(axis, levels)


def _wrap_label(text: str) -> str:
    return escape_label(textwrap.fill(text, _LABEL_WIDTH, max_lines=_MAX_LABEL_LINES))


def create_panels_with_history(history: Array, count: int) -> tuple[Figure, list[Axes]]:
    """Return a figure with `history` on the right, and the `count` empty axes to its left."""
    size = (5.5 + 4.0 * count, 4.2)
    figure, panels = pyplot.subplots(1, count + 1, figsize=size, layout="constrained")
    draw_history(panels[-1], history)
    return figure, list(panels[:-1])


def create_figure_with_history(
    history: Array, size: tuple[float, float] = (11.0, 4.2)
) -> tuple[Figure, Axes]:
    """Return a figure of `size` inches with `history` on the right, and its empty left axes."""
    figure, (model_axes, history_axes) = pyplot.subplots(1, 2, figsize=size, layout="constrained")
    draw_history(history_axes, history)
    return figure, model_axes


def draw_history(axes: Axes, history: Array) -> None:
    """Draw the objective after each pass."""
    axes.plot(np.arange(1, len(history) + 1), history, marker="o", markersize=3, color="0.2")
    axes.set(xlabel="pass", ylabel="log-likelihood (with the prior, if any)")
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
    axes.ticklabel_format(axis="y", useOffset=False, style="plain")


def draw_legend(axes: Axes) -> None:
    """Draw a legend, unless it would have too many entries."""
    handles, _ = axes.get_legend_handles_labels()
    if len(handles) <= _MAX_LEGEND_ENTRIES:
        axes.legend(frameon=False, fontsize="small")


def draw_points(axes: Axes, values: Array, groups: Integers) -> None:
    """Draw a scatter plot of `values` (2, n), colored by the component indices `groups`."""
    area = np.clip(_TOTAL_MARKER_AREA / (len(groups) + 1), _MIN_MARKER_AREA, _MAX_MARKER_AREA)
    axes.scatter(values[0], values[1], s=area, c=colour(groups), alpha=0.5, linewidths=0)


def draw_stacked_histogram(
    axes: Axes, values: Array, weights: Array, labels: Sequence[str]
) -> None:
    """Draw a histogram of `values` (n,), divided among the components by `weights` (k, n)."""
    is_present = ~np.isnan(values)
    present = values[is_present]
    if not len(present):
        return
    bin_count = _count_bins(len(present))
    is_integer = not (present % 1).any()
    if is_integer:  # Each bin then covers equally many integers.
        bin_width = math.ceil((np.ptp(present) + 1) / _MAX_BINS)
        edges = present.min() - 0.5 + bin_width * np.arange(np.ptp(present) // bin_width + 2)
        axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    else:
        edges = np.histogram_bin_edges(present, bin_count)
    fractions = weights[:, is_present] / weights[:, is_present].sum()
    axes.hist(
        [present] * len(weights),
        edges.tolist(),
        weights=list(fractions),
        stacked=True,
        rwidth=0.9 if is_integer else 1,
        color=np.asarray(colour(np.arange(len(weights)))).tolist(),
        label=list(labels),
    )
    axes.margins(y=0.2)  # Room for the legend.
    axes.set_ylabel("fraction of rows")
    draw_legend(axes)


def _count_bins(value_count: int) -> int:
    return int(np.clip(2 * np.sqrt(value_count), _MIN_BINS, _MAX_BINS))


# Weighted normal components. `params` has `weights` (k,), `means` (k, d), `covariances` (k, d, d).


def draw_densities(
    axes: Axes,
    params: Params,
    column: int,
    values: Array,
    weights: Array,
    components: Sequence[int] | None = None,
) -> None:
    """Draw the components' weighted marginal densities, and their sum, over a histogram.

    Args:
        column: The index of the feature.
        values, weights: The feature's value in each row, and the row's weight.
        components: The indices of the components to draw. By default, all.
    """
    indices = _list_components(params, components)
    is_present = ~np.isnan(values)
    if is_present.any():
        bin_count = _count_bins(int(is_present.sum()))
        axes.hist(
            values[is_present], bin_count, weights=weights[is_present], density=True, color="0.85"
        )
    histogram_height = axes.get_ylim()[1]

    means = params.means[indices, column, None]
    deviations = np.sqrt(params.covariances[indices, column, column, None])
    grid = np.sort((means + deviations * _DENSITY_GRID).ravel())
    z_scores = (grid - means) / deviations
    peaks = params.weights[indices, None] / deviations
    curves = peaks * np.exp(-0.5 * z_scores**2) / np.sqrt(2 * np.pi)
    for index, curve in zip(indices, curves, strict=True):
        axes.plot(grid, curve, color=colour(index), label=format_component_label(params, index))
    axes.plot(grid, curves.sum(axis=0), color="0.2", linewidth=1, linestyle="--", label="mixture")
    if is_present.any():  # The peak of a point mass would otherwise set the scale.
        axes.set_ylim(0, min(axes.get_ylim()[1], 2 * histogram_height))
    axes.set_ylabel("density")
    draw_legend(axes)


def draw_ellipses(
    axes: Axes,
    params: Params,
    columns: Sequence[int],
    values: Array,
    groups: Integers,
    components: Sequence[int] | None = None,
) -> None:
    """Draw the regions that hold 50% and 95% of each component, over a scatter plot.

    Args:
        columns: The indices of two features.
        values, groups: Their values (2, n), and the component index that colors each row.
        components: The indices of the components to draw. By default, all.
    """
    draw_points(axes, values, groups)
    unit_circle = np.array([np.cos(_ELLIPSE_ANGLES), np.sin(_ELLIPSE_ANGLES)])
    for index in _list_components(params, components):
        color = colour(index)
        mean = params.means[index, columns]
        factor = np.linalg.cholesky(params.covariances[index][np.ix_(columns, columns)])
        for probability in _ELLIPSE_PROBABILITIES:
            radius = np.sqrt(-2 * np.log(1 - probability))  # The χ quantile for two dimensions.
            outline = radius * factor @ unit_circle
            axes.add_patch(patches.Polygon(mean + outline.T, fill=False, edgecolor=color))
        label = format_component_label(params, index)
        axes.plot(*mean, "P", color=color, markeredgecolor="white", markersize=9, label=label)
    draw_legend(axes)


def _list_components(params: Params, components: Sequence[int] | None) -> list[int]:
    return list(range(len(params.weights)) if components is None else components)


def format_component_label(params: Params, index: int) -> str:
    return f"{index}: {params.weights[index]:.0%}"


# Time series.


@dataclass(frozen=True)
class TimeSeries:
    """The first n steps of one feature of one sequence.

    Attributes:
        times: The time since the first step or, for a model without times, the step's index.
        scores: The model's outputs for these steps, each of shape (n,) or (n, m).
    """

    times: NDArray
    values: Array
    feature_index: int
    scores: dict[str, NDArray]


def build_time_series_figure(
    model: BoundModel,
    request: PlotRequest,
    outputs: Collection[str],
    draw_series: Callable[[Axes, TimeSeries], None],
) -> Figure | None:
    """Return a figure of the start of the sample's longest sequence, or None without a sample.

    The sequence is scored for `outputs`, and `draw_series` fills a panel for each feature.
    """
    if request.sample is None:
        return None
    sequence = _select_longest_sequence(request.sample.rows)
    all_scores = model.score(request.params, sequence, outputs)
    scores = {name: values[:_MAX_SERIES_STEPS] for name, values in all_scores.items()}
    steps = get_entries(sequence).values[:, :_MAX_SERIES_STEPS]
    layout = request.layout
    has_times = layout.sequences is not None and layout.sequences.has_elapsed_times
    times = steps[-1].cumsum() if has_times else np.arange(steps.shape[1])

    figure, panels = pyplot.subplot_mosaic(
        [[str(index), "history"] for index in request.feature_indices],
        figsize=(12, 4.2),
        layout="constrained",
        width_ratios=[2.4, 1],
    )
    draw_history(panels["history"], request.history)
    for index in request.feature_indices:
        axes = panels[str(index)]
        draw_series(axes, TimeSeries(times, steps[index], index, scores))
        axes.set_xlabel("time since the first row" if has_times else "step")
        label_feature_axis(axes.yaxis, layout, index)
    draw_legend(panels[str(request.feature_indices[0])])
    return figure


def _select_longest_sequence(block: Block) -> Block:
    """Return the longest row of `block` that starts a sequence."""
    steps = get_entries(block)
    longest = [np.where(block.values[IS_FIRST], steps.lengths, 0).argmax()]
    return extract_windows(block, steps.offsets[longest], steps.lengths[longest])


# Other figures.


def build_modes_figure(
    frequencies: Array, damping_ratios: Array, shapes: Array, sensor_names: Sequence[str]
) -> Figure:
    """Return a figure with a panel for each row of `shapes` (modes, sensors)."""
    panel_count = max(len(shapes), 1)
    size = (1 + 2.2 * panel_count, 4)
    figure, [panels] = pyplot.subplots(
        1, panel_count, figsize=size, layout="constrained", sharey=True, squeeze=False
    )
    for index, shape in enumerate(shapes):
        axes = panels[index]
        axes.axvline(0, color="0.8", linewidth=1)
        axes.plot(shape, range(len(shape)), "o-", color=colour(index))
        title = (
            f"mode {index + 1}\nfrequency {frequencies[index]:.4g}\n"
            f"damping {damping_ratios[index]:.1%}"
        )
        axes.set(title=title, xlim=(-1.2, 1.2), xlabel="amplitude")
    set_tick_labels(panels[0].yaxis, sensor_names)
    return figure


@dataclass(frozen=True)
class SelectionPoint:
    """A fitted candidate of a model selection.

    Attributes:
        position: Its value of the setting on the horizontal axis.
        value: The value by which it was ranked.
        label: Its other settings. Points with the same label are joined by a line.
        is_degenerate: Whether it was ranked without the gain from a degenerate component.
    """

    position: Json
    value: float
    label: str
    is_degenerate: bool


def build_selection_figure(
    points: Sequence[SelectionPoint], criterion: str, setting_name: str
) -> Figure:
    """Return a figure of the criterion against a setting. The first of `points` is the chosen."""
    figure, axes = pyplot.subplots(figsize=(7.5, 4.5), layout="constrained")
    positions = [point.position for point in points]
    is_numeric = all(type(position) in (int, float) for position in positions)
    if not is_numeric:
        texts = ["" if position is None else str(position) for position in positions]
        categories = list(dict.fromkeys(texts))
        positions = [categories.index(text) for text in texts]
        set_tick_labels(axes.xaxis, categories)
    elif all(isinstance(position, int) for position in positions):
        axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
    coordinates = np.array([positions, [point.value for point in points]])
    order = coordinates[0].argsort()

    for index, label in enumerate(dict.fromkeys(point.label for point in points)):
        line_style = _LINE_STYLES[index // _PALETTE_SIZE % len(_LINE_STYLES)]
        axes.plot(
            *coordinates[:, [index for index in order if points[index].label == label]],
            marker="o",
            markersize=3,
            label=_wrap_label(label) or None,
            color=colour(index),
            linestyle=line_style if is_numeric else "none",
        )
    if any(is_degenerate := [point.is_degenerate for point in points]):
        axes.plot(*coordinates[:, is_degenerate], "x", color="0.2", label="degenerate")
    axes.plot(
        *coordinates[:, 0], "o", markersize=12, markerfacecolor="none", color="0.1", label="chosen"
    )
    axes.set(xlabel=setting_name, ylabel=f"{criterion.upper()} as ranked (lower is better)")
    figure.legend(frameon=False, fontsize="small", loc="outside right upper")
    return figure
