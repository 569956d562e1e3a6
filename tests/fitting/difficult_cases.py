"""Data on which mixture fits commonly fail.

A case maps a random generator to the rows, k and the true labels. A label of -1 matches any
component.
"""

import functools
import itertools

import numpy as np


def draw_clusters(rng, sizes=(350, 350, 300), d=2, distance=12.0):
    """Draw unit spherical clusters on random orthogonal axes or, if k > d, on a lattice."""
    k = len(sizes)
    if k <= d:
        axes = np.linalg.svd(rng.normal(size=(k, d)), full_matrices=False)[2]
        centers = axes * distance * 0.5**0.5
    else:
        side = next(n for n in itertools.count(2) if n**d >= k)
        centers = distance * np.array(list(itertools.product(range(side), repeat=d))[:k])
    labels = np.repeat(np.arange(k), sizes)
    return rng.normal(centers[labels]), k, labels


def build_case(transform=None, extra_components=0, **options):
    """Return a case of clusters. `transform(rows, labels, rng)` may also set labels to -1."""

    def draw_case(rng):
        rows, k, labels = draw_clusters(rng, **options)
        if transform is not None:
            rows = transform(rows, labels, rng)
        return rows, k + extra_components, labels

    return draw_case


def build_extra_column_case(draw_column, **options):
    return build_case(lambda rows, _, rng: np.c_[rows, draw_column(rows, rng)], **options)


def build_placeholder_case(row_count, columns, **options):
    def insert_placeholders(rows, labels, rng):
        rows[:row_count, columns] = -9999999
        labels[:row_count] = -1
        return rows

    return build_case(insert_placeholders, extra_components=1, **options)


def collapse_first_cluster(rows, labels, rng):
    return np.where(labels[:, None] == 0, 0.0, rows)


def shift_last_cluster(rows, labels, rng):
    return np.where(labels[:, None] == 2, rows + 1e8, rows)


def delete_values(rows, labels, rng):
    is_missing = rng.random(rows.shape) < 0.2
    labels[is_missing.sum(axis=1) > 3] = -1
    return np.where(is_missing, np.nan, rows)


def rescale_clusters(rows, labels, rng):
    centers = np.array([rows[labels == label].mean(axis=0) for label in range(3)])[labels]
    return centers + (rows - centers) * np.array([1e-6, 1, 1e-2])[labels, None]


def draw_stripes(rng, k):
    labels = rng.integers(k, size=500 * k)
    angle = rng.uniform(0.3, 1.2)
    along = rng.normal(0, 30, len(labels))
    across = rng.normal(6 * labels, 0.5)
    rotated = (along + 1j * across) * np.exp(1j * angle)
    return np.c_[rotated.real, rotated.imag], k, labels


def draw_start_and_end_times(rng):
    labels = rng.integers(2, size=2000)
    start_times = rng.uniform(1.7e9, 1.73e9, 2000)
    return np.c_[start_times, start_times + rng.normal(100 + 300 * labels, 20)], 2, labels


def draw_concentric_clusters(rng):
    labels = rng.integers(2, size=2000)
    return rng.normal(size=(2000, 4)) * 100.0 ** labels[:, None], 2, labels


CASES = {
    "one component": build_case(sizes=[500]),
    "rows sorted by cluster": build_case(),
    "a rare cluster": build_case(sizes=[5000, 5000, 25]),
    "three rare clusters": build_case(sizes=[5000, 4000, 20, 25, 30], d=3),
    "sixteen clusters": build_case(sizes=[150] * 16),
    "sixty-four clusters": build_case(sizes=[60] * 64, d=3),
    "thirty columns": build_case(d=30),
    "a hundred columns": build_case(sizes=[700] * 3, d=100, distance=20),
    "fewer rows than columns": build_case(sizes=[20, 20], d=100, distance=60),
    "fewer rows, unequal sizes": build_case(sizes=[30, 10], d=100, distance=60),
    "about as many rows as columns": build_case(sizes=[60, 50, 40], d=50, distance=30),
    "eighteen rows": build_case(sizes=[6, 5, 7]),
    "large scale": build_case(lambda rows, *_: rows * 1e9),
    "small scale": build_case(lambda rows, *_: rows * 1e-6),
    "mixed scales": build_case(lambda rows, *_: rows * [1e90, 1e-90]),
    "timestamps": build_case(lambda rows, *_: rows + 1.7e9),
    "single precision": build_case(lambda rows, *_: np.float32(rows + 1e5)),
    "rounded values": build_case(lambda rows, *_: np.round(rows / 2)),
    "one distant cluster": build_case(shift_last_cluster),
    "distant pairs": build_case(
        lambda rows, labels, _: rows + 1e10 * (labels[:, None] // 2), sizes=[200] * 6
    ),
    "very unequal variances": build_case(rescale_clusters),
    "a large-scale noise column": build_extra_column_case(
        lambda rows, rng: rng.normal(0, 1e14, len(rows)), d=1
    ),
    "a constant column": build_extra_column_case(lambda rows, _: np.full(len(rows), 7.0)),
    "a column of totals": build_extra_column_case(lambda rows, _: rows.sum(axis=1)),
    "a binary noise column": build_extra_column_case(
        lambda rows, rng: rng.integers(2, size=len(rows))
    ),
    "a point mass": build_case(collapse_first_cluster),
    "a small point mass": build_case(collapse_first_cluster, sizes=[15, 300, 300]),
    "only duplicates": build_case(
        lambda _, labels, rng: np.array([[0.0, 1], [5, 2], [9, -4]])[labels]
    ),
    "a placeholder row": build_placeholder_case(1, slice(None)),
    "placeholders in one column": build_placeholder_case(20, 0),
    "missing values": build_case(delete_values, d=8, distance=20),
    "two stripes": functools.partial(draw_stripes, k=2),
    "four stripes": functools.partial(draw_stripes, k=4),
    "start and end times": draw_start_and_end_times,
    "concentric clusters": draw_concentric_clusters,
}

#: These have more rows than the driver's sample.
LARGE_CASES = {
    "40 rows in a million": build_case(sizes=[500_000, 500_000, 40]),
    "two rare clusters": build_case(sizes=[100_000, 100_000, 30, 30], d=8),
    "a point mass": build_case(collapse_first_cluster, sizes=[200_000, 100_000, 100_000]),
    "a placeholder row": build_placeholder_case(1, slice(None), sizes=[100_000] * 3),
}
