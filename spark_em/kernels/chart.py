"""Chart parsing: inside probabilities, expected rule counts, and best parses.

Every probability in a chart is a mantissa with a separate exponent, m × 2^e, so none underflows
however long the sentence or however unequal two symbols are. The span (i, j) is words[i:j], a is a
parent symbol, and b and c are its children.
"""

from typing import NamedTuple

import numpy as np
from numba import types

from spark_em.core.arrays import Array, Integers
from spark_em.kernels.jit import (
    INTEGER,
    Input,
    Output,
    compile_inline,
    compile_kernel,
    compile_subroutine,
)
from spark_em.kernels.simd import EXPONENT_BIAS, MANTISSA_BITS

# The tasks of `parse_sentences`.
INSIDE = 0
EXPECTED_COUNTS = 1
BEST_PARSE = 2

#: The exponent of zero: below that of any probability, yet sums of several do not overflow.
_ZERO_EXPONENT = -(1 << 40)
#: A tree has fewer than two chains for each word, and each chain has two tokens.
_MAX_TOKENS_PER_WORD = 5

# The last axis of `_Chart.extents`.
_MIN_END = 0
_MAX_END = 1
_MIN_START = 2
_MAX_START = 3


class CompiledGrammar(NamedTuple):
    """A grammar of word rules, binary rules and unary chains. Symbol 0 is the start symbol.

    Rules are sorted by word, and then by pair of children. Chains are sorted by top symbol, and
    each symbol has a chain to itself.

    Attributes:
        word_offsets: The first rule that yields each word.
        pair_offsets: The first rule that yields each pair (left_children, right_children).
        parents: The parent symbol of each rule.
        chain_offsets: The first chain from each symbol.
        chain_bottoms: The symbol at which each chain ends.
    """

    word_offsets: Integers
    pair_offsets: Integers
    left_children: Integers
    right_children: Integers
    parents: Integers
    rule_probabilities: Array
    chain_offsets: Integers
    chain_bottoms: Integers
    chain_probabilities: Array


class _Chart(NamedTuple):
    """The probabilities of one sentence.

    Attributes:
        inside: Mantissas, including unary chains. Each is stored at [a, i, j] and at [a, j, i],
            which makes both halves of every split contiguous.
        base: [i, j, a]: mantissas from word rules and binary rules alone.
        extents: [i, a]: the range of the ends of a's spans that start at i, and the range of the
            starts of those that end at i.
    """

    inside: Array
    exponents: Integers
    base: Array
    base_exponents: Integers
    extents: Integers


@compile_inline
def _exp2(exponent: int) -> float:
    """Return 2^exponent, clamped to the range of a float64."""
    biased = min(max(exponent, -EXPONENT_BIAS), EXPONENT_BIAS) + EXPONENT_BIAS
    return np.int64(biased << MANTISSA_BITS).view(np.float64)


@compile_inline
def _normalize_mantissa(m: float, e: int) -> tuple[float, int]:
    """Return m × 2^e with a mantissa in [1, 2), or zero."""
    if m == 0:
        return 0.0, _ZERO_EXPONENT
    shift = int(np.float64(m).view(np.int64) >> MANTISSA_BITS) - EXPONENT_BIAS
    return m * _exp2(-shift), e + shift


@compile_inline
def _combine_probabilities(
    m1: float, e1: int, m2: float, e2: int, maximize: bool
) -> tuple[float, int]:
    """Return the sum of m1 × 2^e1 and m2 × 2^e2, or the larger if `maximize`."""
    exponent = max(e1, e2)
    first = m1 * _exp2(e1 - exponent)
    second = m2 * _exp2(e2 - exponent)
    mantissa = max(first, second) if maximize else first + second
    return mantissa, exponent


@compile_inline
def _find_split_range(extents: Integers, b: int, c: int, i: int, j: int) -> tuple[int, int]:
    """Return the range of k for which b may yield (i, k) and c may yield (k, j)."""
    start = max(extents[i, b, _MIN_END], extents[j, c, _MIN_START], i + 1)
    stop = min(extents[i, b, _MAX_END], extents[j, c, _MAX_START], j - 1) + 1
    return start, stop


