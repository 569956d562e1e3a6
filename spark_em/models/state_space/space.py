"""The parameter space of a state-space model: which entries of each matrix are free."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from spark_em.core.arrays import Array, Mask
from spark_em.core.constraints import Covariance, Real
from spark_em.core.errors import SettingError
from spark_em.core.probabilities import TINY
from spark_em.core.records import Params
from spark_em.core.settings import FrozenArray, freeze_array, to_float_array, validate_choice
from spark_em.core.space import ParameterSpace
from spark_em.families.covariance_forms import DENSE

#: A structure such as "free" or "diagonal", or fixed values. None leaves the choice to the fit.
type MatrixSetting = str | FrozenArray | None

#: The structures that the setting of each matrix may name.
STRUCTURES = {
    "transition": ("free", "diagonal"),
    "observation": ("free", "diagonal"),
    "offset": ("free",),
    "process_noise": ("free", "diagonal"),
    "measurement_noise": ("free", "diagonal"),
    "initial_mean": ("free",),
    "initial_covariance": ("free", "diagonal", "process"),
}
_COVARIANCE_NAMES = ("process_noise", "measurement_noise", "initial_covariance")
#: EM changes a matrix only within the range of the noise of its equation.
_NOISE_NAMES = {
    "transition": "process_noise",
    "observation": "measurement_noise",
    "offset": "measurement_noise",
}

#: The floor of a free covariance relative to its diagonal: a few hundred times the rounding error.
_RELATIVE_VARIANCE_FLOOR = 1e-13
#: The floor of a free variance, whose products with moderate numbers do not underflow.
_MIN_VARIANCE = 1e-200
#: A tangent direction of a matrix changes its output by this fraction of a standard deviation.
_TANGENT_SCALE = 0.1


def validate_matrix_setting(name: str, value: object) -> MatrixSetting:
    if value is None and name == "initial_covariance":
        return None
    if isinstance(value, str):
        return validate_choice(f"{name}, unless it is numbers,", value, STRUCTURES[name])
    return freeze_array(to_float_array(name, value))


class MatrixSpace(ParameterSpace):
    """The seven matrices of a state-space model, each free, diagonal or fixed.

    Args:
        settings: The setting of each matrix.
        fixed: Further fixed values, already validated. They override the settings.
        measurement_floors: Lower bounds on the variances in `measurement_noise`.

    Attributes:
        fixed_values: The values of the matrices that are fixed.
        free_masks: The free entries of each matrix.
        is_tied: Whether `initial_covariance` is the covariance that `state_count` steps of process
            noise accumulate. That of one step might be singular in a direction in which later rows
            vary, and a free `initial_mean` would then make the likelihood unbounded.
        has_degenerate_start: Whether `initial_covariance` may be singular, in which case an EM step
            could not change `initial_mean`.
    """

    def __init__(
        self,
        settings: Mapping[str, MatrixSetting],
        state_count: int,
        width: int,
        fixed: Mapping[str, Array] | None = None,
        measurement_floors: Array | float = 0.0,
    ) -> None:
        super().__init__(_build_constraints(state_count, width))
        self.state_count = state_count
        self._measurement_floors = measurement_floors
        numeric_settings = {
            name: value for name, value in settings.items() if not isinstance(value, str | None)
        }
        self.fixed_values = self._validate_matrices(numeric_settings) | dict(fixed or {})
        self.free_masks = {name: self._build_free_mask(name, settings[name]) for name in self}

        if "initial_covariance" in self.fixed_values:
            self.is_tied = False
            self.has_degenerate_start = _is_singular(self.fixed_values["initial_covariance"])
        else:
            self.is_tied = settings["initial_covariance"] == "process"
            self.has_degenerate_start = self.is_tied

    def _build_free_mask(self, name: str, setting: MatrixSetting) -> Mask:
        shape = self[name].shape
        if name in self.fixed_values or setting == "process":
            return np.zeros(shape, bool)
        if setting == "diagonal":
            return np.eye(shape[0], shape[1], dtype=bool)
        return np.ones(shape, bool)

    def _validate_matrices(self, values: Mapping[str, object]) -> dict[str, Array]:
        """Validate `values`. A number stands for a constant vector or a multiple of I."""
        arrays = {name: to_float_array(name, value) for name, value in values.items()}
        for name, array in arrays.items():
            if name in self and array.ndim == 0:
                shape = self[name].shape
                unit = np.eye(shape[0], shape[1]) if len(shape) == 2 else np.ones(shape)
                arrays[name] = array * unit
        return super().validate_params(arrays)

    def require_estimable(self) -> None:
        """Raise a SettingError if a singular fixed noise prevents EM from changing a matrix."""
        for name, noise_name in _NOISE_NAMES.items():
            noise = self.fixed_values.get(noise_name)
            if self.free_masks[name].any() and noise is not None and _is_singular(noise):
                raise SettingError(
                    f"{name} cannot be estimated while {noise_name} is fixed at a singular matrix"
                )

    def validate_params(
        self, values: Mapping[str, ArrayLike], exact: bool = False
    ) -> dict[str, Array]:
        """If `values` holds every free matrix, also add those that the settings determine."""
        validated = self._validate_matrices(values)
        if any(mask.any() and name not in validated for name, mask in self.free_masks.items()):
            return validated
        complete = self.fixed_values | validated
        if self.is_tied:
            return {"initial_covariance": accumulate_process_noise(complete)[-1]} | complete
        return complete

    def count_free_parameters(self) -> dict[str, int]:
        """Return the counts without the changes of the state's basis, which are not identified."""
        counts = {
            name: int((np.tril(mask) if name in _COVARIANCE_NAMES else mask).sum())
            for name, mask in self.free_masks.items()
        }
        redundant_count = self._count_basis_changes(counts)
        observation_count = min(redundant_count, counts["observation"])
        counts["observation"] -= observation_count
        counts["transition"] -= redundant_count - observation_count
        return counts

    def _count_basis_changes(self, entry_counts: Mapping[str, int]) -> int:
        """Return the dimension of the changes of basis that preserve the likelihood."""
        start_fixes_basis = any(
            np.any(self.fixed_values.get(name, 0))
            for name in ("initial_mean", "initial_covariance")
        )
        if start_fixes_basis or not self.free_masks["observation"].all():
            return 0
        if self.free_masks["transition"].all():
            rotation_count = self.state_count * (self.state_count - 1) // 2
            return rotation_count + entry_counts["process_noise"]
        if entry_counts["transition"] and entry_counts["process_noise"]:
            return self.state_count  # Only the scale of each state is free.
        return 0

    def project_params(self, params: Params) -> Params | None:
        matrices = {
            name: np.where(mask, params[name], self.fixed_values.get(name, 0.0))
            for name, mask in self.free_masks.items()
        }
        for name in _COVARIANCE_NAMES:
            if self.free_masks[name].any():
                matrices[name] = self._project_covariance(name, matrices[name])
        if self.is_tied:
            matrices["initial_covariance"] = accumulate_process_noise(matrices)[-1]
        is_finite = all(np.isfinite(matrix).all() for matrix in matrices.values())
        return Params(**matrices) if is_finite else None

    def _project_covariance(self, name: str, matrix: Array) -> Array:
        covariance = (matrix + matrix.T) / 2
        floors = np.maximum(_RELATIVE_VARIANCE_FLOOR * np.abs(covariance.diagonal()), _MIN_VARIANCE)
        if name == "measurement_noise":
            floors = np.maximum(floors, self._measurement_floors)
        floored = DENSE.apply_floors(covariance[None], floors[None])[0]
        return np.where(self.free_masks[name], floored, 0.0)

    def compute_tangent_basis(self, params: Params) -> dict[str, Array]:
        state_scales = np.sqrt(np.maximum(params.process_noise.diagonal(), _MIN_VARIANCE))
        noise_scales = np.sqrt(np.maximum(params.measurement_noise.diagonal(), _MIN_VARIANCE))
        row_scales = np.sqrt(noise_scales**2 + params.observation**2 @ state_scales**2)
        entry_scales = {
            "transition": _TANGENT_SCALE * np.outer(state_scales, 1 / state_scales),
            "observation": _TANGENT_SCALE * np.outer(row_scales, 1 / state_scales),
            "offset": row_scales,
            "initial_mean": state_scales,
            **{name: params[name] for name in _COVARIANCE_NAMES},
        }
        bases = {}
        for name, mask in self.free_masks.items():
            if name in _COVARIANCE_NAMES and mask.all():
                bases[name] = self[name].compute_tangent_basis(params[name])
            else:
                unit_matrices = np.eye(mask.size)[mask.ravel()].reshape(-1, *mask.shape)
                bases[name] = unit_matrices * entry_scales[name]
        return bases


def accumulate_process_noise(params: Mapping[str, Array]) -> list[Array]:
    """Return the covariance of m states after 1, 2, …, m steps from a known state."""
    transition = params["transition"]
    process_noise = params["process_noise"]
    covariances = [process_noise]
    while len(covariances) < len(transition):
        covariances.append(transition @ covariances[-1] @ transition.T + process_noise)
    return covariances


def _build_constraints(state_count: int, width: int) -> dict[str, Real]:
    return {
        "transition": Real((state_count, state_count)),
        "observation": Real((width, state_count)),
        "offset": Real((width,)),
        "process_noise": Covariance((state_count, state_count)),
        "measurement_noise": Covariance((width, width)),
        "initial_mean": Real((state_count,)),
        "initial_covariance": Covariance((state_count, state_count)),
    }


def _is_singular(covariance: Array) -> bool:
    deviations = np.sqrt(np.maximum(covariance.diagonal(), TINY))
    correlations = covariance / deviations / deviations[:, None]
    return bool(np.linalg.matrix_rank(correlations) < len(deviations))
