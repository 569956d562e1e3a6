"""Real series, on which hidden Markov models of four or more states have many optima."""

from typing import NamedTuple

import numpy as np
import pandas as pd

import spark_em as em
from tests.support import load_reference


class RealSeries(NamedTuple):
    table: pd.DataFrame
    family: object
    sequence: str | None = None

    def build_model(self, state_count):
        return em.HiddenMarkov(self.family, state_count, self.sequence)


def load_real_series():
    geyser, earthquakes, nile, speed = (
        load_reference(name)[0]
        for name in (
            "hmm_gaussian_geyser",
            "hmm_poisson_earthquakes",
            "local_level_nile",
            "hmm_speed",
        )
    )
    bins = pd.DataFrame({"bin": np.digitize(geyser.waiting, [55, 65, 75, 80, 85])})
    return {
        "geyser": RealSeries(geyser, em.Gaussian("waiting")),
        "geyser in six bins": RealSeries(bins, em.Categorical("bin")),
        "earthquakes": RealSeries(earthquakes, em.Poisson("count")),
        "Nile": RealSeries(nile, em.Gaussian("y")),
        "speed": RealSeries(speed, [em.Gaussian("rt"), em.Categorical("corr")], "series"),
    }
