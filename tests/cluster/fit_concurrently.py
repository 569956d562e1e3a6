"""jobs/fit.py, while another thread fits other columns in the same session."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
from pyspark.sql import SparkSession

import spark_em as em
from spark_em.cli.main import main

spark = SparkSession.builder.getOrCreate()
model = em.GaussianMixture(4, ["a", "b"])
data_path = sys.argv[2]
with ThreadPoolExecutor(1) as pool:
    future = pool.submit(em.fit, model, spark.read.parquet(data_path), distributed=True)
    main(["fit", *sys.argv[1:]])
expected = em.fit(model, pd.read_parquet(data_path))
np.testing.assert_allclose(future.result().log_likelihood, expected.log_likelihood, atol=0.01)
print("the concurrent fit matches the in-memory fit")
