"""Time and memory, compared with other libraries ("peers"). See docs/benchmarks.md."""
