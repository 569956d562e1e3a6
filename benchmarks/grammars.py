"""Best parses beside NLTK's ViterbiParser, and how training time grows with the corpus."""

import functools
from pathlib import Path

import nltk
import numpy as np
import pandas as pd

import spark_em as em
from benchmarks.tables import format_ratio, print_header, print_row
from benchmarks.timing import Timing, time_call, time_iterations

ENGLISH_GRAMMAR = (Path(__file__).parent.parent / "examples" / "data" / "english.pcfg").read_text()


def generate_large_grammar(symbol_count: int = 60, word_count: int = 2000) -> str:
    """Return a random grammar of about a treebank's size, with rules of one to four symbols."""
    rng = np.random.default_rng(0)
    lines = []
    for parent in range(symbol_count):
        lengths = rng.choice([1, 2, 3, 4], 30, p=[0.03, 0.57, 0.3, 0.1])
        phrases = {
            " ".join(f"N{symbol}" for symbol in rng.integers(0, symbol_count, length))
            for length in lengths
        }
        words = [f"'w{word}'" for word in rng.choice(word_count, 50, replace=False)]
        for expansions, total_probability in ((sorted(phrases), 0.37), (words, 0.63)):
            probabilities = total_probability * rng.dirichlet(np.ones(len(expansions)))
            for expansion, probability in zip(expansions, probabilities, strict=True):
                lines.append(f"N{parent} -> {expansion} [{probability:.12f}]")
    return "\n".join(lines)


def build_known_fit(grammar_text: str) -> em.Fit:
    probabilities = [rule.prob() for rule in nltk.PCFG.fromstring(grammar_text).productions()]
    return em.Fit.given(em.Grammar(grammar_text), {"probabilities": probabilities})


def time_nltk_parser(grammar_text: str, sentences: list[str]) -> Timing[list[nltk.Tree]]:
    parser = nltk.ViterbiParser(nltk.PCFG.fromstring(grammar_text), max_time=None)
    return time_call(lambda: [next(parser.parse(sentence.split())) for sentence in sentences])


def filter_sentences(sentences: list[str], min_length: int, max_length: int) -> list[str]:
    return [sentence for sentence in sentences if min_length <= len(sentence.split()) <= max_length]


def report_parsing() -> None:
    print_header(
        "Best parses, one thread, microseconds a sentence",
        ["rules", "words", "NLTK", "spark-em", "speed-up"],
    )
    for grammar_text, min_length, max_length, peer_sentence_count in [
        (ENGLISH_GRAMMAR, 2, 6, 200),
        (ENGLISH_GRAMMAR, 12, 20, 30),
        (generate_large_grammar(), 6, 10, 3),
    ]:
        fit = build_known_fit(grammar_text)
        corpus = filter_sentences(fit.sample(40_000), min_length, max_length)[:7000]
        peer_corpus = corpus[:peer_sentence_count]
        peer_total_seconds, trees = time_nltk_parser(grammar_text, peer_corpus)
        parsed = fit.transform(pd.DataFrame({"sentence": peer_corpus}))
        expected = [tree.prob() for tree in trees]
        np.testing.assert_allclose(np.exp(parsed["parse_log_density"]), expected, rtol=1e-9)
        peer_seconds = peer_total_seconds / peer_sentence_count
        seconds = time_call(functools.partial(fit.predict, corpus), 3).seconds / len(corpus)
        print_row(
            f"{len(fit.params.probabilities):,}",
            f"{min_length} to {max_length}",
            1e6 * peer_seconds,
            1e6 * seconds,
            format_ratio(peer_seconds, seconds),
        )


def report_training() -> None:
    print_header(
        "An iteration of inside–outside, seconds",
        ["grammar", "sentences", "seconds", "µs a sentence"],
    )
    grammar_text = generate_large_grammar()
    corpus = filter_sentences(build_known_fit(grammar_text).sample(100_000), 5, 15)
    for name, model in [
        ("4,798 rules", em.Grammar(grammar_text)),
        ("8 random symbols", em.Grammar(nonterminals=8)),
    ]:
        for sentence_count in (100, 1000, 5000):
            seconds = time_iterations(model, corpus[:sentence_count], None, 2).iteration_seconds
            print_row(name, f"{sentence_count:,}", seconds, 1e6 * seconds / sentence_count)


if __name__ == "__main__":
    report_parsing()
    report_training()
