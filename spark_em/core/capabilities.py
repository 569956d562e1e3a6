"""Optional capabilities of a model. A model opts into one by defining its members."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeGuard, runtime_checkable

import numpy as np
lazy from matplotlib.figure import Figure

from spark_em.core.arrays import Array
from spark_em.core.blocks import Block
from spark_em.core.design_state import DesignState
from spark_em.core.findings import Finding
from spark_em.core.layout import Layout
from spark_em.core.model import BoundModel, FitContext, ModelSettings, PreparedModel
from spark_em.core.protocols import CapabilityMeta
from spark_em.core.records import Params, Statistics
from spark_em.core.sample import Sample
from spark_em.core.schema import Schema
from spark_em.core.space import to_space
from spark_em.core.tables import Table

# Capabilities of the settings.


@runtime_checkable
class GroupSettings(Protocol, metaclass=CapabilityMeta):
    """Settings that list group ids, such as a pedigree, which all keys of `by=` share."""

    def drop_unrelated_groups(self, schema: Schema) -> ModelSettings:
        """Return the settings without the ids that are independent of the groups in `schema`."""


# Capabilities of a bound model.


@dataclass(frozen=True)
class Conditioning:
    """What a model takes from the data as given, without modelling it.

    Attributes:
        predictors: The columns that it conditions on.
        term_names: The names of its coefficients, if it has a formula.
        needs_template_rows: Whether `draw` needs real rows, for predictors, limits or totals.
        predictor_outputs: The outputs that can be computed from the predictors alone.
        design_states: What each formula has learned, by the column whose field stores it.
    """

    predictors: tuple[str, ...] = ()
    term_names: tuple[str, ...] | None = None
    needs_template_rows: bool = False
    predictor_outputs: tuple[str, ...] = ()
    design_states: Mapping[str, DesignState] = field(default_factory=dict)


@runtime_checkable
class Conditioned(Protocol, metaclass=CapabilityMeta):
    @property
    def conditioning(self) -> Conditioning: ...


@runtime_checkable
class LatentClasses(Protocol, metaclass=CapabilityMeta):
    """Each row belongs to one component, which `score` returns as `prediction`."""

    @property
    def component_count(self) -> int: ...


@runtime_checkable
class Imputation(Protocol, metaclass=CapabilityMeta):
    def impute_values(self, params: Params, block: Block, rng: np.random.Generator | None) -> Array:
        """Return `block.values` with conditional means or, given `rng`, draws in place of NaN."""


@runtime_checkable
class DerivedEstimates(Protocol, metaclass=CapabilityMeta):
    def compute_derived_estimates(self, params: Params) -> dict[str, Array]:
        """Return functions of the parameters that are reported with them, with standard errors."""


@runtime_checkable
class FinalizedParams(Protocol, metaclass=CapabilityMeta):
    def validate_finalized_params(self, params: Params) -> None:
        """Raise a ValueError if a field that `Finalization` adds is absent or invalid."""


@runtime_checkable
class RestrictedComparison(Protocol, metaclass=CapabilityMeta):
    def get_likelihood_key(self) -> Hashable:
        """Return what must be equal, besides the columns, for two likelihoods to be comparable."""


@runtime_checkable
class SummaryTables(Protocol, metaclass=CapabilityMeta):
    def describe_params(self, params: Params, feature_names: Sequence[str]) -> list[Table]:
        """Return the tables of the summary. By default one table lists every parameter."""


@dataclass(frozen=True)
class PlotRequest:
    """The argument of `Plots.plot_fit`.

    Attributes:
        history: The objective after each pass.
        sample: The rows to draw, if any are available.
        feature_indices: The one or two values of a row that the user selected.
        has_default_features: Whether the user selected none, so that the model may choose others.
    """

    params: Params
    history: Array
    layout: Layout
    sample: Sample | None
    feature_indices: Sequence[int]
    has_default_features: bool = False


@runtime_checkable
class Plots(Protocol, metaclass=CapabilityMeta):
    def plot_fit(self, request: PlotRequest) -> Figure | None:
        """Return a figure of the fit, or None for the default: the objective by pass."""


# Capabilities of a prepared model: the objective.


@runtime_checkable
class Differentiable(Protocol, metaclass=CapabilityMeta):
    def gradient(self, stats: Statistics, params: Params) -> Params:
        """Return the gradient of the objective, from the statistics of an E step at `params`."""


@runtime_checkable
class Prior(Protocol, metaclass=CapabilityMeta):
    def log_prior(self, params: Params) -> float:
        """Return the term that is added to the log-likelihood to give the objective."""


@runtime_checkable
class Variational(Protocol, metaclass=CapabilityMeta):
    """The E step gives a lower bound on the evidence, not the likelihood."""

    def build_point_model(self) -> PreparedModel:
        """Return the model whose E step gives the likelihood of the point estimates."""


@runtime_checkable
class Annealing(Protocol, metaclass=CapabilityMeta):
    def with_temperature(self, temperature: float, seed: int | None) -> PreparedModel:
        """Return a model whose E step tempers the posterior and, given a `seed`, samples it."""


# Capabilities of a prepared model: the search for the best optimum.


@runtime_checkable
class LabelStart(Protocol, metaclass=CapabilityMeta):
    def estimate_from_labels(self, sample: Sample) -> Params:
        """Return the parameters fitted to the sample's labels."""


