"""Grammars, compared with the enumeration of all parses and with NLTK."""

import itertools
import math
from collections import Counter

import nltk
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import spark_em as em
from spark_em.core.settings import list_settings
from spark_em.models.grammar.notation import parse_rules
from tests.models.cases import ENGLISH_GRAMMAR, draw_sentences
from tests.support import is_nondecreasing, run_plain_em, to_spark


def build_unfitted_grammar(text):
    probabilities = parse_rules(text).initial_probabilities
    return em.Fit.given(em.Grammar(text), {"probabilities": probabilities})


def draw_grammar(seed):
    """Return a grammar with long rules, words inside them, and chains of unary rules."""
    rng = np.random.default_rng(seed)
    nonterminals = ["S", "A", "B"]
    words = ["'x'", "'y'"]
    lines = []
    for index, parent in enumerate(nonterminals):
        long_sides = {
            " ".join(rng.choice(nonterminals + words, rng.choice([2, 2, 3, 4]))) for _ in range(3)
        }
        word = rng.choice(words)
        unary_sides = nonterminals[index + 1 :][: rng.integers(3)]
        right_sides = [*sorted(long_sides), word, *unary_sides]
        probabilities = rng.dirichlet(np.ones(len(right_sides)))
        for right_side, probability in zip(right_sides, probabilities, strict=True):
            lines.append(f"{parent} -> {right_side} [{probability:.17f}]")
    return "\n".join(lines)


def enumerate_derivations(grammar, symbols, words):
    """Yield every list of rules by which `symbols` derive `words`."""
    if not symbols and not words:
        yield []
    if not symbols or len(symbols) > len(words):
        return
    first, *rest = symbols
    if first == words[0]:
        yield from enumerate_derivations(grammar, rest, words[1:])
    elif not isinstance(first, str):
        for rule in grammar.productions(first):
            for later_rules in enumerate_derivations(grammar, [*rule.rhs(), *rest], words):
                yield [rule, *later_rules]


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(0, 10_000))
def test_probabilities_rule_counts_and_best_parses_match_enumeration(seed):
    text = draw_grammar(seed)
    grammar = nltk.PCFG.fromstring(text)
    rule_probabilities = {(rule.lhs(), rule.rhs()): rule.prob() for rule in grammar.productions()}
    corpus = [list(words) for n in (1, 2, 3) for words in itertools.product("xy", repeat=n)]
    corpus.append(list("xyyx"))
    table = pd.DataFrame({"sentence": corpus})
    scored = build_unfitted_grammar(text).transform(table)

    rule_counts = Counter()
    for words, row in zip(corpus, scored.itertuples(), strict=True):
        parses = list(enumerate_derivations(grammar, [grammar.start()], words))
        probabilities = [math.prod(rule.prob() for rule in rules) for rules in parses]
        expected_total = pytest.approx(sum(probabilities), rel=1e-12, abs=0)
        expected_best = pytest.approx(max(probabilities, default=0), rel=1e-12, abs=0)
        assert math.exp(row.log_density) == expected_total
        assert math.exp(row.parse_log_density) == expected_best
        for rules, probability in zip(parses, probabilities, strict=True):
            for rule in rules:
                rule_counts[rule] += probability / sum(probabilities)
        if parses:
            tree = nltk.Tree.fromstring(row.parse)
            assert tree.leaves() == words
            factors = [rule_probabilities[rule.lhs(), rule.rhs()] for rule in tree.productions()]
            assert math.prod(factors) == expected_best

    fit = run_plain_em(em.Grammar(text), table, 1)
    assert fit.params.unparsed == scored.parse.isna().sum()
    for rule, probability in zip(grammar.productions(), fit.params.probabilities, strict=True):
        if parent_count := sum(rule_counts[other] for other in grammar.productions(rule.lhs())):
            assert probability == pytest.approx(rule_counts[rule] / parent_count, abs=1e-11)


def test_best_parses_match_nltk_on_exported_grammar():
    corpus = [sentence for sentence in draw_sentences(150) if len(sentence.split()) < 9]
    fit = em.fit(em.Grammar(nltk.PCFG.fromstring(ENGLISH_GRAMMAR)), corpus)
    parser = nltk.ViterbiParser(nltk.PCFG.fromstring(fit.model.text(fit.params)))
    for sentence, parse in zip(corpus, fit.predict(corpus), strict=True):
        [expected] = map(nltk.Tree.convert, parser.parse(sentence.split()))
        actual = nltk.Tree.fromstring(parse)
        # Two phrases can attach in either order by the same rules, and rounding breaks that tie.
        assert Counter(actual.productions()) == Counter(expected.productions())
        assert actual == expected or parse.count("(PP") > 1


@pytest.mark.parametrize("model", [em.Grammar(nonterminals=2), em.Grammar(ENGLISH_GRAMMAR)])
def test_fit_model_exports_text_and_acts_as_its_settings(model):
    corpus = draw_sentences(20)
    fit = run_plain_em(model, corpus, 2)
    text = fit.model.text(fit.params)
    np.testing.assert_allclose(parse_rules(text).initial_probabilities, fit.params.probabilities)
    assert em.Fit.from_json(fit.to_json()).model.text(fit.params) == text

    assert fit.model == model
    assert model == fit.model
    assert fit.model != em.Grammar(nonterminals=3)
    assert hash(fit.model) == hash(model)
    assert repr(fit.model) == repr(model)
    assert fit.model.kind == model.kind
    assert list_settings(type(fit.model)) == list_settings(em.Grammar)
    assert run_plain_em(fit.model, corpus, 2).to_json() == fit.to_json()
    with pytest.raises(em.SettingError, match="and Grammar has none"):
        em.select([fit.model], corpus, "icl")


