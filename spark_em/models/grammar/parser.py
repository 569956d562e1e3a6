"""Chart parsers for a binarized grammar with given rule probabilities.

Unary rules are applied as chains: a chain from A down to B stands for all paths A -> … -> B or, for
the best parse, for the most probable one. Each symbol has a chain to itself. A chain includes the
empty subtrees beside its path.
"""

import functools
import re

import numpy as np
from numpy.typing import NDArray
lazy import pyarrow as pa
lazy import pyarrow.compute as pc

from spark_em.core.arrays import Array, Integers, Mask
from spark_em.core.blocks import Block, get_entries, get_unit_weights
from spark_em.core.probabilities import compute_log
from spark_em.core.ragged import compute_offsets
from spark_em.kernels import chart
from spark_em.models.grammar.binarization import NO_SOURCE, NO_SYMBOL, BinarizedGrammar, UnaryRules
from spark_em.models.grammar.empty_derivations import (
    compute_rule_terms,
    find_best_empty_derivations,
    select_probabilities,
    sum_empty_derivations,
)
from spark_em.models.grammar.paths import find_best_paths, sum_paths

#: The kernel's output argument when no counts are needed.
_NO_COUNTS = np.empty(0)


class _ChartParser:
    """Compiles a grammar for the kernel. `closure` holds the chains among its unary symbols."""

    def __init__(
        self,
        grammar: BinarizedGrammar,
        probabilities: Array,
        empty_probabilities: Array,
        closure: Array,
    ) -> None:
        other_symbols = np.setdiff1d(np.arange(grammar.symbol_count), grammar.unary_rules.symbols)
        top_indices, bottom_indices = np.nonzero(closure)
        tops = np.append(grammar.unary_rules.symbols[top_indices], other_symbols)
        bottoms = np.append(grammar.unary_rules.symbols[bottom_indices], other_symbols)
        chain_probabilities = np.append(
            closure[top_indices, bottom_indices], np.ones(len(other_symbols))
        )
        order = np.argsort(tops, kind="stable")

        self._grammar = grammar
        self._empty_probabilities = empty_probabilities
        self._chain_tops = tops[order]
        self._compiled = chart.CompiledGrammar(
            word_offsets=grammar.word_offsets,
            pair_offsets=grammar.pair_offsets,
            left_children=grammar.left_children,
            right_children=grammar.right_children,
            parents=grammar.parents,
            rule_probabilities=select_probabilities(probabilities, grammar.sources),
            chain_offsets=compute_offsets(np.bincount(tops)),
            chain_bottoms=bottoms[order],
            chain_probabilities=chain_probabilities[order],
        )

    def _parse_sentences(
        self, block: Block, weights: Array, task: int, counts: Array = _NO_COUNTS
    ) -> tuple[Array, Integers, Integers]:
        sentences = get_entries(block)
        log_probabilities, tree_offsets, tokens = chart.parse_sentences(
            self._compiled, sentences.offsets, sentences.values[0], weights, task, counts
        )
        empty_log_probability = compute_log(self._empty_probabilities[:1], -np.inf)
        log_probabilities[_find_empty_sentences(block)] = empty_log_probability
        return log_probabilities, tree_offsets, tokens


