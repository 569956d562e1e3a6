"""The geometry of a model's parameters: validation, projection, step clipping, tangent basis.

A space reads and replaces only the parameters that it has constraints for, and passes all others
through. That is what lets spaces compose.
"""

from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import ArrayLike

from spark_em.core.arrays import Array
from spark_em.core.constraints import Real
from spark_em.core.errors import SettingError
from spark_em.core.messages import format_names
from spark_em.core.records import Params


class ParameterSpace(Mapping[str, Real]):
    """A mapping of parameter names to constraints, each independent of the others.

    A model whose parameters are coupled, floored or stored in a compact form subclasses this.
    """

    def __init__(self, constraints: Mapping[str, Real]) -> None:
        self._constraints = dict(constraints)

    def __getitem__(self, name: str) -> Real:
        return self._constraints[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._constraints)

    def __len__(self) -> int:
        return len(self._constraints)

    def validate_params(
        self, values: Mapping[str, ArrayLike], exact: bool = False
    ) -> dict[str, Array]:
        """Convert some or all parameters from a user or a file to their internal form.

        What that form cannot represent is discarded or, with `exact`, raises a SettingError.
        """
        self._reject_unknown_names(values)
        return {name: self[name].validate_value(name, value) for name, value in values.items()}

    def to_public(self, params: Params) -> Params:
        """Return `params` in the shapes that users see: the inverse of `validate_params`."""
        return params

    def count_free_parameters(self) -> dict[str, int]:
        """Return the number of free values in each parameter."""
        return {name: constraint.dimension for name, constraint in self._constraints.items()}

    def clip_step(self, origin: Params, params: Params) -> Params:
        """Return `params`, an extrapolation from `origin`, stopped before the bounds."""
        clipped = {
            name: constraint.clip_step(origin[name], params[name])
            for name, constraint in self._constraints.items()
        }
        return params.replace(**clipped)

    def project_params(self, params: Params) -> Params | None:
        """Return the feasible parameters nearest to `params`, or None to reject them."""
        constraints = self._constraints.items()
        is_feasible = all(constraint.is_satisfied(params[name]) for name, constraint in constraints)
        return params if is_feasible else None

    def move_off_boundary(self, params: Params) -> Params:
        """Return a user's initial `params`, moved off any boundary that EM could not leave."""
        return params

    def orient_params(self, params: Params, keeps_signs: bool) -> Params:
        """Return the same distribution with any latent axes, such as factors, in canonical form.

        With `keeps_signs`, each axis keeps the nearer of its two directions, so that a refit stays
        comparable with its start.
        """
        return params

    def compute_tangent_basis(self, params: Params) -> dict[str, Array]:
        """Return for each parameter a stack of feasible directions, each of its natural scale."""
        return {
            name: constraint.compute_tangent_basis(np.asarray(params[name]))
            for name, constraint in self._constraints.items()
        }

    def _reject_unknown_names(self, values: Mapping[str, object]) -> None:
        if unknown := [name for name in values if name not in self._constraints]:
            raise SettingError(
                f"the model has no parameter {format_names(unknown)}; it has {format_names(self)}"
            )


def to_space(constraints: Mapping[str, Real]) -> ParameterSpace:
    """Return the result of a model's `constraints` method as a space."""
    return constraints if isinstance(constraints, ParameterSpace) else ParameterSpace(constraints)


class ProductSpace(ParameterSpace):
    """The Cartesian product of spaces with distinct parameter names. They apply in order."""

    def __init__(self, *factors: ParameterSpace) -> None:
        super().__init__({name: factor[name] for factor in factors for name in factor})
        self._factors = factors

    def validate_params(
        self, values: Mapping[str, ArrayLike], exact: bool = False
    ) -> dict[str, Array]:
        self._reject_unknown_names(values)
        validated: dict[str, Array] = {}
        for factor in self._factors:
            subset = {name: value for name, value in values.items() if name in factor}
            validated |= factor.validate_params(subset, exact)
        return {name: validated[name] for name in values}

    def to_public(self, params: Params) -> Params:
        for factor in self._factors:
            params = factor.to_public(params)
        return params

    def count_free_parameters(self) -> dict[str, int]:
        counts: dict[str, int] = {}
        for factor in self._factors:
            counts |= factor.count_free_parameters()
        return counts

    def clip_step(self, origin: Params, params: Params) -> Params:
        for factor in self._factors:
            params = factor.clip_step(origin, params)
        return params

    def project_params(self, params: Params) -> Params | None:
        for factor in self._factors:
            if (projected := factor.project_params(params)) is None:
                return None
            params = projected
        return params

    def move_off_boundary(self, params: Params) -> Params:
        for factor in self._factors:
            params = factor.move_off_boundary(params)
        return params

    def orient_params(self, params: Params, keeps_signs: bool) -> Params:
        for factor in self._factors:
            params = factor.orient_params(params, keeps_signs)
        return params

    def compute_tangent_basis(self, params: Params) -> dict[str, Array]:
        bases: dict[str, Array] = {}
        for factor in self._factors:
            bases |= factor.compute_tangent_basis(params)
        return bases


