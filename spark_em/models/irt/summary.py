"""The difficulties of the items, and their table in a summary."""

from collections.abc import Sequence

import numpy as np

from spark_em.core.arrays import Array
from spark_em.core.records import Params
from spark_em.core.tables import Table
from spark_em.models.irt.curves import ItemCurves


def compute_difficulties(curves: ItemCurves, params: Params) -> Array:
    """Return -intercept / discrimination: (items,) or, if graded, (items, thresholds) with NaN."""
    discrimination = np.where(params.discrimination == 0, np.nan, params.discrimination)
    if curves.form != "graded":
        return -params.intercept / discrimination
    return -curves.pad_intercepts(params.intercept, np.nan) / discrimination[:, None]


def build_item_table(curves: ItemCurves, params: Params, item_names: Sequence[str]) -> Table:
    difficulties = compute_difficulties(curves, params)
    columns = {"discrimination": params.discrimination}
    if curves.form == "graded":
        for number, values in enumerate(difficulties.T, start=1):
            columns[f"difficulty {number}"] = values
    else:
        columns["difficulty"] = difficulties
    if curves.has_guessing:
        columns["guessing"] = params.guessing
    rows = [
        (name, *(None if np.isnan(value) else value for value in values))
        for name, *values in zip(item_names, *columns.values(), strict=True)
    ]
    return Table("Items", ["", *columns], rows)
