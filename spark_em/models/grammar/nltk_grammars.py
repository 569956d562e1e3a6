"""The reader of NLTK's grammar objects. It does not import NLTK."""

import itertools
from collections.abc import Hashable, Sequence
from typing import Protocol, runtime_checkable

from spark_em.core.protocols import CapabilityMeta
from spark_em.core.values import format_level
from spark_em.models.grammar.symbols import Symbol, format_probability, format_rule, format_symbol


@runtime_checkable
class _Nonterminal(Protocol, metaclass=CapabilityMeta):
    def symbol(self) -> Hashable: ...


class _Production(Protocol):
    def lhs(self) -> Hashable: ...

    def rhs(self) -> Sequence[Hashable]: ...


@runtime_checkable
class _Probabilistic(Protocol, metaclass=CapabilityMeta):
    def prob(self) -> float: ...


@runtime_checkable
class NltkGrammar(Protocol, metaclass=CapabilityMeta):
    """The members of `nltk.CFG` that are read."""

    def start(self) -> Hashable: ...

    def productions(self) -> Sequence[_Production]: ...


def serialize_productions(grammar: NltkGrammar) -> str:
    """Return the lossless text of `grammar`. Repeated productions add their probabilities."""
    productions = grammar.productions()
    rules = [(production.lhs(), *production.rhs()) for production in productions]
    tokens = _assign_tokens(list(dict.fromkeys(itertools.chain([grammar.start()], *rules))))
    probabilities: dict[str, list[float]] = {}
    for production, (parent, *children) in zip(productions, rules, strict=True):
        rule = format_rule(tokens[parent], (tokens[child] for child in children))
        terms = probabilities.setdefault(rule, [])
        if isinstance(production, _Probabilistic):
            terms.append(float(production.prob()))
    lines = [
        f"{rule} {format_probability(sum(terms))}" if terms else rule
        for rule, terms in probabilities.items()
    ]
    return "\n".join([f"%start {tokens[grammar.start()]}", *lines])


def _assign_tokens(symbols: Sequence[Hashable]) -> dict[Hashable, str]:
    """Return each symbol's token. Distinct nonterminals that print alike, as 1 and "1", differ."""
    tokens: dict[Hashable, str] = {}
    values = [symbol.symbol() for symbol in symbols if isinstance(symbol, _Nonterminal)]
    used_names = {value for value in values if isinstance(value, str)}
    for symbol in symbols:
        if not isinstance(symbol, _Nonterminal):
            tokens[symbol] = format_symbol(Symbol(format_level(symbol), is_word=True))
            continue
        name = str(symbol)
        if not isinstance(symbol.symbol(), str):
            while name in used_names:
                name += "_"
            used_names.add(name)
        tokens[symbol] = format_symbol(Symbol(name))
    return tokens
