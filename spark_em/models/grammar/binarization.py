"""The conversion of a grammar to lexical (A -> word), binary (A -> B C) and unary (A -> B) rules.

Auxiliary symbols stand for the prefixes of longer rules, and for the words inside them. Each has
one rule, of probability 1. A binary rule with a nullable child also acts as a unary rule for its
other child, so the chart needs no empty spans.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from spark_em.core.arrays import Integers, Mask
from spark_em.core.errors import SettingError
from spark_em.core.ragged import compute_offsets
from spark_em.models.grammar.rules import RuleSet

#: The limit on the symbols in unary rules, whose closure is a dense matrix (32 MB at this size).
MAX_UNARY_SYMBOLS = 2000
#: The source of an auxiliary symbol's rule.
NO_SOURCE = -1
#: An absent child.
NO_SYMBOL = -1
#: The columns of a table of rules.
_SOURCE, _PARENT, _LEFT, _RIGHT = range(4)


class UnaryRules(NamedTuple):
    """The rules in which one child yields all words, and its sibling, if any, is empty.

    Attributes:
        symbols: The parents and children, in ascending order.
        sources: For each rule, its index in the `RuleSet`.
        edges: For each rule, the indices of its parent and child in `symbols`.
        siblings: For each rule, its nullable child or NO_SYMBOL.
        has_left_sibling: For each rule, whether that child is the first.
    """

    symbols: Integers
    sources: Integers
    edges: tuple[Integers, ...]
    siblings: Integers
    has_left_sibling: Mask


class NullableRules(NamedTuple):
    """The rules without a child that must yield a word. `children` is (2, rules)."""

    sources: Integers
    parents: Integers
    children: Integers


@dataclass(frozen=True, eq=False)
class BinarizedGrammar:
    """The lexical rules sorted by word, then the binary rules sorted by their pair of children.

    Attributes:
        symbol_count: The number of nonterminals and auxiliary symbols.
        sources, parents: For each of those rules, its index in `rules`, and its left side.
        word_offsets, pair_offsets: Delimit the rules of each word, and of each distinct pair.
        left_children, right_children: The symbols of each distinct pair.
    """

    rules: RuleSet
    symbol_count: int
    sources: Integers
    parents: Integers
    word_offsets: Integers
    pair_offsets: Integers
    left_children: Integers
    right_children: Integers
    unary_rules: UnaryRules
    nullable_rules: NullableRules


class _RuleSplitter:
    """Splits long rules, and those that mix words with nonterminals, into rows of a rule table."""

    def __init__(self, nonterminal_count: int) -> None:
        self._nonterminal_count = nonterminal_count
        self._auxiliary_symbols: dict[tuple[int, ...], int] = {}
        self.lexical_rows: list[list[int]] = []
        self.binary_rows: list[list[int]] = []

    @property
    def symbol_count(self) -> int:
        return self._nonterminal_count + len(self._auxiliary_symbols)

    @property
    def auxiliary_sequences(self) -> list[tuple[int, ...]]:
        """The symbols for which each auxiliary symbol stands."""
        return list(self._auxiliary_symbols)

    def add_rule(self, source: int, parent: int, right_side: tuple[int, ...]) -> None:
        if len(right_side) == 1:
            self.lexical_rows.append([source, parent, right_side[0], NO_SYMBOL])
            return
        left_child = self._intern_symbols(right_side[:-1])
        right_child = self._intern_symbols(right_side[-1:])
        self.binary_rows.append([source, parent, left_child, right_child])

    def _intern_symbols(self, symbols: tuple[int, ...]) -> int:
        """Return the one symbol that stands for `symbols`, and add its rule if it is new."""
        if len(symbols) == 1 and symbols[0] < self._nonterminal_count:
            return symbols[0]
        if symbols not in self._auxiliary_symbols:
            self._auxiliary_symbols[symbols] = self.symbol_count
            self.add_rule(NO_SOURCE, self._auxiliary_symbols[symbols], symbols)
        return self._auxiliary_symbols[symbols]


def binarize_rules(rules: RuleSet) -> BinarizedGrammar:
    """Return a grammar that gives each sentence and parse the same probability as `rules`."""
    k = len(rules.nonterminals)
    lengths = np.diff(rules.offsets)
    padded_symbols = np.append(rules.symbols, NO_SYMBOL)
    first_symbols = np.where(lengths > 0, padded_symbols[rules.offsets[:-1]], NO_SYMBOL)
    last_symbols = np.where(lengths > 1, padded_symbols[rules.offsets[1:] - 1], NO_SYMBOL)
    table = np.column_stack([np.arange(len(rules)), rules.parents, first_symbols, last_symbols])
    is_lexical = (lengths == 1) & (first_symbols >= k)
    is_unary = (lengths == 1) & (first_symbols < k)
    is_binary = (lengths == 2) & (first_symbols < k) & (last_symbols < k)

    splitter = _RuleSplitter(k)
    for source in np.flatnonzero((lengths > 1) & ~is_binary).tolist():
        right_side = rules.symbols[rules.offsets[source] : rules.offsets[source + 1]]
        splitter.add_rule(source, rules.parents[source], tuple(right_side.tolist()))
    lexical = _sort_by_children(np.vstack([table[is_lexical], *splitter.lexical_rows]))
    binary = _sort_by_children(np.vstack([table[is_binary], *splitter.binary_rows]))
    pairs, pair_rule_counts = np.unique(binary[:, [_LEFT, _RIGHT]], axis=0, return_counts=True)
    word_rule_counts = np.bincount(lexical[:, _LEFT] - k, minlength=len(rules.words))

    is_nullable = np.array(
        [
            *rules.nullable_mask[:k],
            *(rules.nullable_mask[list(symbols)].all() for symbols in splitter.auxiliary_sequences),
            True,  # NO_SYMBOL
        ]
    )
    nonlexical = np.vstack([table[is_unary | (lengths == 0)], binary])
    nullable = nonlexical[is_nullable[nonlexical[:, _LEFT]] & is_nullable[nonlexical[:, _RIGHT]]]
    return BinarizedGrammar(
        rules=rules,
        symbol_count=splitter.symbol_count,
        sources=np.append(lexical[:, _SOURCE], binary[:, _SOURCE]),
        parents=np.append(lexical[:, _PARENT], binary[:, _PARENT]),
        word_offsets=compute_offsets(word_rule_counts),
        pair_offsets=len(lexical) + compute_offsets(pair_rule_counts),
        left_children=pairs[:, 0].copy(),
        right_children=pairs[:, 1].copy(),
        unary_rules=_collect_unary_rules(nonlexical, is_nullable),
        nullable_rules=NullableRules(
            nullable[:, _SOURCE], nullable[:, _PARENT], nullable[:, [_LEFT, _RIGHT]].T
        ),
    )


def _collect_unary_rules(table: Integers, is_nullable: Mask) -> UnaryRules:
    """Return a unary rule for each child in `table` whose sibling is absent or nullable."""
    # The second half has the children exchanged, so that _LEFT is the child in both.
    candidates = np.vstack([table, table[:, [_SOURCE, _PARENT, _RIGHT, _LEFT]]])
    indices = np.flatnonzero(
        (candidates[:, _LEFT] != NO_SYMBOL) & is_nullable[candidates[:, _RIGHT]]
    )
    unary = candidates[indices]
    symbols = np.unique(unary[:, [_PARENT, _LEFT]])
    if len(symbols) > MAX_UNARY_SYMBOLS:
        raise SettingError(
            f"at most {MAX_UNARY_SYMBOLS:,} symbols may be in rules such as A -> B, or A -> B C "
            f"with a nullable B or C; got {len(symbols):,}"
        )
    return UnaryRules(
        symbols=symbols,
        sources=unary[:, _SOURCE],
        edges=tuple(np.searchsorted(symbols, unary[:, [_PARENT, _LEFT]].T)),
        siblings=unary[:, _RIGHT],
        has_left_sibling=indices >= len(table),
    )


def _sort_by_children(table: Integers) -> Integers:
    return table[np.lexsort([table[:, _RIGHT], table[:, _LEFT]])]
