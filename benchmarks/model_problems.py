"""Seeded data and parameters for the models other than Gaussian mixtures."""

import numpy as np
import pandas as pd
from scipy.special import expit


def draw_latent_classes(
    row_count: int, item_count: int, k: int, level_count: int, seed: int = 0
) -> np.ndarray:
    rng = np.random.default_rng(seed)
    cumulative = rng.dirichlet(np.ones(level_count), (k, item_count)).cumsum(axis=2)
    classes = rng.choice(k, row_count, p=rng.dirichlet(np.full(k, 10.0)))
    columns = [
        (rng.random((row_count, 1)) > cumulative[classes, item, :-1]).sum(axis=1)
        for item in range(item_count)
    ]
    return np.column_stack(columns)


def draw_nonnegative_rows(family: str, row_count: int, d: int, k: int, seed: int = 0) -> np.ndarray:
    """Return d columns from a mixture of k components of the `family` "Poisson" or "Gamma"."""
    rng = np.random.default_rng(seed)
    means = np.exp(rng.normal(1.5, 0.7, (k, d)))[rng.integers(0, k, row_count)]
    return rng.poisson(means).astype(float) if family == "Poisson" else rng.gamma(4, means / 4)


def draw_censored_rows(
    row_count: int, predictor_count: int, censored_fraction: float, seed: int = 0
) -> np.ndarray:
    """Return the lower bound, the upper bound (NaN if right-censored), and the predictors."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, predictor_count))
    y = x @ rng.normal(size=predictor_count) / np.sqrt(predictor_count) + rng.normal(size=row_count)
    limits = rng.normal(np.quantile(y, 1 - censored_fraction), 0.3, row_count)
    return np.column_stack([np.minimum(y, limits), np.where(y < limits, y, np.nan), x])


def draw_factor_rows(row_count: int, d: int, factor_count: int, seed: int = 0) -> np.ndarray:
    rng = np.random.default_rng(seed)
    common = rng.normal(size=(row_count, factor_count)) @ rng.normal(size=(factor_count, d))
    return common + rng.normal(size=(row_count, d)) * rng.uniform(0.5, 2, d)


def draw_item_responses(
    row_count: int, item_count: int, grade_count: int, seed: int = 0
) -> np.ndarray:
    rng = np.random.default_rng(seed)
    abilities = rng.normal(size=(row_count, 1))
    slopes = rng.uniform(0.7, 2, item_count)
    intercepts = rng.normal(size=item_count)
    columns = []
    for slope, intercept in zip(slopes, intercepts, strict=True):
        logits = slope * abilities + intercept + (grade_count - 2) / 2 - np.arange(grade_count - 1)
        columns.append((rng.random((row_count, 1)) < expit(logits)).sum(axis=1))
    return np.column_stack(columns)


def draw_grouped_rows(
    row_count: int, a_count: int, b_count: int, is_nested: bool = False
) -> pd.DataFrame:
    """Return shuffled rows. Each group a has an intercept and a slope, and each b an intercept."""
    rng = np.random.default_rng(0)
    a = rng.integers(0, a_count, row_count)
    x = rng.normal(1, 1, row_count)
    b = a % b_count if is_nested else rng.integers(0, b_count, row_count)
    intercepts, slope_noise = rng.normal(size=(2, a_count))
    slopes = 0.2 * intercepts + 0.5 * slope_noise
    y = 1 + 2 * x + intercepts[a] + slopes[a] * x + rng.normal(size=row_count)
    y += 0.5 * rng.normal(size=b_count)[b]
    return pd.DataFrame({"y": y, "x": x, "a": a, "b": b})


def draw_pedigree_records(animal_count: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the records and the pedigree of ten generations, with a heritability of 0.3.

    One animal in fifty becomes a sire. Identifiers start at 1, and an unknown parent is 0.
    """
    rng = np.random.default_rng(0)
    generation_size = animal_count // 10
    breeding_values = rng.normal(size=animal_count)
    parent_ids = np.zeros((2, animal_count), int)
    for start in range(generation_size, animal_count, generation_size):
        generation = slice(start, start + generation_size)
        sires = rng.integers(0, generation_size // 50, generation_size)
        dams = rng.integers(generation_size // 2, generation_size, generation_size)
        parents = start - generation_size + np.array([sires, dams])
        parent_ids[:, generation] = parents + 1
        mendelian_terms = breeding_values[generation] * 0.5**0.5
        breeding_values[generation] = breeding_values[parents].mean(axis=0) + mendelian_terms
    ids = np.arange(1, animal_count + 1)
    y = 0.3**0.5 * breeding_values + 0.7**0.5 * rng.normal(size=animal_count)
    return pd.DataFrame({"id": ids, "y": y}), pd.DataFrame(np.column_stack([ids, *parent_ids]))


def generate_hmm_params(state_count: int) -> dict[str, np.ndarray]:
    jumps = np.random.default_rng(0).dirichlet(np.ones(state_count), state_count)
    return {
        "initial": np.full(state_count, 1 / state_count),
        "transition": 0.8 * np.eye(state_count) + 0.2 * jumps,
        "means": 2.0 * np.arange(state_count)[:, None],
        "covariances": np.ones((state_count, 1)),
    }


def generate_state_space_params(state_count: int, output_count: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    return {
        "transition": 0.9 * np.linalg.qr(rng.normal(size=(state_count, state_count))).Q,
        "observation": rng.normal(size=(output_count, state_count)),
        "process_noise": np.eye(state_count),
        "measurement_noise": np.eye(output_count),
        "initial_mean": np.zeros(state_count),
        "initial_covariance": np.eye(state_count),
    }
