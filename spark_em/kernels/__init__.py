"""Compiled kernels and linear algebra, independent of any model."""
