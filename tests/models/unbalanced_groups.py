"""Grouped data whose likelihood may have several optima, and its maximum by brute force."""

import numpy as np
import pandas as pd

_RATIOS = np.append(0, np.geomspace(1e-5, 1e3, 2000))


def draw_unbalanced_groups(seed, copy_count=1):
    """Return `copy_count` copies of two large groups without effects, and a few tiny ones with."""
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 4, rng.integers(3, 9))
    sizes[:2] = rng.integers(10, 80, 2)
    effects = rng.normal(size=len(sizes)) * rng.choice([1, 2, 3])
    effects[:2] = 0
    y = np.repeat(effects, sizes) + rng.normal(size=sizes.sum())
    groups = np.repeat(np.arange(copy_count * len(sizes)), np.tile(sizes, copy_count))
    return pd.DataFrame({"g": groups, "y": np.tile(y, copy_count)})


def compute_one_way_profile(table, reml=False):
    """Return the log-likelihood of `y ~ (1 | g)` on a grid of variance ratios, from zero."""
    groups = table.groupby("g").y
    within_squares = ((table.y - groups.transform("mean")) ** 2).sum()
    summary = pd.DataFrame({"size": groups.size(), "mean": groups.mean()}).value_counts()
    sizes, means = summary.index.to_frame().to_numpy().T
    counts = summary.to_numpy()
    precisions = counts * sizes / (1 + np.outer(_RATIOS, sizes))
    grand_means = precisions @ means / precisions.sum(axis=1)
    squares = within_squares + (precisions * (means - grand_means[:, None]) ** 2).sum(axis=1)
    degrees_of_freedom = len(table) - reml
    deviances = degrees_of_freedom * (1 + np.log(2 * np.pi * squares / degrees_of_freedom))
    deviances += np.log1p(np.outer(_RATIOS, sizes)) @ counts + reml * np.log(precisions.sum(axis=1))
    return -deviances / 2


def draw_unbalanced_terms(seed, has_slopes, has_second_grouping):
    """Return unbalanced groups `g` with slopes on `x`, crossed with unbalanced groups `h`."""
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 5, rng.integers(4, 10))
    sizes[:2] = rng.integers(10, 80, 2)
    g = np.repeat(np.arange(len(sizes)), sizes)
    g_effects = rng.normal(size=(len(sizes), 2)) * rng.choice([0, 1, 2, 3], 2)
    g_effects[:2] = 0
    frequencies = np.array([10, 10, 0.5, 0.5, 0.5, 0.5, 0.5])
    h = rng.choice(7, len(g), p=frequencies / frequencies.sum())
    h_effects = rng.normal(size=7) * rng.choice([0, 1, 3])
    h_effects[:2] = 0
    x = rng.normal(size=len(g))
    y = g_effects[g, 0] + rng.normal(size=len(g))
    if has_slopes:
        y += g_effects[g, 1] * x
    if has_second_grouping:
        y += h_effects[h]
    return pd.DataFrame({"g": g, "h": h, "x": x, "y": y})
