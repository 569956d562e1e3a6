import numpy as np
import pytest
from scipy import optimize

import spark_em as em


def test_complete_dominance_gives_square_root_rule():
    model = em.AlleleFrequencies({"tall": ["T/T", "t/T"], "short": "t/t"})
    fit = em.fit(model, ["tall", "short"], weights=[91, 9])
    assert fit.model.alleles == ["T", "t"]
    np.testing.assert_allclose(fit.params.frequencies, [0.7, 0.3], 1e-7)


def test_dominance_series_matches_direct_maximization():
    alleles = "abcde"
    counts = np.array([40, 300, 77, 120, 9])
    phenotypes = {
        dominant: [f"{dominant}/{other}" for other in alleles[index:]]
        for index, dominant in enumerate(alleles)
    }

    def compute_loss(logits):
        frequencies = np.exp(logits) / np.exp(logits).sum()
        tail_sums = np.cumsum(frequencies[::-1])[::-1]
        return -counts @ np.log(-np.diff(tail_sums**2, append=0))

    fit = em.fit(em.AlleleFrequencies(phenotypes), list(alleles), weights=counts)
    expected = -optimize.minimize(compute_loss, np.zeros(5)).fun
    assert fit.log_likelihood == pytest.approx(expected, abs=1e-6)


def test_unobserved_allele_has_zero_frequency():
    fit = em.fit(em.AlleleFrequencies.abo(), ["A", "O"], weights=[36, 64])
    np.testing.assert_allclose(fit.params.frequencies, [0.2, 0, 0.8], atol=1e-7)
    assert fit.standard_errors().frequencies[1] == 0


@pytest.mark.parametrize(
    ("phenotypes", "message"),
    [
        ({"x": ["A/A"], "y": ["B/B"]}, '"A/B" is listed 0 times'),
        ({"x": ["A/A", "A/B"], "y": ["B/A", "B/B"]}, '"A/B" is listed 2 times'),
        ({"x": ["AA"]}, "must have the form A=A/A,A/O"),
        ({"x": ["A/A", "A/B", "B/B"]}, "cannot identify"),
    ],
)
def test_invalid_dominance_pattern_raises_setting_error(phenotypes, message):
    with pytest.raises(em.SettingError, match=message):
        em.AlleleFrequencies(phenotypes)
