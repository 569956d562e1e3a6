"""The reader of NLTK's text form of a grammar."""

import functools
import itertools
import re
from collections.abc import Sequence

import numpy as np

from spark_em.core.arrays import Array
from spark_em.core.errors import SettingError
from spark_em.core.messages import format_names
from spark_em.core.ragged import compute_offsets
from spark_em.models.grammar.rules import RuleSet
from spark_em.models.grammar.symbols import (
    BARE_NAME,
    ESCAPED_SYMBOL,
    QUOTED_WORD,
    Symbol,
    parse_symbol,
)

_SYMBOL = re.compile(f"{ESCAPED_SYMBOL}|{QUOTED_WORD}|{BARE_NAME}")
#: A symbol, a probability in brackets, a bar, or a comment.
_TOKEN = re.compile(rf"""\s*({_SYMBOL.pattern}|\[[^\]]*\]|\||#.*|''|"")""")
_START_LINE = re.compile(rf"%start\s+({ESCAPED_SYMBOL}|{BARE_NAME})(?:\s+#.*)?")
#: The left side and the rest. A name may contain "->" if white space separates it from the arrow.
_RULE_LINE = re.compile(rf"({ESCAPED_SYMBOL}|{BARE_NAME}(?=\s+->)|{BARE_NAME}?)\s*->(.*)")
_LINE_CONTINUATION = re.compile(r"\\[ \t]*\r?\n")
#: A nonterminal's probabilities may be rounded by this much in total. NLTK allows the same.
_SUM_TOLERANCE = 0.01
#: The settings parse their text whenever they are validated, printed or bound.
_CACHED_GRAMMAR_COUNT = 16

#: The right sides of one nonterminal's rules, each with its probability if the text gives one.
type _Alternatives = dict[tuple[Symbol, ...], float | None]


@functools.lru_cache(_CACHED_GRAMMAR_COUNT)
def parse_rules(text: str) -> RuleSet:
    """Parse lines such as `NP -> Det N [0.7] | 'it' [0.3]`. Omitted probabilities are uniform."""
    start_symbols: list[Symbol] = []
    alternatives: dict[Symbol, _Alternatives] = {}
    for line in map(str.strip, _LINE_CONTINUATION.sub(" ", text).splitlines()):
        if start_match := _START_LINE.fullmatch(line):
            start_symbols = [parse_symbol(start_match[1])]
        elif line and not line.startswith("#"):
            parent, tokens = _split_rule_line(line)
            _add_alternatives(alternatives.setdefault(parent, {}), tokens, line)
    nonterminals = list(dict.fromkeys([*start_symbols, *alternatives]))
    return _encode_rules(nonterminals, alternatives)


def _split_rule_line(line: str) -> tuple[Symbol, list[str]]:
    """Return the nonterminal before the arrow, and the tokens after it."""
    match = _RULE_LINE.fullmatch(line)
    if not match or _TOKEN.sub("", match[2]) or parse_symbol(match[1]).is_word:
        raise _build_line_error(line, "does not have the form S -> NP VP [0.9] | 'yes' [0.1]")
    tokens = [token for token in _TOKEN.findall(match[2]) if not token.startswith("#")]
    return parse_symbol(match[1]), tokens


def _build_line_error(line: str, cause: str) -> SettingError:
    return SettingError(f'the grammar\'s line "{line:.200}" {cause}')


def _add_alternatives(alternatives: _Alternatives, tokens: list[str], line: str) -> None:
    """Add the rules in `tokens`, the part of `line` after its arrow."""
    bar_indices = [index for index, token in enumerate(tokens) if token == "|"]
    for previous_bar, next_bar in itertools.pairwise([-1, *bar_indices, len(tokens)]):
        rule_tokens = tokens[previous_bar + 1 : next_bar]
        probability = None
        if rule_tokens and rule_tokens[-1][0] == "[" and not _SYMBOL.fullmatch(rule_tokens[-1]):
            probability = _parse_probability(rule_tokens.pop(), line)
        right_side = _parse_right_side(rule_tokens, line)
        if right_side in alternatives:
            raise _build_line_error(line, "repeats a rule")
        alternatives[right_side] = probability


def _parse_probability(token: str, line: str) -> float:
    try:
        return float(token[1:-1])
    except ValueError:
        raise _build_line_error(line, f"has the probability {token}, not a number") from None


def _parse_right_side(tokens: Sequence[str], line: str) -> tuple[Symbol, ...]:
    for token in tokens:
        if not _SYMBOL.fullmatch(token):
            raise _build_line_error(
                line,
                f"has {token}, which is neither a nonterminal nor a word; an empty rule has no "
                "symbols, as in A -> 'x' |",
            )
    return tuple(map(parse_symbol, tokens))


def _encode_rules(
    nonterminals: Sequence[Symbol], alternatives: dict[Symbol, _Alternatives]
) -> RuleSet:
    """Number the symbols: `nonterminals` in order, then the words by first occurrence."""
    used_symbols = list(itertools.chain(*itertools.chain(*alternatives.values())))
    undefined_names = {
        symbol.text
        for symbol in (*nonterminals, *used_symbols)
        if not symbol.is_word and symbol not in alternatives
    }
    if undefined_names:
        raise SettingError(
            f"the grammar has no rule for {format_names(sorted(undefined_names))}; "
            "a word needs quotes"
        )
    words = list(dict.fromkeys(symbol for symbol in used_symbols if symbol.is_word))
    if not words:
        raise SettingError("the grammar has no words")

    indices = {symbol: index for index, symbol in enumerate([*nonterminals, *words])}
    groups = [alternatives[symbol] for symbol in nonterminals]
    right_sides = list(itertools.chain(*groups))
    probabilities = [
        _normalize_probabilities(symbol.text, list(alternatives[symbol].values()))
        for symbol in nonterminals
    ]
    return RuleSet(
        nonterminals=[symbol.text for symbol in nonterminals],
        words=tuple(symbol.text for symbol in words),
        parents=np.arange(len(groups)).repeat([len(group) for group in groups]),
        offsets=compute_offsets(np.array([len(right_side) for right_side in right_sides])),
        symbols=np.array([indices[symbol] for symbol in itertools.chain(*right_sides)]),
        initial_probabilities=np.concatenate(probabilities),
    )


def _normalize_probabilities(nonterminal: str, values: Sequence[float | None]) -> Array:
    if all(value is None for value in values):
        return np.full(len(values), 1 / len(values))
    probabilities = np.array(values, float)
    if not ((probabilities >= 0).all() and abs(probabilities.sum() - 1) <= _SUM_TOLERANCE):
        raise SettingError(
            f'the rules of "{nonterminal}" must all have probabilities that add up to 1, or none; '
            f"they add up to {np.nansum(probabilities):.6g}"
        )
    return probabilities / probabilities.sum()