class RenamedSpace(ParameterSpace):
    """A space whose parameters have other names. `outer_names` maps each of its own to the new."""

    def __init__(self, inner: ParameterSpace, outer_names: Mapping[str, str]) -> None:
        self._inner = inner
        self._outer_names = outer_names
        super().__init__(self._rename_to_outer(inner))

    def _rename_to_outer[Value](self, values: Mapping[str, Value]) -> dict[str, Value]:
        names = self._outer_names.items()
        return {outer: values[inner] for inner, outer in names if inner in values}

    def _rename_to_inner[Value](self, values: Mapping[str, Value]) -> dict[str, Value]:
        names = self._outer_names.items()
        return {inner: values[outer] for inner, outer in names if outer in values}

    def _add_inner_names(self, params: Params) -> Params:
        return params.replace(**self._rename_to_inner(params))

    def validate_params(
        self, values: Mapping[str, ArrayLike], exact: bool = False
    ) -> dict[str, Array]:
        self._reject_unknown_names(values)
        try:
            validated = self._inner.validate_params(self._rename_to_inner(values), exact)
        except SettingError as error:
            raise type(error)(f"invalid value for {format_names(values)}: {error}") from None
        return self._rename_to_outer(validated)

    def to_public(self, params: Params) -> Params:
        public = self._inner.to_public(self._add_inner_names(params))
        return params.replace(**self._rename_to_outer(public))

    def count_free_parameters(self) -> dict[str, int]:
        return self._rename_to_outer(self._inner.count_free_parameters())

    def clip_step(self, origin: Params, params: Params) -> Params:
        clipped = self._inner.clip_step(
            self._add_inner_names(origin), self._add_inner_names(params)
        )
        return params.replace(**self._rename_to_outer(clipped))

    def project_params(self, params: Params) -> Params | None:
        projected = self._inner.project_params(self._add_inner_names(params))
        return None if projected is None else params.replace(**self._rename_to_outer(projected))

    def move_off_boundary(self, params: Params) -> Params:
        moved = self._inner.move_off_boundary(self._add_inner_names(params))
        return params.replace(**self._rename_to_outer(moved))

    def orient_params(self, params: Params, keeps_signs: bool) -> Params:
        oriented = self._inner.orient_params(self._add_inner_names(params), keeps_signs)
        return params.replace(**self._rename_to_outer(oriented))

    def compute_tangent_basis(self, params: Params) -> dict[str, Array]:
        bases = self._inner.compute_tangent_basis(self._add_inner_names(params))
        return self._rename_to_outer(bases)


class FixedValueSpace(ProductSpace):
    """The subset of a space in which some parameters have the validated values `fixed`."""

    def __init__(self, space: ParameterSpace, fixed: Mapping[str, Array]) -> None:
        super().__init__(space)
        self.fixed = fixed

    def apply_fixed_values(self, params: Params) -> Params:
        return params.replace(**self.fixed)

    def count_free_parameters(self) -> dict[str, int]:
        counts = super().count_free_parameters()
        return {name: 0 if name in self.fixed else count for name, count in counts.items()}

    def project_params(self, params: Params) -> Params | None:
        projected = super().project_params(params)
        return None if projected is None else self.apply_fixed_values(projected)

    def orient_params(self, params: Params, keeps_signs: bool) -> Params:
        return self.apply_fixed_values(super().orient_params(params, keeps_signs))

    def compute_tangent_basis(self, params: Params) -> dict[str, Array]:
        bases = super().compute_tangent_basis(params)
        return {name: basis for name, basis in bases.items() if name not in self.fixed}
