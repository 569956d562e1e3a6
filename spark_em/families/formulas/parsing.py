"""Formulas such as "y ~ a + log(b) * group".

formulaic parses them and chooses the coding of categorical terms, once, on the driver. Executors
receive a `Design` of plain values, with the levels fixed.
"""

import functools
import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
lazy import formulaic
lazy import pandas as pd

from spark_em.core.design_state import DesignState
from spark_em.core.errors import DataError, SettingError
from spark_em.core.fields import Field, Numeric, find_value_indices
from spark_em.core.level_matching import find_level_index
from spark_em.core.messages import format_names
from spark_em.core.schema import ColumnUsage, Schema
from spark_em.core.values import format_level
from spark_em.families.formulas.design import MAX_TERMS, Design, Factor, Indicator
from spark_em.families.formulas.expressions import Expression
from spark_em.families.formulas.symbols import SymbolTable

#: What a dot expands to while the table's columns are unknown.
_ALL_OTHERS = "<all others>"
#: formulaic is slow, and each candidate of a selection parses the same few formulas repeatedly.
_CACHE_SIZE = 64


class _CodedFactor(NamedTuple):
    """An element of `Formula.factors`, and whether its base level is omitted."""

    factor_index: int
    omits_base_level: bool


@dataclass(frozen=True)
class Formula:
    """A parsed formula. Each of the `terms` is a product of factors; the intercept has none."""

    response: Expression | None
    terms: tuple[tuple[Expression, ...], ...]
    offsets: tuple[Expression, ...] = ()

    @property
    def factors(self) -> list[Expression]:
        return list(dict.fromkeys(itertools.chain(*self.terms, self.offsets)))

    @property
    def predictors(self) -> list[str]:
        return list(dict.fromkeys(name for factor in self.factors for name in factor.columns))

    @property
    def response_columns(self) -> list[str]:
        return list(dict.fromkeys(self.response.columns)) if self.response else []

    @property
    def columns(self) -> list[str] | None:
        """The columns that it reads, or None if a dot stands for all of a table's."""
        names = list(dict.fromkeys(self.response_columns + self.predictors))
        return None if _ALL_OTHERS in names else names

    @property
    def categorical_columns(self) -> list[str]:
        """The columns in C()."""
        return [factor.columns[0] for factor in self.factors if factor.is_categorical]

    def describe_columns(self) -> ColumnUsage:
        columns = self.columns
        return ColumnUsage(
            names=tuple(columns or ()),
            includes_others=columns is None,
            categorical=tuple(self.categorical_columns),
        )

    def select_fields(self, schema: Schema) -> tuple[Field, ...]:
        """Return the columns to read. Text columns, and those in factor(), are categories."""
        categorical = [factor for factor in self.factors if _is_categorical(factor, schema)]
        names = list(dict.fromkeys(factor.columns[0] for factor in categorical))
        categories = schema.describe_categories(names) if names else []
        fields: list[Field] = [describe_scalar(schema, name) for name in self.response_columns]
        for factor in self.factors:
            if factor in categorical:
                fields.append(categories[names.index(factor.columns[0])])
            else:
                fields += [describe_scalar(schema, name) for name in factor.columns]
        return tuple(dict.fromkeys(fields))

    def build_design(self, schema: Schema, fields: Sequence[Field]) -> Design:
        """Return the design for rows whose values are those of `fields`, with any fitted state."""
        design = self.build_unfitted_design(schema, fields)
        return design.with_state(_find_design_state(design.state_column, fields))

    def build_unfitted_design(self, schema: Schema, fields: Sequence[Field]) -> Design:
        terms = self._expand_terms(schema, fields)
        if not terms:
            raise SettingError("the formula has no terms")
        predictors = set(self.predictors)
        numeric_indices = {}
        predictor_indices = {}
        for field in fields:
            if isinstance(field, Numeric):
                numeric_indices[field.name] = _find_value_index(field, fields)
            if field.name in predictors:
                predictor_indices[field.name] = _find_value_index(field, fields)
        names, term_factors = zip(*terms, strict=True)
        return Design(
            names, term_factors, numeric_indices, predictor_indices, self.response, self.offsets
        )

    def _expand_terms(
        self, schema: Schema, fields: Sequence[Field]
    ) -> list[tuple[str, tuple[Factor, ...]]]:
        """Return the name and the factors of each coefficient."""
        factors = self.factors
        has_intercept = () in self.terms
        is_categorical = tuple(_is_categorical(factor, schema) for factor in factors)
        indexed_terms = tuple(tuple(map(factors.index, term)) for term in self.terms if term)
        expanded: list[tuple[str, tuple[Factor, ...]]] = []
        if has_intercept:
            expanded.append(("Intercept", ()))
        for term in _choose_coding(indexed_terms, is_categorical, has_intercept):
            alternatives = [
                _expand_factor(factors[index], omits_base_level, schema, fields)
                for index, omits_base_level in term
            ]
            if len(expanded) + math.prod(map(len, alternatives)) > MAX_TERMS:
                text = ":".join(factors[index].text for index, _ in term)
                raise DataError(f'"{text}" gives the formula over {MAX_TERMS:,} coefficients')
            for combination in itertools.product(*alternatives):
                names, term_factors = zip(*combination, strict=True)
                expanded.append((":".join(names), term_factors))
        return expanded


def parse_formula(
    text: object, available_columns: Sequence[str] = (_ALL_OTHERS,), display_text: str | None = None
) -> Formula:
    """Parse a user's formula. A dot in it stands for the `available_columns`.

    If `text` was derived from what the user wrote, error messages quote `display_text` instead.
    """
    if not isinstance(text, str) or "~" not in text:
        raise SettingError(f'formula must be text such as "y ~ a + b"; got {text!r:.80}')
    return _parse_text(text, tuple(available_columns), display_text or text)


