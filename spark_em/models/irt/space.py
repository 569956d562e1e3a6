"""The parameter space of item response models."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from spark_em.core.arrays import Array
from spark_em.core.constraints import Probability, Real
from spark_em.core.errors import SettingError
from spark_em.core.records import Params
from spark_em.core.settings import to_float_array
from spark_em.core.space import ParameterSpace
from spark_em.models.irt.curves import ItemCurves

#: A steeper curve is practically a step function: without a prior, the estimate has diverged.
MAX_DISCRIMINATION = 15.0
#: The largest extrapolation, in logits. Farther out a curve is flat, with no gradient to undo it.
_MAX_EXTRAPOLATION = 2


class ItemSpace(ParameterSpace):
    """`discrimination`, the concatenated `intercept`s of all items and, for the 3PL, `guessing`."""

    def __init__(self, curves: ItemCurves) -> None:
        constraints = {
            "discrimination": Real((curves.item_count,)),
            "intercept": Real((int(curves.threshold_mask.sum()),)),
        }
        if curves.has_guessing:
            constraints["guessing"] = Probability((curves.item_count,))
        super().__init__(constraints)
        self._curves = curves

    def validate_params(
        self, values: Mapping[str, ArrayLike], exact: bool = False
    ) -> dict[str, Array]:
        """Also accept padded intercepts, one discrimination for all items, and `difficulty`."""
        arrays = {name: to_float_array(name, value) for name, value in values.items()}
        mask = self._curves.threshold_mask
        for name in ("intercept", "difficulty"):
            if name in arrays and arrays[name].shape == mask.shape:
                arrays[name] = arrays[name][mask]

        if arrays and self._curves.form == "Rasch":
            arrays.setdefault("discrimination", np.ones(len(mask)))
        if "discrimination" in arrays and arrays["discrimination"].ndim == 0:
            arrays["discrimination"] = np.full(len(mask), arrays["discrimination"])

        difficulty = arrays.pop("difficulty", None)
        if difficulty is not None and "intercept" not in arrays:
            arrays["intercept"] = self._compute_intercepts(difficulty, arrays.get("discrimination"))

        validated = super().validate_params(arrays, exact)
        if "intercept" in validated and not self._curves.is_decreasing(validated["intercept"]):
            raise SettingError("each item's intercepts must decrease from one grade to the next")
        return validated

    def _compute_intercepts(self, difficulty: Array, discrimination: Array | None) -> Array:
        if discrimination is None:
            raise SettingError('"difficulty" can be given only together with "discrimination"')
        discrimination = self["discrimination"].validate_value("discrimination", discrimination)
        difficulty = self["intercept"].validate_value("difficulty", difficulty)
        return -difficulty * discrimination.repeat(self._curves.threshold_mask.sum(axis=1))

    def to_public(self, params: Params) -> Params:
        if self._curves.form != "graded":
            return params
        return params.replace(intercept=self._curves.pad_intercepts(params.intercept, np.nan))

    def count_free_parameters(self) -> dict[str, int]:
        counts = super().count_free_parameters()
        if self._curves.form == "Rasch":
            counts["discrimination"] = 0
        elif self._curves.has_shared_discrimination:
            counts["discrimination"] = 1
        return counts

    def clip_step(self, origin: Params, params: Params) -> Params:
        clipped = {
            name: np.clip(
                params[name], origin[name] - _MAX_EXTRAPOLATION, origin[name] + _MAX_EXTRAPOLATION
            )
            for name in ("discrimination", "intercept")
        }
        return super().clip_step(origin, params.replace(**clipped))

    def project_params(self, params: Params) -> Params | None:
        discrimination = params.discrimination
        if self._curves.form == "Rasch":
            discrimination = np.ones(len(discrimination))
        elif self._curves.has_shared_discrimination:
            discrimination = np.full(len(discrimination), discrimination.mean())
        if not self._curves.is_decreasing(params.intercept):
            return None
        bound = self._curves.discrimination_bound
        return params.replace(discrimination=discrimination.clip(-bound, bound))
