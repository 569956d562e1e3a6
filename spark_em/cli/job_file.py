"""Conversion of a TOML job file to the equivalent command line."""

import argparse
import difflib
import tomllib
from collections.abc import Collection, Iterator
from pathlib import Path

from spark_em.core.errors import SettingError
from spark_em.core.messages import format_names
from spark_em.core.settings import validate_choice


def read_job_arguments(path: str, parser: argparse.ArgumentParser) -> list[str]:
    """Return the arguments for `parser` that the job file at `path` specifies.

    Its keys are the names of options, with hyphens or underscores. The table `[spark]` holds
    Spark properties.
    """
    job = _load_job(path)
    arguments = []
    while subparsers := _find_subparsers(parser):  # The command, then the model if it has one.
        choices = [name for name in subparsers.choices if name != "run"]
        key = subparsers.dest
        name = validate_choice(f'{key} in "{path}"', job.pop(key, None), choices)
        arguments.append(name)
        parser = subparsers.choices[name]

    spark_table = job.pop("spark", {})
    actions = {action.dest: action for action in parser._actions if action.dest != "help"}
    _reject_unknown_keys(job, actions, path)
    for key, action in actions.items():
        if key in job:
            arguments += _format_argument(action, job[key], path)
        elif not action.option_strings:
            raise SettingError(f'"{path}" needs the key "{key}"')
    for key, value in _flatten_properties("spark", spark_table):
        arguments.append(f"--conf={key}={value}")
    return arguments


def _load_job(path: str) -> dict[str, object]:
    """Return the file's top-level values, with underscores for the hyphens in their keys."""
    try:
        document = tomllib.loads(Path(path).read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise SettingError(f'cannot read the job file "{path}": {error}') from None
    job: dict[str, object] = {}
    for key, value in document.items():
        name = key.replace("-", "_")
        if name in job:
            raise SettingError(
                f'"{path}" has the key "{name}" twice, with hyphens and with underscores'
            )
        job[name] = value
    return job


def _find_subparsers(
    parser: argparse.ArgumentParser,
) -> argparse._SubParsersAction[argparse.ArgumentParser] | None:
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            return action
    return None


def _reject_unknown_keys(keys: Collection[str], known_keys: Collection[str], path: str) -> None:
    for key in keys:
        if key in known_keys:
            continue
        if matches := difflib.get_close_matches(key, known_keys, n=1):
            hint = f'did you mean "{matches[0]}"?'
        else:
            hint = f"the keys are {format_names(known_keys, len(known_keys))}"
        raise SettingError(f'"{path}" has the unknown key "{key}"; {hint}')


def _format_argument(action: argparse.Action, value: object, path: str) -> list[str]:
    """Return the arguments that pass `value` to an option or a positional argument."""
    flags = list(action.option_strings[:1])  # Empty for a positional argument.
    if action.nargs == 0:
        if not isinstance(value, bool):
            raise _build_type_error(action, "true or false", value, path)
        return flags if value else []

    takes_list = action.nargs is not None
    values = value if takes_list and isinstance(value, list) else [value]
    if any(isinstance(item, list | dict | bool) for item in values):
        raise _build_type_error(action, "a list" if takes_list else "a number or text", value, path)
    if flags and len(values) == 1:
        return [f"{flags[0]}={values[0]}"]  # This form allows a value that begins with a hyphen.
    return [*flags, *map(str, values)]


def _build_type_error(
    action: argparse.Action, expected: str, value: object, path: str
) -> SettingError:
    return SettingError(f'"{action.dest}" in "{path}" must be {expected}; got {value!r}')


def _flatten_properties(name: str, value: object) -> Iterator[tuple[str, str]]:
    """Yield the dotted name and the text of each value in nested tables."""
    if isinstance(value, dict):
        for key, item in value.items():
            full_name = key if key.startswith("spark.") else f"{name}.{key}"
            yield from _flatten_properties(full_name, item)
    elif isinstance(value, bool):
        yield name, str(value).lower()
    else:
        yield name, str(value)
