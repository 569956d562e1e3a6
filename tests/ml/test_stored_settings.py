"""Settings that JSON cannot hold directly, through a saved stage."""

import math

import nltk
import pandas as pd
import pytest

from spark_em import ml
from tests.support import to_spark


def test_nltk_grammar_passes_through_saved_stages(spark, tmp_path):
    start, child = map(nltk.Nonterminal, ["S", "S|<#>"])
    rules = [(start, [child, r"1\/2"]), (child, ["#"]), (child, [])]
    grammar = nltk.CFG(start, [nltk.Production(*rule) for rule in rules])
    frame = to_spark(spark, pd.DataFrame({"sentence": [r"# 1\/2", r"1\/2"]}))
    ml.Grammar(rules=grammar).save(str(tmp_path / "estimator"))
    ml.Grammar.load(str(tmp_path / "estimator")).fit(frame).save(str(tmp_path / "model"))
    rows = ml.GrammarModel.load(str(tmp_path / "model")).transform(frame).collect()
    assert {row.parse for row in rows} == {r"(S (S|<#> #) 1\/2)", r"(S (S|<#> ) 1\/2)"}
    assert [row.parseLogDensity for row in rows] == pytest.approx([math.log(0.5)] * 2)


def test_flat_prior_passes_through_a_saved_stage(spark, tmp_path):
    ml.ItemResponse(interceptPrior=(0, math.inf)).save(str(tmp_path / "estimator"))
    assert ml.ItemResponse.load(str(tmp_path / "estimator")).getInterceptPrior() == [0, None]
