"""Emission tomography: counts ~ Poisson(attenuation × (system · image) + background).

A row is a detector bin, with its row of the system matrix. The E step divides each bin's count
among the pixels that contribute to it. Without smoothing the M step is Shepp and Vardi's (1982)
MLEM. With it, the step maximizes De Pierro's (1995) separable bound on the prior, which
makes it a generalized M step.

Statistics: `back_projections`, of counts / mean and of ones, in the projection kernel's layout.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray
from scipy.special import gammaln, xlogy
lazy from matplotlib.figure import Figure

from spark_em.core.arrays import Array
from spark_em.core.blocks import Block, get_entries, get_unit_weights
from spark_em.core.capabilities import Conditioning, PlotRequest
from spark_em.core.constraints import NonNegative, Real
from spark_em.core.errors import DataError, SettingError
from spark_em.core.fields import Field, Sparse
from spark_em.core.messages import format_names
from spark_em.core.model import BoundModel, FitContext, FitOptions, ModelSettings, PreparedModel
from spark_em.core.probabilities import TINY
from spark_em.core.records import Params, Statistics
from spark_em.core.sample import Sample
from spark_em.core.schema import ColumnUsage, Schema
from spark_em.core.settings import (
    assign_setting,
    declare_setting,
    validate_integer,
    validate_number,
)
from spark_em.core.tables import Table
from spark_em.core.validation import ValidationErrors
from spark_em.kernels import projection
from spark_em.models.tomography.prior import EdgePreservingPrior
lazy from spark_em.models.tomography.plots import build_image_figure

#: Indices into a row's values. The value of the system column is the sum of its entries.
_COUNTS, _SYSTEM, _BACKGROUND = range(3)
_ATTENUATION = -1
#: The floor of a pixel, relative to the mean activity. The update cannot leave an exact zero.
_MIN_RELATIVE_ACTIVITY = 1e-30
#: The start attributes at least this fraction of the counts to the image, whatever the background.
_MIN_SIGNAL_FRACTION = 0.05
#: The default tolerance of a large image, in nats a pixel: far below the ½ that noise contributes.
_TOLERANCE_PER_PIXEL = 1e-4
#: An image of up to this many pixels is cheap to fit to the general tolerance.
_MAX_SMALL_IMAGE_PIXELS = 1000
#: The kernel's output argument when no back-projection is needed.
_NO_BACK_PROJECTIONS = np.empty(0)


@dataclass(frozen=True)
class EmissionTomography(ModelSettings):
    """An image of activity from the counts of PET or SPECT detectors.

    Parameters: `image`, of the given shape.

    Args:
        shape: The shape of the image, such as (256, 256). It may have any number of axes.
        counts: The column of each detector bin's count; null for a dead bin.
        system: The column of sparse vectors: the probability that each pixel's emission reaches
            the bin.
        background: The column of expected counts from scatter and randoms, if there are any.
        attenuation: The column of the fraction of each bin's emissions that are transmitted.
        smoothing: The penalty, in nats, for two adjacent pixels that differ by the mean activity.
            With 0 this is maximum likelihood, which fits the noise unless `max_passes` stops it.
    """

    kind: ClassVar[str] = "emission-tomography"
    outputs: ClassVar[tuple[str, ...]] = ("prediction", "log_density")

    shape: Sequence[int] = declare_setting("the image's shape, as in 256 256", nargs="+", type=int)
    counts: str = declare_setting("the column of counts", "counts")
    system: str = declare_setting("the column of the system matrix's rows", "system")
    background: str | None = declare_setting("the column of expected scatter and randoms", None)
    attenuation: str | None = declare_setting("the column of attenuation factors", None)
    smoothing: float = declare_setting(
        "the prior's strength; 0 for none (default: 1)", 1.0, type=float
    )

    def __post_init__(self) -> None:
        sizes = self.shape if isinstance(self.shape, Sequence | np.ndarray) else [self.shape]
        assign_setting(self, "shape", tuple(validate_integer("shape", size) for size in sizes))
        if self.smoothing != 0:
            validate_number("smoothing, unless it is 0,", self.smoothing, 0)
        names = self.describe_columns().names
        if len(set(names)) < len(names):
            raise SettingError(
                "counts, system, background and attenuation must be different columns; "
                f"got {format_names(names)}"
            )

    def describe_columns(self) -> ColumnUsage:
        predictors = filter(None, (self.system, self.background, self.attenuation))
        return ColumnUsage((self.counts, *predictors))

    def select_fields(self, schema: Schema) -> tuple[Field, ...]:
        counts, system, *others = map(schema.describe_numeric, self.describe_columns().names)
        for field in (counts, *others):
            if field.length:
                raise DataError(f'column "{field.name}" holds vectors, not single numbers')
        pixel_count = math.prod(self.shape)
        if system.length != pixel_count:
            raise DataError(
                f'column "{self.system}" must hold vectors with an entry for each of the '
                f"{pixel_count:,} pixels; it has {system.width:,}"
            )
        return counts, Sparse(self.system, pixel_count), *others

    def bind(self, fields: tuple[Field, ...]) -> BoundEmissionTomography:
        return BoundEmissionTomography(self)


def _pad_image(params: Params) -> Array:
    return projection.pad_image(params.image)


def _get_live_weights(block: Block) -> Array:
    """Return the rows' weights, with 0 for a dead bin."""
    return np.where(np.isnan(block.values[_COUNTS]), 0.0, block.weights)


