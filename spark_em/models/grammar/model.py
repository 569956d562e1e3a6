"""A probabilistic context-free grammar, trained by the inside-outside algorithm (Baker, 1979).

The latent variable is each sentence's parse.

Statistics: `rule_counts`, the expected uses of each rule; and `unparsed_weight`, the weight of the
sentences that have no parse, which add nothing to the likelihood.
"""

import logging
import math
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from spark_em.core.arrays import Array
from spark_em.core.blocks import Block, SparseBlock, get_entries
from spark_em.core.constraints import Real, Simplex
from spark_em.core.errors import DataError, SettingError
from spark_em.core.fields import Field, Words
from spark_em.core.messages import format_count
from spark_em.core.model import FitOptions, ModelSettings, PreparedModel
from spark_em.core.probabilities import (
    MIN_PROBABILITY,
    PSEUDO_COUNT,
    divide_by_weights,
    floor_probabilities,
    sum_groups,
)
from spark_em.core.records import Params, Statistics
from spark_em.core.sample import Sample
from spark_em.core.schema import ColumnUsage, Schema
from spark_em.core.settings import assign_setting, declare_setting, validate_integer
from spark_em.core.tables import Table
from spark_em.core.validation import ValidationErrors
from spark_em.models.grammar.binarization import BinarizedGrammar, binarize_rules
from spark_em.models.grammar.nltk_grammars import NltkGrammar, serialize_productions
from spark_em.models.grammar.notation import parse_rules
from spark_em.models.grammar.parser import InsideOutsideParser, ViterbiParser
from spark_em.models.grammar.rules import RuleSet, build_complete_rules
from spark_em.models.grammar.symbols import format_probability

logger = logging.getLogger("spark_em")

#: A random grammar of k nonterminals has k³ binary rules: a million at this limit.
MAX_NONTERMINALS = 100
#: The limit on a random grammar's nonterminals × words. It keeps the parameters below 100 MB.
_MAX_LEXICAL_RULES = 10_000_000
#: The time to parse a sentence is cubic in its length.
MAX_SENTENCE_WORDS = 2000
#: The limit on symbols × words² of one sentence. At 40 bytes an entry, its chart takes 1.3 GB.
_MAX_CHART_ENTRIES = 1 << 25
#: More starts find a better optimum more often, and each costs a run on the search's sample.
_RANDOM_START_COUNT = 6
#: Fewer than the default, since a sentence holds many observations and is costly to parse.
_SEARCH_SENTENCE_COUNT = 512
#: About one screen of a summary. `fit.tables` has all the rules.
_MAX_DISPLAYED_RULES = 60


@dataclass(frozen=True, repr=False, eq=False)
class Grammar(ModelSettings):
    """A probabilistic context-free grammar of sentences.

    Parameters: `probabilities`, one for each rule, in the order of `fit.tables["Rules"]`. The fit
    also keeps `unparsed`, the number of sentences that have no parse.
    `fit.model.text(fit.params)` returns the trained grammar in NLTK's text form.

    Args:
        rules: The initial grammar, in NLTK's text form, or as an NLTK grammar.
        nonterminals: In place of `rules`, start from random grammars that have this many
            nonterminals and every rule of them.
        column: The column of text, which is split at white space, or of arrays of words. An
            empty sentence is missing, unless the start symbol can derive it.
    """

    kind: ClassVar[str] = "grammar"
    outputs: ClassVar[tuple[str, ...]] = ("parse", "parse_log_density", "log_density")

    rules: str | NltkGrammar | None = declare_setting(
        "a grammar in NLTK's text form", None, metavar="FILE"
    )
    nonterminals: int | None = declare_setting(
        "in place of rules, the size of a random grammar", None, type=int
    )
    column: str = declare_setting("the column of sentences", "sentence")

    def __post_init__(self) -> None:
        if (self.rules is None) == (self.nonterminals is None):
            raise SettingError("Grammar needs either rules= or nonterminals=")
        if self.rules is None:
            count = validate_integer("nonterminals", self.nonterminals, maximum=MAX_NONTERMINALS)
            assign_setting(self, "nonterminals", count)
            return
        if isinstance(self.rules, NltkGrammar):
            assign_setting(self, "rules", serialize_productions(self.rules))
        if not isinstance(self.rules, str):
            raise SettingError(f"rules must be text or an NLTK grammar; got {self.rules!r:.80}")
        self._parse_rules()

    def _parse_rules(self) -> RuleSet:
        assert isinstance(self.rules, str)
        return parse_rules(self.rules)

    # A dataclass compares its exact class, but a `BoundGrammar` must equal its settings.

    def _get_identity(self) -> tuple[object, ...]:
        return self.rules, self.nonterminals, self.column

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Grammar):
            return NotImplemented
        return self._get_identity() == other._get_identity()

    def __hash__(self) -> int:
        return hash(self._get_identity())

    def __repr__(self) -> str:
        if self.rules is None:
            return f"Grammar(nonterminals={self.nonterminals}, column={self.column!r})"
        size = format_count(len(self._parse_rules()), "rule")
        return f"Grammar(<{size}>, column={self.column!r})"

    def describe_columns(self) -> ColumnUsage:
        return ColumnUsage((self.column,), text=(self.column,), line_column=self.column)

    def select_fields(self, schema: Schema) -> tuple[Field, ...]:
        if self.rules is None:
            return (schema.describe_words(self.column),)
        rule_set = self._parse_rules()
        return (Words(self.column, rule_set.words, allows_empty=bool(rule_set.nullable_mask[0])),)

    def bind(self, fields: tuple[Field, ...]) -> BoundGrammar:
        [sentences] = fields
        assert isinstance(sentences, Words)
        binarized = binarize_rules(self._build_rule_set(sentences.levels))
        return BoundGrammar(self.rules, self.nonterminals, self.column, binarized=binarized)

    def _build_rule_set(self, words: tuple[str, ...]) -> RuleSet:
        if self.nonterminals is None:
            return self._parse_rules()
        if self.nonterminals * len(words) > _MAX_LEXICAL_RULES:
            raise DataError(
                f"{self.nonterminals} nonterminals and {len(words):,} different words make over "
                f"{_MAX_LEXICAL_RULES:,} rules; replace rare words, or parse their tags"
            )
        return build_complete_rules(self.nonterminals, words)


