"""M steps that a model declares in stages: ECM, ECME and generalized EM."""

import typing
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from spark_em.core import capabilities
from spark_em.core.arrays import Array
from spark_em.core.blocks import Block
from spark_em.core.capabilities import Annealing, Prior
from spark_em.core.errors import ContractError
from spark_em.core.model import FitContext, FitOptions, Model, PreparedModel
from spark_em.core.probabilities import TINY
from spark_em.core.records import Params, Statistics
from spark_em.core.sample import Sample
from spark_em.core.space import FixedValueSpace, ParameterSpace, to_space
from spark_em.core.validation import ValidationErrors
from spark_em.kernels.finite_differences import (
    build_hessian_stencil,
    estimate_gradient,
    estimate_hessian,
)

#: A step that gains nothing at a millionth of its length is abandoned.
_MAX_HALVING_COUNT = 20
#: The members of all optional protocols.
_CAPABILITY_MEMBERS = frozenset(
    name
    # Unlike `getattr`, `vars` does not resolve the module's lazy import of matplotlib.
    for protocol in filter(typing.is_protocol, vars(capabilities).values())
    for name in typing.get_protocol_members(protocol)
)


@dataclass(frozen=True)
class Conditional:
    """A step of ECM (Meng and Rubin, 1993).

    `update` returns the best values of some parameters, given the statistics and the others.
    """

    update: Callable[[Statistics, Params], Mapping[str, ArrayLike]]


class Generalised:
    """A step of generalized EM, for parameters whose best values have no closed form.

    `expected` is the expected complete log-likelihood, or its terms that depend on the parameters
    `names`. One Newton step raises it; the step is halved until the value does not decrease.
    """

    def __init__(self, expected: Callable[[Statistics, Params], float], *names: str) -> None:
        self.expected = expected
        self.names = names


class Likelihood:
    """A step of ECME (Liu and Rubin, 1994), which raises the likelihood itself in a few parameters.

    One Newton step replaces ECME's maximization. For m values it needs m² + m finite differences,
    each of which costs one more E step in the same pass.
    """

    def __init__(self, *names: str) -> None:
        self.names = names


type Stage = Conditional | Generalised | Likelihood


@dataclass(frozen=True)
class StagedModel(Model):
    """A model that defines `expectations` and `stages` in place of `e_step` and `m_step`."""

    @abstractmethod
    def expectations(self, params: Params, block: Block) -> Statistics:
        """Return the block's expected statistics, with its `log_likelihood` under `params`."""

    @abstractmethod
    def stages(self) -> Sequence[Stage]:
        """Return the stages in order. Each gets the same statistics and the latest parameters."""

    def prepare(self, context: FitContext) -> PreparedModel:
        space = to_space(self.constraints(len(context.sample.feature_names)))
        return PreparedStagedModel(self, space, context.fixed)

    def e_step(self, params: Params, block: Block) -> Statistics:
        return self.expectations(params, block)

    def m_step(self, stats: Statistics, params: Params) -> Params:
        raise ContractError(
            f"the stages of {type(self).__name__} need the data's width and the fixed parameters; "
            "call m_step on the model that prepare returns"
        )


