"""Derivations of the empty sequence: their total probability, rule counts, and the best one.

Arrays that are indexed by symbol have a last element of 1 for NO_SYMBOL, an absent child.
"""

import numpy as np

from spark_em.core.arrays import Array, Integers
from spark_em.models.grammar.binarization import NO_SOURCE, BinarizedGrammar
from spark_em.models.grammar.paths import sum_paths

#: Newton's method gains at least one bit in each iteration, and usually doubles the digits.
_MAX_NEWTON_ITERATIONS = 100
#: A smaller relative residual is rounding error, which a nearly singular system would amplify.
_RESIDUAL_TOLERANCE = 1e-15


def sum_empty_derivations(grammar: BinarizedGrammar, probabilities: Array) -> Array:
    """Return for each symbol the probability e that it derives the empty sequence.

    e is the least solution of e[A] = Σ p(A -> B C) e[B] e[C], to which Newton's method converges
    monotonically from zero (Etessami and Yannakakis, 2009).
    """
    rules = grammar.nullable_rules
    totals = np.append(np.zeros(grammar.symbol_count), 1.0)
    symbols = np.unique(rules.parents)
    parent_indices = np.searchsorted(symbols, rules.parents)
    for _ in range(_MAX_NEWTON_ITERATIONS):
        terms = compute_rule_terms(grammar, probabilities, totals)
        residuals = np.bincount(parent_indices, terms) - totals[symbols]
        if (residuals <= _RESIDUAL_TOLERANCE * totals[symbols]).all():
            break
        jacobian = np.zeros((len(symbols), len(symbols)))
        for children, siblings in (rules.children, rules.children[::-1]):
            derivatives = select_probabilities(probabilities, rules.sources) * totals[siblings]
            has_child = children >= 0
            indices = (parent_indices[has_child], np.searchsorted(symbols, children[has_child]))
            np.add.at(jacobian, indices, derivatives[has_child])
        totals[symbols] = np.minimum(totals[symbols] + sum_paths(jacobian) @ residuals, 1.0)
    return totals


def find_best_empty_derivations(
    grammar: BinarizedGrammar, probabilities: Array
) -> tuple[Array, Integers]:
    """Return for each symbol its best empty derivation's probability, and first nullable rule."""
    parents = grammar.nullable_rules.parents
    maxima = np.append(np.zeros(grammar.symbol_count), 1.0)
    best_rules = np.zeros(grammar.symbol_count, np.int64)
    while True:
        terms = compute_rule_terms(grammar, probabilities, maxima)
        # A cycle never improves a derivation strictly, so `best_rules` has none.
        improving_rules = np.flatnonzero(terms > maxima[parents])
        if not len(improving_rules):
            return maxima, best_rules
        for rule in improving_rules[terms[improving_rules].argsort()]:
            maxima[parents[rule]] = terms[rule]
            best_rules[parents[rule]] = rule


def compute_rule_terms(
    grammar: BinarizedGrammar, probabilities: Array, empty_probabilities: Array
) -> Array:
    """Return each nullable rule's probability times its children's `empty_probabilities`."""
    rules = grammar.nullable_rules
    child_products = empty_probabilities[rules.children].prod(axis=0)
    return select_probabilities(probabilities, rules.sources) * child_products


def select_probabilities(probabilities: Array, sources: Integers) -> Array:
    """Return the probabilities of the rules `sources`: 1 for an auxiliary symbol's rule."""
    return np.where(sources == NO_SOURCE, 1.0, probabilities[sources])