@compile_inline
def _compute_pair_probability(
    inside: Array,
    exponents: Integers,
    b: int,
    c: int,
    i: int,
    j: int,
    start: int,
    stop: int,
    maximize: bool,
) -> tuple[float, int]:
    """Return the probability that b and then c yield (i, j), over splits in range(start, stop)."""
    exponent = _ZERO_EXPONENT
    mantissa = 0.0
    for k in range(start, stop):
        exponent = max(exponent, exponents[b, i, k] + exponents[c, j, k])
    for k in range(start, stop):
        term = inside[b, i, k] * inside[c, j, k]
        term *= _exp2(exponents[b, i, k] + exponents[c, j, k] - exponent)
        mantissa = max(mantissa, term) if maximize else mantissa + term
    return mantissa, exponent


@compile_inline
def _view_chart(buffer: Array, symbol_count: int, n: int) -> _Chart:
    """Return a chart for n words within `buffer`. Allocating one would cost more than parsing."""
    size = symbol_count * (n + 1) ** 2
    integers = buffer.view(np.int64)
    return _Chart(
        buffer[:size].reshape(symbol_count, n + 1, n + 1),
        integers[size : 2 * size].reshape(symbol_count, n + 1, n + 1),
        buffer[2 * size : 3 * size].reshape(n + 1, n + 1, symbol_count),
        integers[3 * size : 4 * size].reshape(n + 1, n + 1, symbol_count),
        integers[4 * size : 4 * size + 4 * symbol_count * (n + 1)].reshape(n + 1, symbol_count, 4),
    )


@compile_subroutine
def _run_inside_pass(grammar: CompiledGrammar, chart: _Chart, words: Array, maximize: bool) -> None:
    """Fill `chart` with sums over all parses, or with the best parse's probability."""
    word_offsets, pair_offsets, left_children, right_children, parents = grammar[:5]
    rule_probabilities, chain_offsets, chain_bottoms, chain_probabilities = grammar[5:]
    inside, exponents, base, base_exponents, extents = chart
    n = len(words)
    symbol_count = len(chain_offsets) - 1
    for i in range(n + 1):
        for a in range(symbol_count):
            extents[i, a, _MIN_END] = extents[i, a, _MIN_START] = n
            extents[i, a, _MAX_END] = extents[i, a, _MAX_START] = 0
    for length in range(1, n + 1):
        for i in range(n + 1 - length):
            j = i + length
            for a in range(symbol_count):
                base[i, j, a] = 0.0
                base_exponents[i, j, a] = _ZERO_EXPONENT
            # Word rules.
            if length == 1 and words[i] >= 0:
                word = int(words[i])
                for rule in range(word_offsets[word], word_offsets[word + 1]):
                    m, e = _normalize_mantissa(rule_probabilities[rule], 0)
                    base[i, j, parents[rule]] = m
                    base_exponents[i, j, parents[rule]] = e
            # Binary rules.
            pair_count = len(left_children) if length > 1 else 0
            for pair in range(pair_count):
                b = left_children[pair]
                c = right_children[pair]
                start, stop = _find_split_range(extents, b, c, i, j)
                if start >= stop:
                    continue
                m, e = _compute_pair_probability(
                    inside, exponents, b, c, i, j, start, stop, maximize
                )
                for rule in range(pair_offsets[pair], pair_offsets[pair + 1]):
                    a = parents[rule]
                    term = rule_probabilities[rule] * m
                    if term:
                        base[i, j, a], base_exponents[i, j, a] = _combine_probabilities(
                            base[i, j, a], base_exponents[i, j, a], term, e, maximize
                        )
            # Unary chains.
            for a in range(symbol_count):
                m = 0.0
                e = _ZERO_EXPONENT
                for chain in range(chain_offsets[a], chain_offsets[a + 1]):
                    b = chain_bottoms[chain]
                    term = chain_probabilities[chain] * base[i, j, b]
                    if term:
                        m, e = _combine_probabilities(m, e, term, base_exponents[i, j, b], maximize)
                m, e = _normalize_mantissa(m, e)
                inside[a, i, j] = inside[a, j, i] = m
                exponents[a, i, j] = exponents[a, j, i] = e
                if m:
                    extents[i, a, _MIN_END] = min(extents[i, a, _MIN_END], j)
                    extents[i, a, _MAX_END] = j
                    extents[j, a, _MIN_START] = i
                    extents[j, a, _MAX_START] = max(extents[j, a, _MAX_START], i)


