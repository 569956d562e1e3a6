"""Text levels match exactly, so the error explains a value that only looks the same."""

import pytest

import spark_em as em


def test_error_names_a_difference_in_unicode_normalization():
    fit = em.fit(em.Mixture(em.Categorical("city"), 1), {"city": ["Z\u00fcrich", "Oslo"]})
    with pytest.raises(em.DataError, match=r"'Zu\\u0308rich' and 'Z\\xfcrich' differ only in"):
        fit.predict({"city": ["Zu\u0308rich"]})
    with pytest.raises(em.DataError, match=r'the values allowed are "Oslo", "Z\u00fcrich"$'):
        fit.predict({"city": ["Zurich"]})