class PreparedStagedModel(PreparedModel):
    """Runs the stages of `model`, and has every optional capability that `model` has."""

    def __init__(
        self, model: StagedModel, space: ParameterSpace, fixed: Mapping[str, Array]
    ) -> None:
        self._model = model
        self._space = space
        self._free_space = FixedValueSpace(space, fixed)
        # Protocols are tested without calling `__getattr__`, so the members must be attributes.
        for name in _CAPABILITY_MEMBERS:
            if hasattr(model, name):
                setattr(self, name, getattr(model, name))
        if isinstance(model, Annealing):
            self.with_temperature = self._prepare_tempered_model

    @property
    def fit_options(self) -> FitOptions:
        if any(isinstance(stage, Likelihood) for stage in self._model.stages()):
            return replace(self._model.fit_options, needs_backtracking=True)
        return self._model.fit_options

    def constraints(self, width: int) -> ParameterSpace:
        return self._space

    def score(self, params: Params, block: Block, outputs: Collection[str]) -> dict[str, NDArray]:
        return self._model.score(params, block, outputs)

    def draw(self, params: Params, rows: Block, rng: np.random.Generator) -> None:
        self._model.draw(params, rows, rng)

    def check(self, block: Block, errors: ValidationErrors) -> None:
        self._model.check(block, errors)

    def starts(
        self, sample: Sample, rng: np.random.Generator, initial_params: Mapping[str, Array]
    ) -> Iterator[Params]:
        return self._model.starts(sample, rng, initial_params)

    def e_step(self, params: Params, block: Block) -> Statistics:
        """Return the expectations, and the log-likelihoods on each `Likelihood` stage's stencil."""
        stencil_values = {}
        for index, stage in enumerate(self._model.stages()):
            if isinstance(stage, Likelihood):
                stencil = self._build_stencil(params, self._build_basis(params, stage.names))
                stencil_values[_format_stencil_key(index)] = [
                    self._model.expectations(point, block).log_likelihood for point in stencil
                ]
        return self._model.expectations(params, block).replace(**stencil_values)

    def m_step(self, stats: Statistics, params: Params) -> Params:
        updated = params
        for index, stage in enumerate(self._model.stages()):
            if isinstance(stage, Conditional):
                updated = updated.replace(**stage.update(stats, updated))
                updated = self._free_space.apply_fixed_values(updated)
            elif isinstance(stage, Generalised):
                updated = self._raise_expectation(stage, stats, updated)
            else:
                # The stencil is centered on the parameters of the E step.
                differences = stats[_format_stencil_key(index)] - stats.log_likelihood
                raised = self._raise_likelihood(stage, differences, params)
                updated = updated.replace(**{name: raised[name] for name in stage.names})
        return updated

    def _prepare_tempered_model(self, temperature: float, seed: int | None) -> PreparedModel:
        assert isinstance(self._model, Annealing)
        tempered = self._model.with_temperature(temperature, seed)
        if not isinstance(tempered, StagedModel):
            return tempered
        return PreparedStagedModel(tempered, self._space, self._free_space.fixed)

    def _raise_expectation(self, stage: Generalised, stats: Statistics, params: Params) -> Params:
        basis = self._build_basis(params, stage.names)
        current_value = stage.expected(stats, params)
        values = [stage.expected(stats, point) for point in self._build_stencil(params, basis)]
        change = _compute_newton_step(basis, np.array(values) - current_value)
        for halving_count in range(_MAX_HALVING_COUNT):
            trial = self._move_params(params, change / 2**halving_count)
            if stage.expected(stats, trial) >= current_value:
                return trial
        return params

    def _raise_likelihood(self, stage: Likelihood, differences: Array, params: Params) -> Params:
        """Take a Newton step, given the log-likelihood's `differences` on the stencil."""
        basis = self._build_basis(params, stage.names)
        model = self._model
        if isinstance(model, Prior):
            log_priors = [model.log_prior(point) for point in self._build_stencil(params, basis)]
            differences = differences + log_priors - model.log_prior(params)
        return self._move_params(params, _compute_newton_step(basis, differences))

    def _build_basis(self, params: Params, names: Sequence[str]) -> Array:
        """Return the flat tangent directions of those parameters in `names` that are not fixed."""
        size = len(params.flatten())
        zero = params.unflatten(np.zeros(size))
        bases = self._space.compute_tangent_basis(params)
        directions = [
            zero.replace(**{name: direction}).flatten()
            for name in names
            if name not in self._free_space.fixed
            for direction in bases[name]
        ]
        return np.reshape(directions, (len(directions), size))

    def _build_stencil(self, params: Params, basis: Array) -> list[Params]:
        return [self._move_params(params, offset) for offset in build_hessian_stencil(basis)]

    def _move_params(self, params: Params, change: Array) -> Params:
        return self._space.clip_step(params, params.unflatten(params.flatten() + change))


def _format_stencil_key(stage_index: int) -> str:
    return f"stencil_log_likelihoods_{stage_index}"


def _compute_newton_step(basis: Array, differences: Array) -> Array:
    """Return a flat ascent step from a function's `differences` between a stencil and its center.

    The Hessian's eigenvalues are made negative, and large enough that no coordinate exceeds 1.
    """
    gradient = estimate_gradient(differences, len(basis))
    eigenvalues, eigenvectors = np.linalg.eigh(estimate_hessian(differences, 0.0, len(basis)))
    slopes = eigenvectors.T @ gradient
    curvatures = np.maximum(np.abs(eigenvalues), np.abs(slopes) + TINY)
    return eigenvectors @ (slopes / curvatures) @ basis
