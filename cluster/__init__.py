"""Local Spark services for trials, tests and benchmarks."""
