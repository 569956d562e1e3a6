"""The summary tables of a state-space model."""

from collections.abc import Sequence

import numpy as np

from spark_em.core.records import Params
from spark_em.core.tables import Table
from spark_em.models.state_space.space import MatrixSpace


def build_matrix_tables(
    space: MatrixSpace, params: Params, feature_names: Sequence[str]
) -> list[Table]:
    """Return a table for each matrix, except those that are fixed at zero."""
    state_names = [f"state {index}" for index in range(space.state_count)]
    row_and_column_names = {
        "transition": (state_names, state_names),
        "observation": (feature_names, state_names),
        "offset": (feature_names, [""]),
        "process_noise": (state_names, state_names),
        "measurement_noise": (feature_names, feature_names),
        "initial_mean": (state_names, [""]),
        "initial_covariance": (state_names, state_names),
    }
    tables = []
    for name, (row_names, column_names) in row_and_column_names.items():
        is_estimated = space.free_masks[name].any()
        if not is_estimated and not np.any(params[name]):
            continue
        title = name.replace("_", " ").capitalize()
        if not is_estimated:
            title += " (not estimated)"
        matrix = params[name].reshape(len(row_names), -1)
        rows = [(row_name, *row) for row_name, row in zip(row_names, matrix, strict=True)]
        tables.append(Table(title, ["", *column_names], rows))
    return tables
