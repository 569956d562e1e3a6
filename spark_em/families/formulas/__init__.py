"""Regression formulas and their design matrices."""
