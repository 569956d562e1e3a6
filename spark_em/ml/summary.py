"""The training summary, with the attributes of MLlib's."""

import functools

from pyspark.sql import DataFrame

from spark_em.core.capabilities import get_component_count
from spark_em.data.spark.columns import quote_column
lazy from spark_em.ml.base import FittedModel


class TrainingSummary:
    """The summary of a fit to `dataset`. Its DataFrames are lazy.

    Attributes:
        k: The number of components, or None for a model without any. The attributes that describe
            clusters exist only for a model with components.
        logLikelihood: The log-likelihood of the returned parameters.
    """

    def __init__(self, model: FittedModel, dataset: DataFrame) -> None:
        self.k = get_component_count(model.emFit.record.model)
        self.numIter: int = model.emFit.passes
        self.logLikelihood: float = model.emFit.log_likelihood
        self.featuresCol: str = model.getOrDefault("featuresCol")
        self._model = model
        self._dataset = dataset
        if self.k is not None:
            # The summary needs both columns, even if the user disabled them.
            self.predictionCol: str = model.getOrDefault("predictionCol") or "prediction"
            self.probabilityCol: str = model.getOrDefault("probabilityCol") or "probability"
            model.setParams(predictionCol=self.predictionCol, probabilityCol=self.probabilityCol)

    @functools.cached_property
    def predictions(self) -> DataFrame:
        return self._model.transform(self._dataset)

    @property
    def cluster(self) -> DataFrame:
        return self.predictions.select(quote_column(self.predictionCol))

    @property
    def probability(self) -> DataFrame:
        return self.predictions.select(quote_column(self.probabilityCol))

    @functools.cached_property
    def clusterSizes(self) -> list[int]:
        rows = self.cluster.toDF("cluster").groupBy("cluster").count().collect()
        sizes = {row["cluster"]: row["count"] for row in rows}
        return [sizes.get(component, 0) for component in range(self.k or 0)]
