"""The held-out log-likelihood, for `CrossValidator` and `TrainValidationSplit`."""

from collections.abc import Mapping
from typing import ClassVar

from pyspark.ml.evaluation import Evaluator
from pyspark.ml.param import TypeConverters
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from spark_em.core.errors import DataError
from spark_em.data.spark.columns import quote_column
from spark_em.ml.params import ParamDeclaration
from spark_em.ml.persistence import PersistentStage


class LogLikelihoodEvaluator(PersistentStage, Evaluator):
    """The mean log density of the rows; larger is better. Set `logDensityCol` on the estimator."""

    param_declarations: ClassVar[Mapping[str, ParamDeclaration]] = {
        "logDensityCol": ParamDeclaration(
            "the log density of each row", "logDensity", TypeConverters.toString
        ),
        "weightCol": ParamDeclaration(
            "the frequency weight of each row", None, TypeConverters.toString
        ),
    }

    def _evaluate(self, dataset: DataFrame) -> float:
        density_column = self._get_value("logDensityCol")
        if density_column not in dataset.columns:
            raise DataError(
                f'there is no column "{density_column}"; '
                f'give the estimator logDensityCol="{density_column}"'
            )
        weight_column = self._get_value("weightCol")
        weight = quote_column(weight_column).cast("double") if weight_column else F.lit(1.0)
        totals = dataset.select(F.sum(weight * quote_column(density_column)), F.sum(weight))
        [(log_likelihood, total_weight)] = totals.collect()
        if not total_weight:
            raise DataError("there are no rows to evaluate")
        return log_likelihood / total_weight