class InsideOutsideParser(_ChartParser):
    """Sums over all parses of a sentence."""

    def __init__(self, grammar: BinarizedGrammar, probabilities: Array) -> None:
        empty_probabilities = sum_empty_derivations(grammar, probabilities)
        weights = _compute_unary_weights(grammar, probabilities, empty_probabilities)
        self._probabilities = probabilities
        self._closure = sum_paths(_build_unary_matrix(grammar.unary_rules, weights, np.add))
        super().__init__(grammar, probabilities, empty_probabilities, self._closure)

    def compute_log_probabilities(self, block: Block) -> Array:
        """Return each sentence's log probability: -inf if it has no parse."""
        return self._parse_sentences(block, get_unit_weights(len(block)), chart.INSIDE)[0]

    def compute_expected_counts(self, block: Block) -> tuple[Array, NDArray]:
        """Return each sentence's log probability, and the expected uses of each original rule."""
        grammar = self._grammar
        compiled_rule_count = len(grammar.sources)
        counts = np.zeros(compiled_rule_count + len(self._chain_tops))
        log_probabilities, _, _ = self._parse_sentences(
            block, block.weights, chart.EXPECTED_COUNTS, counts
        )
        empty_weight = block.weights[_find_empty_sentences(block)].sum()
        unary_counts, nullable_counts = self._count_chain_rules(
            counts[compiled_rule_count:], empty_weight
        )
        sources = [grammar.sources, grammar.unary_rules.sources, grammar.nullable_rules.sources]
        source_counts = [counts[:compiled_rule_count], unary_counts, nullable_counts]
        bins = np.concatenate(sources) - NO_SOURCE
        rule_counts = np.bincount(bins, np.concatenate(source_counts), len(grammar.rules) + 1)
        return log_probabilities, rule_counts[1:]

    def _count_chain_rules(self, chain_counts: Array, empty_weight: float) -> tuple[Array, Array]:
        """Return the expected uses of each unary rule, and of each rule in an empty subtree.

        An expected count is a probability times the gradient of the log-likelihood in it. The
        unary matrix is also the Jacobian of the equations for the empty probabilities, so its
        closure propagates their gradients from the root of an empty subtree to all its nodes.
        """
        grammar = self._grammar
        unary_rules = grammar.unary_rules
        empty_probabilities = self._empty_probabilities
        edge_gradients = self._compute_unary_gradient(chain_counts)[unary_rules.edges]
        edge_gradients *= select_probabilities(self._probabilities, unary_rules.sources)

        empty_gradients = np.zeros(len(empty_probabilities))
        np.add.at(empty_gradients, unary_rules.siblings, edge_gradients)
        if empty_probabilities[0]:
            empty_gradients[0] += empty_weight / empty_probabilities[0]
        empty_gradients[unary_rules.symbols] = empty_gradients[unary_rules.symbols] @ self._closure
        rule_terms = compute_rule_terms(grammar, self._probabilities, empty_probabilities)
        return (
            edge_gradients * empty_probabilities[unary_rules.siblings],
            empty_gradients[grammar.nullable_rules.parents] * rule_terms,
        )

    def _compute_unary_gradient(self, chain_counts: Array) -> Array:
        """Return the gradient of the log-likelihood in the unary matrix.

        With P the unary matrix, C = (I - P)⁻¹, and G the gradient of the log-likelihood in C, the
        gradient in P is Cᵀ G Cᵀ.
        """
        unary_symbols = self._grammar.unary_rules.symbols
        is_unary = np.isin(self._chain_tops, unary_symbols)
        top_indices = np.searchsorted(unary_symbols, self._chain_tops[is_unary])
        bottom_indices = np.searchsorted(unary_symbols, self._compiled.chain_bottoms[is_unary])
        chain_gradients = chain_counts / self._compiled.chain_probabilities
        gradient = np.zeros(self._closure.shape)
        gradient[top_indices, bottom_indices] = chain_gradients[is_unary]
        return self._closure.T @ gradient @ self._closure.T


