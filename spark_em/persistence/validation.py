"""Validators of stored JSON values. Each error names the key, as in `data.fields[0].name`."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping

from spark_em.core.settings import Json

#: Takes a value and its key, and raises a ValueError if the value is invalid.
type Validator = Callable[[Json, str], None]


def expect_value(requirement: str, is_valid: Callable[[Json], bool]) -> Validator:
    """Return a validator whose message completes "must be …" with `requirement`."""

    def validate_value(value: Json, key: str) -> None:
        if not is_valid(value):
            raise ValueError(f'key "{key}" must be {requirement}; got {value!r:.80}')

    return validate_value


def expect_integer(minimum: int, maximum: int = 2**63 - 1) -> Validator:
    return expect_value(
        f"an integer from {minimum:,} to {maximum:,}",
        lambda value: type(value) is int and minimum <= value <= maximum,
    )


def expect_number(minimum: float = -math.inf, maximum: float = math.inf) -> Validator:
    return expect_value(
        f"a number from {minimum:g} to {maximum:g}",
        lambda value: type(value) in (int, float) and minimum <= value <= maximum,
    )


def allow_null(validate: Validator) -> Validator:
    return lambda value, key: None if value is None else validate(value, key)


def expect_list(validate_item: Validator) -> Validator:
    def validate_list(value: Json, key: str) -> None:
        LIST(value, key)
        for index, item in enumerate(value):
            validate_item(item, f"{key}[{index}]")

    return validate_list


def expect_object(
    required: Mapping[str, Validator], optional: Mapping[str, Validator] | None = None
) -> Validator:
    """Return a validator of the `required` and `optional` keys. It ignores all others."""

    def validate_object(value: Json, key: str) -> None:
        OBJECT(value, key)
        for name, validate in {**required, **(optional or {})}.items():
            if name in value:
                validate(value[name], join_keys(key, name))
            elif name in required:
                raise ValueError(f'key "{join_keys(key, name)}" is missing')

    return validate_object


ANYTHING = expect_value("any value", lambda value: True)
BOOLEAN = expect_value("true or false", lambda value: isinstance(value, bool))
TEXT = expect_value("a string", lambda value: isinstance(value, str))
LIST = expect_value("a list", lambda value: isinstance(value, list))
OBJECT = expect_value("an object", lambda value: isinstance(value, dict))


def reject_non_finite_numbers(value: Json, key: str = "") -> None:
    if isinstance(value, dict):
        for name, item in value.items():
            reject_non_finite_numbers(item, join_keys(key, name))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            reject_non_finite_numbers(item, f"{key}[{index}]")
    elif isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f'key "{key}" must be finite; got {value}')


def join_keys(parent: str, name: str) -> str:
    return f"{parent}.{name}" if parent else name


@contextlib.contextmanager
def attribute_errors(*keys: str) -> Iterator[None]:
    """Convert an error of code that is given the stored values of `keys` to one that names them."""
    try:
        yield
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        ArithmeticError,
        AssertionError,
    ) as error:
        names = " or ".join(f'"{key}"' for key in keys)
        raise ValueError(f"key {names} is invalid: {error}") from None
