"""Grammars with empty rules, compared with fixed-point iteration over all spans and with NLTK."""

import itertools
import math
from collections import Counter

import nltk
import numpy as np
import pandas as pd
import pytest

import spark_em as em
from tests.models.test_grammar import build_unfitted_grammar
from tests.support import is_nondecreasing, run_plain_em, to_spark

CORPUS = [words for n in range(4) for words in itertools.product("xy", repeat=n)]
#: The imaginary step of complex-step differentiation, which has no cancellation.
COMPLEX_STEP = 1e-30


def draw_nullable_grammar(seed):
    """Return a grammar with empty rules, long rules, and cycles through nullable symbols."""
    rng = np.random.default_rng(seed)
    lines = []
    for parent in "SAB":
        symbols = ["S", "A", "B", "A", "B", "'x'", "'y'"]
        right_sides = {" ".join(rng.choice(symbols, length)) for length in (1, 2, 3)}
        right_sides |= {"'x'", "'y'"} | ({""} if parent == "A" or rng.random() < 0.5 else set())
        probabilities = rng.dirichlet(np.full(len(right_sides), 5))
        for right_side, probability in zip(sorted(right_sides), probabilities, strict=True):
            lines.append(f"{parent} -> {right_side} [{probability:.17f}]")
    return "\n".join(lines)


def iterate_inside_equations(grammar, probabilities, combine):
    """Return the inside value of each sentence of CORPUS. `probabilities` is (rules, variants)."""
    zero = np.zeros_like(probabilities[0])
    inside = {}

    def derive_words(symbols, words):
        if not symbols:
            return zero + (not words)
        first, *rest = symbols
        if isinstance(first, str):
            return derive_words(rest, words[1:]) if words[:1] == (first,) else zero
        terms = [
            inside.get((first, words[:split]), zero) * derive_words(rest, words[split:])
            for split in range(len(words) + 1)
        ]
        return combine(terms, axis=0)

    for words in CORPUS:
        is_converged = False
        while not is_converged:
            terms = {}
            for rule, probability in zip(grammar.productions(), probabilities, strict=True):
                term = probability * derive_words(rule.rhs(), words)
                terms.setdefault((rule.lhs(), words), []).append(term)
            values = {key: combine(value, axis=0) for key, value in terms.items()}
            is_converged = all(
                np.allclose(value, inside.get(key, zero), 1e-13, 0) for key, value in values.items()
            )
            inside |= values
    return np.array([inside[grammar.start(), words] for words in CORPUS])


@pytest.mark.parametrize("seed", range(6))
def test_probabilities_counts_and_best_parses_match_fixed_point_iteration(seed):
    text = draw_nullable_grammar(seed)
    grammar = nltk.PCFG.fromstring(text)
    rules = grammar.productions()
    probabilities = np.array([[rule.prob()] for rule in rules])
    perturbed = probabilities * (1 + COMPLEX_STEP * 1j * np.eye(len(rules)))
    totals = iterate_inside_equations(grammar, perturbed, np.sum)
    maxima = iterate_inside_equations(grammar, probabilities, np.max)[:, 0]
    has_parse = maxima > 0
    table = pd.DataFrame({"sentence": [" ".join(words) for words in CORPUS]})[has_parse]

    scored = build_unfitted_grammar(text).transform(table)
    np.testing.assert_allclose(np.exp(scored.log_density), totals.real[has_parse, 0], 1e-10)
    np.testing.assert_allclose(np.exp(scored.parse_log_density), maxima[has_parse], 1e-12)
    rule_probabilities = {(rule.lhs(), rule.rhs()): rule.prob() for rule in rules}
    for row in scored.itertuples():
        tree = nltk.Tree.fromstring(row.parse)
        assert tree.leaves() == row.sentence.split()
        factors = [rule_probabilities[rule.lhs(), rule.rhs()] for rule in tree.productions()]
        assert math.log(math.prod(factors)) == pytest.approx(row.parse_log_density)

    counts = pd.Series(np.log(totals[has_parse]).imag.sum(axis=0) / COMPLEX_STEP)
    expected = counts / counts.groupby([str(rule.lhs()) for rule in rules]).transform("sum")
    fit = run_plain_em(em.Grammar(grammar), table, 1)
    np.testing.assert_allclose(
        fit.params.probabilities, expected.fillna(pd.Series(probabilities[:, 0])), atol=1e-9
    )
    assert is_nondecreasing(run_plain_em(fit.model, table, 10).history)


def test_parses_match_nltk_chart_parser():
    text = "S -> A 'dogs' B A\nA -> 'old' | B B\nB -> 'bark' |"
    parser = nltk.ChartParser(nltk.CFG.fromstring(text))
    fit = build_unfitted_grammar(text)
    for sentence in ("dogs", "old dogs", "bark dogs bark bark"):
        trees = list(parser.parse(sentence.split()))
        expected = sum(0.5 ** (len(tree.productions()) - 1) for tree in trees)
        assert math.exp(fit.log_density([sentence])[0]) == pytest.approx(expected)
        assert nltk.Tree.fromstring(fit.predict([sentence])[0]) in trees


def test_critical_nullable_cycle_has_probability_one():
    text = "S -> A 'x'\nA -> A A |"
    assert build_unfitted_grammar(text).log_density(["x"])[0] == pytest.approx(0, abs=1e-6)
    assert em.fit(em.Grammar(text), ["x"]).log_likelihood == pytest.approx(0, abs=1e-6)


def test_sample_frequencies_match_probabilities():
    fit = build_unfitted_grammar("S -> S S [0.2] | 'x' [0.3] | [0.5]")
    frequencies = Counter(fit.sample(20_000, seed=1))
    sentences = ["", "x", "x x"]
    actual = [frequencies[sentence] / 20_000 for sentence in sentences]
    np.testing.assert_allclose(actual, np.exp(fit.log_density(sentences)), atol=0.01)


@pytest.mark.parametrize("sentences", [["", " ", "x x", None], [[], [], ["x", "x"], None]])
def test_empty_sentence_is_observed_if_the_start_symbol_is_nullable(sentences):
    table = pd.DataFrame({"sentence": sentences})
    fit = em.Fit.from_json(em.fit(em.Grammar("S -> 'x' S |"), table).to_json())
    np.testing.assert_allclose(fit.params.probabilities, [2 / 5, 3 / 5])
    np.testing.assert_allclose(np.exp(fit.log_density(table)), [0.6, 0.6, 0.096, 1])
    assert fit.predict(table).tolist() == ["(S )", "(S )", "(S x (S x (S )))", None]


def test_empty_sentences_are_counted_on_spark(spark):
    frame = to_spark(spark, pd.DataFrame({"sentence": ["", "", "x x"]}))
    fit = em.fit(em.Grammar("S -> 'x' S |"), frame, distributed=True)
    np.testing.assert_allclose(fit.params.probabilities, [2 / 5, 3 / 5])
