"""Output-only modal identification: STRIDE (Matarazzo and Pakzad, 2016)."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
lazy from matplotlib.figure import Figure

from spark_em.api.result import Fit
from spark_em.core.arrays import Array
from spark_em.core.errors import SettingError
from spark_em.core.tables import Table
from spark_em.models.state_space.model import StateSpace
from spark_em.report.summary import format_table
lazy from spark_em.report import plots


@dataclass(frozen=True, repr=False)
class Modes:
    """The vibration modes of a fitted `em.StateSpace`, in ascending order of frequency.

    Attributes:
        frequencies: The natural frequencies in cycles per unit of time: hertz if `step` is in
            seconds.
        damping_ratios: As fractions of critical damping.
        shapes: The nearest real mode shapes, (modes, sensors), each with a largest entry of 1.
        sensors: The names of the columns.
    """

    frequencies: Array
    damping_ratios: Array
    shapes: Array
    sensors: list[str]

    @staticmethod
    def of(fit: Fit) -> Modes:
        """Return the modes of a fit, from the eigenvalues of its transition matrix."""
        if not isinstance(fit.model, StateSpace):
            raise SettingError(f"modes need a StateSpace; got a fit of {type(fit.model).__name__}")
        eigenvalues, eigenvectors = np.linalg.eig(fit.params.transition)
        oscillating = np.flatnonzero(eigenvalues.imag > 0)
        poles = np.log(eigenvalues[oscillating]) / (fit.model.step or 1.0)
        order = np.argsort(np.abs(poles))
        poles = poles[order]
        complex_shapes = (fit.params.observation @ eigenvectors[:, oscillating[order]]).T
        phases = np.angle((complex_shapes**2).sum(axis=1, keepdims=True))
        shapes = (complex_shapes * np.exp(-0.5j * phases)).real
        shapes = shapes / np.take_along_axis(shapes, np.abs(shapes).argmax(axis=1)[:, None], 1)
        return Modes(np.abs(poles) / (2 * np.pi), -poles.real / np.abs(poles), shapes, fit.columns)

    def mac(self, shapes: ArrayLike) -> Array:
        """Return the modal assurance criterion of each mode and each of `shapes`: 1 if equal."""
        others = np.atleast_2d(np.asarray(shapes, float))
        norms = np.outer((self.shapes**2).sum(axis=1), (others**2).sum(axis=1))
        return (self.shapes @ others.T) ** 2 / norms

    def plot(self) -> Figure:
        """Return a matplotlib figure of the shapes, with the first sensor at the bottom."""
        return plots.build_modes_figure(
            self.frequencies, self.damping_ratios, self.shapes, self.sensors
        )

    def __repr__(self) -> str:
        values = np.column_stack([self.frequencies, self.damping_ratios, self.shapes])
        rows = [(str(number), *row) for number, row in enumerate(values, start=1)]
        return format_table(Table("Modes", ["", "frequency", "damping", *self.sensors], rows))
