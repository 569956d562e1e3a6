"""Prints reference.md from the public docstrings. `make reference` saves it."""

import annotationlib
import functools
import inspect
import re
from collections.abc import Callable, Iterator

import spark_em as em
from spark_em.families.base import Family
from spark_em.models.catalogue import MODELS

#: Each public name is listed under the first heading whose predicate accepts it.
SECTIONS: dict[str, Callable[..., bool]] = {
    "Functions": inspect.isfunction,
    "Results": lambda value: value in (em.Fit, em.Selection, em.Modes, em.Updater),
    "Models": lambda value: value in (*MODELS.values(), em.ConjugatePrior),
    "Families": lambda value: issubclass(value, Family),
    "Algorithms": lambda value: value.__module__.startswith("spark_em.algorithms"),
    "Errors": lambda value: issubclass(value, Exception),
    "For a model of your own": lambda value: True,
}
NOT_CONSTRUCTED_BY_USERS = (em.Fit, em.Selection, em.Model, em.ModelSettings, em.Block, em.Sample)


def format_signature(name: str, value: Callable[..., object]) -> str:
    """Return the call signature without annotations."""
    signature = inspect.signature(value, annotation_format=annotationlib.Format.STRING)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    return f"{name}{inspect.Signature(parameters)}"


def format_docstring(value: object) -> str:
    """Return the docstring, with the entries of its "Args:" and similar sections as lists."""
    text = re.sub(r"\n {8,}", " ", inspect.getdoc(value) or "")
    text = re.sub(r"^(Args|Returns|Raises|Attributes):$", r"**\1**\n", text, flags=re.M)
    text = re.sub(r"^ {4}([\w, ]+): ", r"- `\1`: ", text, flags=re.M)
    return re.sub(r"(\*\*Returns\*\*\n\n) +", r"\1", text)


def format_members(result_class: type) -> Iterator[str]:
    for name in vars(result_class):
        member = getattr(result_class, name, None)
        title = f"{result_class.__name__}.{name}"
        if name.startswith("_"):
            continue
        if inspect.isfunction(member):
            yield f"#### `{format_signature(title, member)}`\n\n{format_docstring(member)}"
        elif isinstance(member, property | functools.cached_property):
            yield f"#### `{title}`\n\n{format_docstring(member)}"


def build_page() -> str:
    remaining = {name: getattr(em, name) for name in em.__all__}
    parts = ["# Reference", "After `import spark_em as em`. `make reference` writes this page."]
    for title, accepts in SECTIONS.items():
        parts.append(f"## {title}")
        for name in [name for name, value in remaining.items() if accepts(value)]:
            value = remaining.pop(name)
            omits_signature = title == "Errors" or value in NOT_CONSTRUCTED_BY_USERS
            heading = f"em.{name}" if omits_signature else format_signature(f"em.{name}", value)
            parts += [f"### `{heading}`", format_docstring(value)]
            if title == "Results":
                parts += format_members(value)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    print(build_page(), end="")
