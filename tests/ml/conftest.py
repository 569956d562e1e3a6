import pytest
from pyspark.ml import clustering
from pyspark.ml.linalg import Vectors

from spark_em.ml import GaussianMixture
from tests.support import load_faithful


@pytest.fixture(scope="session")
def frame(spark):
    rows = [(Vectors.dense(row),) for row in load_faithful().to_numpy()]
    return spark.createDataFrame(rows, ["features"])


@pytest.fixture(scope="session")
def model(frame):
    return GaussianMixture().fit(frame)


@pytest.fixture(scope="session")
def mllib_model(frame):
    return clustering.GaussianMixture(tol=1e-10, maxIter=40, seed=1).fit(frame)
