"""The distribution of binary answers at each node of the grid."""

import numpy as np

from spark_em.core.records import Params
from spark_em.families.binomial import PreparedBinomial
from spark_em.families.natural_form import NaturalParams


class BinaryAnswers(PreparedBinomial):
    """Bernoulli columns whose `probabilities` (nodes, items, 2) are those of a 0 and of a 1.

    For a steep item, 1 - P(1) would round to zero.
    """

    def compute_natural_params(self, params: Params) -> NaturalParams:
        log_failure, log_success = np.log(params.probabilities).transpose(2, 0, 1)
        return NaturalParams(log_failure, log_success - log_failure)
