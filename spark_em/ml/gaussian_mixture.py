"""The replacement for `pyspark.ml.clustering.GaussianMixture`."""

from collections.abc import Mapping
from typing import ClassVar, Self

from pyspark.errors import AnalysisException
from pyspark.ml import clustering
from pyspark.ml.linalg import DenseMatrix, DenseVector
from pyspark.ml.stat import MultivariateGaussian
from pyspark.sql import DataFrame, SparkSession

from spark_em.api.result import Fit
from spark_em.core.fields import Numeric
from spark_em.core.fit_record import build_unfitted_record
from spark_em.core.layout import Layout
from spark_em.core.records import Params
from spark_em.core.space import to_space
from spark_em.kernels import low_rank
from spark_em.ml.base import Estimator, FittedModel
from spark_em.ml.params import get_explicit_values
from spark_em.models.mixture import gaussian


class GaussianMixtureModel(FittedModel):
    """A fitted Gaussian mixture. `load` also opens a model that MLlib saved."""

    settings_class = gaussian.GaussianMixture
    setting_defaults: ClassVar[Mapping[str, object]] = {"k": 2}  # MLlib's default.

    @property
    def weights(self) -> list[float]:
        return self.emFit.params.weights.tolist()

    @property
    def gaussians(self) -> list[MultivariateGaussian]:
        """MLlib's type holds a dense matrix, so this is quadratic in d even for a low rank."""
        params = self.emFit.params
        covariances = params.get("covariances")
        if covariances is None:
            covariances = low_rank.compute_covariances(params.loadings, params.uniquenesses)
        width = self.numFeatures
        return [
            MultivariateGaussian(
                DenseVector(mean.copy()), DenseMatrix(width, width, covariance.flatten())
            )
            for mean, covariance in zip(params.means, covariances, strict=True)
        ]

    @property
    def gaussiansDF(self) -> DataFrame:
        rows = [(component.mean, component.cov) for component in self.gaussians]
        return SparkSession.active().createDataFrame(rows, ["mean", "cov"])

    @classmethod
    def fromMLlib(cls, other: clustering.GaussianMixtureModel) -> Self:
        """Return the distribution of MLlib's model `other`, with the same order of components."""
        components = other.gaussiansDF.collect()
        features_column = other.getFeaturesCol()
        settings = gaussian.GaussianMixture(len(components), features_column)
        layout = Layout((Numeric(features_column, len(components[0].mean)),))
        model = settings.bind(layout.fields)
        values = to_space(model.constraints(layout.width)).validate_params(
            {
                "weights": other.weights,
                "means": [component.mean.toArray() for component in components],
                "covariances": [component.cov.toArray() for component in components],
            }
        )
        record = build_unfitted_record(settings, model, layout, Params(**values))
        return cls(Fit(record)).setParams(**get_explicit_values(other))

    @classmethod
    def _load_mllib_format(cls, path: str) -> Self:
        try:
            return cls.fromMLlib(clustering.GaussianMixtureModel.load(path))
        except AnalysisException:
            return super()._load_mllib_format(path)


class GaussianMixture(Estimator[GaussianMixtureModel]):
    """It has MLlib's Params, and others such as `covariance` and `prior`; see `explainParams`."""

    model_class = GaussianMixtureModel
