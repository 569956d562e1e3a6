"""`em.inverse_transform`."""

from collections.abc import Callable
from typing import overload

import numpy as np
lazy from pyspark.sql import DataFrame, SparkSession

from spark_em.core.arrays import Array
from spark_em.core.blocks import Block
from spark_em.core.errors import SettingError
from spark_em.core.fields import Numeric
from spark_em.core.layout import Layout
from spark_em.families.quantiles import draw_open_uniforms
from spark_em.inference.simulation import Simulation

type InverseCdf = Callable[[Array], Array]


@overload
def inverse_transform(
    inverse_cdf: InverseCdf, count: int, seed: int = 0, *, spark: None = None
) -> Array: ...
@overload
def inverse_transform(
    inverse_cdf: InverseCdf, count: int, seed: int = 0, *, spark: SparkSession
) -> DataFrame: ...
def inverse_transform(
    inverse_cdf: InverseCdf, count: int, seed: int = 0, *, spark: SparkSession | None = None
) -> Array | DataFrame:
    """Draw from any distribution by passing uniform random numbers through its inverse CDF.

    Args:
        inverse_cdf: Takes an array of numbers strictly between 0 and 1, as SciPy's `ppf` does.
        count: The number of draws.
        seed: The same seed gives the same numbers, in memory and on Spark.
        spark: A session, to get a lazy DataFrame with the column "value" instead of an array.
    """

    def draw_values(rows: Block, rng: np.random.Generator) -> None:
        values = np.asarray(inverse_cdf(draw_open_uniforms(rng, (len(rows),))), float)
        if values.shape != (len(rows),) or np.isnan(values).any():
            raise SettingError("inverse_cdf must return one number for each element of its input")
        rows.values[0] = values

    simulation = Simulation(draw_values, Layout((Numeric("value"),)), count, seed)
    if spark is None:
        return np.asarray(simulation.draw_in_memory())[:, 0]
    return simulation.draw_on_spark(spark)
