"""Series that pass through consecutive stages, with their true parameters."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

import spark_em as em

_LENGTHS = (170, 25, 40, 75, 190, 110)


def _draw_levels(rng, states):
    return {"x": 3.0 * (states % 2) + rng.normal(size=len(states))}


def _draw_small_shifts(rng, states):
    return {"x": 0.4 * (states % 2) + rng.normal(size=len(states))}


def _draw_variances(rng, states):
    return {"x": 3.0 ** (states % 2) * rng.normal(size=len(states))}


def _draw_counts(rng, states):
    return {"x": rng.poisson(2.0 + 4 * (states % 2))}


def _draw_symbols(rng, states):
    is_modal = rng.random(len(states)) < 0.6
    return {"x": np.where(is_modal, states % 2, rng.integers(4, size=len(states)))}


def _draw_correlations(rng, states):
    x, noise, z = rng.normal(size=(3, len(states)))
    return {"x": x, "y": 0.8 * (-1) ** states * x + 0.6 * noise, "z": z}


def _draw_incomplete_levels(rng, states):
    values = 2.0 * (states % 2) + rng.normal(size=(2, len(states)))
    values[rng.random(values.shape) < 0.2] = np.nan
    return dict(zip("xy", values, strict=True))


@dataclass(frozen=True)
class SeriesKind:
    """Each of `sequence_count` sequences has stages whose lengths are a permutation of `lengths`.

    With a `cycle_count` above 1 it passes that often through the stages, and can skip none.
    """

    family: object
    draw_values: Callable
    lengths: tuple[int, ...] = _LENGTHS
    sequence_count: int = 1
    cycle_count: int = 1

    def draw_table(self, seed):
        """Return the table, with the true stages in its column `state`."""
        rng = np.random.default_rng(seed)
        pass_count = self.sequence_count * self.cycle_count
        lengths = np.concatenate([rng.permutation(self.lengths) for _ in range(pass_count)])
        visits = np.repeat(np.arange(len(lengths)), lengths)
        passes, states = np.divmod(visits, len(self.lengths))
        ids = passes // self.cycle_count
        return pd.DataFrame({"id": ids, "state": states, **self.draw_values(rng, states)})

    def build_model(self):
        identity = np.eye(len(self.lengths))
        allowed = "left-to-right" if self.cycle_count == 1 else identity + np.roll(identity, 1, 1)
        return em.HiddenMarkov(self.family, len(self.lengths), sequence="id", allowed=allowed)

    def fit_from_true_path(self, table):
        """Return the optimum that EM reaches from the estimates for the true stages."""
        model = self.build_model()
        mixture = em.Mixture(self.family, model.states)
        emissions = dict(em.fit(mixture, table, labels="state").params)
        del emissions["weights"]
        counts = 0.01 * model.build_transition_mask()
        is_continued = table.id.diff().to_numpy()[1:] == 0
        np.add.at(counts, (table.state[:-1], table.state[1:]), is_continued)
        chain = {
            "initial": np.eye(model.states)[0],
            "transition": counts / counts.sum(axis=1, keepdims=True),
        }
        return em.fit(model, table, start=chain | emissions)


_GAUSSIAN = em.Gaussian("x")
SERIES_KINDS = {
    "levels": SeriesKind(_GAUSSIAN, _draw_levels),
    "variances": SeriesKind(_GAUSSIAN, _draw_variances),
    "counts": SeriesKind(em.Poisson("x"), _draw_counts),
    "symbols": SeriesKind(em.Categorical("x"), _draw_symbols),
    "correlations": SeriesKind(em.Gaussian(["x", "y", "z"]), _draw_correlations),
    "slopes": SeriesKind(em.LinearRegression("y ~ x"), _draw_correlations),
    "missing values": SeriesKind(em.Gaussian(["x", "y"]), _draw_incomplete_levels),
    "18 stages": SeriesKind(_GAUSSIAN, _draw_levels, (15, 20, 30, 45, 60, 90) * 3),
    "5 sequences": SeriesKind(_GAUSSIAN, _draw_levels, (10, 15, 25, 40, 60), sequence_count=5),
    "60 sequences": SeriesKind(_GAUSSIAN, _draw_levels, (2, 3, 6, 12), sequence_count=60),
    "cycles": SeriesKind(
        _GAUSSIAN,
        lambda rng, states: {"x": np.array([0, 3, 0, 6, 9])[states] + rng.normal(size=len(states))},
        (4, 6, 10, 15, 25),
        cycle_count=10,
    ),
    "50,000 steps": SeriesKind(
        _GAUSSIAN, _draw_small_shifts, (800, 2000, 4200, 9000, 14000, 20000)
    ),
}
