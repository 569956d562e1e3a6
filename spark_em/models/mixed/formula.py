"""The parser of lme4 formulas, such as "y ~ x + (x | school/pupil)"."""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from spark_em.core.errors import SettingError
from spark_em.families.formulas.parsing import Formula, parse_formula

#: Stands for a random term while the fixed part is parsed.
_PLACEHOLDER = "__random__"
#: The effects, the bar and the grouping of a random term. A bar within backticks is part of a name.
_RANDOM_TERM = re.compile(r"((?:`[^`]*`|[^`|])*)(\|\|?)(.*)", re.DOTALL)
#: The model's settings are parsed in several steps of each fit, so recent results are kept.
_CACHE_SIZE = 64


@dataclass(frozen=True)
class RandomPart:
    """One "(effects | group_columns)". `is_correlated` is false for "||"."""

    effects: Formula
    group_columns: tuple[str, ...]
    is_correlated: bool


@dataclass(frozen=True)
class MixedFormula:
    """The fixed part of a formula, with its response, and the random parts in order."""

    fixed_part: Formula
    random_parts: tuple[RandomPart, ...]

    @property
    def subformulas(self) -> list[Formula]:
        """The fixed part and the effects of each random part."""
        return [self.fixed_part, *(part.effects for part in self.random_parts)]

    @property
    def group_columns(self) -> list[str]:
        names = (name for part in self.random_parts for name in part.group_columns)
        return list(dict.fromkeys(names))


@functools.lru_cache(_CACHE_SIZE)
def parse_mixed_formula(text: str, table_columns: tuple[str, ...] | None = None) -> MixedFormula:
    """Parse `text`. A dot in its fixed part stands for the `table_columns` that define no group."""
    fixed_text = text
    random_parts: list[RandomPart] = []
    # From right to left, so that a replacement does not move the remaining spans.
    for start, stop in reversed(list(_find_outer_parentheses(text))):
        if match := _RANDOM_TERM.fullmatch(text[start + 1 : stop - 1]):
            random_parts = _parse_random_term(match) + random_parts
            fixed_text = fixed_text[:start] + _PLACEHOLDER + fixed_text[stop:]
    if not random_parts:
        if text.count("(") != text.count(")"):
            raise SettingError(f'the formula "{text}" has an unmatched parenthesis')
        raise SettingError(f'the formula "{text}" needs a random term, such as "(1 | group)"')

    if table_columns is None:
        formula = parse_formula(fixed_text, display_text=text)
    else:
        group_columns = {name for part in random_parts for name in part.group_columns}
        other_columns = [name for name in table_columns if name not in group_columns]
        formula = parse_formula(fixed_text, other_columns, display_text=text)
    terms = (term for term in formula.terms if [factor.text for factor in term] != [_PLACEHOLDER])
    fixed_part = replace(formula, terms=tuple(terms))
    has_nested_random_term = any(_PLACEHOLDER in name for name in fixed_part.predictors)
    if has_nested_random_term or not fixed_part.response_columns:
        raise SettingError(f'the formula "{text}" must be like "y ~ x + (x | group)"')
    return MixedFormula(fixed_part, tuple(random_parts))


def _find_outer_parentheses(text: str) -> Iterator[tuple[int, int]]:
    """Yield the span of each outermost pair of parentheses, ignoring those within backticks."""
    depth = 0
    start = 0
    for token in re.finditer(r"`[^`]*`|[()]", text):
        if token[0] == "(":
            depth += 1
            if depth == 1:
                start = token.start()
        elif token[0] == ")":
            depth -= 1
            if depth == 0:
                yield start, token.end()


def _parse_random_term(match: re.Match[str]) -> list[RandomPart]:
    """Return a part for each grouping: "a/b" has the groupings "a" and "a:b"."""
    effects_text, bar, grouping_text = match.groups()
    groupings = parse_formula(f"~ 0 + {grouping_text}").terms
    if not groupings or not all(factor.is_column for factors in groupings for factor in factors):
        raise SettingError(f'in "({match[0]})" only names of columns may follow the bar')
    effects = parse_formula(f"~ {effects_text}")
    if effects.offsets:
        raise SettingError(f'the random term "({match[0]})" cannot have an offset')
    return [
        RandomPart(effects, tuple(factor.columns[0] for factor in factors), bar == "|")
        for factors in groupings
    ]
