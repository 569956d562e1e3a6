"""Validation of the settings of the item priors."""

import math

from spark_em.core.constraints import Real
from spark_em.core.errors import SettingError
from spark_em.core.settings import to_float_array
from spark_em.models.irt.curves import PriorSetting


def validate_normal_prior(name: str, value: object) -> tuple[float, float]:
    """Return the mean and the standard deviation. None, its stored form, is an infinite one."""
    if isinstance(value, list | tuple) and len(value) == 2 and value[1] is None:
        value = (value[0], math.inf)
    pair = to_float_array(name, value)
    if pair.shape != (2,) or not (math.isfinite(pair[0]) and pair[1] > 0):
        raise SettingError(
            f"{name} must be a mean and a standard deviation above 0; got {value!r:.80}"
        )
    return float(pair[0]), float(pair[1])


def validate_beta_prior(name: str, value: tuple[float, float]) -> tuple[float, float]:
    """Return the two shapes. Below 1 the density is unbounded, so there is no mode."""
    pair = Real((2,)).validate_value(name, value)
    if not (pair >= 1).all():
        raise SettingError(f"{name} must be two numbers, each at least 1; got {value!r}")
    return float(pair[0]), float(pair[1])


def drop_flat_prior(prior: PriorSetting) -> PriorSetting:
    """Return None in place of a normal prior with an infinite standard deviation."""
    return None if prior is None or math.isinf(prior[1]) else prior
