"""Finite mixtures: of any family, Gaussian, and Gaussian by variational Bayes."""