@dataclass(frozen=True, eq=False)
class BoundEmissionTomography(BoundModel):
    settings: EmissionTomography

    @property
    def conditioning(self) -> Conditioning:
        predictors = self.settings.describe_columns().names[_SYSTEM:]
        return Conditioning(predictors, needs_template_rows=True, predictor_outputs=("prediction",))

    def constraints(self, width: int) -> dict[str, Real]:
        return {"image": NonNegative(tuple(self.settings.shape))}

    def _get_attenuation(self, block: Block) -> Array:
        if self.settings.attenuation:
            return block.values[_ATTENUATION]
        return get_unit_weights(len(block))

    def _get_background(self, block: Block) -> Array:
        return block.values[_BACKGROUND] if self.settings.background else np.zeros(len(block))

    def _compute_efficiencies(self, block: Block) -> Array:
        """Return each bin's mean under an image of ones, without the background."""
        return self._get_attenuation(block) * block.values[_SYSTEM]

    def check(self, block: Block, errors: ValidationErrors) -> None:
        names = self.settings.describe_columns().names
        values = block.values
        is_missing = np.isnan(values)
        is_missing[_COUNTS] = False
        errors.add_invalid_values(names, values, is_missing, "only counts may be missing")

        hint = "it cannot be negative"
        is_negative = values < 0
        is_negative[_SYSTEM] = False  # Its entries are checked instead.
        errors.add_invalid_values(names, values, is_negative, hint)
        system_entries = get_entries(block).values[1:]
        errors.add_invalid_values([self.settings.system], system_entries, system_entries < 0, hint)

        has_zero_mean = self._compute_efficiencies(block) + self._get_background(block) == 0
        is_impossible = (values[_COUNTS] > 0) & has_zero_mean
        hint = "no pixel or background reaches that bin"
        errors.add_invalid_values(names, values, is_impossible[None], hint)

    def _project_image(
        self, params: Params, block: Block, weights: Array, back_projections: Array
    ) -> tuple[Array, Array]:
        """Return each bin's mean and the log probability of its count.

        Unless `back_projections` is empty, add the block's to it.
        """
        counts = np.nan_to_num(block.values[_COUNTS])
        system = get_entries(block)
        pixel_indices, system_entries = system.values
        means = projection.project_image(
            system.offsets,
            pixel_indices,
            system_entries,
            params.get_cached(_pad_image),
            counts,
            self._get_attenuation(block),
            self._get_background(block),
            weights,
            back_projections,
        )
        log_probabilities = xlogy(counts, means) - means - gammaln(counts + 1)
        return means, np.where(np.isnan(block.values[_COUNTS]), 0.0, log_probabilities)

    def score(self, params: Params, block: Block, outputs: Collection[str]) -> dict[str, NDArray]:
        weights = get_unit_weights(len(block))
        means, log_probabilities = self._project_image(params, block, weights, _NO_BACK_PROJECTIONS)
        return {"prediction": means, "log_density": log_probabilities}

    def draw(self, params: Params, rows: Block, rng: np.random.Generator) -> None:
        rows.values[_COUNTS] = rng.poisson(self.score(params, rows, ["prediction"])["prediction"])

    def describe_params(self, params: Params, feature_names: Sequence[str]) -> list[Table]:
        image = params.image
        shape = " × ".join(map(str, self.settings.shape))
        row = [shape, image.min(), image.mean(), image.max(), image.sum()]
        return [Table("Image", ["pixels", "least", "mean", "most", "total"], [row])]

    def plot_fit(self, request: PlotRequest) -> Figure:
        return build_image_figure(request.params.image, request.history)

    def prepare(self, context: FitContext) -> PreparedEmissionTomography:
        count, background, efficiency = context.aggregate(self._sum_live_bins).totals
        if not (count > 0 and efficiency > 0):
            raise DataError(
                f'column "{self.settings.counts}" has no positive count in a bin that a pixel '
                "reaches"
            )
        mean_activity = max(count - background, _MIN_SIGNAL_FRACTION * count) / efficiency
        strength = self.settings.smoothing
        prior = EdgePreservingPrior(strength, mean_activity) if strength else None
        return PreparedEmissionTomography(self.settings, mean_activity, prior)

    def _sum_live_bins(self, block: Block) -> Statistics:
        """Return the `totals` of the counts, the background and the efficiencies."""
        terms = np.array(
            [block.values[_COUNTS], self._get_background(block), self._compute_efficiencies(block)]
        )
        return Statistics(totals=np.nan_to_num(terms) @ _get_live_weights(block))