def test_check_model_accepts_fit_model():
    corpus = draw_sentences(50)
    model = em.Grammar(ENGLISH_GRAMMAR)
    assert em.check_model(em.fit(model, corpus).model, corpus) == em.check_model(model, corpus)


def test_unary_cycles_are_summed_and_counted():
    text = "S -> A [0.5] | 'x' [0.5]\nA -> S [0.4] | 'y' [0.6]"
    scored = build_unfitted_grammar(text).transform(pd.DataFrame({"sentence": ["x", "y"]}))
    np.testing.assert_allclose(np.exp(scored.log_density), [0.5 / 0.8, 0.3 / 0.8])
    assert scored.parse.tolist() == ["(S x)", "(S (A y))"]
    # A derivation traverses the cycle 0.2 / 0.8 times on average.
    fit = run_plain_em(em.Grammar(text), ["x", "y"], 1)
    np.testing.assert_allclose(fit.params.probabilities, [0.6, 0.4, 1 / 3, 2 / 3])


def test_long_sentence_does_not_underflow_beside_more_probable_symbol():
    text = """
        S -> Rare 'end' [0.5] | Usual [0.5]
        Rare -> 'x' Rare [0.000001] | 'x' [0.999999]
        Usual -> 'x' Usual [0.9] | 'x' [0.1]
    """
    corpus = ["x " * 600 + "end"]
    expected = math.log(0.5) + 599 * math.log(1e-6) + math.log(0.999999)
    assert build_unfitted_grammar(text).log_density(corpus)[0] == pytest.approx(expected, rel=1e-12)
    probabilities = run_plain_em(em.Grammar(text), corpus, 1).params.probabilities
    np.testing.assert_allclose(probabilities[2:4], [599 / 600, 1 / 600])


def test_unparsed_sentences_are_counted_reported_and_excluded(caplog):
    corpus = draw_sentences(50)
    fit = em.fit(em.Grammar(ENGLISH_GRAMMAR), [*corpus, "the the", "the the", "a zebra sleeps"])
    assert fit.params.unparsed == em.Fit.from_json(fit.to_json()).params.unparsed == 3
    assert "3 of the sentences have no parse" in caplog.text
    assert "with no parse, and left out  3" in fit.summary()
    assert fit.log_likelihood == pytest.approx(em.fit(fit.model, corpus).log_likelihood)
    assert fit.predict(["the the"])[0] is None
    assert fit.log_density(["zebra"])[0] == -np.inf
    with pytest.raises(em.DataError, match="no sentence"):
        em.fit(fit.model, ["the the"])


def test_random_start_learns_nested_brackets():
    true_grammar = build_unfitted_grammar("S -> '(' S ')' [0.4] | '(' ')' [0.6]")
    corpus = true_grammar.sample(300)
    fit = em.fit(em.Grammar(nonterminals=5), corpus)
    assert fit.log_likelihood > true_grammar.log_density(corpus).sum() - 0.01
    assert "-LRB-" in fit.predict(["( )"])[0]
    assert is_nondecreasing(run_plain_em(fit.model, corpus, 20).history)


def test_word_arrays_on_spark_equal_text_split_at_white_space(spark):
    corpus = draw_sentences(60)
    model = em.Grammar(nonterminals=2)
    arrays = pd.DataFrame({"sentence": [sentence.split() for sentence in corpus] + [[], None]})
    padded_texts = [f" {sentence}\t".replace(" ", "  ") for sentence in corpus] + [""]
    spark_fit = run_plain_em(model, to_spark(spark, arrays), 3, distributed=True)
    local_fit = run_plain_em(model, padded_texts, 3)
    np.testing.assert_allclose(spark_fit.params.probabilities, local_fit.params.probabilities, 1e-9)
    assert spark_fit.record.data.missing_counts == [2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("S => 'x'", "does not have the form"),
        ("S -> 'x", "does not have the form"),
        ("S -> dog", 'no rule for "dog"'),
        ("S -> 'x' [0.5] | 'y' [0.2]", "add up to 0.7"),
        ("S -> 'x' [1.0] | 'y'", "or none"),
        ("S -> 'x' [half]", r"\[half\], not a number"),
        ("S -> 'x' | ''", "an empty rule has no symbols"),
        ("S -> 'x' | \"x\"", "repeats a rule"),
        ("# nothing", "no words"),
    ],
)
def test_invalid_grammar_raises_setting_error(text, message):
    with pytest.raises(em.SettingError, match=message):
        em.Grammar(text)


def test_overlong_sentence_raises_data_error():
    with pytest.raises(em.DataError, match="holds 5,000 words in 1 row"):
        em.fit(em.Grammar(ENGLISH_GRAMMAR), ["the " * 5000])