@compile_subroutine
def _run_outside_pass(
    grammar: CompiledGrammar, chart: _Chart, words: Array, posteriors: Array, counts: Array
) -> None:
    """Add the expected uses of each rule and chain to `counts`.

    Each node passes its posterior probability to its children, so no exponent is needed.
    `posteriors` has the layout of `chart.inside`, and initially holds only the root's weight.
    """
    word_offsets, pair_offsets, left_children, right_children, parents = grammar[:5]
    rule_probabilities, chain_offsets, chain_bottoms, chain_probabilities = grammar[5:]
    inside, exponents, base, base_exponents, extents = chart
    n = len(words)
    symbol_count = len(chain_offsets) - 1
    outside = np.empty(symbol_count)  # A span's posteriors, divided by its base mantissas.
    for length in range(n, 0, -1):
        for i in range(n + 1 - length):
            j = i + length
            is_used = False
            outside[:] = 0
            # Unary chains.
            for a in range(symbol_count):
                posterior = posteriors[a, i, j] + posteriors[a, j, i]
                if not posterior:
                    continue
                for chain in range(chain_offsets[a], chain_offsets[a + 1]):
                    b = chain_bottoms[chain]
                    is_used = True
                    term = posterior * chain_probabilities[chain] / inside[a, i, j]
                    term *= _exp2(base_exponents[i, j, b] - exponents[a, i, j])
                    outside[b] += term
                    counts[len(rule_probabilities) + chain] += term * base[i, j, b]
            # Word rules.
            if length == 1:
                word = int(words[i])
                for rule in range(word_offsets[word], word_offsets[word + 1]):
                    counts[rule] += outside[parents[rule]] * base[i, j, parents[rule]]
            if not is_used:
                continue
            # Binary rules.
            for pair in range(len(left_children)):
                b = left_children[pair]
                c = right_children[pair]
                start, stop = _find_split_range(extents, b, c, i, j)
                if start >= stop:
                    continue
                m, e = _compute_pair_probability(inside, exponents, b, c, i, j, start, stop, False)
                if not m:
                    continue
                pair_outside = 0.0
                for rule in range(pair_offsets[pair], pair_offsets[pair + 1]):
                    a = parents[rule]
                    term = outside[a] * rule_probabilities[rule]
                    term *= _exp2(e - base_exponents[i, j, a])
                    counts[rule] += term * m
                    pair_outside += term
                if not pair_outside:
                    continue
                for k in range(start, stop):
                    term = inside[b, i, k] * inside[c, j, k] * pair_outside
                    term *= _exp2(exponents[b, i, k] + exponents[c, j, k] - e)
                    posteriors[b, i, k] += term
                    posteriors[c, j, k] += term


@compile_inline
def _find_best_chain(grammar: CompiledGrammar, chart: _Chart, a: int, i: int, j: int) -> int:
    """Return the unary chain at the top of the best parse of (i, j) as a."""
    best_chain = 0
    best_value = -1.0
    for chain in range(grammar.chain_offsets[a], grammar.chain_offsets[a + 1]):
        b = grammar.chain_bottoms[chain]
        value = grammar.chain_probabilities[chain] * chart.base[i, j, b]
        value *= _exp2(chart.base_exponents[i, j, b] - chart.exponents[a, i, j])
        if value > best_value:
            best_chain = chain
            best_value = value
    return best_chain


@compile_inline
def _find_best_split(
    grammar: CompiledGrammar, chart: _Chart, a: int, i: int, j: int
) -> tuple[int, int, int]:
    """Return the children b and c and the split k of the best binary rule for (i, j) as a."""
    inside, exponents, _, base_exponents, extents = chart
    best = (0, 0, 0)
    best_value = -1.0
    for pair in range(len(grammar.left_children)):
        b = grammar.left_children[pair]
        c = grammar.right_children[pair]
        start, stop = _find_split_range(extents, b, c, i, j)
        if start >= stop:
            continue
        for rule in range(grammar.pair_offsets[pair], grammar.pair_offsets[pair + 1]):
            if grammar.parents[rule] != a:
                continue
            for k in range(start, stop):
                value = grammar.rule_probabilities[rule] * inside[b, i, k] * inside[c, j, k]
                value *= _exp2(exponents[b, i, k] + exponents[c, j, k] - base_exponents[i, j, a])
                if value > best_value:
                    best = (b, c, k)
                    best_value = value
    return best