@dataclass(frozen=True, eq=False)
class PreparedEmissionTomography(BoundEmissionTomography, PreparedModel):
    """The model for one fit.

    Attributes:
        mean_activity: The value of the uniform image that explains the total count.
        prior: None for maximum likelihood.
    """

    mean_activity: float
    prior: EdgePreservingPrior | None

    @property
    def fit_options(self) -> FitOptions:
        pixel_count = math.prod(self.settings.shape)
        is_large = pixel_count > _MAX_SMALL_IMAGE_PIXELS
        tolerance = _TOLERANCE_PER_PIXEL * pixel_count if is_large else 0.0
        # There is one optimum, and a sample of the bins would not cover the image.
        return FitOptions(uses_multistart=False, min_tolerance=tolerance)

    def starts(
        self, sample: Sample, rng: np.random.Generator, initial_params: Mapping[str, Array]
    ) -> Iterator[Params]:
        yield Params(image=np.full(self.settings.shape, self.mean_activity))

    def e_step(self, params: Params, block: Block) -> Statistics:
        back_projections = np.zeros(2 * len(params.get_cached(_pad_image)))
        weights = _get_live_weights(block)
        _, log_probabilities = self._project_image(params, block, weights, back_projections)
        return Statistics(
            log_likelihood=(weights * log_probabilities).sum(), back_projections=back_projections
        )

    def _unpack_back_projections(self, stats: Statistics) -> Array:
        """Return two images: the back-projection of counts / mean, and the sensitivity."""
        shape = self.settings.shape
        return projection.unpad_sums(stats.back_projections, math.prod(shape)).reshape(2, *shape)

    def m_step(self, stats: Statistics, params: Params) -> Params:
        image = params.image
        ratio_sums, sensitivity = self._unpack_back_projections(stats)
        if self.prior is None:
            is_observed = sensitivity > 0
            factors = np.divide(
                ratio_sums, sensitivity, out=np.ones(image.shape), where=is_observed
            )
            updated = image * factors
        else:
            _, gradient, curvature = params.get_cached(self.prior.compute_terms)
            linear_coefficients = sensitivity - gradient - curvature * image
            updated = _solve_quadratic(curvature, linear_coefficients, image * ratio_sums)
        floors = np.where(image > 0, _MIN_RELATIVE_ACTIVITY * self.mean_activity, 0.0)
        return Params(image=np.maximum(updated, floors))

    def log_prior(self, params: Params) -> float:
        if self.prior is None:
            return 0.0
        return params.get_cached(self.prior.compute_terms).log_prior

    def gradient(self, stats: Statistics, params: Params) -> Params:
        ratio_sums, sensitivity = self._unpack_back_projections(stats)
        gradient = ratio_sums - sensitivity
        if self.prior is not None:
            gradient += params.get_cached(self.prior.compute_terms).gradient
        return Params(image=gradient)

    def finalize_params(self, stats: Statistics, params: Params) -> tuple[Params, float]:
        """Set to zero the pixels that reach no bin, unless a prior determines them."""
        if self.prior is None:
            _, sensitivity = self._unpack_back_projections(stats)
            params = Params(image=np.where(sensitivity > 0, params.image, 0.0))
        return params, float(stats.log_likelihood)


def _solve_quadratic(a: Array, b: Array, c: Array) -> Array:
    """Return the non-negative root of a x² + b x = c, for a, c ≥ 0, without cancellation."""
    magnitude = np.abs(b) + np.sqrt(b**2 + 4 * a * c) + TINY
    return np.where(b >= 0, 2 * c / magnitude, magnitude / np.where(a > 0, 2 * a, 1))