def describe_scalar(schema: Schema, name: str) -> Numeric:
    """Describe a column of single numbers, or raise a DataError."""
    if schema.is_time(name):
        return Numeric(name, is_time=True)
    field = schema.describe_numeric(name)
    if field.length is not None:
        raise DataError(f'column "{name}" holds vectors; a formula needs single numbers')
    return field


def _is_categorical(factor: Expression, schema: Schema) -> bool:
    name = factor.columns[0]
    if factor.is_categorical:
        return True
    return factor.is_column and not schema.is_numeric(name) and not schema.is_time(name)


def _find_design_state(name: str, fields: Sequence[Field]) -> DesignState | None:
    numeric_fields = (field for field in fields if isinstance(field, Numeric))
    return next(field.design_state for field in numeric_fields if field.name == name)


def _find_value_index(field: Field, fields: Sequence[Field]) -> int:
    return find_value_indices([field], fields)[0]


def _expand_factor(
    factor: Expression, omits_base_level: bool, schema: Schema, fields: Sequence[Field]
) -> list[tuple[str, Factor]]:
    """Return a numeric factor, or an indicator for each level of a categorical one, with names."""
    if not _is_categorical(factor, schema):
        return [(column.text, column) for column in factor.basis or [factor]]
    [field] = schema.describe_categories(factor.columns)
    base_code = 0 if factor.base_level is None else find_level_index(factor.base_level, field)
    if base_code is None:
        base_level = format_level(factor.base_level)
        raise DataError(
            f'column "{field.name}" has no level "{base_level}", only {format_names(field.levels)}'
        )
    value_index = _find_value_index(field, fields)
    return [
        (f"{field.name}[{level}]", Indicator(value_index, code))
        for code, level in enumerate(field.levels)
        if not (omits_base_level and code == base_code)
    ]


@functools.lru_cache(_CACHE_SIZE)
def _choose_coding(
    terms: tuple[tuple[int, ...], ...], is_categorical: tuple[bool, ...], has_intercept: bool
) -> list[list[_CodedFactor]]:
    """Split `terms`, of factor indices, into the subterms of a design matrix of full rank.

    The choice does not depend on the data, so formulaic makes it for a table of two rows.
    """
    if not any(is_categorical):
        return [[_CodedFactor(index, False) for index in term] for term in terms]
    term_texts = [":".join(f"v{index}" for index in term) for term in terms]
    text = " + ".join(["1" if has_intercept else "0", *term_texts])
    columns = {
        f"v{index}": ["a", "b"] if has_levels else np.ones(2)
        for index, has_levels in enumerate(is_categorical)
    }
    spec = formulaic.model_matrix(text, pd.DataFrame(columns), context={}).model_spec
    assert isinstance(spec, formulaic.ModelSpec)
    assert spec.structure is not None
    return [
        [
            _CodedFactor(int(scoped.factor.expr.removeprefix("v")), scoped.reduced)
            for scoped in subterm.factors
        ]
        for term in spec.structure
        for subterm in term.scoped_terms
        if subterm.factors
    ]


@functools.lru_cache(_CACHE_SIZE)
def _parse_text(text: str, available_columns: tuple[str, ...], display_text: str) -> Formula:
    subject = f'the formula "{display_text}"'
    symbols = SymbolTable()
    left_text, _, right_text = symbols.replace_factors(text).partition("~")
    match _parse_side(f"0 + {left_text}", symbols, (), subject) if left_text.strip() else ():
        case []:
            response = None
        case [[response]] if not (response.is_categorical or response.is_offset or response.basis):
            pass
        case _:
            raise SettingError(f'{subject} must have one number to the left of "~"')

    response_columns: list[str] = response.columns if response else []
    other_columns = [name for name in available_columns if name not in response_columns]
    terms = []
    offsets = []
    for term in _parse_side(right_text, symbols, other_columns, subject):
        if not any(factor.is_offset for factor in term):
            terms.append(term)
        elif len(term) == 1:
            offsets.append(term[0])
        else:
            raise SettingError(f"{subject} has an offset in an interaction")
    formula = Formula(response, tuple(terms), tuple(offsets))
    if repeated := set(formula.response_columns) & set(formula.predictors):
        raise SettingError(f"{subject} has {format_names(repeated)} on both sides")
    return formula


def _parse_side(
    text: str, symbols: SymbolTable, dot_columns: Sequence[str], subject: str
) -> tuple[tuple[Expression, ...], ...]:
    """Return the terms of one side of a formula, in which `symbols` stand for the factors."""
    context = {"__formulaic_variables_available__": list(map(symbols.add_column, dot_columns))}
    try:
        parsed = formulaic.Formula(f"~ {text}", _context=context)
    except (formulaic.errors.FormulaicError, SyntaxError) as error:
        # formulaic marks the position of the error with terminal colors and special brackets.
        cause = re.sub(r"\x1b\[[\d;]*m|[⧛⧚]", "", str(error).partition("\n")[0])
        raise SettingError(
            f"{subject} cannot be parsed: {symbols.restore_factors(cause)}"
        ) from None
    if not isinstance(parsed, formulaic.SimpleFormula):
        raise SettingError(f'{subject} cannot be parsed: "|" has no meaning here')
    return tuple(
        tuple(symbols.get_factor(factor.expr) for factor in term.factors if factor.expr != "1")
        for term in parsed
    )
