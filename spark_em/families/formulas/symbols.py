"""Placeholders for the factors of a formula, so that formulaic parses only its operators.

formulaic reads a call as Python, in which `class` is no name, and takes the column `1` for the
intercept.
"""

import re

from spark_em.families.formulas.expressions import Expression, parse_expression

#: The start of a factor, or the operator %in%, or a number.
_FACTOR_START = re.compile(
    r"`(?P<quoted>[^`]*)`|%in%|[\d.]+(?![\w.])|(?P<call>[\w.]+\s*\(|\{)|(?P<bare>[\w.]+)"
)
#: A bracket, or quoted text in which brackets do not count.
_BRACKET = re.compile(r"""`[^`]*`|"[^"]*"|'[^']*'|(?P<opening>[({])|(?P<closing>[)}])""")
_SYMBOL = re.compile(r"__factor\d+__")


class SymbolTable:
    """Gives each distinct factor an identifier."""

    def __init__(self) -> None:
        self._symbols: dict[Expression, str] = {}
        self._factors: dict[str, Expression] = {}

    def replace_factors(self, text: str) -> str:
        """Return the formula `text` with a symbol for each name and each call."""
        parts = []
        position = 0
        while match := _FACTOR_START.search(text, position):
            parts.append(text[position : match.start()])
            position = match.end()
            if match.lastgroup is None:
                parts.append(match[0])
            elif match.lastgroup == "call":
                position = _find_call_end(text, match.start())
                source = text[match.start() : position].removeprefix("{").removesuffix("}")
                parts.append(f" {self._add_factor(parse_expression(source))} ")
            else:
                parts.append(f" {self.add_column(match[match.lastgroup])} ")
        return "".join([*parts, text[position:]])

    def restore_factors(self, text: str) -> str:
        return _SYMBOL.sub(lambda match: self._factors[match[0]].text, text)

    def add_column(self, name: str) -> str:
        return self._add_factor(Expression(name, name))

    def get_factor(self, symbol: str) -> Expression:
        """Return the factor of `symbol`, or raise a SettingError for a literal such as 2."""
        return self._factors.get(symbol) or parse_expression(self.restore_factors(symbol))

    def _add_factor(self, factor: Expression) -> str:
        symbol = self._symbols.setdefault(factor, f"__factor{len(self._symbols)}__")
        self._factors[symbol] = factor
        return symbol


def _find_call_end(text: str, start: int) -> int:
    """Return the index after the bracket that closes the call at `start`, or that of the end."""
    depth = 0
    for match in _BRACKET.finditer(text, start):
        if match.lastgroup == "opening":
            depth += 1
        elif match.lastgroup == "closing":
            depth -= 1
            if not depth:
                return match.end()
    return len(text)