@dataclass(frozen=True, repr=False, eq=False)
class BoundGrammar(Grammar, PreparedModel):
    """A grammar that knows its words. It is also `fit.model`, since `text` needs them."""

    kind: ClassVar[str] = Grammar.kind

    binarized: BinarizedGrammar = field(compare=False, kw_only=True)

    @property
    def _rule_set(self) -> RuleSet:
        return self.binarized.rules

    def constraints(self, width: int) -> dict[str, Real]:
        return {"probabilities": Simplex((len(self._rule_set),), self._rule_set.group_sizes)}

    def check(self, block: Block, errors: ValidationErrors) -> None:
        chart_limit = math.isqrt(_MAX_CHART_ENTRIES // self.binarized.symbol_count)
        max_length = min(chart_limit, MAX_SENTENCE_WORDS)
        excessive_lengths = block.values[block.values > max_length]
        if len(excessive_lengths):
            hint = f"this grammar parses at most {max_length:,}; split the text into sentences"
            example = f"{excessive_lengths[0]:,.0f} words"
            errors.add_error(self.column, hint, len(excessive_lengths), example)

    def _build_inside_outside_parser(self, params: Params) -> InsideOutsideParser:
        return InsideOutsideParser(self.binarized, params.probabilities)

    def _build_viterbi_parser(self, params: Params) -> ViterbiParser:
        return ViterbiParser(self.binarized, params.probabilities)

    # Fitting.

    @property
    def fit_options(self) -> FitOptions:
        is_random = self.rules is None
        return FitOptions(uses_multistart=is_random, search_row_count=_SEARCH_SENTENCE_COUNT)

    def starts(
        self, sample: Sample, rng: np.random.Generator, initial_params: Mapping[str, Array]
    ) -> Iterator[Params]:
        """Yield the probabilities in the text, or random ones that break the symbols' symmetry."""
        rule_set = self._rule_set
        if rule_set.initial_probabilities is not None:
            yield Params(probabilities=rule_set.initial_probabilities)
            return
        k = len(rule_set.nonterminals)
        word_indices = get_entries(sample.rows).values[0].astype(int)
        word_counts = np.bincount(word_indices, minlength=len(rule_set.words)) + 1.0
        for _ in range(_RANDOM_START_COUNT):
            binary_weights = rng.exponential(size=(k, k * k))
            lexical_weights = word_counts * rng.exponential(size=(k, len(word_counts)))
            binary = binary_weights / sum_groups(binary_weights)
            lexical = lexical_weights / sum_groups(lexical_weights)
            yield Params(probabilities=np.hstack([binary, lexical]).ravel() / 2)

    def e_step(self, params: Params, block: Block) -> Statistics:
        parser = params.get_cached(self._build_inside_outside_parser)
        log_probabilities, rule_counts = parser.compute_expected_counts(block)
        has_parse = log_probabilities > -np.inf
        return Statistics(
            log_likelihood=(log_probabilities[has_parse] * block.weights[has_parse]).sum(),
            rule_counts=rule_counts,
            unparsed_weight=block.weights[~has_parse].sum(),
        )

    def m_step(self, stats: Statistics, params: Params) -> Params:
        group_sizes = self._rule_set.group_sizes
        parent_counts = sum_groups(stats.rule_counts, group_sizes)
        frequencies = divide_by_weights(stats.rule_counts, parent_counts, params.probabilities)
        return self._apply_floor(frequencies, MIN_PROBABILITY / max(group_sizes), params)

    def _apply_floor(self, probabilities: Array, floor: float, params: Params) -> Params:
        """Keep zeros only where `params` has them: a new zero could leave a sentence unparsed."""
        support = params.probabilities > 0
        floored = floor_probabilities(probabilities, floor, self._rule_set.group_sizes, support)
        return Params(probabilities=floored)

    def gradient(self, stats: Statistics, params: Params) -> Params:
        parent_counts = sum_groups(stats.rule_counts, self._rule_set.group_sizes)
        ratios = divide_by_weights(stats.rule_counts, params.probabilities, parent_counts)
        return Params(probabilities=ratios - parent_counts)

    def smooth_params(self, params: Params, sample: Sample) -> Params:
        word_count = get_entries(sample.rows).offsets[-1]
        floor = PSEUDO_COUNT / (word_count + max(self._rule_set.group_sizes))
        return self._apply_floor(params.probabilities, floor, params)

    def finalize_params(self, stats: Statistics, params: Params) -> tuple[Params, float]:
        if not stats.rule_counts.any():
            raise DataError(
                f'no sentence in column "{self.column}" has a parse; check that its words, with '
                "their case and punctuation, are the grammar's"
            )
        if stats.unparsed_weight:
            logger.warning("%s of the sentences have no parse", f"{stats.unparsed_weight:,.10g}")
        return params.replace(unparsed=stats.unparsed_weight), float(stats.log_likelihood)

    # Using a fit.

    def validate_finalized_params(self, params: Params) -> None:
        unparsed = params.get("unparsed", 0.0)
        if np.ndim(unparsed) or unparsed < 0:
            raise SettingError(f"unparsed must be one number, 0 or more; got {unparsed}")

    def get_likelihood_key(self) -> Hashable:
        """Return the rules, since they determine which sentences enter the likelihood."""
        return None if self.rules is None else str(self.rules)

    def text(self, params: Params) -> str:
        """Return the grammar with the probabilities in `params`, in NLTK's text form."""
        rules = zip(self._rule_set.format_rules(), params.probabilities, strict=True)
        return "".join(f"{rule} {format_probability(probability)}\n" for rule, probability in rules)

    def describe_params(self, params: Params, feature_names: Sequence[str]) -> list[Table]:
        rows = list(zip(self._rule_set.format_rules(), params.probabilities, strict=True))
        rules_table = Table("Rules", ["rule", "probability"], rows, _MAX_DISPLAYED_RULES)
        if "unparsed" not in params:
            return [rules_table]
        unparsed_row = ("with no parse, and left out", f"{params.unparsed:,.10g}")
        return [Table("Sentences", ["", "number"], [unparsed_row]), rules_table]

    def score(self, params: Params, block: Block, outputs: Collection[str]) -> dict[str, NDArray]:
        scores: dict[str, NDArray] = {}
        if "log_density" in outputs:
            inside_parser = params.get_cached(self._build_inside_outside_parser)
            scores["log_density"] = inside_parser.compute_log_probabilities(block)
        if "parse" in outputs or "parse_log_density" in outputs:
            viterbi_parser = params.get_cached(self._build_viterbi_parser)
            scores["parse_log_density"], scores["parse"] = viterbi_parser.find_best_parses(block)
        return scores

    def draw(self, params: Params, rows: Block, rng: np.random.Generator) -> None:
        assert isinstance(rows, SparseBlock)
        rows.entries = self._rule_set.draw_sentences(params.probabilities, len(rows), rng)
        rows.values[0] = rows.entries.lengths


# Errors name the type of the settings, which may be `fit.model`. Pickling uses `__qualname__`.
BoundGrammar.__name__ = Grammar.__name__
