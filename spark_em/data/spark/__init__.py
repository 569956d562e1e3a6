"""A Spark DataFrame as a source of blocks."""
