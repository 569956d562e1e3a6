"""NLTK grammars with symbols and words that NLTK's text form cannot hold."""

import math
from collections import Counter

import nltk
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import spark_em as em
from spark_em.models.grammar.notation import parse_rules
from tests.support import run_plain_em

SPECIAL_TEXTS = [
    *["#", "#x", r"1\/2", "PRP$", "''", "``", "-NONE-", "->", "->x", "a->b", "|", "S|<NP-VP>"],
    *["[", "[0.5]", "%start", "\\", ",", "é"],
    *['it\'s "x"', "New York", " ", "", "a\nb", "a\\\nb", "a\u2028b", '[word "x"]'],
]


def build_flat_grammar(symbols, words):
    """Return the grammar in which symbol i + 1 yields word i, with a weight of i + 1."""
    start, *others = map(nltk.Nonterminal, symbols)
    trees = [(other, [word]) for other, word in zip(others, words, strict=True)]
    productions = []
    for count, (symbol, right_side) in enumerate(trees, start=1):
        productions += count * [
            nltk.Production(start, [symbol]),
            nltk.Production(symbol, right_side),
        ]
    return nltk.induce_pcfg(start, productions)


def assert_grammar_is_read_exactly(symbols, words):
    grammar = build_flat_grammar(symbols, words)
    expected = [rule.prob() for rule in grammar.productions(grammar.start())]
    table = pd.DataFrame({"sentence": [[word] for word in words]})
    model = em.Grammar(grammar)
    rules = parse_rules(model.rules)
    assert len(set(rules.nonterminals)) == len(symbols)
    unfitted = em.Fit.given(model, {"probabilities": rules.initial_probabilities})
    for fit in (unfitted, em.Fit.from_json(unfitted.to_json())):
        np.testing.assert_allclose(np.exp(fit.log_density(table)), expected, rtol=1e-14)
    exported = parse_rules(unfitted.model.text(unfitted.params))
    assert (exported.nonterminals, exported.words) == (rules.nonterminals, rules.words)
    np.testing.assert_allclose(exported.initial_probabilities, rules.initial_probabilities, 1e-15)
    return rules


@pytest.mark.parametrize("start", SPECIAL_TEXTS)
def test_special_symbols_and_words_are_preserved(start):
    others = [text for text in SPECIAL_TEXTS if text != start]
    rules = assert_grammar_is_read_exactly([start, *others], others)
    assert rules.nonterminals == [start, *others]
    assert rules.words == tuple(others)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.text("a->|#'\"[]\\ \n%", max_size=5), min_size=2, max_size=6, unique=True))
def test_random_symbols_and_words_are_preserved(texts):
    assert assert_grammar_is_read_exactly(texts, texts[1:]).nonterminals == texts


def test_symbols_that_print_alike_stay_distinct():
    assert_grammar_is_read_exactly([0, 1, "1", ("NP", 1), "1_", None], [1, 2, 3, 4, 5])


def test_treebank_in_chomsky_normal_form_matches_nltk():
    trees = [
        nltk.Tree.fromstring(text)
        for text in (
            r"(S (NP (PRP$ its) (CD 1\/2) (# #)) (VP (VBZ 's) (-NONE- *T*-1)) ('' '') (. .))",
            r"(S (NP (CD 1\/2) (NN cup)) (, ,) (VP (VBZ is) (NP (# #) (CD 3) (NN cup))) (. .))",
        )
    ]
    for tree in trees:
        tree.chomsky_normal_form(vertMarkov=1)
    productions = [rule for tree in trees for rule in tree.productions()]
    grammar = nltk.induce_pcfg(nltk.Nonterminal("S"), productions)
    corpus = [" ".join(tree.leaves()) for tree in trees]
    fit = run_plain_em(em.Grammar(grammar), corpus, 1)
    scored = fit.transform(pd.DataFrame({"sentence": corpus}))
    for tree, row in zip(trees, scored.itertuples(), strict=True):
        [expected] = nltk.ViterbiParser(grammar).parse(tree.leaves())
        assert nltk.Tree.fromstring(row.parse) == tree
        assert row.parse_log_density == pytest.approx(math.log(expected.prob()), rel=1e-12)


def test_text_that_nltk_can_read_round_trips_through_nltk():
    text = r"""
        S -> N^<-LRB-> '#' [0.999999999] | '1\/2' "''" [0.000000001]
        N^<-LRB-> -> '->' '|' 'New York' [0.25] | [0.75]
    """
    grammar = nltk.PCFG.fromstring(text)
    for rules in (text, grammar):
        model = em.Grammar(rules)
        probabilities = parse_rules(model.rules).initial_probabilities
        fit = em.Fit.given(model, {"probabilities": probabilities})
        exported = nltk.PCFG.fromstring(fit.model.text(fit.params))
        assert exported.productions() == grammar.productions()


def test_repeated_productions_add_their_probabilities():
    grammar = nltk.PCFG.fromstring("S -> 'x' [0.25] | 'y' [0.5] | 'x' [0.25]")
    assert parse_rules(em.Grammar(grammar).rules).initial_probabilities.tolist() == [0.5, 0.5]


def test_words_with_spaces_are_sampled_as_arrays():
    fit = em.fit(
        em.Grammar("S -> 'in' 'New York'"), pd.DataFrame({"sentence": [["in", "New York"]]})
    )
    table = pd.DataFrame({"sentence": fit.sample(3)})
    assert Counter(map(tuple, table.sentence)) == {("in", "New York"): 3}
    assert set(fit.predict(table)) == {"(S in New_York)"}
