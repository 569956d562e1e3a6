"""The figure of a mixture: its components over the sample.

Gaussian columns are drawn as densities or ellipses, a response against its predictor as a scatter
plot, and any other column as a histogram that is divided among the components.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from spark_em.core.capabilities import PlotRequest
from spark_em.core.fields import find_value_indices
from spark_em.core.model import BoundModel
from spark_em.core.records import Params
from spark_em.families.base import BoundFamily
from spark_em.families.gaussian import BoundGaussian, Gaussian
from spark_em.families.low_rank_gaussian import BoundLowRankGaussian
from spark_em.families.product import BoundProduct
from spark_em.report import plots


def plot_mixture(
    model: BoundModel,
    family: BoundFamily,
    request: PlotRequest,
    components: Sequence[int] | None = None,
) -> Figure | None:
    """Return the figure, or None if the selected features need rows and there is no sample.

    `components` are the indices of the Gaussian components to draw; by default, all.
    """
    plot = _MixturePlot(model, family, request, components)
    indices = plot.select_features()
    if plot.is_joint(indices):
        figure, axes = plots.create_figure_with_history(request.history)
        plot.draw_pair(axes, indices)
        return figure
    if request.sample is None:
        indices = [index for index in indices if plot.find_gaussian_marginal([index])]
    if not indices:
        return None
    figure, panels = plots.create_panels_with_history(request.history, len(indices))
    for axes, index in zip(panels, indices, strict=True):
        plot.draw_feature(axes, index)
    return figure


@dataclass(frozen=True)
class _MixturePlot:
    model: BoundModel
    family: BoundFamily
    request: PlotRequest
    components: Sequence[int] | None

    def select_features(self) -> list[int]:
        """By default prefer a Gaussian part, and then a response with its first predictor."""
        if self.request.has_default_features:
            parts = [part for part, _ in _iterate_parts(self.family, self.request.params)]
            for part in parts:
                if isinstance(part.settings, Gaussian):
                    return find_value_indices(part.fields, self.family.fields)[:2]
            for part in parts:
                indices = find_value_indices(part.fields, self.family.fields)
                predictors = [index for index in indices if self._is_predictor(index)]
                responses = [index for index in indices if index not in predictors]
                if predictors and responses:
                    return [predictors[0], responses[0]]
        return list(self.request.feature_indices)

    def is_joint(self, indices: list[int]) -> bool:
        """Return whether the features are two that depend on each other within a component."""
        has_predictor = self.request.sample is not None and any(map(self._is_predictor, indices))
        return len(indices) == 2 and (has_predictor or bool(self.find_gaussian_marginal(indices)))

    def find_gaussian_marginal(self, indices: list[int]) -> Params | None:
        """Return the features' `weights`, `means` and dense `covariances`, if they are normal."""
        for part, params in _iterate_parts(self.family, self.request.params):
            if not isinstance(part, BoundGaussian | BoundLowRankGaussian):
                continue
            value_indices = find_value_indices(part.fields, self.family.fields)
            if set(indices) <= set(value_indices):
                columns = [value_indices.index(index) for index in indices]
                return Params(
                    weights=self.request.params.weights,
                    means=params.means[:, columns],
                    covariances=part.select_covariances(params, columns),
                )
        return None

    def draw_pair(self, axes: Axes, indices: list[int]) -> None:
        request = self.request
        points = np.empty((2, 0))
        assignments = np.empty(0, int)
        if request.sample is not None:
            rows = request.sample.select_subsample(plots.MAX_SCATTER_POINTS).rows
            points = rows.values[indices]
            assignments = self.model.score(request.params, rows, ["prediction"])["prediction"]
        if marginal := self.find_gaussian_marginal(indices):
            plots.draw_ellipses(axes, marginal, [0, 1], points, assignments, self.components)
        else:
            plots.draw_points(axes, points, assignments)
            for index, label in enumerate(self._list_labels()):
                axes.plot([], [], "o", color=plots.colour(index), label=label)
            plots.draw_legend(axes)
        plots.label_feature_axis(axes.xaxis, request.layout, indices[0])
        plots.label_feature_axis(axes.yaxis, request.layout, indices[1])

    def draw_feature(self, axes: Axes, index: int) -> None:
        request = self.request
        sample = request.sample
        rows = request.layout.create_empty_block() if sample is None else sample.rows
        values = rows.values[index]
        if marginal := self.find_gaussian_marginal([index]):
            plots.draw_densities(axes, marginal, 0, values, rows.weights, self.components)
        else:
            posterior = self.model.score(request.params, rows, ["probability"])["probability"]
            weights = posterior.T * rows.weights
            plots.draw_stacked_histogram(axes, values, weights, self._list_labels())
        plots.label_feature_axis(axes.xaxis, request.layout, index)

    def _is_predictor(self, index: int) -> bool:
        return self.request.layout.feature_names[index] in self.family.conditioning.predictors

    def _list_labels(self) -> list[str]:
        params = self.request.params
        return [plots.format_component_label(params, index) for index in range(len(params.weights))]


def _iterate_parts(family: BoundFamily, params: Params) -> Iterator[tuple[BoundFamily, Params]]:
    """Yield `family` or, for a product, each part, with `params` under that family's names."""
    if isinstance(family, BoundProduct):
        for part, part_family in family.parts:
            yield part_family, part.select_params(params)
    else:
        yield family, params