class ViterbiParser(_ChartParser):
    """Finds the most probable parse of a sentence."""

    def __init__(self, grammar: BinarizedGrammar, probabilities: Array) -> None:
        empty_probabilities, self._empty_rules = find_best_empty_derivations(grammar, probabilities)
        self._unary_weights = _compute_unary_weights(grammar, probabilities, empty_probabilities)
        matrix = _build_unary_matrix(grammar.unary_rules, self._unary_weights, np.maximum)
        closure, self._predecessors = find_best_paths(matrix)
        super().__init__(grammar, probabilities, empty_probabilities, closure)

    def find_best_parses(self, block: Block) -> tuple[Array, NDArray]:
        """Return each best parse's log probability, and its Penn Treebank form or None."""
        log_probabilities, offsets, tokens = self._parse_sentences(
            block, get_unit_weights(len(block)), chart.BEST_PARSE
        )
        has_no_parse = pa.array(np.diff(offsets) == 0)
        texts = self._token_texts.take(tokens)
        trees = pa.LargeListArray.from_arrays(offsets, texts, mask=has_no_parse)
        joined = pc.binary_join(trees, pa.scalar("", pa.large_string()))
        parses = pc.utf8_ltrim(joined, " ").to_numpy(zero_copy_only=False, writable=True)
        if self._empty_probabilities[0]:
            parses[_find_empty_sentences(block)] = self._format_empty_tree(0).lstrip()
        return log_probabilities, parses

    @functools.cached_property
    def _token_texts(self) -> pa.Array:
        """The text of the kernel's tokens: each chain's opening, each one's closing, each word."""
        chains = zip(self._chain_tops.tolist(), self._compiled.chain_bottoms.tolist(), strict=True)
        openings, closings = zip(*(self._format_chain(*chain) for chain in chains), strict=True)
        words = [f" {_escape_label(word)}" for word in self._grammar.rules.words]
        return pa.array([*openings, *closings, *words], pa.large_string())

    @functools.cached_property
    def _best_unary_rules(self) -> dict[tuple[int, int], int]:
        """The index of the most probable unary rule of each edge."""
        parents, children = self._grammar.unary_rules.edges
        return {(parents[rule], children[rule]): rule for rule in self._unary_weights.argsort()}

    def _format_chain(self, top: int, bottom: int) -> tuple[str, str]:
        """Return the text before and after the children of `bottom`, on the path from `top`."""
        rules = self._grammar.unary_rules
        opening, closing = self._format_node(bottom)
        top_index, child_index = np.searchsorted(rules.symbols, [top, bottom]).tolist()
        while child_index != top_index:
            parent_index = int(self._predecessors[top_index, child_index])
            rule = self._best_unary_rules[parent_index, child_index]
            sibling = self._format_empty_tree(rules.siblings[rule])
            left, right = (sibling, "") if rules.has_left_sibling[rule] else ("", sibling)
            parent_opening, parent_closing = self._format_node(rules.symbols[parent_index])
            opening = parent_opening + left + opening
            closing = closing + right + parent_closing
            child_index = parent_index
        return opening, closing

    def _format_node(self, symbol: int) -> tuple[str, str]:
        """Return the text before and after a symbol's children: none for an auxiliary symbol."""
        names = self._grammar.rules.nonterminals
        return (f" ({_escape_label(names[symbol])}", ")") if symbol < len(names) else ("", "")

    def _format_empty_tree(self, symbol: int) -> str:
        """Return the best empty derivation of `symbol`. A leaf is "(A )", as NLTK prints it."""
        if symbol == NO_SYMBOL:
            return ""
        children = self._grammar.nullable_rules.children[:, self._empty_rules[symbol]]
        opening, closing = self._format_node(symbol)
        return opening + ("".join(map(self._format_empty_tree, children)) or " ") + closing


def _escape_label(text: str) -> str:
    """Replace the characters that delimit the nodes of a tree."""
    return re.sub(r"\s", "_", text).replace("(", "-LRB-").replace(")", "-RRB-")


def _find_empty_sentences(block: Block) -> Mask:
    """Return which sentences have the length 0. A missing one has NaN."""
    return block.values[0] == 0


def _compute_unary_weights(
    grammar: BinarizedGrammar, probabilities: Array, empty_probabilities: Array
) -> Array:
    """Return each unary rule's probability times that of its empty sibling."""
    rules = grammar.unary_rules
    return select_probabilities(probabilities, rules.sources) * empty_probabilities[rules.siblings]


def _build_unary_matrix(rules: UnaryRules, weights: Array, combine: np.ufunc) -> Array:
    """Return the weight of A -> B for each pair of `rules.symbols`; `combine` merges rules."""
    matrix = np.zeros((len(rules.symbols), len(rules.symbols)))
    combine.at(matrix, rules.edges, weights)
    return matrix
