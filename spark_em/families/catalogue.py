"""Families by name, as saved models, job files and the command line specify them."""

import json
import re
from collections.abc import Mapping, Sequence

from spark_em.core.errors import SettingError
from spark_em.core.messages import format_names
from spark_em.core.settings import list_settings, validate_choice
from spark_em.families.base import Family
from spark_em.families.binomial import Bernoulli, Binomial
from spark_em.families.categorical import Categorical
from spark_em.families.exponential import Exponential
from spark_em.families.gamma import Gamma
from spark_em.families.gaussian import Gaussian
from spark_em.families.laplace import Laplace
from spark_em.families.linear_regression import LinearRegression
from spark_em.families.log_normal import LogNormal
from spark_em.families.multinomial import Multinomial
from spark_em.families.poisson import Poisson
from spark_em.families.product import Product
from spark_em.families.student_t import StudentT

type _SingleSpec = Family | str | Mapping[str, object]
#: A family or a list of them, each as an object, as text, or as a mapping of its settings.
type FamilySpec = _SingleSpec | Sequence[_SingleSpec]

_FAMILY_CLASSES: tuple[type[Family], ...] = (
    Gaussian,
    StudentT,
    Laplace,
    Poisson,
    Bernoulli,
    Binomial,
    Categorical,
    Multinomial,
    Exponential,
    Gamma,
    LogNormal,
    LinearRegression,
)
FAMILIES = {family_class.kind: family_class for family_class in _FAMILY_CLASSES}
FAMILY_HELP = (
    "one or more of NAME, NAME:COLUMN,COLUMN or NAME,SETTING=VALUE:COLUMN,…; for linear-regression "
    f"a formula follows the colon. The names are {', '.join(FAMILIES)}"
)


def parse_families(value: object) -> Family | tuple[Family, ...]:
    """Validate a `FamilySpec`, and return one family or a tuple of several."""
    specs = value if isinstance(value, list | tuple) else [value]
    families = tuple(map(_parse_family, specs))
    if not families:
        raise SettingError("family is empty")
    return families[0] if len(families) == 1 else families


def combine_families(families: Family | tuple[Family, ...]) -> Family:
    """Return the result of `parse_families` as one family; raise if their columns overlap."""
    return families if isinstance(families, Family) else Product(families)


def build_family(value: object) -> Family:
    """Return the one family that a `FamilySpec` stands for."""
    return combine_families(parse_families(value))


def _parse_family(spec: object) -> Family:
    if isinstance(spec, Family):
        return spec
    if not isinstance(spec, str | Mapping):
        raise SettingError(f'family must be one such as em.Poisson("visits"); got {spec!r:.80}')
    settings = _parse_text(spec) if isinstance(spec, str) else dict(spec)
    kind = validate_choice("a family", settings.pop("family", None), FAMILIES)
    names = [field.name for field in list_settings(FAMILIES[kind])]
    if unknown := [name for name in settings if name not in names]:
        raise SettingError(
            f"{kind} has no setting {format_names(unknown)}, only {format_names(names)}"
        )
    return FAMILIES[kind](**settings)


def _parse_text(text: str) -> dict[str, object]:
    """Return the settings in text of the form that `FAMILY_HELP` describes."""
    head, _, tail = text.partition(":")
    kind, *options = (word.strip() for word in head.split(","))
    settings: dict[str, object] = {"family": kind}
    for option in options:
        name, _, value = option.partition("=")
        is_number = re.fullmatch(r"(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?", value)
        settings[name] = json.loads(value) if is_number else value
    if kind == LinearRegression.kind:
        settings["formula"] = tail
    elif tail:
        settings["columns"] = [column.strip() for column in tail.split(",")]
    return settings
