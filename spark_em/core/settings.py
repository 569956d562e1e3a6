"""Declaration and validation of settings.

Settings are dataclass fields. Command-line options, job-file keys and estimator parameters are
generated from them.
"""

import dataclasses
import math
import numbers
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spark_em.core.arrays import Array
from spark_em.core.errors import SettingError
from spark_em.core.messages import format_names
from spark_em.core.values import format_level

#: An array as nested tuples, which compare and hash by value.
type FrozenArray = float | tuple[FrozenArray, ...]
#: What `json.loads` returns. Readers validate it where they convert it.
type Json = Any


def declare_setting(
    description: str, default: object = dataclasses.MISSING, **argparse_options: object
) -> Any:
    """Return a dataclass field. `argparse_options` holds its `type`, `choices` or `nargs`.

    With the `metavar` FILE or TABLE, the command passes what it reads from the given path.
    """
    return dataclasses.field(default=default, metadata={"help": description, **argparse_options})


def list_settings(settings_class: type) -> list[dataclasses.Field[object]]:
    """Return the fields of a dataclass that identify a model or a family."""
    return [field for field in dataclasses.fields(settings_class) if field.compare]


def assign_setting(settings: object, name: str, value: object) -> None:
    """Store a normalized value in a frozen dataclass, from its `__post_init__`."""
    object.__setattr__(settings, name, value)


def validate_integer(name: str, value: object, minimum: int = 1, maximum: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise SettingError(f"{name} must be an integer, at least {minimum}; got {value!r}")
    if int(value) > maximum:
        raise SettingError(f"{name} is limited to {maximum:,}; got {value:,}")
    return int(value)


def validate_number(name: str, value: object, lower: float, upper: float = math.inf) -> float:
    """Return `value` if it lies strictly between `lower` and `upper`."""
    if not isinstance(value, numbers.Real) or not lower < float(value) < upper:
        bounds = f"above {lower:g} and below {upper:g}" if upper < math.inf else f"above {lower:g}"
        raise SettingError(f"{name} must be a number {bounds}; got {value!r}")
    return float(value)


def validate_choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise SettingError(f"{name} must be one of {format_names(choices)}; got {value!r}")
    return value


def validate_names(name: str, value: object) -> tuple[str, ...]:
    """Return one name or several as a tuple of distinct strings."""
    names = tuple(str(item) for item in _to_iterable(value))
    if not names:
        raise SettingError(f"{name} is empty")
    if len(set(names)) < len(names):
        repeated = [item for item in dict.fromkeys(names) if names.count(item) > 1]
        raise SettingError(f"{name} holds {format_names(repeated)} more than once")
    return names


def validate_levels(name: str, value: object) -> tuple[str, ...]:
    """Like `validate_names`, with each level in the form of `format_level`."""
    return validate_names(name, map(format_level, _to_iterable(value)))


def parse_number_or_name(text: str) -> float | str:
    """Convert a command-line option that is either a number or a name."""
    try:
        return float(text)
    except ValueError:
        return text


def to_float_array(name: str, value: object) -> Array:
    """Return a float64 copy of `value`, with NaN for the masked elements of a masked array."""
    try:
        array = np.array(value, np.float64)
    except TypeError, ValueError:
        raise SettingError(f"{name} must be an array of numbers; got {value!r:.80}") from None
    if isinstance(value, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(value), np.nan, array)
    return array


def freeze_array(value: NDArray) -> FrozenArray:
    return tuple(map(freeze_array, value)) if value.ndim else value.item()


def _to_iterable(value: object) -> Iterable[object]:
    return value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
