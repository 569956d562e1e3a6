"""The function that an algorithm maximizes, and its value at one point."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace

from spark_em.core.arrays import Array
from spark_em.core.capabilities import (
    Annealing,
    Degeneracy,
    Differentiable,
    Prior,
    Smoothing,
    Variational,
    get_component_count,
    has_gradient,
)
from spark_em.core.model import FitOptions, PreparedModel
from spark_em.core.records import Params, Statistics
from spark_em.core.sample import Sample
from spark_em.core.space import FixedValueSpace, to_space

#: The relative rounding error of a sum of log densities: about ten units in the last place.
_RELATIVE_ROUNDING_ERROR = 2e-15


@dataclass(frozen=True, eq=False)
class Problem:
    """A prepared model on particular data. `build_problem` creates one.

    Attributes:
        model_name: The name of the user's class, for error messages.
        width: The number of values in a row.
        weight: The total weight of the rows.
        component_count: The number of latent classes, if the model has them.
        total_parameter_count: The model's number of parameters, including any that are fixed.
        differentiable, prior, degeneracy, annealing: The model if it has that capability, else
            None.
    """

    model: PreparedModel
    model_name: str
    space: FixedValueSpace
    options: FitOptions
    width: int
    weight: float
    component_count: int | None
    total_parameter_count: int
    differentiable: Differentiable | None
    prior: Prior | None
    degeneracy: Degeneracy | None
    annealing: Annealing | None

    @property
    def has_gradient(self) -> bool:
        return self.differentiable is not None

    @property
    def class_count(self) -> int:
        """The number of components or hidden states; 0 if the model has neither."""
        return self.component_count or self.options.state_count

    @property
    def is_variational(self) -> bool:
        return isinstance(self.model, Variational)

    @functools.cached_property
    def likelihood_model(self) -> PreparedModel:
        """The model whose E step gives the likelihood itself, and not a lower bound on it."""
        return self.model.build_point_model() if isinstance(self.model, Variational) else self.model

    @property
    def parameter_count(self) -> int:
        """The number of free parameters."""
        return sum(self.space.count_free_parameters().values())

    def with_weight(self, weight: float) -> Problem:
        return replace(self, weight=weight)

    def move_params(self, origin: Params, change: Array) -> Params | None:
        """Return feasible parameters near `origin` plus the flat `change`, or None if none are."""
        params = origin.unflatten(origin.flatten() + change)
        return self.space.project_params(self.space.clip_step(origin, params))

    def smooth_params(self, params: Params, sample: Sample) -> Params:
        """Return `params`, fitted to `sample`, as a start for more rows."""
        if isinstance(self.model, Smoothing):
            params = self.model.smooth_params(params, sample)
        return self.space.apply_fixed_values(params)


def build_problem(
    model: PreparedModel, model_name: str, width: int, weight: float, fixed: Mapping[str, Array]
) -> Problem:
    """Return the problem for rows of `width` values, with the parameters `fixed` held constant."""
    space = to_space(model.constraints(width))
    return Problem(
        model=model,
        model_name=model_name,
        space=FixedValueSpace(space, fixed),
        options=model.fit_options,
        width=width,
        weight=weight,
        component_count=get_component_count(model),
        total_parameter_count=sum(space.count_free_parameters().values()),
        differentiable=model if has_gradient(model) else None,
        prior=model if isinstance(model, Prior) else None,
        degeneracy=model if isinstance(model, Degeneracy) else None,
        annealing=model if isinstance(model, Annealing) else None,
    )


@dataclass(eq=False)
class Point:
    """Parameters with the statistics of an E step at them. All else is derived on demand."""

    problem: Problem
    params: Params
    stats: Statistics

    @functools.cached_property
    def objective(self) -> float:
        """The log-likelihood plus the log prior."""
        log_likelihood = float(self.stats.log_likelihood)
        prior = self.problem.prior
        return log_likelihood if prior is None else log_likelihood + prior.log_prior(self.params)

    @functools.cached_property
    def spurious_gain(self) -> float:
        """The part of the log-likelihood that is due to degenerate components."""
        if self.problem.degeneracy is None:
            return 0.0
        return self.problem.degeneracy.compute_spurious_gain(self.stats, self.params)

    @functools.cached_property
    def penalized_objective(self) -> float:
        """The value by which local optima are ranked."""
        return self.objective - self.spurious_gain

    @property
    def rounding_error(self) -> float:
        """The largest difference in the objective that rounding can explain."""
        return _RELATIVE_ROUNDING_ERROR * (abs(self.objective) + self.problem.weight)

    @functools.cached_property
    def em_update(self) -> Params:
        """The result of the M step."""
        updated = self.problem.model.m_step(self.stats, self.params)
        return self.problem.space.apply_fixed_values(updated)

    @functools.cached_property
    def vector(self) -> Array:
        """The flattened `params`."""
        return self.params.flatten()

    @functools.cached_property
    def em_step(self) -> Array:
        """The flat change from `params` to `em_update`."""
        return self.em_update.flatten() - self.vector

    @functools.cached_property
    def gradient(self) -> Array:
        """The flat gradient per unit of weight, so that a sample's matches the full data's."""
        assert self.problem.differentiable is not None
        gradient = self.problem.differentiable.gradient(self.stats, self.params)
        return gradient.flatten() / self.problem.weight