@runtime_checkable
class MomentStart(Protocol, metaclass=CapabilityMeta):
    def estimate_from_moments(self, context: FitContext, rng: np.random.Generator) -> Params | None:
        """Return a method-of-moments estimate, or None if these settings have none."""


@runtime_checkable
class FullDataStart(Protocol, metaclass=CapabilityMeta):
    def estimate_from_all_rows(
        self, context: FitContext, rng: np.random.Generator
    ) -> Params | None:
        """Return a start from passes over the data, or None if the sample suffices for a search."""


@runtime_checkable
class LocalSearch(Protocol, metaclass=CapabilityMeta):
    def propose_moves(self, params: Params, sample: Sample) -> Iterator[Params]:
        """Yield starts near the local optimum `params`, the most promising first."""


@runtime_checkable
class Smoothing(Protocol, metaclass=CapabilityMeta):
    def smooth_params(self, params: Params, sample: Sample) -> Params:
        """Return `params`, fitted to `sample`, without zeros, which are fixed points of EM."""


@runtime_checkable
class Degeneracy(Protocol, metaclass=CapabilityMeta):
    """The likelihood is unbounded, because a component can collapse onto a few rows."""

    def find_collapsed_components(self, params: Params) -> list[int]:
        """Return the components whose variance is at its floor."""

    def compute_spurious_gain(self, stats: Statistics, params: Params) -> float:
        """Return the part of the log-likelihood that is due to degenerate components."""


# Capabilities of a prepared model: the result, in the order in which the engine uses them.


@runtime_checkable
class Verification(Protocol, metaclass=CapabilityMeta):
    def verify_estimate(self, params: Params) -> None:
        """Raise a DataError if the estimate has diverged."""


@runtime_checkable
class Finalization(Protocol, metaclass=CapabilityMeta):
    def finalize_params(self, stats: Statistics, params: Params) -> tuple[Params, float]:
        """Return the parameters to save, with any further fields, and their log-likelihood."""


@runtime_checkable
class CanonicalForm(Protocol, metaclass=CapabilityMeta):
    def canonicalize_params(self, params: Params) -> Params:
        """Return the same distribution, with exchangeable components in their standard order."""


@runtime_checkable
class Diagnosis(Protocol, metaclass=CapabilityMeta):
    def report_findings(self, params: Params) -> list[Finding]:
        """Return what limits the interpretation of the finalized, canonical `params`."""


@runtime_checkable
class InferredSettings(Protocol, metaclass=CapabilityMeta):
    def get_inferred_settings(self) -> dict[str, object]:
        """Return the settings that `prepare` chose from the data. The fit saves them."""


@runtime_checkable
class ExactErrors(Protocol, metaclass=CapabilityMeta):
    def compute_exact_errors(self, params: Params) -> dict[str, Array]:
        """Return the standard errors of the fields that have no tangent basis."""


# The defaults that several callers need.


def has_gradient(model: PreparedModel) -> TypeGuard[Differentiable]:
    return isinstance(model, Differentiable) and model.fit_options.is_smooth


def get_conditioning(model: BoundModel) -> Conditioning:
    return model.conditioning if isinstance(model, Conditioned) else Conditioning()


def get_component_count(model: BoundModel) -> int | None:
    return model.component_count if isinstance(model, LatentClasses) else None


def collect_findings(model: PreparedModel, params: Params) -> tuple[Finding, ...]:
    states = get_conditioning(model).design_states.values()
    findings = [finding for state in states for finding in state.report_findings()]
    if isinstance(model, Diagnosis):
        findings += model.report_findings(params)
    return tuple(findings)


def compute_public_estimates(model: BoundModel, params: Params, width: int) -> Params:
    """Return `params` in the shapes that users see, with the derived estimates added."""
    public = to_space(model.constraints(width)).to_public(params)
    if isinstance(model, DerivedEstimates):
        return public.replace(**model.compute_derived_estimates(params))
    return public
