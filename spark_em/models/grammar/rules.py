"""A grammar's rules as arrays of symbols, and sampling of sentences from them."""

import bisect
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from spark_em.core.arrays import Array, Integers, Mask
from spark_em.core.errors import SettingError
from spark_em.core.ragged import Ragged, compute_offsets
from spark_em.models.grammar.symbols import Symbol, format_rule, format_symbol

#: A derivation of more symbols than this is treated as infinite. It bounds the time of a draw.
_MAX_DERIVATION_SYMBOLS = 100_000


@dataclass(frozen=True, eq=False)
class RuleSet:
    """Rules sorted by parent. With k nonterminals, symbol 0 is the start and k + w is word w.

    Attributes:
        parents: The left side of each rule.
        offsets, symbols: The right side of rule r is `symbols[offsets[r] : offsets[r + 1]]`.
        initial_probabilities: The probabilities in the grammar's text; None if it has no text.
    """

    nonterminals: Sequence[str]
    words: tuple[str, ...]
    parents: Integers
    offsets: Integers
    symbols: Integers
    initial_probabilities: Array | None = None

    def __len__(self) -> int:
        return len(self.parents)

    @functools.cached_property
    def group_sizes(self) -> tuple[int, ...]:
        """The number of rules of each nonterminal."""
        return tuple(np.bincount(self.parents).tolist())

    @functools.cached_property
    def nullable_mask(self) -> Mask:
        """For each nonterminal and word, whether it can derive the empty sequence."""
        is_nullable = np.zeros(len(self.nonterminals) + len(self.words), bool)
        while True:
            nonempty_counts = np.append(0, (~is_nullable[self.symbols]).cumsum())[self.offsets]
            nullable_parents = self.parents[np.diff(nonempty_counts) == 0]
            if is_nullable[nullable_parents].all():
                return is_nullable
            is_nullable[nullable_parents] = True

    def list_right_sides(self) -> list[list[int]]:
        symbols = self.symbols.tolist()
        return [symbols[start:end] for start, end in itertools.pairwise(self.offsets.tolist())]

    def format_rules(self) -> list[str]:
        """Return each rule in NLTK's text form, without its probability."""
        tokens = [format_symbol(Symbol(name)) for name in self.nonterminals]
        tokens += [format_symbol(Symbol(word, is_word=True)) for word in self.words]
        rules = zip(self.parents.tolist(), self.list_right_sides(), strict=True)
        return [
            format_rule(tokens[parent], (tokens[symbol] for symbol in right_side))
            for parent, right_side in rules
        ]

    def draw_sentences(self, probabilities: Array, count: int, rng: np.random.Generator) -> Ragged:
        """Return the word indices of `count` sentences, each from a random leftmost derivation."""
        k = len(self.nonterminals)
        right_sides = self.list_right_sides()
        group_offsets = compute_offsets(np.array(self.group_sizes)).tolist()
        cumulative_probabilities = [
            probabilities[start:end].cumsum().tolist()
            for start, end in itertools.pairwise(group_offsets)
        ]
        word_indices: list[int] = []
        sentence_offsets = [0]
        for _ in range(count):
            stack = [0]
            for _ in range(_MAX_DERIVATION_SYMBOLS):
                symbol = stack.pop()
                if symbol >= k:
                    word_indices.append(symbol - k)
                else:
                    cumulative = cumulative_probabilities[symbol]
                    choice = bisect.bisect(cumulative, rng.random() * cumulative[-1])
                    stack += reversed(right_sides[group_offsets[symbol] + choice])
                if not stack:
                    break
            else:
                raise SettingError(
                    "under these probabilities some sentences never end: a derivation exceeded "
                    f"{_MAX_DERIVATION_SYMBOLS:,} symbols"
                )
            sentence_offsets.append(len(word_indices))
        return Ragged(np.array(sentence_offsets), np.array([word_indices], float))


def build_complete_rules(k: int, words: tuple[str, ...]) -> RuleSet:
    """Return the rules by which each of `k` nonterminals yields every pair of them or any word."""
    pairs = np.indices((k, k)).reshape(2, -1).T
    group_symbols = np.append(pairs, k + np.arange(len(words)))
    group_lengths = np.repeat([2, 1], [len(pairs), len(words)])
    return RuleSet(
        nonterminals=["S", *(f"N{index}" for index in range(1, k))],
        words=words,
        parents=np.arange(k).repeat(len(group_lengths)),
        offsets=compute_offsets(np.tile(group_lengths, k)),
        symbols=np.tile(group_symbols, k),
    )
