"""The modes of a simulated four-storey frame, from its floors' vibration alone (STRIDE)."""

import numpy as np
import pandas as pd
from scipy import linalg, signal

import spark_em as em

RATE = 25  # Samples per second.
SECONDS = 600
DAMPING = 0.02  # As a fraction of critical damping.

# Equal floors and storeys, with stiffness over mass of 900 / s².
stiffness = 900 * (np.diag([2.0, 2, 2, 1]) - np.eye(4, k=1) - np.eye(4, k=-1))
squared_frequencies, shapes = linalg.eigh(stiffness)
damping = shapes * (2 * DAMPING * np.sqrt(squared_frequencies)) @ shapes.T
motion = np.block([[np.zeros((4, 4)), np.eye(4)], [-stiffness, -damping]])

# Random forces shake every floor, and noisy sensors record the floors' velocities.
rng = np.random.default_rng(0)
frame = signal.cont2discrete(
    (motion, np.eye(8, 4, -4), np.eye(4, 8, 4), np.zeros((4, 4))), 1 / RATE
)
times, velocities, _ = signal.dlsim(frame, rng.normal(size=(RATE * SECONDS, 4)))
velocities += 0.1 * velocities.std() * rng.normal(size=velocities.shape)
record = pd.DataFrame(velocities, columns=[f"floor {n}" for n in (1, 2, 3, 4)]).assign(time=times)

fit = em.fit(em.StateSpace.structure(modes=4, order="time"), record)
modes = em.Modes.of(fit)
print(modes)
errors = modes.frequencies / (np.sqrt(squared_frequencies) / (2 * np.pi)) - 1
print(f"largest error in frequency {np.abs(errors).max():.2%}")
print(f"lowest MAC {modes.mac(shapes.T).diagonal().min():.4f}")
modes.plot().savefig("modes.png")
fit.plot(columns=["floor 4"]).savefig("vibration.png")
