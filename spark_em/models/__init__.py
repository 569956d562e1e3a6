"""The built-in models, one package each. None uses Spark, runs a loop or does I/O."""
