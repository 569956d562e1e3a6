"""Families of distributions: the components of mixtures and the emissions of Markov models."""
