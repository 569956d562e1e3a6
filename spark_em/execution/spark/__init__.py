"""Passes on Spark, classic or Connect, over block files on the executors."""