@compile_subroutine
def _trace_best_parse(
    grammar: CompiledGrammar, chart: _Chart, words: Array, tokens: Integers
) -> int:
    """Write the best tree to `tokens`, as `parse_sentences` describes, and return their number."""
    chain_count = len(grammar.chain_bottoms)
    token_count = 0
    # An item is a symbol and its span, or a token and an empty span.
    stack = [(0, 0, len(words))]
    while stack:
        a, i, j = stack.pop()
        if i == j:
            tokens[token_count] = a
            token_count += 1
            continue
        chain = _find_best_chain(grammar, chart, a, i, j)
        tokens[token_count] = chain
        token_count += 1
        stack.append((chain_count + chain, 0, 0))
        if j == i + 1:
            stack.append((2 * chain_count + int(words[i]), 0, 0))
            continue
        b, c, k = _find_best_split(grammar, chart, grammar.chain_bottoms[chain], i, j)
        stack.append((c, k, j))
        stack.append((b, i, k))
    return token_count


# The types in a tuple must match exactly, so these arrays are declared writable.
_INDICES = Output(1, INTEGER).to_numba_type()
_PROBABILITIES = Output(1).to_numba_type()
_GRAMMAR_TYPE = types.NamedTuple(
    [_INDICES] * 5 + [_PROBABILITIES, _INDICES, _INDICES, _PROBABILITIES], CompiledGrammar
)


@compile_kernel(_GRAMMAR_TYPE, Input(1, INTEGER), Input(1), Input(1), INTEGER, Output(1))
def parse_sentences(
    grammar: CompiledGrammar,
    offsets: Integers,
    words: Array,
    weights: Array,
    task: int,
    counts: Array,
) -> tuple[Array, Integers, Integers]:
    """Parse the sentences `words[offsets[t] : offsets[t + 1]]`.

    With the task EXPECTED_COUNTS, `counts` accumulates the expected uses of each rule and then of
    each chain.

    Returns:
        Each sentence's log probability, or with BEST_PARSE that of its best parse; zero if it is
        empty or has no weight. Then, with BEST_PARSE, the offsets and the tokens of the trees: for
        C chains, the token c opens chain c, C + c closes it, and 2 C + w is the word w.
    """
    log_probabilities = np.zeros(len(weights))
    tree_offsets = np.zeros(len(offsets), np.int64)
    tokens = np.empty(_MAX_TOKENS_PER_WORD * len(words) if task == BEST_PARSE else 0, np.int64)
    symbol_count = len(grammar.chain_offsets) - 1
    max_length = np.diff(offsets).max() if len(weights) else 0
    # Four square tables of the chart, its extents, and a fifth table for the posteriors.
    buffer = np.empty(symbol_count * (max_length + 1) * (5 * (max_length + 1) + 4))
    for t in range(len(weights)):
        sentence = words[offsets[t] : offsets[t + 1]]
        tree_offsets[t + 1] = tree_offsets[t]
        if not (len(sentence) and weights[t]):
            continue
        chart = _view_chart(buffer, symbol_count, len(sentence))
        _run_inside_pass(grammar, chart, sentence, task == BEST_PARSE)
        mantissa = chart.inside[0, 0, -1]
        exponent = chart.exponents[0, 0, -1]
        log_probabilities[t] = np.log(mantissa) + exponent * np.log(2)
        if mantissa and task == EXPECTED_COUNTS:
            posteriors = buffer[len(buffer) - chart.inside.size :].reshape(chart.inside.shape)
            posteriors[:] = 0
            posteriors[0, 0, -1] = weights[t]
            _run_outside_pass(grammar, chart, sentence, posteriors, counts)
        if mantissa and task == BEST_PARSE:
            free_tokens = tokens[tree_offsets[t] :]
            tree_offsets[t + 1] += _trace_best_parse(grammar, chart, sentence, free_tokens)
    return log_probabilities, tree_offsets, tokens[: tree_offsets[-1]]
