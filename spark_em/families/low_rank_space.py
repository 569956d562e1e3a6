"""The space of the `means`, `loadings` and `uniquenesses` of k low-rank normal components."""

import numpy as np

from spark_em.core.arrays import Array, Mask
from spark_em.core.constraints import Positive, Real
from spark_em.core.records import Params
from spark_em.core.space import ParameterSpace
from spark_em.families.scales import Scales
from spark_em.kernels import low_rank

#: In standard deviations of the noise: large enough that the first steps' gains exceed a tolerance.
_PERTURBATION_SCALE = 0.1


class LowRankSpace(ParameterSpace):
    """Each component's loadings matter only up to a rotation of its factors."""

    def __init__(self, k: int, d: int, rank: int) -> None:
        constraints = {
            "means": Real((k, d)),
            "loadings": Real((k, d, rank)),
            "uniquenesses": Positive((k, d)),
        }
        super().__init__(constraints)

    def count_free_parameters(self) -> dict[str, int]:
        k, d, rank = self["loadings"].shape
        loading_count = k * low_rank.count_free_loadings(d, rank)
        return super().count_free_parameters() | {"loadings": loading_count}


class FlooredLowRankSpace(LowRankSpace):
    """The space of one fit, in which each uniqueness that is not fixed has a floor.

    Only the result is rotated to canonical form. Rotating every iterate bends the optimizer's path
    where two factors are about equally strong, which doubles the passes.
    """

    def __init__(self, k: int, rank: int, scales: Scales, has_fixed_uniquenesses: bool) -> None:
        super().__init__(k, len(scales.widths), rank)
        self._scales = scales
        self._has_fixed_uniquenesses = has_fixed_uniquenesses

    def clip_step(self, origin: Params, params: Params) -> Params:
        """Shorten each component's whole step, until no uniqueness above its floor is clipped.

        The loadings compensate for a change in a uniqueness, so clipping that alone would lower the
        likelihood, and every accelerated step toward a zero uniqueness would be rejected.
        """
        clipped = super().clip_step(origin, params)
        is_limiting = self._is_above_floor(origin) & (clipped.uniquenesses != params.uniquenesses)
        if not is_limiting.any():
            return clipped
        fractions = np.divide(
            clipped.uniquenesses - origin.uniquenesses,
            params.uniquenesses - origin.uniquenesses,
            out=np.ones(is_limiting.shape),
            where=is_limiting,
        ).min(axis=1)
        steps = {name: (fractions * (params[name] - origin[name]).T).T for name in self}
        shortened = params.replace(**{name: origin[name] + step for name, step in steps.items()})
        return super().clip_step(origin, shortened)

    def project_params(self, params: Params) -> Params:
        if self._has_fixed_uniquenesses:
            return params
        floored = np.maximum(params.uniquenesses, self._compute_floors(params))
        return params.replace(uniquenesses=floored)

    def move_off_boundary(self, params: Params) -> Params:
        """Perturb loadings of deficient rank, since EM never adds a direction to them."""
        deviations = np.sqrt(params.uniquenesses)[:, :, None]
        _, d, rank = params.loadings.shape
        is_deficient = np.linalg.matrix_rank(params.loadings / deviations) < rank
        perturbation = _PERTURBATION_SCALE * deviations * generate_subspace(d, rank)
        return params.replace(loadings=params.loadings + is_deficient[:, None, None] * perturbation)

    def orient_params(self, params: Params, keeps_signs: bool) -> Params:
        loadings = params.loadings
        if keeps_signs:
            oriented = loadings @ low_rank.find_canonical_axes(loadings, params.uniquenesses)
        else:
            oriented = low_rank.to_canonical_rotation(loadings, params.uniquenesses)
        return params.replace(loadings=oriented)

    def compute_tangent_basis(self, params: Params) -> dict[str, Array]:
        _, d, rank = params.loadings.shape
        # Row c of each `roots[j]` is a direction in which component j has unit variance.
        deviations = np.sqrt(params.uniquenesses)[:, :, None]
        axes, singular_values, rotations = np.linalg.svd(params.loadings / deviations)
        variances = 1 + np.pad(singular_values, [(0, 0), (0, d - rank)]) ** 2
        roots = (deviations * axes * np.sqrt(variances)[:, None, :]).swapaxes(1, 2)

        loading_directions = _build_loading_directions(singular_values, d)
        loading_basis = (deviations * axes)[:, None] @ loading_directions @ rotations[:, None]
        uniqueness_basis = self["uniquenesses"].compute_tangent_basis(params.uniquenesses)
        return {
            "means": _embed_directions(roots),
            "loadings": _embed_directions(loading_basis),
            "uniquenesses": uniqueness_basis[self._is_above_floor(params).ravel()],
        }

    def _is_above_floor(self, params: Params) -> Mask:
        return params.uniquenesses > low_rank.BOUNDARY_MARGIN * self._compute_floors(params)

    def _compute_floors(self, params: Params) -> Array:
        variances = low_rank.compute_variances(params.loadings, params.uniquenesses)
        return compute_uniqueness_floors(self._scales, variances)


def generate_subspace(d: int, rank: int) -> Array:
    """Return generic loadings (d, rank), the same in every fit, that give variances near 1."""
    return np.random.default_rng(0).standard_normal((d, rank)) / np.sqrt(rank)


def compute_uniqueness_floors(scales: Scales, second_moments: Array) -> Array:
    """Return the floors (k, d) of a diagonal Gaussian whose sums give these `second_moments`."""
    floors = scales.compute_floors(second_moments[:, None])
    return floors if scales.min_variances is None else np.maximum(floors, scales.min_variances)


def _build_loading_directions(singular_values: Array, d: int) -> Array:
    """Return the changes A (k, m, d, q) of a diagonal S (d, q) that keep (S + A)ᵀ (S + A) diagonal.

    S holds a component's `singular_values` (k, q), so these keep its loadings canonical.
    """
    k, rank = singular_values.shape
    rows, columns = np.tril_indices(d, m=rank)
    directions = np.zeros((k, len(rows), d, rank))
    scales = np.sqrt(1 + singular_values**2)
    indices = np.arange(len(rows))
    directions[:, indices, rows, columns] = np.where(rows == columns, scales[:, columns], 1.0)
    is_pair = (columns < rows) & (rows < rank)
    first = columns[is_pair]
    second = rows[is_pair]
    angles = np.arctan2(singular_values[:, second], singular_values[:, first])
    directions[:, indices[is_pair], second, first] = np.cos(angles) * scales[:, second]
    directions[:, indices[is_pair], first, second] = -np.sin(angles) * scales[:, second]
    return directions


def _embed_directions(directions: Array) -> Array:
    """Return (k m, k, …): each of the `directions` (k, m, …), with zeros in other components."""
    k, count, *shape = directions.shape
    basis = np.zeros((k, count, k, *shape))
    basis[np.arange(k), :, np.arange(k)] = directions
    return basis.reshape(-1, k, *shape)
