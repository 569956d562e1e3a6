"""Helpers for the tests of `spark_em.ml`."""

import numpy as np

#: Of two Gaussian components on the 272 rows of Old Faithful.
MEAN_LOG_DENSITY = -1130.264 / 272


def collect_probabilities(model, frame):
    return np.array([row.probability for row in model.transform(frame).collect()])
