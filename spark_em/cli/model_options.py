"""A model's command-line options, generated from its dataclass fields."""

import argparse
import dataclasses
import itertools
import re
from collections.abc import Callable, Mapping

from spark_em.core.model import ModelSettings
from spark_em.core.settings import list_settings
from spark_em.families.covariance_settings import LOW_RANK
from spark_em.models.catalogue import MODELS

#: The metavars of the settings whose option is the path of a table, or of a text file.
TABLE_METAVAR = "TABLE"
FILE_METAVAR = "FILE"
#: Rejects a mistyped range, such as 1-80000, before its candidates are built.
_MAX_RANGE_LENGTH = 1000

type _Setting = dataclasses.Field[object]


def add_setting_options(
    group: argparse._ArgumentGroup, settings_class: type[ModelSettings], accepts_several: bool
) -> None:
    """Add an option for each setting that has a description.

    With `accepts_several`, a scalar setting takes a list of values, one for each candidate.
    """
    for setting in list_settings(settings_class):
        if not setting.metadata["help"]:
            continue
        keywords = dict(setting.metadata)
        keywords["help"] += _describe_default(setting.default)
        if accepts_several and _is_scalar(setting):
            convert = keywords.get("type", str)
            if convert is int:
                keywords["help"] += ", as in 2 4 or 1-8"
            if choices := keywords.pop("choices", ()):
                keywords["help"] += f": {' '.join(choices)}"
            keywords["nargs"] = "+"
            keywords["type"] = _build_list_converter(convert)
        group.add_argument(_format_flag(setting), required=_is_required(setting), **keywords)


def format_usage(settings_class: type[ModelSettings]) -> str:
    """Return a usage line that shows only the required settings."""
    required = [
        f"{_format_flag(setting)} {setting.name.upper()}"
        for setting in list_settings(settings_class)
        if _is_required(setting)
    ]
    return " ".join(["%(prog)s data", *required, "[options]"])


def build_candidates(
    options: argparse.Namespace, readers: Mapping[str, Callable[[str], object]]
) -> list[ModelSettings]:
    """Return the one model of `fit`, or each combination of the values given to `select`.

    Args:
        readers: For a setting with one of these metavars, reads its value from the given path.
    """
    settings_class = MODELS[options.model]
    grid: dict[str, list[object]] = {}
    for setting in list_settings(settings_class):
        if not (values := _list_values(options, setting)):
            continue
        read_value = readers.get(setting.metadata.get("metavar", ""))
        grid[setting.name] = [read_value(str(item)) if read_value else item for item in values]
    combinations = [
        dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())
    ]
    return [settings_class(**values) for values in _drop_unused_ranks(combinations)]


def _drop_unused_ranks(combinations: list[dict[str, object]]) -> list[dict[str, object]]:
    """If some of the combinations are low-rank, list each of the others once, without `rank`."""
    if not any(
        values.get("covariance") == LOW_RANK and "rank" in values for values in combinations
    ):
        return combinations
    distinct = []
    for values in combinations:
        applicable = values if values["covariance"] == LOW_RANK else values | {"rank": None}
        if applicable not in distinct:
            distinct.append(applicable)
    return distinct


def list_setting_paths(options: argparse.Namespace) -> list[tuple[str, str]]:
    """Return the flag and the path of each file that the model's settings name."""
    return [
        (_format_flag(setting), str(path))
        for setting in list_settings(MODELS[options.model])
        if setting.metadata.get("metavar") in (TABLE_METAVAR, FILE_METAVAR)
        for path in _list_values(options, setting)
    ]


def _list_values(options: argparse.Namespace, setting: _Setting) -> list[object]:
    """Return the values given for `setting`: none, one or, for `select`, several."""
    argument = getattr(options, setting.name, None)
    if argument is None:
        return []
    if options.command == "select" and _is_scalar(setting):
        return list(itertools.chain.from_iterable(argument))
    return [argument]


def _format_flag(setting: _Setting) -> str:
    return "--" + setting.name.replace("_", "-")


def _is_required(setting: _Setting) -> bool:
    return setting.default is dataclasses.MISSING


def _is_scalar(setting: _Setting) -> bool:
    """Return whether the option takes exactly one value: it is neither a list nor a switch."""
    return "nargs" not in setting.metadata and "action" not in setting.metadata


def _describe_default(default: object) -> str:
    if isinstance(default, tuple):
        return f" (default: {' '.join(map(str, default))})"
    return f" (default: {default})" if isinstance(default, str) else ""


def _build_list_converter(convert: Callable[[str], object]) -> Callable[[str], list[object]]:
    """Return a converter of one argument to a list: its value, or the integers of a range."""

    def parse_values(text: str) -> list[object]:
        bounds = re.fullmatch(r"(\d+)-(\d+)", text)
        if convert is not int or bounds is None:
            return [convert(text)]
        first, last = map(int, bounds.groups())
        if not 0 <= last - first < _MAX_RANGE_LENGTH:
            raise argparse.ArgumentTypeError(f"{text} must span 1 to {_MAX_RANGE_LENGTH:,} values")
        return list(range(first, last + 1))

    parse_values.__name__ = convert.__name__  # argparse prints it: "invalid int value".
    return parse_values
