"""The text of a grammar's symbols.

NLTK's text form has no escapes. A symbol that it cannot hold is written as a JSON string in
brackets: `[symbol "S|<NP-VP>"]` is a nonterminal, and `[word "a\\nb"]` is a word.
"""

import json
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

#: The patterns of an escaped symbol, of a word in quotes, and of an unescaped nonterminal.
ESCAPED_SYMBOL = r'\[(?:symbol|word) "(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"\]'
QUOTED_WORD = r""""[^"]+"|'[^']+'"""
BARE_NAME = r"""(?!->|#)[^\s'"\[|]+"""

_BARE_NAME = re.compile(BARE_NAME)


class Symbol(NamedTuple):
    text: str
    is_word: bool = False


def parse_symbol(token: str) -> Symbol:
    """Return the symbol of a `token` that matches one of the three patterns."""
    if token[0] == "[":
        kind, literal = token[1:-1].split(" ", 1)
        return Symbol(json.loads(literal), is_word=kind == "word")
    return Symbol(token[1:-1], is_word=True) if token[0] in "'\"" else Symbol(token)


def format_symbol(symbol: Symbol) -> str:
    """Return the token from which `parse_symbol` recovers `symbol`."""
    text = symbol.text
    if not symbol.is_word:
        # A backslash at the end of a line continues the line.
        is_bare = _BARE_NAME.fullmatch(text) and not text.endswith("\\")
        return text if is_bare else f"[symbol {json.dumps(text)}]"
    quote = '"' if "'" in text else "'"
    is_quotable = quote not in text and text.splitlines() == [text]
    return f"{quote}{text}{quote}" if is_quotable else f"[word {json.dumps(text)}]"


def format_rule(parent_token: str, child_tokens: Iterable[str]) -> str:
    return " ".join([parent_token, "->", *child_tokens])


def format_probability(probability: float) -> str:
    """Return every significant digit, without an exponent, which NLTK does not read."""
    return f"[{np.format_float_positional(probability, trim='0')}]"
